"""Gives each contender its turn, alone on the machine, round after round."""

import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from benchmarks.peers.calls import BenchmarkError, Call, Endpoint
from benchmarks.peers.contenders import CONTENDERS, Model
from benchmarks.peers.prompts import Prompts
from benchmarks.peers.summary import Sample, figure
from benchmarks.peers.workloads import WORKLOADS, first_request, warm_up

METHOD = (
    "In each round, every contender is started, warmed up, measured and stopped in its turn, so "
    "only one runs at a time; the order rotates. Requests are streamed chats, sent on connections "
    "opened beforehand, and greedy but for prose. Prompts are random words but for rewrites and "
    "prose, the same for all contenders and new for each workload and round. End tokens are "
    "suppressed, and the lengths of prompts and replies are checked against the reported usage. "
    "The first token is the first non-empty text. The gap is measured again with a longer stream "
    "if the stream did not outlast the prefill. A cell has the median of the rounds, their range, "
    "and the speed as a multiple of the row's baseline. BatchGenerator has no HTTP, prefix cache "
    "or scheduler of its own, so it is a ceiling only for total times and the lone prompt."
)
# A server may still be storing caches or freeing memory just after its last reply.
SETTLE_S = 0.5


def rotated(contenders: Sequence[str], round_number: int) -> list[str]:
    shift = round_number % len(contenders)
    return [*contenders[shift:], *contenders[:shift]]


def take_turn(
    contender: str,
    workloads: Sequence[str],
    round_number: int,
    *,
    model: Model,
    tokenizer: Any,
    logs: Path,
) -> Iterator[Sample]:
    """A sample for each workload. After a fault the rest fail too, as work may still be running."""
    log = logs / f"{contender}.log"
    workloads = [workload for workload in workloads if WORKLOADS[workload].is_for(contender)]
    if not (remaining := list(workloads)):
        return
    try:
        with CONTENDERS[contender].start(model, log) as endpoint:
            first_request(endpoint, Prompts(tokenizer, "first request"))
            is_warm, measured = False, {}
            for workload in sorted(workloads, key=lambda name: not WORKLOADS[name].is_fresh):
                if not (is_warm or WORKLOADS[workload].is_fresh):
                    warm_up(endpoint, Prompts(tokenizer, "warm-up"))
                    is_warm = True
                if (work := WORKLOADS[workload].same_as or workload) not in measured:
                    time.sleep(SETTLE_S)
                    prompts = Prompts(tokenizer, f"{work} {round_number}")
                    measured[work] = _measure(work, endpoint, prompts)
                value, requests = measured[work]
                _say(
                    round_number,
                    contender,
                    f"{workload} {figure(value)} {WORKLOADS[workload].unit}",
                )
                remaining.remove(workload)
                yield Sample(contender, workload, round_number, value, requests=requests)
    except (BenchmarkError, OSError) as error:
        _say(round_number, contender, f"failed: {error}. See {log}")
        for workload in remaining:
            yield Sample(contender, workload, round_number, error=str(error))


def _measure(
    workload: str, endpoint: Endpoint, prompts: Prompts
) -> tuple[float, list[dict[str, float | None]]]:
    value, calls = WORKLOADS[workload].run(endpoint, prompts)
    for call in calls:
        reported, expected = call.usage.get("prompt_tokens", 0), prompts.count(call.messages)
        # Servers differ by a few tokens in whether they add a BOS or an empty thinking block.
        if abs(reported - expected) > 4:
            raise BenchmarkError(f"usage reports a prompt of {reported} tokens, not {expected}")
    return value, [_describe(call, calls[0].sent_at) for call in calls]


def _describe(call: Call, start: float) -> dict[str, float | None]:
    return {
        "sent_s": call.sent_at - start,
        "first_token_s": call.first_token_s,
        "total_s": call.ended_at - call.sent_at,
        "prompt_tokens": call.usage["prompt_tokens"],
        "cached_tokens": (call.usage.get("prompt_tokens_details") or {}).get("cached_tokens"),
        "completion_tokens": call.usage["completion_tokens"],
    }


def _say(round_number: int, contender: str, text: str) -> None:
    print(f"round {round_number + 1}, {contender}: {text}", file=sys.stderr, flush=True)
