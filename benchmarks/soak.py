"""Mixed requests over every front while workers and nodes are killed and frozen.

Run it with `python -m benchmarks.soak [--minutes 20]`. It exits with 1 if anything went wrong.
"""

import argparse
import collections
import contextlib
import itertools
import random
import signal
import statistics
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import grpc
import httpx

import mlx_fleet
from tests.support.fleet import Fleet, frozen, running_fleet, send_signal
from tests.support.streams import GREEDY, SCHEMA, SEEDED, Stream
from tests.support.tiny_models import write_tiny_model
from tests.support.waiting import wait_until

MODEL = "tiny"
CLIENTS = 6
NODE_MEMORY_GIB = 20
FREEZE_S = 8
FAULTS = ("freeze node", "kill replica", "kill node", "freeze replica")
SEEDED_FRONTS = ("grpc", "http", "chat", "handle")
# Between the second and the last quarter of the run.
ALLOWED_MEMORY_GROWTH = 1.1
ALLOWED_FILE_GROWTH = 16


@dataclass
class Result:
    counts: collections.Counter[str] = field(default_factory=collections.Counter)
    problems: list[str] = field(default_factory=list)
    # For each process that lives through the run: its resident bytes and open files over time.
    samples: dict[str, list[tuple[int, int]]] = field(default_factory=dict)

    def trends(self) -> Iterator[tuple[str, float, float, float, float]]:
        """A name, then the median memory early and late, then the open files early and late."""
        for name, samples in self.samples.items():
            quarter = len(samples) // 4
            early, late = samples[quarter : 2 * quarter], samples[-quarter:]
            medians = (
                statistics.median(s[i] for s in part) for i in (0, 1) for part in (early, late)
            )
            yield name, *medians


def make_cases(chance: random.Random) -> list[Stream]:
    kinds = [(front, {"temperature": 0}) for front in ("messages", "responses")]
    kinds += itertools.product(SEEDED_FRONTS, (GREEDY, SEEDED))
    kinds += itertools.product(SEEDED_FRONTS[1:], [SCHEMA])
    shared = tuple(range(3, 43))
    return [
        Stream(
            front,
            MODEL,
            shared[: chance.choice((0, 40))] + tuple(chance.sample(range(3, 500), length)),
            {**options, "max_tokens": chance.choice((16, 24, 48, 96))},
        )
        for front, options in kinds
        for length in (2, 20, 60)
    ]


def send_one(fleet: Fleet, case: Stream, chance: random.Random) -> str:
    stream, roll = case.again(), chance.random()
    if roll < 0.1:
        stream.options = {**case.options, "temperature": -1}
        try:
            stream.run(fleet)
        except (httpx.HTTPStatusError, grpc.RpcError, mlx_fleet.InvalidRequestError) as error:
            assert not isinstance(error, httpx.HTTPStatusError) or error.response.status_code == 400
            assert not isinstance(error, grpc.RpcError) or error.code().name == "INVALID_ARGUMENT"
            return "refused"
        raise AssertionError("a bad request was accepted")
    if roll < 0.2:
        stream.run(fleet, leave_after=1)
        assert stream.output == case.output[: len(stream.output)]
        return "abandoned"
    assert stream.run(fleet).result == case.result, f"{stream.result} != {case.result}"
    return "exact"


def inject(fleet: Fleet, fault: str, node: str) -> None:
    replica = fleet.process(node, f"worker-{MODEL}")
    if fault == "kill replica":
        send_signal([replica], signal.SIGKILL)
    elif fault == "kill node":
        fleet.kill_node(node)
        fleet.add_node(node, memory_gib=NODE_MEMORY_GIB)
    else:
        with frozen(fleet.processes(node) if fault == "freeze node" else [replica]):
            time.sleep(FREEZE_S)


def soak(fleet: Fleet, *, seconds: float, victims: Sequence[str], calm_s: float) -> Result:
    """Each answer must equal the one that the same request got before the faults began."""
    nodes, result, over = fleet.serving(MODEL), Result(), threading.Event()
    with ThreadPoolExecutor(CLIENTS) as pool:
        cases = list(pool.map(lambda case: case.run(fleet), make_cases(random.Random(0))))
    titles = ["ProxyActor", "ingress", *([f"worker-{MODEL}"] if "head" in nodes else [])]
    watched = {title: fleet.process("head", title) for title in titles}

    def client(seed: int) -> collections.Counter[str]:
        chance, counts = random.Random(seed), collections.Counter[str]()
        while not over.is_set():
            case = chance.choice(cases)
            try:
                counts[send_one(fleet, case, chance)] += 1
            except Exception as error:
                result.problems.append(f"{case.front}: {error!r}"[:1000])
        return counts

    def sample() -> None:
        while not over.wait(1):
            for title, process in watched.items():
                now = process.memory_info().rss, process.num_fds()
                result.samples.setdefault(title, []).append(now)

    def break_things() -> None:
        chance = random.Random(0)
        for fault in itertools.cycle(FAULTS):
            if over.wait(calm_s):
                return
            inject(fleet, fault, chance.choice(victims))
            result.counts[fault] += 1
            time.sleep(2)  # for the ingress to notice
            fleet.wait_for(MODEL, nodes)

    failovers = count_failovers(fleet)
    with ThreadPoolExecutor(CLIENTS + 2) as pool:
        clients = [pool.submit(client, seed) for seed in range(CLIENTS)]
        others = [pool.submit(sample), pool.submit(break_things)]
        with contextlib.ExitStack() as stack:
            stack.callback(over.set)
            time.sleep(seconds)
        for other in others:
            other.result()
        result.counts += sum((finished.result() for finished in clients), collections.Counter())
    wait_until(lambda: not fleet.status()["active_requests"] and fleet.is_idle(MODEL), 30)
    result.counts["failovers"] = count_failovers(fleet) - failovers
    for name, early, late, early_files, late_files in result.trends():
        if late > early * ALLOWED_MEMORY_GROWTH or late_files > early_files + ALLOWED_FILE_GROWTH:
            result.problems.append(f"{name} grew: {early, early_files} to {late, late_files}")
    return result


def count_failovers(fleet: Fleet) -> int:
    lines = httpx.get(f"{fleet.url}/metrics", trust_env=False).text.splitlines()
    samples = [line for line in lines if line.startswith("mlx_fleet_failovers_total")]
    return int(sum(float(line.rpartition(" ")[2]) for line in samples))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=20)
    minutes = parser.parse_args().minutes
    nodes = ("head", "left", "right")
    with tempfile.TemporaryDirectory() as folder, running_fleet() as fleet:
        for node in nodes:
            fleet.add_node(node, memory_gib=NODE_MEMORY_GIB)
        model = {"model": str(write_tiny_model(Path(folder))), "name": MODEL, "min_replicas": "all"}
        # A small cache keeps eviction busy.
        fleet.deploy({"models": [{**model, "prefix_cache_size": "1MB"}]})
        fleet.wait_for(MODEL, nodes)
        result = soak(fleet, seconds=60 * minutes, victims=nodes[1:], calm_s=15)
    print(dict(result.counts))
    for name, early, late, early_files, late_files in result.trends():
        print(
            f"{name}: {early / 1e6:.0f} to {late / 1e6:.0f} MB, "
            f"{early_files:.0f} to {late_files:.0f} open files"
        )
    print(*result.problems[:20], f"{len(result.problems)} problems", sep="\n")
    sys.exit(bool(result.problems))


if __name__ == "__main__":
    main()
