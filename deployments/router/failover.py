"""Failover: carries one stream across the loss of its replicas."""

import asyncio
import contextlib
import dataclasses
import logging
import time
import weakref
from collections.abc import AsyncGenerator, Callable

from deployments import timeouts
from deployments.router.endpoint import (
    Endpoint,
    PendingRequest,
    SharedPrompt,
    StreamLostError,
    has_images,
)
from deployments.router.fair_queue import FairQueue
from servicer.protocol.backend import EngineOutput, EngineRequest, GenerateRequest, SequenceStart
from servicer.protocol.errors import InternalError, PreconditionError, UnavailableError
from servicer.protocol.images import with_image_hashes
from servicer.protocol.prefix_keys import prefix_keys
from servicer.serving.vision_support import why_no_worker_takes_images

logger = logging.getLogger(__name__)

# A request fails after this many losses in a row, in case it is what kills the workers.
MAX_STRIKES = 3
# A worker that delivered this much was not killed by the request's prompt.
PROGRESS_TOKENS = 16
MAX_FAILOVERS = 20
# A waiting sequence yields an empty output this often. Until the first, an entrypoint can still
# refuse with a status code, and not inside a stream.
KEEP_ALIVE_S, FIRST_KEEP_ALIVE_S = 1.0, 5.0

# Runs a sequence on the node that this Mac has started in another cluster.
HandOver = Callable[[EngineRequest], AsyncGenerator[EngineOutput, None]]


class _Deadline:
    """How long a sequence may wait for a replica: `wait_s`, or by default longer if one starts."""

    def __init__(self, wait_s: float | None) -> None:
        self._wait_s = wait_s
        self.restart()

    def restart(self) -> None:
        self._started = self._saw_start_at = time.monotonic()

    def note_starting_replica(self) -> None:
        # A replica that is loading may miss a heartbeat, so one look at it is not enough.
        self._saw_start_at = time.monotonic()

    @property
    def limit_s(self) -> float:
        default_s = self._saw_start_at - self._started + timeouts.WORKER_WAIT_S
        return self._wait_s or round(min(default_s, timeouts.STARTING_WORKER_WAIT_S), 1)

    @property
    def has_passed(self) -> bool:
        return time.monotonic() > self._started + self.limit_s


