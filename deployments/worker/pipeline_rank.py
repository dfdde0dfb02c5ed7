"""A Ray actor around one of a split model's later shards. Ray's own calls carry the ring."""

import asyncio
import itertools
import os
import queue
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

import ray

from deployments.worker.model_distribution import Origin, obtain_part
from servicer.config import ModelConfig
from servicer.logs import configure_logging
from servicer.models.layers import ModelPartition
from servicer.protocol.errors import UnavailableError

# It ends when the first shard has not asked after it for this long, as when that Mac sleeps.
LEASE_S = 15
# `run` keeps one, `take` waits in another, and the other calls return at once.
THREADS = 4


@dataclass(frozen=True, slots=True)
class RankReport:
    # From 0 to 1 while it fetches its files.
    progress: float | None = None
    peak_bytes: int = 0


class PipelineRank:
    """The Ring of its follower. Its threads may take calls out of order, so each has a number."""

    def __init__(self) -> None:
        configure_logging()
        self._arrived: dict[int, Any] = {}
        self._arrival = threading.Condition()
        self._received, self._sent = 0, itertools.count()
        self._following: Any = None
        self._returning: queue.SimpleQueue[object] = queue.SimpleQueue()
        self._progress: float | None = None
        self._peak_bytes: Callable[[], int] = int
        self._unasked_s = 0
        threading.Thread(target=self._end_when_forgotten, daemon=True).start()

    def run(self, config: ModelConfig, part: ModelPartition, origin: Origin, following: Any) -> str:
        """It returns only the cause for which its layers do not load. The last has no successor."""
        # Importing MLX takes seconds, which the ingress is spared.
        from servicer.engine.distributed.worker import PipelineWorker
        from servicer.engine.model_runner.device import peak_bytes

        self._following, self._peak_bytes = following, peak_bytes
        try:
            folder = asyncio.run(obtain_part(config, part, origin, self._note_download))
            self._progress = None
            follower = PipelineWorker(self, folder, config, part)
        except UnavailableError as error:
            return error.message
        except Exception as error:
            return f"The model failed to start: {error}"
        return follower.serve()

    @ray.method(max_task_retries=3)
    def deliver(self, number: int, message: object) -> None:
        """It is sent again after a dropped connection, and so may come twice."""
        with self._arrival:
            if number >= self._received:
                self._arrived[number] = message
                self._arrival.notify()

    def take(self) -> object:
        """For the first shard, which is a Serve replica and so takes no plain calls."""
        return self._returning.get()

    def pulse(self) -> RankReport:
        self._unasked_s = 0
        return RankReport(self._progress, self._peak_bytes())

    def send(self, message: object) -> None:
        if self._following:
            self._following.deliver.remote(next(self._sent), message)
        else:
            self._returning.put(message)

    def receive(self) -> Any:
        with self._arrival:
            self._arrival.wait_for(lambda: self._received in self._arrived)
            self._received += 1
            return self._arrived.pop(self._received - 1)

    def _note_download(self, progress: float) -> None:
        self._progress = progress

    def _end_when_forgotten(self) -> NoReturn:
        while self._unasked_s < LEASE_S:
            time.sleep(1)
            self._unasked_s += 1
        os._exit(0)
