"""Sampling and penalties, against NumPy formulas."""

import hashlib
import random
import struct
from unittest import mock

import mlx.core as mx
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from servicer.engine.model_runner import sampling
from servicer.engine.model_runner.penalties import Penalties
from servicer.engine.model_runner.sampling import Draw
from servicer.protocol.sampling import SamplingParams
from tests.support.engines import token_request

LOGITS = np.random.default_rng(0).normal(0, 2, 40).astype(np.float32)


def softmax(values):
    weights = np.exp(values - values.max())
    return weights / weights.sum()


def expected_distribution(settings):
    probabilities = softmax(LOGITS.astype(np.float64) / settings.temperature)
    probabilities[probabilities < settings.min_p * probabilities.max()] = 0
    order = np.argsort(-probabilities)
    if settings.top_k > 0:
        probabilities[order[settings.top_k :]] = 0
    probabilities /= probabilities.sum()
    if settings.top_p < 1:
        needed = np.searchsorted(np.cumsum(probabilities[order]), settings.top_p) + 1
        probabilities[order[needed:]] = 0
    return probabilities / probabilities.sum()


SETTINGS = st.builds(
    SamplingParams,
    temperature=st.sampled_from([1e-4, 0.3, 1.0, 2.0]),
    top_p=st.sampled_from([0.0, 0.2, 0.9, 1.0]),
    top_k=st.sampled_from([-1, 0, 2, 7, 40, 10**9]),
    min_p=st.sampled_from([0.0, 0.05, 1.0]),
)


def tokens_of(logits, draws):
    return [sample.token for sample in sampling.sample(mx.array(logits), draws).read()]


@given(st.lists(SETTINGS, min_size=1, max_size=4), st.sampled_from([1, 128]))
def test_each_rows_truncation_matches_the_formula(batch, block):
    with mock.patch.object(sampling, "BLOCK", block):
        scaled, floors = sampling.truncate(mx.array(np.tile(LOGITS, (len(batch), 1))), batch)
    for row, settings in zip(
        np.array(mx.where(scaled >= floors, scaled, -mx.inf)), batch, strict=True
    ):
        assert softmax(row) == pytest.approx(expected_distribution(settings), abs=1e-3)


def test_draws_across_positions_follow_the_distribution():
    settings = SamplingParams(temperature=1.5, top_k=5, seed=3)
    draws = tokens_of(np.tile(LOGITS, (3000, 1)), [Draw(settings, n) for n in range(3000)])
    frequencies = np.bincount(draws, minlength=len(LOGITS)) / len(draws)
    assert frequencies == pytest.approx(expected_distribution(settings), abs=0.03)


def test_a_vanishing_temperature_is_greedy_beside_a_row_that_samples():
    draws = [Draw(SamplingParams(1e-40, top_k=3), 0), Draw(SamplingParams(), 0)]
    assert tokens_of(np.tile(LOGITS, (2, 1)), draws)[0] == LOGITS.argmax()


@pytest.mark.parametrize("dtype", [mx.float32, mx.bfloat16])
def test_a_rows_token_is_the_same_alone_and_in_a_batch_and_is_that_of_its_seed(dtype):
    chance = np.random.default_rng(1)
    logits = mx.array(chance.normal(0, 2, (12, 49_152))).astype(dtype)
    kinds = [{}, {"top_p": 0.9}, {"top_k": 20, "top_p": 0.8}, {"min_p": 0.01}, {"temperature": 0}]
    draws = [Draw(SamplingParams(**kinds[n % 5], seed=2**63 + n), n) for n in range(12)]
    together = tokens_of(logits, draws)
    assert together == [tokens_of(logits[n : n + 1], [draws[n]])[0] for n in range(12)]
    digest = hashlib.blake2b(struct.pack("<QQ", 2**63, 0), digest_size=8).digest()
    noise = mx.random.gumbel((1, 49_152), key=mx.random.key(int.from_bytes(digest)))
    assert together[0] == mx.argmax(logits[0] + noise).item()


