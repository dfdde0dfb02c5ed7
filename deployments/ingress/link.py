"""The ingress's line to one worker."""

import asyncio
import contextlib
import dataclasses
import math
import time
import uuid
import weakref
from collections import deque
from collections.abc import AsyncGenerator, Callable
from typing import Any

from deployments import ray_internals
from deployments.background import raise_if_cancelled
from deployments.ingress.claim import Claim, SharedPrompt
from deployments.ledger import Assignment
from deployments.router.policy import Candidate, cached_tokens
from deployments.worker.applications import address_of
from deployments.worker.pipeline_group import RankFailure
from deployments.worker.replica import Poll, WorkerReport
from servicer.protocol.backend import EngineOutput
from servicer.protocol.errors import FleetError, MigrationError, UnavailableError
from servicer.protocol.images import with_image_hashes
from servicer.protocol.prefix_keys import CachedPrefixes, prefix_keys
from servicer.protocol.status import Machine, WorkerState, WorkerStatus

POLL_INTERVAL_S = 1.0
STARTING_POLL_INTERVAL_S = 0.2
# A frozen node raises no error, so silence is the only sign of it.
SUSPECT_AFTER_S = 2.0
LOST_AFTER_S = 5.0
# By this time after a sequence has ended, the worker has reported what it kept of it.
LISTED_AFTER_S = 3.0
# A worker that leaves stays for this long after the last sign that another wants its states.
LEND_FOR_S = 3.0
LONGEST_LENDING_S = 300.0


class WorkerLostError(Exception):
    def __init__(
        self, cause: str, *, blameless: bool = False, kv_peer: "Link | None" = None
    ) -> None:
        super().__init__(cause)
        # True when the request cannot have caused the loss.
        self.blameless = blameless
        # The worker, if it let go in good order and so has the stream's state.
        self.kv_peer = kv_peer


class Poller:
    """This ingress, as the workers know it."""

    def __init__(self) -> None:
        self.id = uuid.uuid4().hex
        # One that has been replaced still has streams, and no say in grants.
        self.is_in_charge = False


