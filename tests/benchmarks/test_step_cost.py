"""The launches and stalls of a decode step. They are exact, while times are only benchmarked."""

import functools

import mlx.core as mx
import pytest

from benchmarks.step_cost.cases import (
    CASES,
    MAX_REQUEST_STALLS,
    MeasuredEngine,
    MeasuredStock,
    typical,
)
from benchmarks.step_cost.meter import Meter
from benchmarks.step_cost.models import write_model

STEPS = 3


@pytest.fixture(scope="module", params=["dense", "sliding-window", "hybrid", "hybrid-mtp"])
def measured(request, tmp_path_factory):
    """The engine, and the stock generator's launches. The vocabulary is cut down, for speed."""
    folder = tmp_path_factory.mktemp("thin")
    model = write_model(folder, request.param, vocab_size=16_384)
    # They depend on the rows only through the sort that a mixture of experts begins at some size.
    stock = functools.cache(
        lambda rows: typical(MeasuredStock(model).measure((130, 160), rows, STEPS)).launches
    )
    return MeasuredEngine(folder, type(model)), stock


def step_of(engine, name, rows):
    with engine.decoding(CASES[name], rows) as measure:
        return typical(measure(STEPS))


@pytest.mark.parametrize(
    ("name", "rows"),
    [
        *((name, 8) for name in CASES),
        ("mixed, sampled", 32),
        *(pytest.param(n, 32, marks=pytest.mark.long) for n in CASES if n != "mixed, sampled"),
    ],
)
def test_a_step_is_within_its_bounds(measured, name, rows):
    (engine, stock), (launches, _, stalls) = measured, CASES[name].bounds
    own = step_of(engine, name, rows)
    assert own.launches <= launches * stock(rows)
    assert own.stalls == stalls


def test_one_row_takes_fewer_launches_than_on_the_stock_generator(measured):
    engine, stock = measured
    assert step_of(engine, "long, greedy", 1).launches < stock(1)


def test_a_requests_start_and_end_stall_only_a_few_times(measured):
    assert 0 < measured[0].stalls_of_a_request(8) <= MAX_REQUEST_STALLS


def test_the_meter_counts_launches_and_the_reads_that_need_the_newest_work():
    class Model:
        def __call__(self, inputs):
            return mx.concatenate([inputs + 1, inputs[:, :1]], axis=1)

    tokens = mx.array([[1, 2]])
    with (meter := Meter()).installed(Model):
        mx.async_eval(first := Model()(tokens))
        mx.async_eval(Model()(tokens))
        first.tolist()
        Model()(tokens).tolist()
    assert [(own.launches, own.stalls) for own in meter.passes[1:]] == [(3, 0), (3, 0), (3, 1)]
