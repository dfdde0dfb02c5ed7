"""An encoder's passes, without MLX. An input's vector is its first token."""

import random

import numpy as np
import pytest

from servicer.engine.scheduler.pooling import PADDING_SHARE, PoolingScheduler
from servicer.engine.scheduler.sequence import Sequence
from servicer.protocol.backend import GenerateRequest, PoolingInputs
from servicer.protocol.errors import MigrationError

BUDGET = 512


@pytest.fixture
def batcher():
    batcher = PoolingScheduler(tokens_per_s=1e9, pass_s=1, node="here")
    batcher.most_tokens = BUDGET
    return batcher


def add(batcher, lengths, tenant="", request_id="r"):
    inputs, sent = PoolingInputs(tuple(lengths), tuple(lengths)), []
    request = GenerateRequest(request_id, "m", (), 0, tenant=tenant, inputs=inputs)
    sequence = Sequence(request, np.repeat(np.arange(len(lengths)), lengths), [], sent.append)
    sequence.sent = sent
    batcher.add(sequence)
    return sequence


def step(batcher, seconds=0):
    if inputs := batcher.schedule():
        batcher.update(inputs, np.array([own.tokens[:1] for own in inputs]), seconds)
    return inputs


@pytest.mark.parametrize("seed", range(10))
def test_every_input_is_run_once_within_the_budget_and_with_little_padding(batcher, seed):
    chance, sequences, count = random.Random(seed), [], 0
    while len(sequences) < 20 or batcher.has_work:
        if len(sequences) < 20:
            lengths = [int(600 ** chance.random()) for _ in range(chance.randint(1, 30))]
            sequences.append(add(batcher, lengths, chance.choice("ab"), chance.choice("xyz")))
        lengths = [len(own.tokens) for own in step(batcher)]
        count += len(lengths)
        assert len(lengths) == 1 or len(lengths) * max(lengths) <= BUDGET
        assert len(lengths) * max(lengths) - sum(lengths) <= PADDING_SHARE * BUDGET
    assert count == sum(len(sequence.request.inputs.lengths) for sequence in sequences)
    for sequence in sequences:
        admitted, done = sequence.sent
        assert admitted.admission.node == "here"
        assert done.vectors[:, 0].tolist() == list(range(len(sequence.request.inputs.lengths)))


def test_inputs_of_like_length_share_a_pass_across_requests(batcher):
    for name, lengths in {"a": [100, 10], "b": [9], "c": [98]}.items():
        add(batcher, lengths, name, name)
    assert [[len(own.tokens) for own in step(batcher)] for _ in range(3)] == [
        [100, 98],
        [10, 9],
        [],
    ]


def test_the_size_of_a_pass_follows_the_speed_of_full_passes_and_ignores_small_ones():
    batcher = PoolingScheduler(tokens_per_s=200, pass_s=1, node="here")
    batcher.most_tokens = BUDGET
    add(batcher, [10])
    step(batcher, seconds=60)
    add(batcher, [10] * 100)
    assert len(step(batcher, seconds=0.5)) == 20
    assert batcher.load().prefill_tokens_per_s == 300
    assert len(step(batcher)) == 30


@pytest.mark.parametrize("caller", ["bulk", "other"])
def test_a_query_waits_for_no_bulk_and_a_run_of_queries_starves_none(batcher, caller):
    bulk = [add(batcher, [256] * 8, "bulk") for _ in range(4)]
    step(batcher)
    query = add(batcher, [5], caller, "query")
    assert [own.sequence for own in step(batcher)] == [query]
    for number in range(40):
        add(batcher, [300 + 40 * (number % 5)], caller, str(number))
        step(batcher)
    assert bulk[0].over


def test_a_batch_that_is_cancelled_or_must_leave_gets_no_more_passes(batcher):
    cancelled, leaving = add(batcher, [400] * 3), add(batcher, [400] * 3)
    step(batcher)
    cancelled.over = leaving.leaving = True
    assert (step(batcher), batcher.has_work) == ([], False)
    assert isinstance(leaving.sent[-1], MigrationError)
