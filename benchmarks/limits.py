"""Measures what large and over-limit HTTP requests cost. Run `python -m benchmarks.limits`.

The server is the real HTTP front with a real tokenizer, in a process of its own, over a backend
that does no work. A second client streams from it throughout, to show any stall.
"""

import argparse
import asyncio
import contextlib
import ctypes
import json
import multiprocessing
import random
import shutil
import statistics
import sys
import tempfile
import threading
import time
from collections.abc import AsyncGenerator, Callable, Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import httpx
import numpy as np
import psutil
from PIL import Image

from servicer.config import CPU_MODEL, ModelConfig, parse_config
from servicer.models.source import fetch
from servicer.protocol import limits
from servicer.protocol.backend import EngineOutput, EngineRequest, PoolingRequest
from servicer.serving.service import Service
from servicer.standalone import listening
from tests.support.downloads import EMBEDDER, RERANKER, VISION_MODEL, download
from tests.support.scripted import ScriptedBackend
from tests.support.tiny_models import CORPUS
from tests.support.vision_models import data_url

CONTEXT = 262_144
MEMORY_CAP = 1024 * limits.MIB
TIME_CAP_S = 20
TICK_S = 0.01
TICKING_SEED = 1
CHAT = "/v1/chat/completions"
ROUTES = {"embedder": "/v1/embeddings", "reranker": "/v1/rerank"}
VECTOR_WIDTH = 384

Json = dict[str, Any]


class IdleBackend(ScriptedBackend):
    async def generate(self, request: EngineRequest) -> AsyncGenerator[EngineOutput, None]:
        if isinstance(request, PoolingRequest):
            shape = len(request.inputs.lengths), VECTOR_WIDTH
            vectors = np.random.default_rng(0).random(shape, "f")
            yield EngineOutput(vectors=vectors, finish="stop")
            return
        while request.sampling.seed == TICKING_SEED:
            yield EngineOutput((1000,))
            await asyncio.sleep(TICK_S)
        for start in range(0, request.max_tokens, 5):
            yield EngineOutput(tuple(1000 + (start + i) % 1000 for i in range(5)))
            await asyncio.sleep(0)
        yield EngineOutput(finish="length")


