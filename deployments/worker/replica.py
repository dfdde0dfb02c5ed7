"""A Ray Serve replica around one engine."""

import asyncio
import contextlib
import dataclasses
import functools
import os
import threading
import time
from collections.abc import AsyncGenerator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from ray import serve

from deployments.background import repeat
from deployments.ledger import Share
from deployments.worker.kv_transfer import Handles, KVPeerAddress, RemoteKVConnector, in_messages
from deployments.worker.model_distribution import obtain_model, obtain_other_original
from deployments.worker.pipeline_group import PipelineGroup, RankFailure
from deployments.worker.pipeline_rank import PipelineRank
from servicer.config import ModelConfig
from servicer.logs import configure_logging
from servicer.models.hub import Progress
from servicer.protocol.backend import EngineOutput, GenerateRequest
from servicer.protocol.errors import FleetError, MigrationError, UnavailableError
from servicer.protocol.kv_transfer import KVChunk, KVPeer, Prefix
from servicer.protocol.prefix_keys import CachedPrefixes
from servicer.protocol.status import WorkerStatus

if TYPE_CHECKING:
    from servicer.engine.async_engine import AsyncEngine

# A stream is dropped when its ingress has not polled for this long. Polls also end when a worker
# is to stop, so this is how long its streams may go on before they move.
LEASE_S = 10.0
# Unpolled, a worker looks whether its fleet still exists, and in the end takes it that it does not.
LOOK_AFTER_S = 3.0
GIVE_UP_AFTER_S = 900.0


@dataclass(frozen=True, slots=True)
class Poll:
    ingress: str
    # For each shard. None from an ingress that has been replaced.
    memory_limits: tuple[int, ...] | None
    # The ids of the prompts whose other choices may still come.
    prompts: frozenset[str]
    cache_version: int


@dataclass(frozen=True, slots=True)
class WorkerReport:
    status: WorkerStatus
    # For each shard: the bytes that it may be using, and the fewest with which it can serve.
    held: tuple[int, ...]
    least: tuple[int, ...]
    load_failure: str
    # Set once a shard after the first has failed.
    loss: RankFailure | None
    # None if the ingress has this version.
    cached: CachedPrefixes | None


