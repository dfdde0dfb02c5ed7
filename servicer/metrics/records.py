"""Turns a request's trace into its statistics record. docs/monitoring.md describes each field."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from servicer.metrics.trace import ChoiceTrace, TokenUsage, Trace

Record = dict[str, Any]

ENGINE = "mlx"
# When choices end differently, the request takes the reason that comes first here.
FINISH_REASONS = ("error", "abort", "length", "stop")
SLOW_FIRST_TOKEN_S = 10
SLOW_TOKENS_PER_S = 5
# Longer than a prefill chunk, and shorter than a failover from a frozen Mac.
SLOW_GAP_S = 4


def request_record(trace: Trace) -> Record:
    """A request's merged record, plus a record for each choice under "choices"."""
    choices = sorted(trace.choices, key=lambda choice: choice.index)
    return {**merged_record(trace), "choices": [_choice_record(trace, c) for c in choices]}


def merged_record(trace: Trace) -> Record:
    """One record for the whole request, with its choices' measurements combined."""
    record = {
        **_measure(trace, trace.choices, trace.usage()),
        "outcome": trace.outcome or "running",
        "error": trace.error,
        "cause": trace.cause,
        "caller": trace.caller,
        "priority": trace.priority,
        "cache_miss_reason": asdict(trace.cache_miss) if trace.cache_miss else None,
    }
    if trace.outcome and not trace.choices:  # the request never reached the engine
        record["request_finished_timestamp_s"] = trace.sent_at
        reasons = {"finished": "stop", "aborted": "abort"}
        record["finish_reason"] = reasons.get(trace.outcome, "error")
    return record


def is_failed(trace: Trace) -> bool:
    return trace.error is not None


def is_slow(trace: Trace) -> bool:
    """Whether the first token was late, or decoding was slow or stalled.

    A request without a token is judged by how long it waited. Background work is meant to wait.
    """
    if trace.priority == "background":
        return False
    first_token_times = [choice.first_token_at for choice in trace.choices if choice.first_token_at]
    waited = min(first_token_times, default=trace.sent_at or trace.now()) - trace.received_at
    rate = _decode_rate(trace.choices)
    has_stalled = (_longest_gap_s(trace, trace.choices) or 0) > SLOW_GAP_S
    is_slow_to_decode = rate is not None and rate < SLOW_TOKENS_PER_S
    return waited > SLOW_FIRST_TOKEN_S or is_slow_to_decode or has_stalled


def _choice_record(trace: Trace, choice: ChoiceTrace) -> Record:
    usage = TokenUsage(choice.prompt_tokens, choice.completion_tokens, choice.cached_tokens)
    return {"index": choice.index, **_measure(trace, [choice], usage)}


def _measure(trace: Trace, choices: Sequence[ChoiceTrace], usage: TokenUsage) -> Record:
    choices = sorted(choices, key=lambda choice: choice.index)
    first_token_at = min((c.first_token_at for c in choices if c.first_token_at), default=None)
    ends = [c.finished_at for c in choices if c.finished_at is not None]
    ended = bool(choices) and len(ends) == len(choices)
    reasons = {choice.finish_reason for choice in choices} if ended else set()
    drafted = sum(choice.drafted_tokens for choice in choices)
    accepted = sum(choice.accepted_tokens for choice in choices)
    return {
        "request_id": trace.request_id,
        "model": trace.model,
        "engine": ENGINE,
        "front": trace.entrypoint,
        "request_received_timestamp_s": trace.received_at,
        "first_token_generated_timestamp_s": first_token_at,
        "request_finished_timestamp_s": max(ends) if ended else None,
        "response_sent_timestamp_s": trace.sent_at,
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "cached_tokens": usage.cached_tokens,
        "cache_hit_rate": usage.cached_tokens / usage.prompt_tokens if usage.prompt_tokens else 0.0,
        "spec_decoding_acceptance_rate": accepted / drafted if drafted else None,
        "spec_drafted_tokens": drafted,
        "spec_accepted_tokens": accepted,
        "finish_reason": next((reason for reason in FINISH_REASONS if reason in reasons), None),
        "queued_s": max((c.queued_s for c in choices if c.queued_s is not None), default=None),
        "time_to_first_token_s": first_token_at - trace.received_at if first_token_at else None,
        "duration_s": (trace.sent_at or trace.now()) - trace.received_at,
        "longest_gap_s": _longest_gap_s(trace, choices),
        "decode_tokens_per_s": _decode_rate(choices),
        "nodes": list(dict.fromkeys(node for choice in choices for node in choice.nodes)),
        "failovers": sum(choice.failovers for choice in choices),
    }


def _longest_gap_s(trace: Trace, choices: Sequence[ChoiceTrace]) -> float | None:
    """The longest wait after the first token, counting one that is under way or never ended."""
    gaps = (
        max(choice.longest_gap_s, (choice.finished_at or trace.now()) - choice.last_token_at)
        for choice in choices
        if choice.last_token_at
    )
    return max(gaps, default=None)


def _decode_rate(choices: Sequence[ChoiceTrace]) -> float | None:
    """Tokens per second of one stream after its first token. Longer choices weigh more."""
    tokens, seconds = 0, 0.0
    for choice in choices:
        first, last = choice.first_token_at, choice.last_token_at
        if first and last and last > first and choice.completion_tokens > 1:
            tokens += choice.completion_tokens - 1
            seconds += last - first
    return tokens / seconds if seconds else None
