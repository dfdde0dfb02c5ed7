"""Counts each request's usage in this Mac's file, and copies that file's rows to the others."""

import asyncio
import contextlib
import logging
import sqlite3
import time
import uuid
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import date
from pathlib import Path
from typing import TypeVar

from servicer.metrics.trace import Trace
from servicer.metrics.usage_store import UsageRow, UsageStore
from servicer.protocol.errors import UnavailableError
from servicer.serving.peers import PeerLink, Peers, Question

logger = logging.getLogger(__name__)

T = TypeVar("T")

# How often the file is written through to the disk, and each other ingress is brought up to date.
# A request's own counts are sent to them at once.
FLUSH_S = 2.0
ROWS_IN_A_MESSAGE = 1000


@dataclass(frozen=True)
class StoreUsage(Question[str]):
    """Gives an ingress rows to store. It answers with its origin, which is new after a restart."""

    rows: Sequence[UsageRow]


class UsageRecorder:
    """The usage of a whole fleet, as one ingress has it. One thread does all work on the file."""

    def __init__(self, path: Path | None, peers: Peers) -> None:
        self._path, self._peers = path, peers
        self._origin = uuid.uuid4().hex
        self._own: dict[tuple[str, str, str], UsageRow] = {}
        self._has_counted = asyncio.Event()
        # By link: the origin that answers there, and the last change that it has had.
        self._sent: dict[str, tuple[str, int]] = {}
        self._thread = ThreadPoolExecutor(1, "usage")
        # These belong to that thread.
        self._store: UsageStore | None = None
        self._unwritten: dict[tuple[str, ...], UsageRow] = {}
        self._fault = ""
        peers.answer_with(StoreUsage, self._take)

    def count(self, trace: Trace) -> asyncio.Future[None]:
        """Add an ended request. The future is done once the counts would survive this process."""
        key, usage = (date.today().isoformat(), trace.caller or "", trace.model), trace.usage()
        row = self._own.get(key) or UsageRow(self._origin, *key)
        row = self._own[key] = row._replace(
            requests=row.requests + 1,
            prompt_tokens=row.prompt_tokens + usage.prompt_tokens,
            cached_tokens=row.cached_tokens + usage.cached_tokens,
            completion_tokens=row.completion_tokens + usage.completion_tokens,
        )
        self._has_counted.set()
        return asyncio.get_running_loop().run_in_executor(self._thread, self._write, [row])

    async def totals(self, first: date, last: date) -> list[UsageRow]:
        """A row for each day, caller and model."""
        return await self._use(lambda store: store.totals(first.isoformat(), last.isoformat()))

    async def run(self) -> None:
        """Flush the file and update the other ingresses, until cancelled."""
        sending: dict[str, asyncio.Task[None]] = {}
        flush_at = 0.0
        async with asyncio.TaskGroup() as tasks:
            while True:
                self._has_counted.clear()
                # Each has a task of its own, so that a frozen Mac delays no other.
                sending = {name: task for name, task in sending.items() if not task.done()}
                for link in self._peers.links:
                    if link.name not in sending:
                        sending[link.name] = tasks.create_task(self._update(link))
                if time.monotonic() >= flush_at:
                    flush_at = time.monotonic() + FLUSH_S
                    with contextlib.suppress(UnavailableError):
                        await self._use(UsageStore.flush)
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self._has_counted.wait(), flush_at - time.monotonic())

    async def _update(self, link: PeerLink) -> None:
        """Send the rows that the other ingress lacks. One that has restarted gets all again."""
        has_asked = False
        with contextlib.suppress(UnavailableError):
            while True:
                origin, after = self._sent.get(link.name, ("", 0))
                rows, reached = await self._changes(after)
                if (has_asked and not rows) or not (answer := await link.ask(StoreUsage(rows))):
                    return
                has_asked = True
                self._sent[link.name] = answer, reached if answer == origin or not after else 0

    async def _changes(self, after: int) -> tuple[list[UsageRow], int]:
        return await self._use(lambda store: store.changes(after, ROWS_IN_A_MESSAGE))

    def _take(self, question: StoreUsage) -> str:
        if question.rows:
            self._thread.submit(self._write, question.rows)
        return self._origin

    async def _use(self, work: Callable[[UsageStore], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._thread, self._on_store, work)

    def _write(self, rows: Sequence[UsageRow]) -> None:
        """Store the rows. While the file cannot be written, they wait in memory."""
        for row in rows:
            known = self._unwritten.get(row[:4], row)
            self._unwritten[row[:4]] = max(row, known, key=lambda own: own.requests)
        with contextlib.suppress(UnavailableError):
            self._on_store(lambda store: None)

    def _on_store(self, work: Callable[[UsageStore], T]) -> T:
        try:
            self._store = self._store or UsageStore(self._path)
            if self._unwritten:
                self._store.merge(self._unwritten.values())
                self._unwritten.clear()
            result = work(self._store)
        except (sqlite3.Error, OSError) as error:
            fault = f"The usage file {self._path} cannot be used: {error}."
            if fault != self._fault:
                logger.error("%s New counts wait in memory.", fault)
            self._store, self._fault = None, fault
            raise UnavailableError(fault) from None
        self._fault = ""
        return result
