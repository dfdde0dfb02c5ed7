"""A pipeline group: starts and watches the later ranks of a split model, from its first rank."""

import asyncio
import contextlib
import itertools
import queue
import threading
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import ray

from deployments import timeouts
from deployments.spec import RankAllocation, ReplicaSpec
from deployments.worker.api import RankFailure
from deployments.worker.model_distribution import obtain_files
from deployments.worker.pipeline_rank import THREADS, PipelineRank, RankReport
from servicer.config import ModelConfig
from servicer.models.hub import Progress
from servicer.models.layers import ModelPartition
from servicer.protocol.errors import UnavailableError
from servicer.protocol.pipeline import PipelineBrokenError
from servicer.protocol.status import RankStatus, WorkerStatus

if TYPE_CHECKING:
    from servicer.engine.async_engine import AsyncEngine, Obtain
    from servicer.engine.distributed.messages import PipelineMessage

RANK_HEARTBEAT_INTERVAL_S = 0.5


class PipelineGroup:
    """The first rank's PipelineChannel. The other ranks are its actors, which end with it."""

    def __init__(self, spec: ReplicaSpec, rank_class: type[PipelineRank]) -> None:
        self.failure: RankFailure | None = None
        self._spec, self._rank_class = spec, rank_class
        self._layers = [range(*rank.layers or (0,)) for rank in spec.ranks]
        self._actors: list[Any] = []
        self._reports = [RankReport()] * len(spec.ranks)
        self._sent = itertools.count()
        # Each is a call of `take` that has ended, or None once the group has.
        self._returned: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._ending = ""
        self._is_loaded = False

    @property
    def progress_steps(self) -> int:
        return sum(report.progress_steps for report in self._reports)

    async def run(self, engine: "AsyncEngine", obtain_whole: "Obtain") -> None:
        """Start the engine and the ranks. This returns once a rank is lost, and all are ended."""
        self._actors = await asyncio.to_thread(
            lambda: [*map(self._new_actor, self._spec.ranks[1:])]
        )
        try:
            async with asyncio.TaskGroup() as tasks:
                for number in range(1, len(self._layers)):
                    tasks.create_task(self._watch(number))
                tasks.create_task(self._load(engine, obtain_whole, tasks))
        except* _RankLostError as lost:
            (self.failure,) = lost.exceptions[0].args
            self.close(f"a Mac of its group has failed: {self.failure.cause}")
            await engine.abandon(self._ending)
        except* Exception as failed:
            self.close("the group failed to start")
            raise UnavailableError(
                str(failed.exceptions[0]) or repr(failed.exceptions[0])
            ) from None

    def describe(self, status: WorkerStatus, held: tuple[int, ...]) -> WorkerStatus:
        """The engine's status, with each rank's. The reader fills in the machines."""
        from servicer.engine.model_runner.device import peak_bytes

        peaks = [peak_bytes(), *(report.peak_bytes for report in self._reports[1:])]
        sizes = zip(self._layers, itertools.chain(held, itertools.repeat(0)), peaks, strict=False)
        shards = tuple(
            RankStatus(status.machine, tuple(own), limit, peak) for own, limit, peak in sizes
        )
        every = (status.progress, *(report.progress for report in self._reports))
        if status.state != "failed" and (fetching := [p for p in every if p is not None]):
            status = replace(status, state="downloading", progress=min(fetching))
        return replace(status, shards=shards)

    def close(self, cause: str) -> None:
        self._ending = self._ending or cause
        self._returned.put(None)
        for actor in self._actors:
            # It blocks while there is no head, and the rank then exits when its lease ends.
            threading.Thread(target=ray.kill, args=(actor,), daemon=True).start()

    def send(self, message: "PipelineMessage") -> None:
        self._actors[0].deliver.remote(next(self._sent), message)

    def receive(self) -> "PipelineMessage":
        if not self._ending:
            self._actors[-1].take.remote().future().add_done_callback(self._returned.put)
            if (call := self._returned.get()) and not (error := call.exception()):
                message: PipelineMessage = call.result()
                return message
            # If a rank has died, its watch is about to say which.
            with contextlib.suppress(queue.Empty):
                self._returned.get(timeout=0 if self._ending else timeouts.STREAM_TIMEOUT_S)
        raise PipelineBrokenError(self._ending or f"a message between its Macs was lost: {error}")

    def _new_actor(self, rank: RankAllocation) -> Any:
        options: dict[str, Any] = {
            "num_cpus": 0,
            # For the cluster's other applications to see.
            "memory": rank.memory_request,
            "label_selector": {"ray.io/node-id": rank.node},
            "max_concurrency": THREADS,
        }
        return ray.remote(self._rank_class).options(**options).remote()

    async def _load(
        self, engine: "AsyncEngine", obtain_whole: "Obtain", tasks: asyncio.TaskGroup
    ) -> None:
        from servicer.engine.core import PipelineSetup

        config, files = self._spec.revision.config, self._spec.revision.manifests[0]
        parts = [ModelPartition(files, layers, self._layers[-1].stop) for layers in self._layers]
        for number, actor in enumerate(self._actors, 1):
            following = next(iter(self._actors[number:]), None)
            running = actor.run.remote(config, parts[number], following)
            tasks.create_task(self._await_end(number, running))

        async def obtain(wanted: ModelConfig, report: Progress) -> Path:
            if wanted != config:  # the draft model
                return await obtain_whole(wanted, report)
            return await obtain_files(config, files, report, parts[0].files)

        await engine.start(obtain, PipelineSetup(parts[0], self))
        self._is_loaded = True

    async def _await_end(self, number: int, running: Any) -> None:
        try:
            raise _RankLostError(RankFailure(number, await running, is_load_failure=True))
        except ray.exceptions.RayTaskError as error:
            raise _RankLostError(
                RankFailure(number, f"its engine died: {str(error.cause)[:300]}")
            ) from None
        except ray.exceptions.RayError:
            raise _RankLostError(RankFailure(number, "its process ended")) from None

    async def _watch(self, number: int) -> None:
        """Send heartbeats to a rank. It counts ticks, since this Mac's sleep moves the clock."""
        while True:
            asking = asyncio.ensure_future(self._actors[number - 1].heartbeat.remote())
            with contextlib.ExitStack() as stack:
                stack.callback(asking.cancel)
                for waited_s in itertools.count(1):
                    if (await asyncio.wait([asking], timeout=1))[0]:
                        break
                    loading_s = timeouts.LOADING_RANK_TIMEOUT_S
                    if waited_s >= (timeouts.STREAM_TIMEOUT_S if self._is_loaded else loading_s):
                        raise _RankLostError(RankFailure(number, "it fell silent"))
            if asking.exception():
                raise _RankLostError(RankFailure(number, "its process ended"))
            self._reports[number] = asking.result()
            await asyncio.sleep(RANK_HEARTBEAT_INTERVAL_S)


class _RankLostError(Exception):
    """Ends the group's tasks. Its one argument is the RankFailure."""
