"""Runs clients and upsets side by side, and watches what must not grow."""

import collections
import dataclasses
import itertools
import random
import threading
import time
import traceback
from collections.abc import Callable, Mapping, Sequence

import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.soak.traffic import Visit
from tests.support.fleet import Fleet
from tests.support.waiting import wait_until

# After the run's end, for the last answers and the last upset.
PATIENCE_S = 300


@dataclasses.dataclass
class Gauge:
    """It is held to `bound`, or else the least of its last quarter to that of its second."""

    read: Callable[[], float]
    bound: float | None = None
    factor: float = 1
    slack: float = 0
    samples: list[float] = dataclasses.field(default_factory=list)

    @property
    def trend(self) -> tuple[float, float]:
        quarter = len(self.samples) // 4
        early, late = self.samples[quarter : 2 * quarter], self.samples[-quarter:]
        return min(early), min(late)

    @property
    def holds(self) -> bool:
        if self.bound is not None:
            return max(self.samples) <= self.bound
        early, late = self.trend
        return late <= early * self.factor + self.slack

    def __str__(self) -> str:
        return "{:,.1f} to {:,.1f}, at most {:,.1f}".format(*self.trend, max(self.samples))


def process_gauges(name: str, process: psutil.Process) -> dict[str, Gauge]:
    return {
        f"{name}, MB": Gauge(lambda: process.memory_info().rss / 1e6, factor=1.1),
        f"{name}, open files": Gauge(process.num_fds, slack=16),
    }


def metric(fleet: Fleet, name: str, **labels: str) -> float:
    text = httpx.get(f"{fleet.url}/metrics", trust_env=False, timeout=60).text
    samples = (s for family in text_string_to_metric_families(text) for s in family.samples)
    mine = (s for s in samples if s.name == f"mlx_fleet_{name}")
    return sum(sample.value for sample in mine if labels.items() <= sample.labels.items())


def soak(
    fleet: Fleet,
    *,
    clients: Sequence[Visit],
    upsets: Mapping[str, Callable[[], object]],
    settle: Callable[[], object],
    gauges: Mapping[str, Gauge],
    seconds: float,
    calm_s: float,
) -> tuple[collections.Counter[str], list[str]]:
    """How often each thing happened, and what went wrong. `settle` waits for a whole fleet."""
    happened, problems, over = list[str](), list[str](), threading.Event()

    def keep_asking(visit: Visit, seed: int) -> None:
        chance = random.Random(seed)
        while not over.wait(0.05):
            try:
                happened.extend(visit(chance))
            except Exception as error:
                problems.append(f"{time.strftime('%X')} {error!r}"[:1000])

    def keep_upsetting() -> None:
        for name in itertools.cycle(upsets):
            if over.wait(calm_s):
                return
            print(time.strftime("%X"), name, flush=True)
            upsets[name]()
            happened.append(name)
            time.sleep(2)  # for the ingress to notice
            settle()

    def keep_reading() -> None:
        while not over.wait(1):
            for gauge in gauges.values():
                gauge.samples.append(gauge.read())

    def start(work: Callable[..., None], *arguments: object) -> threading.Thread:
        def run() -> None:
            try:
                work(*arguments)
            except Exception:
                problems.append(traceback.format_exc())

        thread = threading.Thread(target=run, name=work.__name__, daemon=True)
        thread.start()
        return thread

    threads = [start(keep_asking, visit, seed) for seed, visit in enumerate(clients)]
    threads += [start(keep_upsetting), start(keep_reading)]
    time.sleep(seconds)
    over.set()
    deadline = time.monotonic() + PATIENCE_S
    for thread in threads:
        thread.join(deadline - time.monotonic())
    problems += [f"{thread.name} hangs" for thread in threads if thread.is_alive()]
    if not problems:
        wait_until(lambda: not fleet.status()["active_requests"] and fleet.is_idle(), 30)
    problems += [f"{name} grew: {gauge}" for name, gauge in gauges.items() if not gauge.holds]
    return collections.Counter(happened), problems
