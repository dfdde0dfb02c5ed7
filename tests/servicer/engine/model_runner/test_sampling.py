"""Sampling and penalties, against NumPy formulas."""

import mlx.core as mx
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from servicer.engine.model_runner import sampling
from servicer.protocol.sampling import SamplingParams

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


@given(
    st.builds(
        SamplingParams,
        temperature=st.sampled_from([1e-4, 0.3, 1.0, 2.0]),
        top_p=st.sampled_from([0.0, 0.2, 0.9, 1.0]),
        top_k=st.sampled_from([-1, 0, 2, 7, 40, 10**9]),
        min_p=st.sampled_from([0.0, 0.05, 1.0]),
    )
)
def test_truncation_matches_the_formula(settings):
    actual = softmax(np.array(sampling.truncate(mx.array(LOGITS)[None], settings))[0])
    assert actual == pytest.approx(expected_distribution(settings), abs=1e-3)


def test_draws_across_positions_follow_the_distribution():
    settings = SamplingParams(temperature=1.5, top_k=5, seed=3)
    draws = [int(sampling.sample(mx.array(LOGITS)[None], settings, n)[0]) for n in range(3000)]
    frequencies = np.bincount(draws, minlength=len(LOGITS)) / len(draws)
    assert frequencies == pytest.approx(expected_distribution(settings), abs=0.03)


def test_a_vanishing_temperature_is_greedy():
    assert (
        sampling.sample(mx.array(LOGITS)[None], SamplingParams(1e-40), 0).item() == LOGITS.argmax()
    )


def test_penalties_see_the_whole_history_and_two_of_them_skip_the_prompt():
    settings = SamplingParams(
        repetition_penalty=1.5,
        frequency_penalty=0.4,
        presence_penalty=-0.3,
        logit_bias={1: -5, 9: 3},
    )
    prompt, output = [0, 1, 2, *[3] * 30], [4, 4, 2, *[5] * 30]
    penalties = sampling.Penalties(settings, prompt, output)
    penalties.apply(mx.array(LOGITS)[None])
    penalties.advance(mx.array([4]))

    expected = LOGITS.copy()
    expected[[1, 9]] += [-5, 3]
    for token in {*prompt, *output}:
        expected[token] *= 1 / 1.5 if expected[token] > 0 else 1.5
    for token in set(output):
        expected[token] -= 0.4 * [*output, 4].count(token) - 0.3
    assert np.array(penalties.apply(mx.array(LOGITS)[None]))[0] == pytest.approx(expected, abs=1e-3)


def test_noise_of_the_size_of_rounding_changes_no_draw_from_a_real_vocabulary():
    chance = np.random.default_rng(0)
    logits = chance.normal(0, 2, (1, 49_152)).astype(np.float32)
    rounded = logits + chance.normal(0, 1e-4, logits.shape).astype(np.float32)
    draws = [
        [sampling.sample(mx.array(row), SamplingParams(seed=7), n).item() for n in range(300)]
        for row in (logits, rounded)
    ]
    assert draws[0] == draws[1]
