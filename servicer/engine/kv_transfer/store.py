"""The states that one engine has, in memory and on disk, as its event loop sees them."""

import asyncio
import contextlib
import functools
import logging
import time
from collections import deque
from collections.abc import Callable
from typing import cast

from servicer.config import ModelConfig
from servicer.engine.core import EngineCore
from servicer.engine.core_thread import EngineCoreThread, Result, call_soon
from servicer.engine.kv_transfer import disk
from servicer.engine.kv_transfer.disk import DiskCache
from servicer.protocol.kv_transfer import KVChunk, Prefix
from servicer.protocol.prefix_keys import BLOCK_TOKENS, CachedPrefixes

logger = logging.getLogger(__name__)

# A step moves one piece, and waits while it is copied. This keeps up with a step of prefill.
KV_CHUNK_BYTES = 64 << 20
MAX_KV_CHUNK_TOKENS = 4096
MAX_UNWRITTEN = 256
FINISH_WRITING_S = 8.0
WARN_EVERY_S = 600.0


class TieredKVStore:
    """It is a Supplier for other workers. What enters the prefix cache it writes to disk."""

    def __init__(self, config: ModelConfig, fingerprint: str, thread: EngineCoreThread) -> None:
        """This blocks while it looks through the folder."""
        self.capabilities = thread.capabilities
        # The trial at loading decides which layers go into spans.
        fingerprint = self.fingerprint = f"{fingerprint} {self.capabilities.cost.span_bytes}"
        blocks = KV_CHUNK_BYTES // max(1, self.capabilities.cost.span_bytes) // BLOCK_TOKENS
        self.kv_chunk_tokens = min(max(1, blocks) * BLOCK_TOKENS, MAX_KV_CHUNK_TOKENS)
        self._model, self._thread = config.name, thread
        self._unwritten = deque[Prefix](maxlen=MAX_UNWRITTEN)
        self._writer: asyncio.Task[None] | None = None
        self._writing = asyncio.Lock()
        self._warned_at = -WARN_EVERY_S
        self._listed = CachedPrefixes()
        self.disk: DiskConnector | None = None
        self.note = ""
        try:
            if size := config.disk_cache_size:
                cache = DiskCache(
                    config.name, fingerprint, size, rewindable=self.capabilities.rewindable
                )
                self.disk = DiskConnector(cache)
        except OSError as error:
            self.note = f"The disk cache cannot be opened: {error}."

    @property
    def listed(self) -> CachedPrefixes:
        memory = self._thread.cached
        if self.disk is None:
            return memory
        on_disk = self.disk.cache.listed
        if (version := memory.version + on_disk.version) != self._listed.version:
            self._listed = CachedPrefixes(version, memory.keys | on_disk.keys)
        return self._listed

    async def reach(self, prefix: Prefix) -> int:
        finding = self._on_loop(lambda loop: loop.scheduler.find(prefix.tokens, prefix.cache_salt))
        on_disk = await self.disk.reach(prefix) if self.disk else 0
        return max((await finding).length, on_disk)

    async def read(self, prefix: Prefix, place: int) -> KVChunk | None:
        kv_chunk = await self._export(prefix, place, min(place + self.kv_chunk_tokens, len(prefix)))
        if kv_chunk is None and self.disk and await self.disk.reach(prefix) == len(prefix):
            return await self.disk.read(prefix, place)
        return kv_chunk

    def start_writing(self) -> None:
        if self.disk:
            keep = functools.partial(call_soon, asyncio.get_running_loop(), self._keep)
            self._on_loop(lambda loop: setattr(loop.scheduler.index, "on_stored", keep))

    async def flush(self) -> int:
        """Empty the memory first, so that nothing is written afterward."""
        if self.disk is None:
            return 0
        async with self._writing:
            freed = await asyncio.to_thread(disk.empty, disk.folder_of(self._model))
            await asyncio.to_thread(self.disk.cache.refresh)
        return freed

    async def finish_writing(self) -> None:
        if self.disk and not self._thread.fault:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(FINISH_WRITING_S):
                    # A sequence that has just ended enters the cache in the next step.
                    await self._on_loop(lambda loop: loop.step())
                    await (self._writer or asyncio.sleep(0))

    async def _export(self, prefix: Prefix, start: int, end: int) -> KVChunk | None:
        return await self._on_loop(lambda loop: loop.export(prefix, start, end))

    def _on_loop(self, function: Callable[[EngineCore], Result]) -> asyncio.Future[Result]:
        """An encoder has no states, and so no stock."""
        return asyncio.wrap_future(self._thread.call(lambda loop: function(cast(EngineCore, loop))))

    def _keep(self, prefix: Prefix) -> None:
        self._unwritten.append(prefix)
        if self._writer is None or self._writer.done():
            self._writer = asyncio.create_task(self._write_all())

    async def _write_all(self) -> None:
        while self.disk and self._unwritten:
            try:
                await self._write(self.disk.cache, self._unwritten.popleft())
            except OSError as error:
                if time.monotonic() > self._warned_at + WARN_EVERY_S:
                    self._warned_at = time.monotonic()
                    logger.warning("The disk cache of %s cannot be written: %s", self._model, error)
            except Exception:
                logger.exception("A prefix was not written to the disk cache of %s", self._model)

    async def _write(self, cache: DiskCache, prefix: Prefix) -> None:
        """What has left the memory meanwhile is not written."""
        now, size = time.time_ns(), self.capabilities.cost.state_bytes(0, len(prefix))
        if size > cache.size and not self.capabilities.rewindable:
            return  # its spans would push others out, and be of no use without the checkpoint
        for start, end in await asyncio.to_thread(cache.use, prefix, now, self.kv_chunk_tokens):
            async with self._writing:
                needed = prefix.cut(end) if self.capabilities.rewindable else prefix
                if (kv_chunk := await self._export(needed, start, end)) is None:
                    break
                if not await asyncio.to_thread(cache.write, prefix, kv_chunk, now):
                    break
        await asyncio.to_thread(cache.refresh)


class DiskConnector:
    """A Supplier."""

    def __init__(self, cache: DiskCache) -> None:
        self.cache = cache

    async def reach(self, prefix: Prefix) -> int:
        return await asyncio.to_thread(self.cache.reach, prefix)

    async def read(self, prefix: Prefix, place: int) -> KVChunk | None:
        return await asyncio.to_thread(self.cache.read, prefix, place)
