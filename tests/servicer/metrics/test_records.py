import dataclasses

import pytest
from hypothesis import given
from hypothesis import strategies as st

from servicer.metrics.records import request_record
from servicer.metrics.trace import ChoiceTrace, Trace


def choice(index, prompt_index, prompt, cached, completion, times, reason, nodes):
    first, last = times
    return ChoiceTrace(
        index,
        prompt_index,
        prompt,
        cached_tokens=cached,
        completion_tokens=completion,
        queued_s=index / 10,
        first_token_at=first,
        last_token_at=last,
        finished_at=last,
        longest_gap_s=(last - first) / 2,
        finish_reason=reason,
        nodes=nodes,
        failover_nodes=list(nodes[:-1]),
    )


# Two prompts, of 100 and 300 tokens, with two choices each.
CHOICES = [
    choice(0, 0, 100, 20, 11, (102.0, 103.0), "stop", ["a"]),
    choice(1, 0, 100, 99, 31, (101.0, 104.0), "length", ["b", "a"]),
    choice(2, 1, 300, 299, 1, (103.0, 103.0), "stop", ["c"]),
    choice(3, 1, 300, 280, 61, (105.0, 106.0), "stop", ["c"]),
]
TRACE = Trace(
    "id", "completions", "tiny", CHOICES, outcome="finished", received_at=100.0, sent_at=107.0
)


def test_choices_merge_into_one_record():
    record = request_record(TRACE)
    assert len(record.pop("choices")) == len(CHOICES)
    assert record == {
        "request_id": "id",
        "model": "tiny",
        "engine": "mlx",
        "front": "completions",
        "outcome": "finished",
        "error": None,
        "cause": None,
        "caller": None,
        "priority": "interactive",
        "cache_miss_reason": None,
        "request_received_timestamp_s": 100,
        "first_token_generated_timestamp_s": 101,
        "request_finished_timestamp_s": 106,
        "response_sent_timestamp_s": 107,
        "prompt_tokens": 400,
        "completion_tokens": 104,
        "cached_tokens": 300,
        "cache_hit_rate": 0.75,
        "spec_decoding_acceptance_rate": None,
        "spec_drafted_tokens": 0,
        "spec_accepted_tokens": 0,
        "finish_reason": "length",
        "queued_s": 0.3,
        "time_to_first_token_s": 1,
        "duration_s": 7,
        "longest_gap_s": 1.5,
        "decode_tokens_per_s": 20,
        "nodes": ["a", "b", "c"],
        "failovers": 1,
    }


def test_each_choice_has_a_record_of_its_own():
    records = request_record(TRACE)["choices"]
    assert [record["index"] for record in records] == [0, 1, 2, 3]
    assert [record["completion_tokens"] for record in records] == [11, 31, 1, 61]
    assert [record["decode_tokens_per_s"] for record in records] == [10, 10, None, 60]
    assert records[1]["cache_hit_rate"] == pytest.approx(0.99)
    assert records[1]["nodes"] == ["b", "a"]


def test_the_acceptance_rate_is_weighted_by_drafted_tokens():
    counts = zip(CHOICES, [(10, 9), (30, 1), (0, 0), (0, 0)], strict=True)
    choices = [dataclasses.replace(c, drafted_tokens=d, accepted_tokens=a) for c, (d, a) in counts]
    record = request_record(dataclasses.replace(TRACE, choices=choices))
    rates = [each["spec_decoding_acceptance_rate"] for each in (record, *record["choices"])]
    assert rates == [0.25, 0.9, 1 / 30, None, None]
    assert (record["spec_drafted_tokens"], record["spec_accepted_tokens"]) == (40, 10)


@given(st.permutations(CHOICES))
def test_the_record_is_the_same_in_any_order(choices):
    assert request_record(dataclasses.replace(TRACE, choices=choices)) == request_record(TRACE)


def test_a_request_has_no_end_while_one_choice_runs():
    choices = [CHOICES[0], ChoiceTrace(1, 0, 100)]
    record = request_record(Trace("id", "chat", "tiny", choices))
    assert record["outcome"] == "running"
    assert record["request_finished_timestamp_s"] is record["finish_reason"] is None
    assert record["choices"][0]["finish_reason"] == "stop"
