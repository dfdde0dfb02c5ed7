"""What Ray and the fronts cost for each token, with an engine that costs nothing.

Run it with `python -m benchmarks.transport`.
"""

import asyncio
import json
import statistics
import tempfile
import time
from pathlib import Path

import grpc
import psutil

from benchmarks.fake_engine import FakeBackend
from servicer.config import parse_config
from tests.support.fleet import running_fleet
from tests.support.grpc_client import engine_stub, generate_request
from tests.support.standalone import running_standalone
from tests.support.tiny_models import write_tiny_model

SECONDS = 5
ROUNDS = 3
# Streams, and tokens a second for each.
LOADS = ((32, 100), (32, 4), (320, 4))


class Client:
    """Each method streams one answer, and returns when each message came."""

    def __init__(self, url: str, grpc_address: str) -> None:
        self._port = int(url.rpartition(":")[2])
        self._stub = engine_stub(grpc.aio.insecure_channel(grpc_address))

    async def over_http(self, tokens: int, rate: int) -> list[float]:
        messages = [{"role": "user", "content": "hello"}]
        body = json.dumps(
            {"messages": messages, "stream": True, "max_tokens": tokens, "top_k": rate}
        )
        reader, writer = await asyncio.open_connection("127.0.0.1", self._port)
        writer.write(
            "POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n"
            f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
        )
        status = await reader.readline()
        assert b"200" in status, status + await reader.read()
        arrivals = [time.monotonic() async for line in reader if b'"content"' in line]
        writer.close()
        return arrivals

    async def over_grpc(self, tokens: int, rate: int) -> list[float]:
        request = generate_request([1], stream=True, max_tokens=tokens, top_k=rate)
        return [time.monotonic() async for _ in self._stub.Generate(request)]


def cpu_s(processes: list[psutil.Process]) -> float:
    return sum(sum(process.cpu_times()[:2]) for process in processes)


async def first_token_ms(stream) -> float:
    waits = []
    for _ in range(60):
        await asyncio.sleep(0.02)
        started = time.monotonic()
        waits.append((await stream(1, 100))[0] - started)
    return 1000 * statistics.median(waits[10:])


async def measure(fleet, standalone) -> None:
    titles = ("ProxyActor", "ingress", "worker-tiny")
    processes = [fleet.process("head", title) for title in titles]
    through_ray = Client(fleet.url, fleet.grpc_address)
    direct = Client(standalone.url, standalone.grpc_address)
    for entrypoint in ("over_http", "over_grpc"):
        stream = getattr(through_ray, entrypoint)
        with_ray, without = (
            await first_token_ms(stream),
            await first_token_ms(getattr(direct, entrypoint)),
        )
        print(f"{entrypoint}: first token {with_ray:.1f} ms through Ray, {without:.1f} ms without")
        for streams, rate in LOADS:
            per_token, per_message = [], []
            for _ in range(ROUNDS):
                before = cpu_s(processes)
                runs = await asyncio.gather(*(stream(rate * SECONDS, rate) for _ in range(streams)))
                spent_ms = 1000 * (cpu_s(processes) - before)
                per_token.append(spent_ms / (streams * rate * SECONDS))
                per_message.append(spent_ms / sum(map(len, runs)))
            print(
                f"  {streams:3} streams of {rate:3} tokens/s: "
                f"{statistics.median(per_token):.3f} ms "
                f"of CPU a token ({min(per_token):.3f} to {max(per_token):.3f}), "
                f"{statistics.median(per_message):.3f} ms a message"
            )


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, running_fleet() as fleet:
        model = {"model": str(write_tiny_model(Path(folder))), "name": "tiny"}
        args = {"models": [{**model, "max_queued_requests": 1000}]}
        fleet.add_node("head", memory_gib=4)
        fleet.deploy(args, import_path="benchmarks.fake_engine:build_app")
        fleet.wait_for("tiny", {"head"})
        config = parse_config(args)
        with running_standalone(config, FakeBackend(config.models[0])) as standalone:
            asyncio.run(measure(fleet, standalone))


if __name__ == "__main__":
    main()