def test_penalties_see_the_whole_history_and_two_of_them_skip_the_prompt():
    settings = SamplingParams(
        repetition_penalty=1.5,
        frequency_penalty=0.4,
        presence_penalty=-0.3,
        logit_bias={1: -5, 9: 3},
    )
    prompt, output = [0, 1, 2, *[3] * 30], [4, 4, 2, *[5] * 30]
    request = token_request(prompt, 99, settings, min_tokens=50, stop_token_ids=frozenset({2, 8}))
    penalties = Penalties(request, output)
    list(penalties.adjustments_after(33, [6, 4]))
    penalties.advance(4)

    expected = LOGITS.copy()
    expected[[1, 9]] += [-5, 3]
    for token in {*prompt, *output}:
        expected[token] *= 1 / 1.5 if expected[token] > 0 else 1.5
    for token in set(output):
        expected[token] -= 0.4 * [*output, 4].count(token) - 0.3
    draws = [
        Draw(settings, 0),
        *(Draw(settings, n, None, penalties.adjustments(n)) for n in (49, 50)),
    ]
    plain, early, late = np.array(sampling.process(mx.array(np.tile(LOGITS, (3, 1))), draws))
    assert (plain == LOGITS).all()
    assert late == pytest.approx(expected, abs=1e-3)
    expected[[2, 8]] = -np.inf
    assert early == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("known_tokens", [16, 48])
def test_a_grammar_may_know_fewer_or_more_tokens_than_the_model(known_tokens):
    allowed = np.packbits(np.arange(known_tokens) % 3 == 0, bitorder="little")
    draws = [Draw(SamplingParams(), 0, allowed=allowed), Draw(SamplingParams(), 0)]
    bound, free = np.array(sampling.process(mx.array(np.tile(LOGITS, (2, 1))), draws))
    assert np.flatnonzero(np.isfinite(bound)).tolist() == list(range(0, min(known_tokens, 40), 3))
    assert (free == LOGITS).all()


@pytest.mark.parametrize("vocab_size", [40, 49_152, 50_257])
def test_each_row_gets_its_own_number_of_top_logprobs(vocab_size):
    logits = np.random.default_rng(2).normal(0, 2, (4, vocab_size)).astype(np.float32)
    draws = [Draw(SamplingParams(seed=1), 0, count) for count in (20, None, 0, 3)]
    samples = sampling.sample(mx.array(logits), draws).read()
    for row, draw, sample in zip(logits, draws, samples, strict=True):
        logprobs = np.log(softmax(row.astype(np.float64)))
        assert len(sample.logprobs) == (draw.logprobs is not None)
        for entry in sample.logprobs:
            best = np.argsort(-row)[: draw.logprobs]
            assert entry.logprob == pytest.approx(logprobs[sample.token], abs=1e-4)
            assert [token for token, _ in entry.top] == best.tolist()
            assert [value for _, value in entry.top] == pytest.approx(logprobs[best], abs=1e-4)


def test_noise_of_the_size_of_rounding_changes_no_draw_from_a_real_vocabulary():
    chance = np.random.default_rng(0)
    logits = chance.normal(0, 2, (1, 49_152)).astype(np.float32)
    rounded = logits + chance.normal(0, 1e-4, logits.shape).astype(np.float32)
    draws = [Draw(SamplingParams(seed=7), n) for n in range(300)]
    first, second = (tokens_of(np.tile(row, (300, 1)), draws) for row in (logits, rounded))
    assert first == second


def test_the_penalties_along_a_draft_are_those_of_the_same_tokens_as_output():
    settings = SamplingParams(repetition_penalty=1.5, frequency_penalty=0.4, logit_bias={9: 3})
    request = token_request([1, 2], 999, settings, min_tokens=5, stop_token_ids=frozenset({2, 8}))
    drafting, plain, chance = Penalties(request, []), Penalties(request, []), random.Random(0)
    for start in range(0, 900, 30):
        draft = chance.choices(range(20 + start), k=30)
        for number, own in enumerate(list(drafting.adjustments_after(start, draft))):
            plain.advance(draft[number])
            expected = plain.adjustments(start + number + 1)
            assert all(map(np.array_equal, own, expected))
        for token in draft:
            drafting.advance(token)
