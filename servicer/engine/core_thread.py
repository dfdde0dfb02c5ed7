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

from servicer.engine.device_lock import DeviceLock
from servicer.engine.model_runner import device
from servicer.engine.scheduler.capabilities import KvCost, ModelCapabilities
from servicer.engine.scheduler.scheduler import Scheduler
from servicer.engine.scheduler.turns import TurnScheduler
from servicer.protocol.errors import FleetError, UnavailableError
from servicer.protocol.pipeline import PipelineBrokenError
from servicer.protocol.prefix_keys import CachedPrefixes
from servicer.protocol.status import EngineLoad

logger = logging.getLogger(__name__)

Result = TypeVar("Result")
Core = TypeVar("Core")

THREAD_NAME = "mlx"
STUCK_AFTER_S = 60.0
# An idle engine empties MLX's pool after this long. A long prefill leaves it full of sizes that no
# later step asks for, so a Mac that gets a request every few seconds would never get that back.
RELEASE_BUFFERS_AFTER_S = 1.0
# After its last step, the engine gives a GPU a tiny job at each tick for this long, which covers
# the gaps between an agent's turns.
KEEP_WARM_S, TICK_S = 120.0, 0.5
# How often to poll while every sequence waits. A cancellation only sets a flag, and wakes no
# thread.
POLL_INTERVAL_S = 0.05


class AnyEngineCore(Protocol):
    """What the thread needs of the core of a model that generates, pools or transcribes."""

    capabilities: ModelCapabilities
    takes_images: bool
    # For each pipeline rank: the bytes that it may be using, and its lowest workable memory limit.
    memory_held: tuple[int, ...]
    min_memory: tuple[int, ...]

    @property
    def note(self) -> str: ...

    @property
    def scheduler(self) -> Scheduler | TurnScheduler[Any]: ...

    def set_memory_limits(self, sizes: tuple[int, ...]) -> None: ...

    def step(self) -> bool: ...

    def list_prefixes(self) -> CachedPrefixes: ...


class EngineCoreThread:
    """Builds an engine core on a new thread, and steps it while it has work.

    Other threads reach the core through `call`, or read the copies of its status that are kept in
    this object's attributes.
    """

    def __init__(self, make_core: Callable[[], AnyEngineCore], node: str) -> None:
        self.loaded: Future[None] = Future()
        self.load = EngineLoad()
        self.note = ""
        self.capabilities = ModelCapabilities(KvCost(0))
        self.takes_images = False
        self.memory_held: tuple[int, ...] = ()
        self.min_memory: tuple[int, ...] = ()
        self.cached = CachedPrefixes()
        self._device_lock = DeviceLock(node)
        self._stop_cause: str | None = None
        self._step_started: float | None = None
        self._worked_at = time.monotonic()
        self._inbox: queue.SimpleQueue[Callable[[AnyEngineCore], None]] = queue.SimpleQueue()
        self._thread = threading.Thread(
            target=self._run, args=(make_core,), name=THREAD_NAME, daemon=True
        )
        self._thread.start()

    @property
    def fault(self) -> str | None:
        """Why the engine cannot make progress, if it cannot."""
        started = self._step_started
        if started is not None and time.monotonic() - started > STUCK_AFTER_S:
            return f"the engine has been stuck in one step for over {STUCK_AFTER_S:g} s"
        return self._stop_cause

    def call(self, function: Callable[[AnyEngineCore], Result]) -> Future[Result]:
        """Run `function` between two steps. The future never resolves if the engine has ended."""
        future: Future[Result] = Future()

        def run(core: AnyEngineCore) -> None:
            wanted = future.set_running_or_notify_cancel()
            result = function(core)
            self.load, self.min_memory = core.scheduler.load(), core.min_memory
            if wanted:
                future.set_result(result)

        self._inbox.put(run)
        return future

    def stop(self, cause: str = "the engine has stopped") -> None:
        """End the thread and fail its sequences with `cause`.

        Blocks until the current step ends.
        """
        self._stop_cause = self._stop_cause or cause
        self._inbox.put(lambda core: None)
        self._thread.join(timeout=10)

    def _run(self, make_core: Callable[[], AnyEngineCore]) -> None:
        self.loaded.set_running_or_notify_cancel()
        try:
            core = make_core()
            self.note = core.note
            self.capabilities = core.capabilities
            self.takes_images = core.takes_images
            self.memory_held = core.memory_held
            self.min_memory = core.min_memory
            self.load = core.scheduler.load()
        except Exception as error:
            known = isinstance(error, FleetError)
            self._stop_cause = str(error) if known else f"The model failed to start: {error}"
            self.loaded.set_exception(UnavailableError(self._stop_cause))
        else:
            self.loaded.set_result(None)
            self._serve(core)
        finally:
            self._device_lock.hold(False)
            mx.clear_cache()
            mx.clear_streams()

    def _serve(self, core: AnyEngineCore) -> None:
        try:
            while self._stop_cause is None:
                if not core.scheduler.has_work:
                    self._device_lock.hold(False)
                    self._wait_for_work()(core)
                self._step_started = time.monotonic()
                for _ in range(self._inbox.qsize()):
                    self._inbox.get()(core)
                self._share_device(core.scheduler)
                if has_worked := core.step():
                    self._worked_at = time.monotonic()
                self.cached = core.list_prefixes()
                self.load = core.scheduler.load()
                self.memory_held = core.memory_held
                self._step_started = None
                if core.scheduler.has_work and not has_worked:
                    with contextlib.suppress(queue.Empty):
                        self._inbox.get(timeout=POLL_INTERVAL_S)(core)
        except PipelineBrokenError as error:
            self._stop_cause = error.message
        except Exception as error:
            logger.exception("The engine died")
            self._stop_cause = f"the engine died: {str(error)[:300]}"
        self._step_started = None
        for sequence in core.scheduler.sequences:
            sequence.send(UnavailableError(f"The request was cut short: {self._stop_cause}."))

    def _share_device(self, scheduler: Scheduler | TurnScheduler[Any]) -> None:
        """Tell the Mac's other workers of this one's interactive work, and learn of theirs."""
        lock = self._device_lock
        lock.hold(any(s.request.priority == "interactive" for s in scheduler.sequences))
        scheduler.turns.is_device_busy = lock.is_held_by_another()

    def _wait_for_work(self) -> Callable[[AnyEngineCore], None]:
        """Block until a call arrives. Meanwhile keep a GPU warm for a time, and free the pool."""
        while True:
            idle_s = time.monotonic() - self._worked_at
            keeps_warm = device.has_gpu() and idle_s < KEEP_WARM_S
            is_settled = idle_s > RELEASE_BUFFERS_AFTER_S
            if is_settled:
                device.release_pool()
            with contextlib.suppress(queue.Empty):
                return self._inbox.get(timeout=None if is_settled and not keeps_warm else TICK_S)
            if keeps_warm:
                device.keep_warm()


def core_of(kind: type[Core], core: AnyEngineCore) -> Core:
    """The core, which validation has already matched with the kind of the work."""
    assert isinstance(core, kind)
    return core


def call_soon(
    event_loop: asyncio.AbstractEventLoop, function: Callable[..., None], *arguments: Any
) -> None:
    """Run a function on the event loop from the MLX thread, unless the loop has closed."""
    with contextlib.suppress(RuntimeError):
        event_loop.call_soon_threadsafe(function, *arguments)