class Worker:
    """Starts at once and loads in the background, so that the ingress sees progress and errors."""

    async def __init__(self, config: ModelConfig, fleet: str, shares: Sequence[Share] = ()) -> None:  # type: ignore[misc]
        """`fleet` is the name of the ingress's application."""
        configure_logging()
        threading.Thread(target=_end_with_node, args=(os.getppid(),), daemon=True).start()
        context = serve.get_replica_context()
        self._engine = self._make_engine(config, context.replica_id.unique_id)
        self._application, self._fleet, self._model = context.app_name, fleet, config.model
        self._group = self._make_group(config, shares) if len(shares) > 1 else None
        self._polled: dict[str, float] = {"": time.monotonic()}
        # By id: the first choice of each prompt that has several, and when it was last wanted.
        self._prompts: dict[str, tuple[GenerateRequest, float]] = {}
        self._kv_peers = Handles()
        self._granted = asyncio.Event()
        self._load_failure = ""
        self._tasks = [asyncio.create_task(self._load()), repeat(self._leave_if_orphaned, 2)]

    async def generate(
        self, request: GenerateRequest, ingress: str, kv_peer: KVPeerAddress | None = None
    ) -> AsyncGenerator[EngineOutput | FleetError, None]:
        """An error is yielded, because Serve would wrap a raised one in a traceback."""
        self._polled[ingress] = time.monotonic()

        def must_leave() -> bool:
            return time.monotonic() > self._polled[ingress] + LEASE_S

        try:
            request = self._with_prompt(request)
            stream = self._engine.generate(request, await self._kv_peer_at(kv_peer), must_leave)
            async with contextlib.aclosing(stream) as updates:
                async for update in updates:
                    yield update
        except FleetError as error:
            yield error

    async def reach(self, fingerprint: str, prefix: Prefix) -> AsyncGenerator[int, None]:
        """For another worker, as `lend` is."""
        if (kv_store := self._engine.kv_store) and kv_store.fingerprint == fingerprint:
            yield await kv_store.reach(prefix)

    async def lend(
        self, fingerprint: str, prefix: Prefix, place: int
    ) -> AsyncGenerator[KVChunk, None]:
        if (kv_store := self._engine.kv_store) and kv_store.fingerprint == fingerprint:
            kv_chunk = await kv_store.read(prefix, place)
            for message in in_messages(kv_chunk) if kv_chunk else ():
                yield message

    async def report(self, poll: Poll) -> WorkerReport:
        now = self._polled[poll.ingress] = time.monotonic()
        if poll.memory_limits is not None:
            self._engine.set_memory_limits(*poll.memory_limits)
            self._granted.set()
        self._prompts = {
            name: (first, now if name in poll.prompts else wanted)
            for name, (first, wanted) in self._prompts.items()
            if name in poll.prompts or now < wanted + LEASE_S
        }
        cached = self._engine.cached
        news = None if cached.version == poll.cache_version else cached
        engine, status = self._engine, self._engine.status()
        if status.state == "failed" and not (self._load_failure or engine.fault):
            status = dataclasses.replace(status, state="loading", detail="")  # it has a second try
        if group := self._group:
            status = group.describe(status, engine.held)
        loss = group.loss if group else None
        return WorkerReport(status, engine.held, engine.least, self._load_failure, loss, news)

    async def flush_cache(self) -> int:
        return await asyncio.shield(self._engine.flush_cache())  # the ingress may give up waiting

    async def check_health(self) -> None:
        """A group that has lost a shard is not started again in the same places."""
        if (fault := self._engine.fault) and not (self._group and self._group.loss):
            raise RuntimeError(fault)

    async def __del__(self) -> None:
        for task in self._tasks:
            task.cancel()
        await self._engine.stop()
        if self._group:
            self._group.close("The worker has stopped.")

    def _make_engine(self, config: ModelConfig, worker_id: str) -> "AsyncEngine":
        # Importing MLX takes seconds, which the ingress is spared.
        from servicer.engine.async_engine import AsyncEngine

        return AsyncEngine(config, worker_id=worker_id)

    def _make_group(self, config: ModelConfig, shares: Sequence[Share]) -> PipelineGroup:
        return PipelineGroup(config, shares, PipelineRank)

    async def _kv_peer_at(self, address: KVPeerAddress | None) -> KVPeer | None:
        if not (address and (kv_store := self._engine.kv_store)):
            return None
        connector = RemoteKVConnector(await self._kv_peers.of(address), kv_store.fingerprint)
        return KVPeer(address.machine, connector)

    def _with_prompt(self, request: GenerateRequest) -> GenerateRequest:
        """Only the first choice of a prompt brings it along."""
        if request.prompt:
            if request.prompt_id:
                self._prompts[request.prompt_id] = request, time.monotonic()
            return request
        if request.prompt_id not in self._prompts:
            raise MigrationError("The worker no longer has the prompt.")
        first, _ = self._prompts[request.prompt_id]
        return dataclasses.replace(
            request, prompt=first.prompt, grammar=first.grammar, images=first.images
        )

    async def _load(self) -> None:
        """If this Mac's files do not load, another's that differ from them may."""
        await self._granted.wait()
        if self._group:
            try:
                await self._group.run(self._engine)
            except UnavailableError as error:
                self._load_failure = error.message
            return
        try:
            await self._engine.start(obtain_model)
        except UnavailableError as first:
            try:
                await self._engine.start(functools.partial(self._obtain_again, first.message))
            except UnavailableError as second:
                self._load_failure = second.message

    async def _obtain_again(self, failure: str, config: ModelConfig, report: Progress) -> Path:
        if config.model != self._model:  # the draft model
            return await obtain_model(config, report)
        return await obtain_other_original(failure, config, report)

    async def _leave_if_orphaned(self) -> None:
        if (unpolled_s := time.monotonic() - max(self._polled.values())) > LOOK_AFTER_S:
            status = await asyncio.to_thread(serve.status)
            if self._fleet not in status.applications or unpolled_s > GIVE_UP_AFTER_S:
                await asyncio.to_thread(serve.delete, self._application, _blocking=False)


def _end_with_node(raylet: int) -> None:
    """Ray's own watch can hang in a process that wakes with calls to dead actors still open."""
    while os.getppid() == raylet:
        time.sleep(1)
    os._exit(1)