class Failover:
    """Runs sequences through one queue, and retries each with the tokens delivered so far."""

    def __init__(self, queue: FairQueue, cache_namespace: str) -> None:
        self.queue = queue
        self._cache_namespace = cache_namespace
        self._is_last_try_running = False
        self._prompts = weakref.WeakValueDictionary[str, SharedPrompt]()

    async def generate(
        self,
        request: EngineRequest,
        wait_s: float | None,
        current_hand_over: Callable[[], HandOver | None] = lambda: None,
    ) -> AsyncGenerator[EngineOutput, None]:
        """Stream one sequence. It waits up to `wait_s` each time that no replica can take it.

        If it finds none while this Mac moves to another cluster, it goes on at the new node.
        """
        prompt, arrived = self._prompt_of(request), time.monotonic()
        strikes = failovers = 0
        kv_peer: Endpoint | None = None
        had_several_replicas = len(self.queue.ready) > 1
        while True:
            # The last try of a request that may kill workers waits until it would leave one alive.
            is_last_try = strikes == MAX_STRIKES - 1
            spare = 1 if is_last_try and had_several_replicas else 0
            waiting = self._wait(request, _Deadline(wait_s), spare, is_last_try, failovers > 0)
            try:
                async with contextlib.aclosing(waiting):
                    async for output in waiting:
                        yield output
            except UnavailableError as error:
                async with contextlib.aclosing(
                    _handed_over(request, current_hand_over(), error)
                ) as rest:
                    async for output in rest:
                        yield output
                return
            pending = PendingRequest(request, prompt, arrived, request.length, kv_peer)
            self._is_last_try_running |= is_last_try
            delivered: list[int] = []
            try:
                async with contextlib.aclosing(self._try(pending)) as outputs:
                    async for output in outputs:
                        delivered += output.tokens
                        if len(delivered) >= PROGRESS_TOKENS:
                            strikes = 0
                            if is_last_try:
                                self._is_last_try_running = is_last_try = False
                        if (
                            isinstance(request, GenerateRequest)
                            and output.prompt_logprobs is not None
                        ):
                            request = dataclasses.replace(request, prompt_logprobs=None)
                        yield output
                        if output.finish:
                            return
                continue
            except StreamLostError as loss:
                kv_peer, failovers = loss.kv_peer, failovers + 1
                logger.info("Request %r lost its worker: %s", request.request_id, loss)
                if not loss.blameless:
                    strikes += 1
                if strikes == MAX_STRIKES or failovers > MAX_FAILOVERS:
                    public = (
                        f"The request lost its worker {failovers} times and may be the cause, "
                        "so it is not tried again."
                    )
                    raise InternalError(f"{public} The last time, {loss}", public=public) from None
            finally:
                if is_last_try:
                    self._is_last_try_running = False
            if isinstance(request, GenerateRequest):
                request = request.resuming(delivered)
            yield EngineOutput(failovers=1)

    def _prompt_of(self, request: EngineRequest) -> SharedPrompt:
        if not isinstance(request, GenerateRequest):
            return SharedPrompt("", [])  # an encoder has no prefix cache
        if (prompt := self._prompts.get(request.prompt_id)) is None:
            tokens = with_image_hashes(request.prompt, request.images)
            keys = prefix_keys(tokens, self._cache_namespace, request.cache_salt)
            prompt = SharedPrompt(request.prompt_id, keys)
            if request.prompt_id:
                self._prompts[request.prompt_id] = prompt
        return prompt

    async def _try(self, pending: PendingRequest) -> AsyncGenerator[EngineOutput, None]:
        """Queue for a row and stream from it. This ends early if the queue loses its replicas."""
        share = self.queue.share
        with self.queue.enqueue(pending) as turn:
            while not (turn.done() or (await asyncio.wait([turn], timeout=KEEP_ALIVE_S))[0]):
                if not self.queue.eligible(pending.length, has_images=pending.has_images):
                    return
                if pending.kv_peer:
                    pending.kv_peer.keep_as_kv_peer()
                yield EngineOutput()
            endpoint, queued_s = turn.result(), time.monotonic() - pending.arrived
            async with contextlib.aclosing(endpoint.generate(pending)) as outputs:
                async for output in outputs:
                    share.charge(pending.request, output_tokens=len(output.tokens))
                    if start := output.admission:
                        computed = pending.request.length - start.cached_tokens
                        share.charge(pending.request, prompt_tokens=computed)
                        pending.kv_peer, node = None, endpoint.spec.ranks[0].machine.name
                        start = SequenceStart(node, start.cached_tokens, start.queued_s + queued_s)
                        output = dataclasses.replace(output, admission=start)
                    elif pending.kv_peer:
                        pending.kv_peer.keep_as_kv_peer()
                    yield output

    async def _wait(
        self,
        request: EngineRequest,
        deadline: _Deadline,
        spare: int,
        is_last_try: bool,
        has_started: bool,
    ) -> AsyncGenerator[EngineOutput, None]:
        """Wait until a replica can take the sequence. Last tries run one at a time."""
        queue, length, needs_vision = self.queue, request.length, has_images(request)

        def may_go(spare: int) -> bool:
            if len(queue.ready) <= spare or (is_last_try and self._is_last_try_running):
                return False
            return bool(queue.eligible(length, has_images=needs_vision))

        keep_alive_at = time.monotonic() + (KEEP_ALIVE_S if has_started else FIRST_KEEP_ALIVE_S)
        while not may_go(spare):
            may_take_images = queue.has_taken_images or len(queue.ready) < len(queue.endpoints)
            workers = filter(None, (endpoint.status for endpoint in queue.endpoints))
            if (
                needs_vision
                and not may_take_images
                and (why := why_no_worker_takes_images(workers))
            ):
                raise PreconditionError(why)
            if queue.health.awaits_handover:  # the old node first finishes its requests
                deadline.restart()
            if any(endpoint.is_starting for endpoint in queue.endpoints):
                deadline.note_starting_replica()
            has_expired = deadline.has_passed
            if has_expired and may_go(spare=0):
                return  # the fleet has shrunk for good, so no spare will come
            if has_expired or (queue.health.is_hopeless and not queue.ready):
                waited = f" after {deadline.limit_s:g} s" if has_expired else ""
                lacking = (
                    f"none that {'takes images' if needs_vision else 'is large enough'} has started"
                )
                reason = lacking if queue.ready else queue.health.reason or lacking
                raise UnavailableError(f"No worker can serve {queue.model}{waited}: {reason}")
            if time.monotonic() >= keep_alive_at:
                keep_alive_at = time.monotonic() + KEEP_ALIVE_S
                yield EngineOutput()
            else:
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(queue.changed.wait(), 0.25)


async def _handed_over(
    request: EngineRequest, hand_over: HandOver | None, error: UnavailableError
) -> AsyncGenerator[EngineOutput, None]:
    """The rest of a sequence from the new node. Where that cannot be reached, `error` is raised."""
    if hand_over is None:
        raise error
    try:
        async with contextlib.aclosing(hand_over(request)) as outputs:
            async for output in outputs:
                yield output
    except (OSError, EOFError):
        raise error from None
