"""SmolLM2 on one node and on two, with one BLAS thread a process, and what a hop costs.

Run it with `python -m benchmarks.shards`.
"""

import argparse
import random
import socket
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import ray

from benchmarks.peers.rounds import rotated
from deployments.ray.application import build_application
from deployments.ray.nodes import head_node_id, live_nodes
from deployments.spec import ReplicaSpec
from deployments.worker.pipeline_group import PipelineGroup
from deployments.worker.pipeline_rank import THREADS, PipelineRank
from deployments.worker.replica import Worker
from servicer.config import CPU_MODEL, ModelConfig, parse_config
from servicer.models.source import fetch
from tests.support.fleet import Fleet, running_fleet
from tests.support.streams import GREEDY, Stream
from tests.support.waiting import wait_until

MODELS = ("whole", "split", "delayed")
DELAY_S = 0.002
PROMPT_TOKENS, DECODED_TOKENS = 2000, 64
# The hidden state of a 70B model, for one token and for a chunk of 512.
MESSAGE_BYTES = {16 << 10: 200, 8 << 20: 10}


class DistantRank(PipelineRank):
    """Each message is late, in both directions. The threads that wait do not compute."""

    def deliver(self, number: int, message: object) -> None:
        time.sleep(DELAY_S)
        super().deliver(number, message)

    def take(self) -> object:
        time.sleep(DELAY_S)  # the call's own way there
        message = super().take()
        time.sleep(DELAY_S)
        return message


class DelayingWorker(Worker):
    def _make_group(self, spec: ReplicaSpec) -> PipelineGroup:
        return PipelineGroup(spec, DistantRank if spec.model == "delayed" else PipelineRank)


def build_app(args: Mapping[str, Any]) -> Any:
    return build_application(parse_config(args), DelayingWorker)


def decode_s(fleet: Fleet, model: str, seed: int) -> float:
    options = {**GREEDY, "max_tokens": DECODED_TOKENS + 1}
    stream = Stream("grpc", model, prompt(16, seed), options).run(fleet)
    return stream.arrivals[-1] - stream.arrivals[0]


def prefill_s(fleet: Fleet, model: str, seed: int) -> float:
    started, options = time.monotonic(), {**GREEDY, "max_tokens": 1}
    return (
        Stream("grpc", model, prompt(PROMPT_TOKENS, seed), options).run(fleet).arrivals[0] - started
    )


def prompt(length: int, seed: int) -> tuple[int, ...]:
    return tuple(random.Random(f"{length} {seed}").choices(range(100, 40_000), k=length))


def compare(fleet: Fleet, measure: Callable[[Fleet, str, int], float], rounds: int) -> None:
    seconds: dict[str, list[float]] = {model: [] for model in MODELS}
    for number in range(rounds):
        for model in rotated(list(MODELS), number):
            seconds[model].append(measure(fleet, model, number))
    for model, own in seconds.items():
        median, whole = statistics.median(own), statistics.median(seconds["whole"])
        spread = f"{median:.1f} s ({min(own):.1f} to {max(own):.1f})"
        print(f"{measure.__name__}, {model}: {spread}, speed {whole / median:.2f}", flush=True)


class Echo(PipelineRank):
    """A last rank that computes nothing."""

    def over_ray(self, count: int) -> None:
        for _ in range(count):
            self.send(self.receive())

    def over_a_socket(self, address: tuple[str, int], size: int, count: int) -> None:
        with socket.create_connection(address) as connection:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            for _ in range(count):
                connection.sendall(connection.recv(size, socket.MSG_WAITALL))


def compare_transports() -> None:
    (other,) = (node.id for node in live_nodes() if node.id != head_node_id())
    options = {"label_selector": {"ray.io/node-id": other}, "max_concurrency": THREADS}
    echo, sent = ray.remote(Echo).options(num_cpus=0, **options).remote(), 0
    for size, count in MESSAGE_BYTES.items():
        message, over_ray, plain = np.zeros(size, np.uint8), [], []
        echo.over_ray.remote(count)
        for number in range(sent, sent := sent + count):
            if number % 10 == 0:  # or it ends
                echo.heartbeat.remote()
            started = time.monotonic()
            echo.deliver.remote(number, message)
            ray.get(echo.take.remote())
            over_ray.append(time.monotonic() - started)
        with socket.create_server(("127.0.0.1", 0)) as server:
            echo.over_a_socket.remote(server.getsockname(), size, count)
            with server.accept()[0] as connection:
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                for _ in range(count):
                    started = time.monotonic()
                    connection.sendall(message)
                    connection.recv(size, socket.MSG_WAITALL)
                    plain.append(time.monotonic() - started)
        medians = (1000 * statistics.median(seconds) for seconds in (over_ray, plain))
        print("{:,} bytes there and back: Ray {:.2f} ms, a socket {:.2f} ms".format(size, *medians))
    ray.kill(echo)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.shards", description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="default: 3")
    rounds = parser.parse_args().rounds
    common = {"model": str(fetch(ModelConfig(model=CPU_MODEL), weights=True)), "speculation": False}
    models = [
        {**common, "name": "whole", "nodes": ["head"]},
        {**common, "name": "split", "shards": 2},
        {**common, "name": "delayed", "shards": 2},
    ]
    with running_fleet() as fleet:
        fleet.add_node("head", memory_gib=17)
        fleet.add_node("other", memory_gib=16)
        fleet.deploy({"models": models}, import_path="benchmarks.shards:build_app")
        wait_until(lambda: all(map(fleet.serving, MODELS)), 300)
        (worker,) = fleet.workers("split").values()
        print("layers:", [len(shard["layers"]) for shard in worker["shards"]])
        compare(fleet, decode_s, rounds)
        compare(fleet, prefill_s, rounds)
        compare_transports()


if __name__ == "__main__":
    main()
