"""On three nodes: what each fault costs, and how often a later turn hits its cache.

Run it with `python -m benchmarks.cluster`.
"""

import contextlib
import random
import signal
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import psutil
from ray import serve

from deployments.ray.settings import REPLICA_ENVIRONMENT, UNLIMITED
from deployments.ray.state_store import StateStore
from deployments.worker.api import Heartbeat
from deployments.worker.replica import Worker
from servicer.protocol.backend import GenerateRequest
from servicer.protocol.sampling import SamplingParams
from tests.support.fleet import Fleet, frozen, running_fleet, send_signal
from tests.support.streams import every_kind_of_stream
from tests.support.tiny_models import write_tiny_model
from tests.support.waiting import wait_until

NODES = ("head", "left", "right")
ROUNDS = 3
CONVERSATIONS, AT_ONCE, TURNS, REPLY_TOKENS = 48, 6, 5, 16

# From a prompt to the reply's tokens and the number of cached prompt tokens.
Ask = Callable[[list[int]], tuple[list[int], int]]


def longest_pause_s(fleet: Fleet, fault: str) -> float:
    """Among the streams that had to move. It includes their new prefill."""
    fleet.wait_for("tiny", NODES)
    replica = fleet.process("right", "worker-tiny")
    streams = every_kind_of_stream("tiny", 600)
    fleet.client.flush_cache()
    with ThreadPoolExecutor(len(streams)) as pool, contextlib.ExitStack() as stack:
        runs = [pool.submit(stream.run, fleet) for stream in streams]
        wait_until(lambda: all(len(stream.arrivals) > 2 for stream in streams))
        if fault == "kill replica":
            send_signal([replica], signal.SIGKILL)
        elif fault == "kill node":
            fleet.kill_node("right")
            stack.callback(fleet.add_node, "right", memory_gib=4)
        else:
            stack.enter_context(frozen(fleet.processes("right")))
        finished = [run.result() for run in runs]
    moved = [s for s in finished if fleet.client.request_stats(s.request_id)["failovers"]]
    assert moved, f"{fault}: no stream was routed to that node"
    return max(stream.longest_pause_s for stream in moved)


def outage_s(fleet: Fleet, process: str) -> float:
    """From the kill of that process on the head to the first answer over HTTP."""
    fleet.wait_for("tiny", NODES)
    body = {"prompt": [5], "max_tokens": 1}

    def serves() -> bool:
        with contextlib.suppress(httpx.TransportError):
            return client.post("/v1/completions", json=body).is_success
        return False

    with httpx.Client(base_url=fleet.url, trust_env=False, timeout=120) as client:
        send_signal([victim := fleet.process("head", process)], signal.SIGKILL)
        killed = time.monotonic()
        wait_until(lambda: not victim.is_running() or victim.status() == psutil.STATUS_ZOMBIE)
        while not serves():
            assert time.monotonic() < killed + 120
            time.sleep(0.05)
    return time.monotonic() - killed


def summary(seconds: list[float]) -> str:
    return f"{statistics.median(seconds):.2f} s ({min(seconds):.2f} to {max(seconds):.2f})"


def hit_rate(ask: Ask) -> float:
    """A hit has the whole history cached, but for its last token, which no model has read."""

    def converse(number: int) -> int:
        chance = random.Random(number)
        history, hits = list(range(3, 103)), 0
        for turn in range(TURNS):
            prompt = history + [chance.randrange(3, 500) for _ in range(chance.randrange(100, 300))]
            reply, cached = ask(prompt)
            hits += turn > 0 and cached >= len(history) - 1
            history = prompt + reply
            time.sleep(chance.uniform(0, 0.3))
        return hits

    with ThreadPoolExecutor(AT_ONCE) as pool:
        return sum(pool.map(converse, range(CONVERSATIONS))) / (CONVERSATIONS * (TURNS - 1))


def through_the_ingress(fleet: Fleet) -> Ask:
    def ask(prompt: list[int]) -> tuple[list[int], int]:
        output = fleet.client.generate(prompt, max_tokens=REPLY_TOKENS, seed=0, ignore_eos=True)
        return output.token_ids, output.usage.cached_tokens

    return ask


def through_serves_own_router() -> Ask:
    """The same workers, in place of the application, behind a plain handle."""
    spec = next(iter(StateStore("mlx-fleet").read_table().spec.replicas.values()))
    serve.delete("mlx-fleet")
    wait_until(lambda: not serve.status().applications)
    deployment = serve.deployment(
        Worker,
        num_replicas=len(NODES),
        max_replicas_per_node=1,
        max_ongoing_requests=UNLIMITED,
        ray_actor_options={"num_cpus": 0, "runtime_env": {"env_vars": REPLICA_ENVIRONMENT}},
    )
    handle = serve.run(deployment.bind(spec, "default"), route_prefix=None)
    heartbeat = Heartbeat("benchmark", (1 << 30,))

    def states() -> set[str]:
        reports = handle.broadcast("heartbeat", heartbeat).results()
        return {report.status.state for report in reports}

    wait_until(lambda: states() == {"serving"})

    def ask(prompt: list[int]) -> tuple[list[int], int]:
        request = GenerateRequest("id", "tiny", tuple(prompt), REPLY_TOKENS, SamplingParams())
        updates = list(handle.options(stream=True).generate.remote(request, "benchmark"))
        cached = next(update.admission.cached_tokens for update in updates if update.admission)
        return [token for update in updates for token in update.tokens], cached

    return ask


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, running_fleet() as fleet:
        write_tiny_model(Path(folder))
        for node in NODES:
            fleet.add_node(node, memory_gib=4)
        model = {"model": folder, "name": "tiny", "min_replicas": "all"}
        fleet.deploy({"models": [model], "enable_request_statistics": True})
        fleet.wait_for("tiny", NODES)
        print(f"later turns that hit, mlx-fleet: {hit_rate(through_the_ingress(fleet)):.0%}")
        for fault in ("kill replica", "kill node", "freeze node"):
            pauses = [longest_pause_s(fleet, fault) for _ in range(ROUNDS)]
            print(f"pause after {fault}: {summary(pauses)}")
        for process in ("ingress", "ProxyActor"):
            outages = [outage_s(fleet, process) for _ in range(ROUNDS)]
            print(f"outage after kill {process}: {summary(outages)}")
        default = hit_rate(through_serves_own_router())
        print(f"later turns that hit, Serve's default router: {default:.0%}")


if __name__ == "__main__":
    main()