def prose(characters: int) -> str:
    return (CORPUS * (characters // len(CORPUS) + 1))[:characters]


def chat(content: str = "hello", **fields: Any) -> Json:
    messages = [{"role": "user", "content": content}]
    # A new salt each time, because the server remembers the prompts that it has tokenized.
    return {"messages": messages, "max_tokens": 5, "cache_salt": str(time.time_ns()), **fields}


def turns(count: int) -> Json:
    roles = ("user", "assistant")
    # Numbered, or the server would tokenize only the first few.
    texts = (f"{i} {prose(100)}"[:100] for i in range(count))
    return chat(messages=[{"role": roles[i % 2], "content": text} for i, text in enumerate(texts)])


def record(fields: int) -> Json:
    # A new title each time, because the server remembers the schemas that it has compiled.
    properties = {f"field{i}": {"type": "string", "description": prose(60)} for i in range(fields)}
    return {"type": "object", "title": str(time.time_ns()), "properties": properties}


def tools(count: int) -> Json:
    functions = [
        {"name": f"tool{i}", "description": prose(800), "parameters": record(5)}
        for i in range(count)
    ]
    return chat(tools=[{"type": "function", "function": function} for function in functions])


def with_schema(schema: Json) -> Json:
    return chat(response_format={"type": "json_schema", "json_schema": {"schema": schema}})


def chained_references(count: int) -> Json:
    links = {f"d{i}": {"$ref": f"#/$defs/d{i + 1}"} for i in range(count)}
    return with_schema({"$ref": "#/$defs/d0", "$defs": {**links, f"d{count}": {}}})


def to_embed(count: int, characters: int = 800) -> Json:
    return {"model": "embedder", "input": [prose(characters)] * count}


def to_rerank(count: int, characters: int = 800) -> Json:
    return {"model": "reranker", "query": prose(60), "documents": [prose(characters)] * count}


def images(count: int, size: tuple[int, int] = (1920, 1080)) -> Json:
    # New colours each time, because the server remembers the images that it has read.
    drawn = (Image.frombytes("RGB", (16, 9), random.randbytes(432)) for _ in range(count))
    urls = (data_url(own.resize(size, Image.Resampling.NEAREST)) for own in drawn)
    parts = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    return chat(model="eyes", messages=[{"role": "user", "content": parts}])


# What grows, its usual size, and the request of a size.
GROWING: list[tuple[str, int, Callable[[int], Json]]] = [
    ("characters in a message", 80_000, lambda size: chat(prose(size))),
    ("messages", 500, turns),
    ("tools", 40, tools),
    ("fields in a schema", 50, lambda size: with_schema(record(size))),
    ("streamed tokens", 4000, lambda size: chat(max_tokens=size, stream=True, stop=["\n\nEND"])),
    ("choices of 500 tokens", 10, lambda size: chat(max_tokens=500, n=size)),
    ("texts of 800 characters to embed", 200, to_embed),
    ("such documents to rerank", 200, to_rerank),
    ("images of 2 million pixels", 2, images),
    ("million pixels in an image", 4, lambda size: images(1, (5000, 200 * size))),
]
OVER_LIMIT: list[tuple[str, Callable[[], Json | bytes]]] = [
    ("a body of 128 MiB", lambda: b" " * (128 * limits.MIB)),
    ("a message of 15 MB", lambda: chat(prose(15_000_000))),
    ("5 million empty arrays", lambda: b'{"a":[' + b"[]," * 5_000_000 + b"0]}"),
    ("JSON 500,000 levels deep", lambda: b"[" * 500_000),
    ("100,000 messages", lambda: turns(100_000)),
    ("5,000 tools", lambda: tools(5000)),
    ("100,000 stop strings", lambda: chat(stop=["a"] * 100_000)),
    ("500,000 logit_bias entries", lambda: chat(logit_bias=dict.fromkeys(range(500_000), 1))),
    ("a billion choices", lambda: chat(n=10**9)),
    ("a schema of 5 MB", lambda: with_schema(record(50_000))),
    ("a chain of 20,000 $ref", lambda: chained_references(20_000)),
    ("500,000 texts to embed", lambda: to_embed(500_000, 5)),
    ("a text of 15 MB to embed", lambda: to_embed(1, 15_000_000)),
    ("a document of 15 MB to rerank", lambda: to_rerank(1, 15_000_000)),
    ("a query of 15 MB", lambda: to_rerank(2000, 5) | {"query": prose(15_000_000)}),
    ("10,000 images", lambda: images(10_000, (16, 9))),
    ("an image of 100 million pixels", lambda: images(1, (10_000, 10_000))),
]


def serve(models: list[Json], report: Connection) -> None:
    async def run() -> None:
        service = Service(parse_config({"models": models}), IdleBackend())
        for model in models:
            await service.registry.get(model["name"])
        async with listening(service, host="127.0.0.1", http_port=0, grpc_port=0) as addresses:
            report.send(addresses.url)
            await asyncio.to_thread(report.recv)
            # Otherwise a small request hides in the memory that loading the tokenizer freed.
            if sys.platform == "linux":
                ctypes.CDLL(None).malloc_trim(0)
            report.send("trimmed")
            await asyncio.Future()

    asyncio.run(run())


@dataclass
class Cost:
    status: int
    seconds: float
    # Above what the warmed-up server held, its child processes included.
    memory_bytes: int
    longest_gap_s: float

    def cells(self) -> str:
        memory = self.memory_bytes / limits.MIB
        return f"{1000 * self.seconds:.0f} | {memory:.0f} | {1000 * self.longest_gap_s:.0f}"


class Probe:
    """Sends requests to one server, and kills it if it passes the memory cap."""

    def __init__(self, url: str, pid: int, ask_to_trim: Callable[[], None]) -> None:
        self._client = httpx.Client(base_url=url, timeout=TIME_CAP_S, trust_env=False)
        self._process = psutil.Process(pid)
        self._peak, self._gap = 0, 0.0
        self._client.post(CHAT, json=with_schema(record(1))).raise_for_status()
        ask_to_trim()
        self._idle = self._memory()
        for watch in (self._watch_memory, self._watch_stream):
            threading.Thread(target=watch, daemon=True).start()

    def cost(self, body: Json | bytes) -> Cost:
        content = body if isinstance(body, bytes) else json.dumps(body).encode()
        route = CHAT if isinstance(body, bytes) else ROUTES.get(body.get("model", ""), CHAT)
        time.sleep(0.2)
        self._peak, self._gap = 0, 0.0
        start = time.perf_counter()
        # In pieces, or the copies that httpx makes would stall the thread that watches the stream.
        pieces = (content[at : at + limits.MIB] for at in range(0, len(content), limits.MIB))
        length = {"content-length": str(len(content))}
        status = self._client.post(route, content=pieces, headers=length).status_code
        seconds = time.perf_counter() - start
        time.sleep(5 * TICK_S)
        return Cost(status, seconds, max(0, self._peak - self._idle), self._gap)

    def _memory(self) -> int:
        total = self._process.memory_info().rss
        for child in self._process.children():
            # Until it has started its own program, a child counts its parent's memory.
            with contextlib.suppress(psutil.Error):
                total += child.memory_info().rss if "-P" in child.cmdline() else 0
        return total

    def _watch_memory(self) -> None:
        with contextlib.suppress(psutil.Error):
            while (memory := self._memory()) < self._idle + MEMORY_CAP:
                self._peak = max(self._peak, memory)
                time.sleep(TICK_S)
            self._process.kill()

    def _watch_stream(self) -> None:
        body = chat(stream=True, seed=TICKING_SEED)
        with (
            contextlib.suppress(httpx.HTTPError),
            self._client.stream("POST", CHAT, json=body) as reply,
        ):
            last = time.perf_counter()
            for _ in reply.iter_raw():
                now = time.perf_counter()
                self._gap, last = max(self._gap, now - last), now


@contextlib.contextmanager
def fresh_server(models: list[Json]) -> Iterator[Probe]:
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    server = context.Process(target=serve, args=(models, theirs))
    server.start()
    theirs.close()

    def ask_to_trim() -> None:
        ours.send("trim")
        ours.recv()

    try:
        url = ours.recv()
        assert server.pid
        yield Probe(url, server.pid, ask_to_trim)
    finally:
        server.kill()
        server.join()


def typical(costs: list[Cost]) -> Cost:
    """The median time, and the worst of the rest."""
    return Cost(
        max(cost.status for cost in costs),
        statistics.median(cost.seconds for cost in costs),
        max(cost.memory_bytes for cost in costs),
        max(cost.longest_gap_s for cost in costs),
    )


def measure(models: list[Json], repeats: int) -> bool:
    """Print both tables, and say whether every status was the expected one."""
    expected = True
    print("| Request | ms | MiB | Longest gap, ms |\n|---|--:|--:|--:|")
    for what, usual, request in GROWING:
        # A process keeps the memory that it once needed, so each kind gets a new one.
        with fresh_server(models) as probe:
            for size in (usual, 10 * usual):
                cost = typical([probe.cost(request(size)) for _ in range(repeats)])
                expected &= cost.status == 200
                print(f"| {size:,} {what} | {cost.cells()} |", flush=True)
    print("\n| Request | Status | ms | MiB | Longest gap, ms |\n|---|--:|--:|--:|--:|")
    with fresh_server(models) as probe:
        for what, body in OVER_LIMIT:
            cost = probe.cost(body())
            expected &= cost.status in (400, 413)
            print(f"| {what} | {cost.status} | {cost.cells()} |", flush=True)
    return expected


def with_long_context(model: str, folder: Path) -> str:
    source = fetch(ModelConfig(model=model), weights=False)
    shutil.copytree(source, folder, copy_function=lambda own, link: Path(link).symlink_to(own))
    config = json.loads((folder / "config.json").read_text())
    config.get("text_config", config)["max_position_embeddings"] = CONTEXT
    (folder / "config.json").unlink()
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=CPU_MODEL, help="whose tokenizer and template to use")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    sources = {"embedder": EMBEDDER, "reranker": RERANKER, "eyes": VISION_MODEL}
    for source in sources.values():
        download(source)
    with tempfile.TemporaryDirectory() as scratch:
        sources["eyes"] = with_long_context(VISION_MODEL, Path(scratch, "eyes"))
        sources = {"text": with_long_context(arguments.model, Path(scratch, "text")), **sources}
        models = [{"name": name, "model": source} for name, source in sources.items()]
        if not measure(models, arguments.repeats):
            sys.exit("A request got an unexpected status.")


if __name__ == "__main__":
    main()
