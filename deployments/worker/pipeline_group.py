"""Starts and watches the later shards of a split model, for the replica that is its first."""

import asyncio
import contextlib
import itertools
import queue
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import ray

from deployments.ledger import Share
from deployments.worker import pipeline_rank as shard
from deployments.worker.model_distribution import find_origin, obtain_model, obtain_part
from deployments.worker.pipeline_rank import RankReport
from servicer.config import ModelConfig
from servicer.models.hub import Progress
from servicer.models.layers import ModelPartition
from servicer.protocol.errors import UnavailableError
from servicer.protocol.pipeline import PipelineBrokenError
from servicer.protocol.status import RankStatus, WorkerStatus

if TYPE_CHECKING:
    from servicer.engine.async_engine import AsyncEngine

# A frozen node raises no error, so silence is the only sign of it. A shard that is starting may
# be slow to answer, and no stream waits for it.
LOST_AFTER_S = 5
LOST_WHILE_LOADING_S = 120
PULSE_EVERY_S = 0.5


@dataclass(frozen=True, slots=True)
class RankFailure:
    shard: int
    cause: str
    is_load_failure: bool = False


class PipelineGroup:
    """It is the Ring of the first shard. The others are its actors, and Ray ends them with it."""

    def __init__(self, config: ModelConfig, shares: Sequence[Share], shard_class: type) -> None:
        self.loss: RankFailure | None = None
        self._config, self._shares, self._shard_class = config, shares, shard_class
        self._layers = [range(*share.layers or (0,)) for share in shares]
        self._actors: list[Any] = []
        self._pulses = [RankReport()] * len(shares)
        self._sent = itertools.count()
        # Each is a call that has ended, or the cause for which the group has.
        self._returned: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._ending = ""
        self._is_loaded = False

    async def run(self, engine: "AsyncEngine") -> None:
        """Start the engine and the shards. This returns once a shard is lost, and all are ended."""
        self._actors = await asyncio.to_thread(lambda: [*map(self._new_actor, self._shares[1:])])
        try:
            async with asyncio.TaskGroup() as tasks:
                for number in range(1, len(self._shares)):
                    tasks.create_task(self._watch(number))
                tasks.create_task(self._load(engine, tasks))
        except* _LostError as lost:
            (self.loss,) = lost.exceptions[0].args
            self.close(f"a Mac of its group has failed: {self.loss.cause}")
            await engine.abandon(self._ending)
        except* Exception as failed:
            self.close("the group failed to start")
            raise UnavailableError(
                str(failed.exceptions[0]) or repr(failed.exceptions[0])
            ) from None

    def describe(self, status: WorkerStatus, held: tuple[int, ...]) -> WorkerStatus:
        """The ingress knows the machines."""
        from servicer.engine.model_runner.device import peak_bytes

        peaks = [peak_bytes(), *(pulse.peak_bytes for pulse in self._pulses[1:])]
        sizes = zip(self._layers, itertools.chain(held, itertools.repeat(0)), peaks, strict=False)
        shards = tuple(RankStatus(status.machine, tuple(own), *rest) for own, *rest in sizes)
        every = (status.progress, *(pulse.progress for pulse in self._pulses))
        if status.state != "failed" and (fetching := [p for p in every if p is not None]):
            status = replace(status, state="downloading", progress=min(fetching))
        return replace(status, shards=shards)

    def close(self, cause: str) -> None:
        self._ending = self._ending or cause
        self._returned.put(None)
        for actor in self._actors:
            ray.kill(actor)

    def send(self, message: object) -> None:
        self._actors[0].deliver.remote(next(self._sent), message)

    def receive(self) -> Any:
        if not self._ending:
            self._actors[-1].take.remote().future().add_done_callback(self._returned.put)
            if (call := self._returned.get()) and not (error := call.exception()):
                return call.result()
            # If a shard has died, the watch is about to say which.
            with contextlib.suppress(queue.Empty):
                self._returned.get(timeout=LOST_AFTER_S * (not self._ending))
        raise PipelineBrokenError(self._ending or f"a message between its Macs was lost: {error}")

    def _new_actor(self, share: Share) -> Any:
        options: dict[str, Any] = {
            "num_cpus": 0,
            # For the cluster's other applications to see.
            "memory": share.memory_request,
            "label_selector": {"ray.io/node-id": share.node},
            "max_concurrency": shard.THREADS,
        }
        return ray.remote(self._shard_class).options(**options).remote()

    async def _load(self, engine: "AsyncEngine", tasks: asyncio.TaskGroup) -> None:
        from servicer.engine.core import PipelineSetup

        config, origin = self._config, await find_origin(self._config)
        parts = [
            ModelPartition(origin.manifest, layers, self._layers[-1].stop)
            for layers in self._layers
        ]
        for number, actor in enumerate(self._actors, 1):
            following = next(iter(self._actors[number:]), None)
            running = actor.run.remote(config, parts[number], origin, following)
            tasks.create_task(self._await_end(number, running))

        async def obtain(wanted: ModelConfig, report: Progress) -> Path:
            if wanted is not config:  # the draft model
                return await obtain_model(wanted, report)
            return await obtain_part(config, parts[0], origin, report)

        await engine.start(obtain, PipelineSetup(parts[0], self))
        self._is_loaded = True

    async def _await_end(self, number: int, running: Any) -> None:
        try:
            raise _LostError(RankFailure(number, await running, is_load_failure=True))
        except ray.exceptions.RayTaskError as error:
            raise _LostError(
                RankFailure(number, f"its engine died: {str(error.cause)[:300]}")
            ) from None
        except ray.exceptions.RayError:
            raise _LostError(RankFailure(number, "its process ended")) from None

    async def _watch(self, number: int) -> None:
        """Seconds are counted and not read from a clock, as it may be this Mac that has slept."""
        while True:
            asking = asyncio.ensure_future(self._actors[number - 1].pulse.remote())
            with contextlib.ExitStack() as stack:
                stack.callback(asking.cancel)
                for waited_s in itertools.count(1):
                    if (await asyncio.wait([asking], timeout=1))[0]:
                        break
                    if waited_s >= (LOST_AFTER_S if self._is_loaded else LOST_WHILE_LOADING_S):
                        raise _LostError(RankFailure(number, "it fell silent"))
            if asking.exception():
                raise _LostError(RankFailure(number, "its process ended"))
            self._pulses[number] = asking.result()
            await asyncio.sleep(PULSE_EVERY_S)


class _LostError(Exception):
    """Its one argument is the Loss."""
