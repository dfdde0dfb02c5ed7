"""The soak's checks can fail."""

import random
import time
from types import SimpleNamespace

import pytest

from benchmarks.soak.books import ExpectedUsage, Outages
from benchmarks.soak.gauges import Gauge
from benchmarks.soak.traffic import StreamCutError, Traffic


def test_a_gauge_fails_on_growth_or_on_one_sample_above_its_bound():
    def holds(samples, **rule):
        return Gauge(float, samples=samples, **rule).holds

    assert holds([1, 10, 99, 11], factor=1.1) and not holds([1, 10, 10, 12], factor=1.1)
    assert holds([1, 2, 3, 6], bound=6) and not holds([7, 2, 2, 2], bound=6)


def test_usage_must_match_the_replies_but_for_what_a_cut_stream_may_add():
    usage = ExpectedUsage()
    usage.add("ann", "tiny", (10, 5), was_cut=False)
    usage.add("ann", "tiny", (20, 7), was_cut=True)

    def agrees(requests, prompt, completion, model="tiny"):
        counts = {"requests": requests, "prompt_tokens": prompt, "completion_tokens": completion}
        return not usage.differences([{"caller": "ann", "model": model, **counts}])

    assert agrees(1, 10, 5) and agrees(2, 30, 12)
    assert not (agrees(1, 10, 4) or agrees(3, 30, 12) or agrees(1, 10, 5, "another"))


def test_a_failure_is_excused_only_if_its_own_endpoint_became_a_victim():
    outages = Outages()
    traffic = Traffic([SimpleNamespace(name="own")], {}, outages)

    def fail_after_an_outage_of(mac):
        with traffic._endpoint(random.Random(), "tiny"):
            with outages.of(mac):
                time.sleep(0.001)
            raise ConnectionError

    with pytest.raises(StreamCutError):
        fail_after_an_outage_of("own")
    with pytest.raises(ConnectionError):
        fail_after_an_outage_of("another")
