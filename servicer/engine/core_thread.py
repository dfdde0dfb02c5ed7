"""The one thread that makes every MLX call for a model."""

import asyncio
import contextlib
import logging
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, Protocol, TypeVar

import mlx.core as mx

from servicer.engine.scheduler.capabilities import KvCost, ModelCapabilities
from servicer.engine.scheduler.pooling import PoolingScheduler
from servicer.engine.scheduler.scheduler import Scheduler
from servicer.engine.scheduler.sequence import Sequence
from servicer.protocol.errors import FleetError, UnavailableError
from servicer.protocol.pipeline import PipelineBrokenError
from servicer.protocol.prefix_keys import CachedPrefixes
from servicer.protocol.status import EngineLoad

logger = logging.getLogger(__name__)

Result = TypeVar("Result")

THREAD_NAME = "mlx"
STUCK_AFTER_S = 60.0
RELEASE_BUFFERS_AFTER_S = 5.0
# A cancellation is only a flag, and wakes nobody.
LOOK_AGAIN_S = 0.05


class AnyEngineCore(Protocol):
    """What a Loop and an EncoderLoop both have."""

    capabilities: ModelCapabilities
    takes_images: bool
    # Bytes, for each shard.
    held: tuple[int, ...]
    least: tuple[int, ...]

    @property
    def note(self) -> str: ...

    @property
    def scheduler(self) -> Scheduler | PoolingScheduler: ...

    def add(self, sequence: Sequence, grammar: Any = None) -> None: ...

    def set_memory_limits(self, sizes: tuple[int, ...]) -> None: ...

    def step(self) -> bool: ...

    def list_prefixes(self) -> CachedPrefixes: ...


class EngineCoreThread:
    """Makes the loop and then steps it. Other threads reach it through `call`."""

    def __init__(self, make_loop: Callable[[], AnyEngineCore]) -> None:
        self.loaded: Future[None] = Future()
        self.load = EngineLoad()
        self.note, self.capabilities, self.takes_images = "", ModelCapabilities(KvCost(0)), False
        self.held: tuple[int, ...] = ()
        self.least: tuple[int, ...] = ()
        self.cached = CachedPrefixes()
        self._ending: str | None = None
        self._step_started: float | None = None
        self._inbox: queue.SimpleQueue[Callable[[AnyEngineCore], None]] = queue.SimpleQueue()
        self._thread = threading.Thread(
            target=self._run, args=(make_loop,), name=THREAD_NAME, daemon=True
        )
        self._thread.start()

    @property
    def fault(self) -> str | None:
        """Why the engine cannot make progress, if it cannot."""
        started = self._step_started
        if started is not None and time.monotonic() - started > STUCK_AFTER_S:
            return f"the engine has been stuck in one step for over {STUCK_AFTER_S:g} s"
        return self._ending

    def call(self, function: Callable[[AnyEngineCore], Result]) -> Future[Result]:
        """Run `function` between two steps. The future never resolves if the engine has ended."""
        future: Future[Result] = Future()

        def run(loop: AnyEngineCore) -> None:
            wanted = future.set_running_or_notify_cancel()
            result = function(loop)
            self.load = loop.scheduler.load()
            if wanted:
                future.set_result(result)

        self._inbox.put(run)
        return future

    def stop(self, cause: str = "the engine has stopped") -> None:
        """This blocks until the current step ends."""
        self._ending = self._ending or cause
        self._inbox.put(lambda loop: None)
        self._thread.join(timeout=10)

    def _run(self, make_loop: Callable[[], AnyEngineCore]) -> None:
        self.loaded.set_running_or_notify_cancel()
        try:
            loop = make_loop()
            self.note, self.capabilities, self.takes_images = (
                loop.note,
                loop.capabilities,
                loop.takes_images,
            )
            self.held, self.least = loop.held, loop.least
            self.load = loop.scheduler.load()
        except Exception as error:
            known = isinstance(error, FleetError)
            self._ending = str(error) if known else f"The model failed to start: {error}"
            self.loaded.set_exception(UnavailableError(self._ending))
        else:
            self.loaded.set_result(None)
            self._serve(loop)
        finally:
            mx.clear_cache()
            mx.clear_streams()

    def _serve(self, loop: AnyEngineCore) -> None:
        try:
            while self._ending is None:
                if not loop.scheduler.has_work:
                    self._wait_for_work()(loop)
                self._step_started = time.monotonic()
                for _ in range(self._inbox.qsize()):
                    self._inbox.get()(loop)
                has_worked = loop.step()
                self.cached = loop.list_prefixes()
                self.load, self.held = loop.scheduler.load(), loop.held
                self._step_started = None
                if loop.scheduler.has_work and not has_worked:
                    with contextlib.suppress(queue.Empty):
                        self._inbox.get(timeout=LOOK_AGAIN_S)(loop)
        except PipelineBrokenError as error:
            self._ending, self._step_started = error.message, None
        except Exception as error:
            logger.exception("The engine died")
            self._ending, self._step_started = f"the engine died: {str(error)[:300]}", None
        for sequence in loop.scheduler.sequences:
            sequence.send(UnavailableError(f"The request was cut short: {self._ending}."))

    def _wait_for_work(self) -> Callable[[AnyEngineCore], None]:
        try:
            return self._inbox.get(timeout=RELEASE_BUFFERS_AFTER_S)
        except queue.Empty:
            mx.clear_cache()
            return self._inbox.get()


def call_soon(
    events: asyncio.AbstractEventLoop, function: Callable[..., None], *given: Any
) -> None:
    """The way back from the MLX thread, which may outlive the event loop."""
    with contextlib.suppress(RuntimeError):
        events.call_soon_threadsafe(function, *given)
