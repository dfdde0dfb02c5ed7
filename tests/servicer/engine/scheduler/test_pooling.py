"""The pooling scheduler, without MLX. An input's vector is its first token."""

import random

import numpy as np
import pytest

from servicer.engine.scheduler.pooling import PADDING_SHARE, PoolingScheduler, PoolingSequence
from servicer.protocol.backend import PoolingInputs, PoolingRequest
from servicer.protocol.errors import MigrationError

BUDGET = 512


@pytest.fixture
def scheduler():
    scheduler = PoolingScheduler(tokens_per_s=1e9, pass_s=1, node="here")
    scheduler.max_pass_tokens = BUDGET
    return scheduler


def add(scheduler, lengths, tenant="", request_id="r", priority="interactive"):
    inputs, sent = PoolingInputs(tuple(lengths), tuple(lengths)), []
    prompt = tuple(np.repeat(np.arange(len(lengths)), lengths))
    request = PoolingRequest(request_id, "m", prompt, inputs, tenant, priority=priority)
    sequence = PoolingSequence(request, sent.append)
    sequence.sent = sent
    scheduler.add(sequence)
    return sequence


def step(scheduler, seconds=0):
    if inputs := scheduler.schedule():
        scheduler.update(inputs, np.array([item.tokens[:1] for item in inputs]), seconds)
    return inputs


@pytest.mark.parametrize("seed", range(10))
def test_every_input_is_run_once_within_the_budget_and_with_little_padding(scheduler, seed):
    chance, sequences, count = random.Random(seed), [], 0
    while len(sequences) < 20 or scheduler.has_work:
        if len(sequences) < 20:
            lengths = [int(600 ** chance.random()) for _ in range(chance.randint(1, 30))]
            sequences.append(add(scheduler, lengths, chance.choice("ab"), chance.choice("xyz")))
        lengths = [len(item.tokens) for item in step(scheduler)]
        count += len(lengths)
        assert len(lengths) == 1 or len(lengths) * max(lengths) <= BUDGET
        assert len(lengths) * max(lengths) - sum(lengths) <= PADDING_SHARE * BUDGET
    assert count == sum(len(sequence.request.inputs.lengths) for sequence in sequences)
    for sequence in sequences:
        admitted, done = sequence.sent
        assert admitted.admission.node == "here"
        assert done.vectors[:, 0].tolist() == list(range(len(sequence.request.inputs.lengths)))


def test_inputs_of_like_length_share_a_pass_across_requests(scheduler):
    for name, lengths in {"a": [100, 10], "b": [9], "c": [98]}.items():
        add(scheduler, lengths, name, name)
    assert [[len(item.tokens) for item in step(scheduler)] for _ in range(3)] == [
        [100, 98],
        [10, 9],
        [],
    ]


def test_the_size_of_a_pass_follows_the_speed_of_full_passes_and_ignores_small_ones():
    scheduler = PoolingScheduler(tokens_per_s=200, pass_s=1, node="here")
    scheduler.max_pass_tokens = BUDGET
    add(scheduler, [10])
    step(scheduler, seconds=60)
    add(scheduler, [10] * 100)
    assert len(step(scheduler, seconds=0.5)) == 20
    assert scheduler.load().prefill_tokens_per_s == 300
    assert len(step(scheduler)) == 30


@pytest.mark.parametrize("tenant", ["bulk", "other"])
def test_a_query_waits_for_no_bulk_and_a_run_of_queries_starves_none(scheduler, tenant):
    bulk = [add(scheduler, [256] * 8, "bulk") for _ in range(4)]
    step(scheduler)
    query = add(scheduler, [5], tenant, "query")
    assert [item.sequence for item in step(scheduler)] == [query]
    for number in range(40):
        add(scheduler, [300 + 40 * (number % 5)], tenant, str(number))
        step(scheduler)
    assert bulk[0].is_finished


def test_a_batch_that_is_cancelled_or_must_migrate_gets_no_more_passes(scheduler):
    cancelled, migrating = add(scheduler, [400] * 3), add(scheduler, [400] * 3)
    step(scheduler)
    cancelled.is_finished = migrating.must_migrate = True
    assert (step(scheduler), scheduler.has_work) == ([], False)
    assert isinstance(migrating.sent[-1], MigrationError)


def test_background_inputs_share_no_pass_with_interactive_ones_and_are_not_starved():
    now = [0.0]
    scheduler = PoolingScheduler(tokens_per_s=1e9, pass_s=1, node="here", clock=lambda: now[0])
    scheduler.max_pass_tokens = BUDGET
    bulk, passes = add(scheduler, [10] * 200, "bulk", "bulk", "background"), []
    while not bulk.is_finished:
        add(scheduler, [10], "person", str(len(passes)))
        passes.append({item.sequence.request.priority for item in step(scheduler)})
        now[0] += 0.1
        assert len(passes) < 200
    assert passes[:20] == [{"interactive"}] * 20
    assert passes.count({"background"}) == 4
    assert max(map(len, passes)) == 1
