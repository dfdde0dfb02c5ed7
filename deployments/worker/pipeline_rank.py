"""A Ray actor around a pipeline rank after the first. Ray's own calls carry its messages."""

import asyncio
import itertools
import os
import queue
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NoReturn

import ray

from deployments import timeouts
from deployments.worker.model_distribution import obtain_files
from servicer.config import ModelConfig
from servicer.libraries import keep_open_file_limit
from servicer.logs import configure_logging
from servicer.models.layers import ModelPartition
from servicer.protocol.errors import UnavailableError
from servicer.protocol.progress import progress_steps

if TYPE_CHECKING:
    from servicer.engine.distributed.messages import PipelineMessage

# The actor's threads: `run` keeps one, `take` waits in another, and other calls return at once.
THREADS = 4


@dataclass(frozen=True, slots=True)
class RankReport:
    """A rank's answer to a heartbeat."""

    # From 0 to 1 while it fetches its files.
    progress: float | None = None
    peak_bytes: int = 0
    progress_steps: int = 0


class PipelineRank:
    """The PipelineChannel of a later rank. Calls may run out of order, so each has a number."""

    def __init__(self) -> None:
        configure_logging()
        keep_open_file_limit()
        self._arrived: dict[int, PipelineMessage] = {}
        self._arrival = threading.Condition()
        self._received, self._sent = 0, itertools.count()
        self._following: Any = None
        self._returning: queue.SimpleQueue[PipelineMessage] = queue.SimpleQueue()
        self._progress: float | None = None
        self._peak_bytes: Callable[[], int] = lambda: 0
        self._silent_s = 0
        threading.Thread(target=self._exit_when_lease_ends, daemon=True).start()

    def run(self, config: ModelConfig, part: ModelPartition, following: Any) -> str:
        """Load the layers and serve. This returns only if they do not load, with the cause."""
        # Importing MLX takes seconds, which the ingress is spared.
        from servicer.engine.distributed.worker import PipelineWorker
        from servicer.engine.model_runner.device import peak_bytes

        self._following, self._peak_bytes = following, peak_bytes
        try:
            folder = asyncio.run(
                obtain_files(config, part.manifest, self._note_download, part.files)
            )
            self._progress = None
            worker = PipelineWorker(self, folder, config, part)
        except UnavailableError as error:
            return error.message
        except Exception as error:
            return f"The model failed to start: {error}"
        return worker.serve()

    @ray.method(max_task_retries=3)
    def deliver(self, number: int, message: "PipelineMessage") -> None:
        """Take a message from the rank before. After a dropped connection it may come twice."""
        with self._arrival:
            if number >= self._received:
                self._arrived[number] = message
                self._arrival.notify()

    def take(self) -> "PipelineMessage":
        """The last rank's next message. The first rank, a Serve replica, takes no plain calls."""
        return self._returning.get()

    def heartbeat(self) -> RankReport:
        self._silent_s = 0
        return RankReport(self._progress, self._peak_bytes(), progress_steps())

    def send(self, message: "PipelineMessage") -> None:
        if self._following:
            self._following.deliver.remote(next(self._sent), message)
        else:
            self._returning.put(message)

    def receive(self) -> "PipelineMessage":
        with self._arrival:
            self._arrival.wait_for(lambda: self._received in self._arrived)
            self._received += 1
            return self._arrived.pop(self._received - 1)

    def _note_download(self, progress: float) -> None:
        self._progress = progress

    def _exit_when_lease_ends(self) -> NoReturn:
        while self._silent_s < timeouts.RANK_LEASE_S:
            time.sleep(1)
            self._silent_s += 1
        os._exit(0)
