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
from servicer.engine.core import Loop
from servicer.engine.core_thread import EngineThread, Result, call_soon
from servicer.engine.kv_transfer import disk
from servicer.engine.kv_transfer.disk import DiskCache
from servicer.protocol.kv_transfer import Opening, Piece
from servicer.protocol.prefix_keys import BLOCK_TOKENS, CachedPrefixes

logger = logging.getLogger(__name__)

# A step moves one piece, and waits while it is copied. This keeps up with a step of prefill.
PIECE_BYTES = 64 << 20
MAX_PIECE_TOKENS = 4096
MAX_UNWRITTEN = 256
FINISH_WRITING_S = 8.0
WARN_EVERY_S = 600.0


class Stock:
    """It is a Supplier for other workers. What enters the prefix cache it writes to disk."""

    def __init__(self, config: ModelConfig, fingerprint: str, thread: EngineThread) -> None:
        """This blocks while it looks through the folder."""
        self.traits = thread.traits
        # The trial at loading decides which layers go into spans.
        fingerprint = self.fingerprint = f"{fingerprint} {self.traits.cost.span_bytes}"
        blocks = PIECE_BYTES // max(1, self.traits.cost.span_bytes) // BLOCK_TOKENS
        self.piece_tokens = min(max(1, blocks) * BLOCK_TOKENS, MAX_PIECE_TOKENS)
        self._model, self._thread = config.name, thread
        self._unwritten = deque[Opening](maxlen=MAX_UNWRITTEN)
        self._writer: asyncio.Task[None] | None = None
        self._writing = asyncio.Lock()
        self._warned_at = -WARN_EVERY_S
        self._listed = CachedPrefixes()
        self.disk: OnDisk | None = None
        self.note = ""
        try:
            if size := config.disk_cache_size:
                cache = DiskCache(config.name, fingerprint, size, rewindable=self.traits.rewindable)
                self.disk = OnDisk(cache)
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

    async def reach(self, opening: Opening) -> int:
        finding = self._on_loop(
            lambda loop: loop.scheduler.find(opening.tokens, opening.cache_salt)
        )
        on_disk = await self.disk.reach(opening) if self.disk else 0
        return max((await finding).length, on_disk)

    async def read(self, opening: Opening, place: int) -> Piece | None:
        piece = await self._export(opening, place, min(place + self.piece_tokens, len(opening)))
        if piece is None and self.disk and await self.disk.reach(opening) == len(opening):
            return await self.disk.read(opening, place)
        return piece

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

    async def _export(self, opening: Opening, start: int, end: int) -> Piece | None:
        return await self._on_loop(lambda loop: loop.export(opening, start, end))

    def _on_loop(self, function: Callable[[Loop], Result]) -> asyncio.Future[Result]:
        """An encoder has no states, and so no stock."""
        return asyncio.wrap_future(self._thread.call(lambda loop: function(cast(Loop, loop))))

    def _keep(self, opening: Opening) -> None:
        self._unwritten.append(opening)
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

    async def _write(self, cache: DiskCache, opening: Opening) -> None:
        """What has left the memory meanwhile is not written."""
        now, size = time.time_ns(), self.traits.cost.state_bytes(0, len(opening))
        if size > cache.size and not self.traits.rewindable:
            return  # its spans would push others out, and be of no use without the checkpoint
        for start, end in await asyncio.to_thread(cache.use, opening, now, self.piece_tokens):
            async with self._writing:
                needed = opening.cut(end) if self.traits.rewindable else opening
                if (piece := await self._export(needed, start, end)) is None:
                    break
                if not await asyncio.to_thread(cache.write, opening, piece, now):
                    break
        await asyncio.to_thread(cache.refresh)


class OnDisk:
    """A Supplier."""

    def __init__(self, cache: DiskCache) -> None:
        self.cache = cache

    async def reach(self, opening: Opening) -> int:
        return await asyncio.to_thread(self.cache.reach, opening)

    async def read(self, opening: Opening, place: int) -> Piece | None:
        return await asyncio.to_thread(self.cache.read, opening, place)
