"""Carries one stream across the loss of its workers."""

import asyncio
import contextlib
import dataclasses
import time
import weakref
from collections.abc import AsyncGenerator, Callable

from deployments.ingress.claim import Claim, SharedPrompt
from deployments.ingress.link import Link, WorkerLostError
from deployments.ingress.pool import Pool
from servicer.protocol.backend import EngineOutput, GenerateRequest, SequenceStart
from servicer.protocol.errors import InternalError, PreconditionError, UnavailableError
from servicer.protocol.images import with_image_hashes
from servicer.protocol.prefix_keys import prefix_keys

# A request fails after this many losses in a row, in case it is what kills the workers.
MAX_STRIKES = 3
# A worker that delivered this much was not killed by the request's prompt.
PROGRESS_TOKENS = 16
MAX_FAILOVERS = 20
HEARTBEAT_INTERVAL_S = 1.0
# Until the first beat, a front can still refuse with a status code and not inside a stream.
FIRST_BEAT_S = 5.0


class Failover:
    def __init__(self, pool: Pool, *, wait_s: Callable[[], float]) -> None:
        self._pool = pool
        self._wait_s = wait_s
        self._last_chance_taken = False
        self._prompts = weakref.WeakValueDictionary[str, SharedPrompt]()

    async def generate(self, request: GenerateRequest) -> AsyncGenerator[EngineOutput, None]:
        delivered = list(request.resumed)
        prompt, arrived = self._prompt_of(request), time.monotonic()
        strikes = failovers = 0
        kv_peer: Link | None = None
        fleet_size = len(self._pool.serving)
        while True:
            # A suspect's last try waits until it cannot take the last worker with it.
            last_chance = strikes == MAX_STRIKES - 1
            spare = int(last_chance and fleet_size > 1)
            async with contextlib.aclosing(
                self._wait(request, spare, last_chance, failovers)
            ) as beats:
                async for beat in beats:
                    yield beat
            claim = Claim(request, prompt, arrived, kv_peer)
            self._last_chance_taken |= last_chance
            try:
                async with contextlib.aclosing(self._try(claim)) as updates:
                    async for update in updates:
                        if update.admission:
                            claim.kv_peer = None
                        elif claim.kv_peer:
                            claim.kv_peer.lend()
                        delivered += update.tokens
                        if len(delivered) - len(request.resumed) >= PROGRESS_TOKENS:
                            strikes = 0
                            if last_chance:
                                self._last_chance_taken = last_chance = False
                        if update.prompt_logprobs is not None:
                            request = dataclasses.replace(request, prompt_logprobs=None)
                        yield update
                        if update.finish:
                            return
                continue
            except WorkerLostError as loss:
                strikes, kv_peer = strikes + (not loss.blameless), loss.kv_peer
                failovers += 1
                if strikes == MAX_STRIKES or failovers > MAX_FAILOVERS:
                    public = (
                        f"The request lost its worker {failovers} times and may be the cause, "
                        "so it is not tried again."
                    )
                    raise InternalError(f"{public} The last time, {loss}", public=public) from None
            finally:
                if last_chance:
                    self._last_chance_taken = False
            request = dataclasses.replace(request, resumed=tuple(delivered))
            yield EngineOutput(failovers=1)

    def _prompt_of(self, request: GenerateRequest) -> SharedPrompt:
        if (prompt := self._prompts.get(request.prompt_id)) is None:
            tokens = with_image_hashes(request.prompt, request.images)
            keys = prefix_keys(tokens, self._pool.config.cache_namespace, request.cache_salt)
            prompt = SharedPrompt(request.prompt_id, keys)
            if request.prompt_id:
                self._prompts[request.prompt_id] = prompt
        return prompt

    async def _try(self, claim: Claim) -> AsyncGenerator[EngineOutput, None]:
        """Queue for a row and stream from it. This ends early if the queue loses its workers."""
        with self._pool.backlog.claiming(claim) as turn:
            while not (
                turn.done() or (await asyncio.wait([turn], timeout=HEARTBEAT_INTERVAL_S))[0]
            ):
                if not self._pool.able(claim.request):
                    return
                yield EngineOutput()
            queued_s = time.monotonic() - claim.arrived
            link = turn.result()
            async with contextlib.aclosing(link.generate(claim)) as updates:
                async for update in updates:
                    if admission := update.admission:
                        waited = admission.queued_s + queued_s
                        admission = SequenceStart(
                            link.machine.name, admission.cached_tokens, waited
                        )
                        update = dataclasses.replace(update, admission=admission)
                    yield update

    async def _wait(
        self, request: GenerateRequest, spare: int, last_chance: bool, failovers: int
    ) -> AsyncGenerator[EngineOutput, None]:
        """Beat until a worker can take the stream. Suspects take their last try one at a time."""
        pool = self._pool

        def may_go(spare: int) -> bool:
            in_turn = not (last_chance and self._last_chance_taken)
            return in_turn and len(pool.serving) > spare and bool(pool.able(request))

        if may_go(spare):
            return
        started = time.monotonic()
        next_beat = started + (HEARTBEAT_INTERVAL_S if failovers else FIRST_BEAT_S)
        while not may_go(spare):
            if request.images and pool.vision_unsupported_reason:
                raise PreconditionError(pool.vision_unsupported_reason)
            expired = time.monotonic() > started + self._wait_s()
            if expired and may_go(spare=0):
                return  # the fleet has shrunk for good, so no spare will come
            if expired or (pool.is_hopeless and not pool.serving):
                waited = f" after {self._wait_s():g} s" if expired else ""
                able = "takes images" if request.images else "is large enough"
                reason = pool.health().reason or f"none that {able} has started"
                raise UnavailableError(f"No worker can serve {pool.config.name}{waited}: {reason}")
            if time.monotonic() >= next_beat:
                next_beat = time.monotonic() + HEARTBEAT_INTERVAL_S
                yield EngineOutput()
                continue
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(pool.changed.wait(), 0.25)