class Link:
    def __init__(
        self,
        replica: str,
        handle: Any,
        assignment: Assignment,
        machines: list[Machine],
        *,
        poller: Poller,
        on_change: Callable[[WorkerStatus], None],
        on_progress: Callable[[], None],
    ) -> None:
        """`on_progress` is called when a sequence has started, or its prompt has been read."""
        self.claims: set[Claim] = set()
        # The prompts that the worker holds for their other choices.
        self.prompts = weakref.WeakSet[SharedPrompt]()
        self.replica = replica
        # A split model's worker goes by the name of its first Mac.
        self.machine, self.machines = machines[0], machines
        self.max_rows = assignment.config.max_batch_size
        self.has_served = self.is_retired = False
        # Whether it failed to answer when it was last asked.
        self.is_suspect = False
        self.load_failure = ""
        self.loss: RankFailure | None = None
        self._on_progress = on_progress
        self._handle = handle
        self._generate = handle.options(stream=True, method_name="generate")
        self._assignment = assignment
        self._poller = poller
        self._on_change = on_change
        self._reported: WorkerStatus | None = None
        self._overruled: WorkerState | None = None
        self._cached = CachedPrefixes()
        self._ended: deque[tuple[float, list[int]]] = deque(maxlen=256)
        self._tokens_since_report = 0
        self._lends_until, self._retired_at = 0.0, math.inf
        self._polling = asyncio.create_task(self._poll())

    @property
    def status(self) -> WorkerStatus | None:
        """None until the worker first answers."""
        if self._reported and self._overruled:
            return dataclasses.replace(self._reported, state=self._overruled)
        return self._reported

    @property
    def state(self) -> WorkerState | None:
        return (self._overruled or self._reported.state) if self._reported else None

    @property
    def room(self) -> int:
        return self._reported.load.max_sequence_tokens if self._reported else 0

    @property
    def takes_images(self) -> bool:
        return bool(self._reported and self._reported.takes_images)

    @property
    def capacity(self) -> int:
        return self._reported.load.kv_capacity_tokens if self._reported else 0

    @property
    def is_lending(self) -> bool:
        return time.monotonic() < min(self._lends_until, self._retired_at + LONGEST_LENDING_S)

    def lend(self) -> None:
        self._lends_until = time.monotonic() + LEND_FOR_S

    def close_to_new_streams(self) -> None:
        if self._overruled != "draining" and not (self.load_failure or self.loss):
            self._overrule("draining")

    def retire(self) -> None:
        """Unpolled, the worker lets go of its streams when their lease ends."""
        self.is_retired, self._retired_at = True, min(self._retired_at, time.monotonic())
        self._polling.cancel()
        if self._overruled is None:
            self.close_to_new_streams()

    def candidate(self, claim: Claim, in_line: int) -> Candidate:
        """`in_line` counts the sequences ahead of this one that wait for this worker."""
        assert self._reported is not None
        load = self._reported.load
        # Both are upper bounds: one misses progress, and the other is up to a poll old.
        unanswered = sum(other.unanswered for other in self.claims)
        queued = min(unanswered, load.pending_prefill_tokens + self._tokens_since_report)
        queued += in_line * claim.length * bool(claim.request.inputs)
        return Candidate(
            uncached_tokens=self.uncached(claim),
            queued_prefill_tokens=queued,
            streams=len(self.claims) + in_line,
            max_batch_size=self.max_rows,
            prefill_tokens_per_s=load.prefill_tokens_per_s,
            decode_tokens_per_s=load.decode_tokens_per_s,
        )

    def expect(self, claim: Claim) -> None:
        claim.unanswered = self.uncached(claim)
        self._tokens_since_report += claim.unanswered
        self.claims.add(claim)

    async def generate(self, claim: Claim) -> AsyncGenerator[EngineOutput, None]:
        """Raises WorkerLostError when the stream can go on elsewhere."""
        request = sent = claim.request
        if claim.prompt in self.prompts:
            sent = dataclasses.replace(request, prompt=(), grammar=None, images=())
        output = list(request.resumed)
        kv_peer = claim.kv_peer and address_of(
            claim.kv_peer._assignment, claim.kv_peer.machine.name
        )
        arguments = sent, self._poller.id, kv_peer
        response = ray_internals.call(self._generate, *arguments, replica=self.replica)
        try:
            while True:
                update = await self._receive(response)
                output += update.tokens
                self._note_progress(claim, update)
                yield update
                if update.finish:
                    return
        except WorkerLostError:
            self.prompts.discard(claim.prompt)
            raise
        finally:
            response.cancel()
            if output:
                tokens = with_image_hashes(request.prompt + tuple(output), request.images)
                weights = self._assignment.config.cache_namespace
                keys = prefix_keys(tokens, weights, request.cache_salt, claim.prompt.keys)
                self._ended.append((time.monotonic(), keys))

    async def flush_cache(self) -> int:
        self._ended.clear()
        self._cached = CachedPrefixes()
        with contextlib.suppress(Exception):  # a lost worker has no cache worth flushing
            return int(await self._ask("flush_cache", timeout_s=LOST_AFTER_S))
        return 0

    def uncached(self, claim: Claim) -> int:
        expected = [keys for _, keys in self._ended] + [other.prompt.keys for other in self.claims]
        return claim.length - cached_tokens(claim.prompt.keys, self._cached.keys, expected)

    def _note_progress(self, claim: Claim, update: EngineOutput) -> None:
        claim.length += len(update.tokens)
        if update.tokens:
            claim.unanswered = 0
        if update.tokens and claim.prompt.carrier is claim:
            claim.prompt.carrier = None
            if claim.prompt.id:
                self.prompts.add(claim.prompt)
        elif not (update.admission and claim.awaits_memory):
            return
        claim.awaits_memory = False
        self._on_progress()

    async def _receive(self, response: Any) -> EngineOutput:
        try:
            async with asyncio.timeout(LOST_AFTER_S):
                item: EngineOutput | FleetError = await anext(response)
        except (Exception, asyncio.CancelledError) as error:
            raise_if_cancelled(error)
            self._suspect()
            silent = isinstance(error, TimeoutError)
            cause = "it fell silent" if silent else f"its process ended ({type(error).__name__})"
            raise WorkerLostError(cause, blameless=type(error) is ConnectionError) from error
        if isinstance(item, UnavailableError):
            self._suspect()
            if isinstance(item, MigrationError):
                self.lend()
                raise WorkerLostError(item.message, blameless=True, kv_peer=self)
            raise WorkerLostError(item.message)
        if isinstance(item, FleetError):
            raise item
        return item

    async def _poll(self) -> None:
        while True:
            asked = time.monotonic()
            try:
                prompts = {p.id for p in self.prompts} | {c.prompt.id for c in self.claims}
                memory_limits = tuple(share.grant for share in self._assignment.shares)
                told = memory_limits if self._poller.is_in_charge else None
                poll = Poll(self._poller.id, told, frozenset(prompts), self._cached.version)
                self._take(await self._ask("report", poll, timeout_s=SUSPECT_AFTER_S), asked)
            except (Exception, asyncio.CancelledError) as error:
                raise_if_cancelled(error)
                self._suspect()
            starting = self.state in (None, "loading")
            interval = STARTING_POLL_INTERVAL_S if starting else POLL_INTERVAL_S
            await asyncio.sleep(asked + interval - time.monotonic())

    def _take(self, report: WorkerReport, asked: float) -> None:
        before, own = self.state, self._assignment
        named = zip(report.status.shards, self.machines, strict=False)
        shards = tuple(dataclasses.replace(shard, machine=machine) for shard, machine in named)
        status = dataclasses.replace(report.status, machine=self.machine, shards=shards)
        if loss := report.loss:
            detail = f"{self.machines[loss.shard].name}: {loss.cause}"
            status, self.loss = dataclasses.replace(status, state="failed", detail=detail), loss
        self._reported, self._tokens_since_report, self.is_suspect = status, 0, False
        self._overruled = "draining" if self._overruled == "draining" else None
        self._cached, self.load_failure = report.cached or self._cached, report.load_failure
        for share, held in zip(own.shares, report.held, strict=False):
            share.held = max(share.grant, held)
        for share, least in zip(own.shares, report.least, strict=False):
            share.memory_request = max(share.memory_request, least)
        if status.state == "serving":
            own.has_served = self.has_served = True
        while self._ended and self._ended[0][0] < asked - LISTED_AFTER_S:
            self._ended.popleft()
        if self.state != before and self.status:
            self._on_change(self.status)

    async def _ask(self, method: str, *args: Any, timeout_s: float) -> Any:
        response = ray_internals.call(getattr(self._handle, method), *args, replica=self.replica)
        try:
            async with asyncio.timeout(timeout_s):
                return await response
        finally:
            response.cancel()

    def _suspect(self) -> None:
        self.is_suspect = True
        if self._overruled is None:
            self._overrule("suspect")

    def _overrule(self, state: WorkerState) -> None:
        self._overruled = state
        if self.status:
            self._on_change(self.status)
