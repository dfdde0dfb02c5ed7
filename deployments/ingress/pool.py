"""The workers that have the same weights under one model's name, as the ingress sees them."""

import asyncio
import time
from collections.abc import Callable

from deployments import ray_internals
from deployments.ingress.backlog import Backlog
from deployments.ingress.link import Link, Poller
from deployments.ingress.seat import Seat
from servicer.config import ModelConfig
from servicer.protocol.backend import GenerateRequest
from servicer.protocol.status import Health, WorkerStatus, joined_names
from servicer.serving.vision_support import why_no_worker_takes_images


class Pool:
    def __init__(self, config: ModelConfig, poller: Poller, note: Callable[[str], None]) -> None:
        self.config = config
        self.changed = asyncio.Event()
        self.backlog = Backlog(self.able, self.kv_peers)
        self.seats: list[Seat] = []
        self.open_sequences = 0
        # While no worker serves: what the supervisor makes of that, and whether to wait for one.
        self.outlook = Health(False, "waiting for a worker to start")
        self.is_hopeless = False
        # By machine, also for one that is away: the longest sequence that its worker last held.
        self.rooms: dict[str, int] = {}
        self._has_seen = False
        self._poller = poller
        self._note = note

    @property
    def serving(self) -> list[Link]:
        return [seat.link for seat in self.seats if seat.link and seat.link.state == "serving"]

    def kv_peers(self) -> list[Link]:
        """The workers that would answer a question about their states."""
        leaving = (s for s in self.seats if s.assignment.leaving and not s.is_deleted)
        return self.serving + [
            seat.link
            for seat in leaving
            if seat.link and seat.link.state == "draining" and not seat.is_restarting
            if not seat.link.loss
        ]

    def statuses(self) -> list[WorkerStatus]:
        return [status for seat in self.seats if seat.link and (status := seat.link.status)]

    def refresh(self) -> None:
        """Follow the replica that Serve has in each seat."""
        for seat in self.seats:
            replica = next(iter(ray_internals.routable_replicas(seat.handle)), None)
            is_back = seat.link and seat.link.is_retired and not seat.assignment.leaving
            if seat.link and (seat.link.replica != replica or is_back):
                seat.link.retire()
                seat.is_restarting = True
                if replica or not seat.link.claims:
                    seat.crashes = 0 if seat.link.has_served else seat.crashes + 1
                    seat.link = None
            if replica and not seat.link and not seat.is_deleted:
                seat.link = Link(
                    replica,
                    seat.handle,
                    seat.assignment,
                    seat.machines,
                    poller=self._poller,
                    on_change=self._on_change,
                    on_progress=self.backlog.dispatch,
                )
            if seat.link and seat.link.state in ("downloading", "loading", "serving"):
                seat.heard_at = time.monotonic()
                seat.is_restarting = seat.link.state != "serving"
        self.rooms |= {m.name: link.room for link in self.serving for m in link.machines}

    def health(self) -> Health:
        return Health(True) if self.serving else self.outlook

    @property
    def vision_unsupported_reason(self) -> str:
        """Why images are not worth waiting for, if they are not."""
        one_may_come = self._has_seen or len(self.serving) < len(self.seats)
        return "" if one_may_come else why_no_worker_takes_images(self.statuses())

    def able(self, request: GenerateRequest) -> list[Link]:
        """The serving workers that can hold the sequence. If none ever could, any may refuse it."""
        length = len(request.prompt) + len(request.resumed)
        is_too_long = max(self.rooms.values(), default=0) <= length
        return [
            link
            for link in self.serving
            if link.room > length or is_too_long
            if not request.images or link.takes_images
        ]

    async def flush_cache(self) -> int:
        return sum(await asyncio.gather(*(link.flush_cache() for link in self.kv_peers())))

    def close(self) -> None:
        for seat in self.seats:
            if seat.link:
                seat.link.retire()

    def _on_change(self, status: WorkerStatus) -> None:
        self._has_seen |= status.takes_images
        if status.state == "serving":
            self.rooms |= {m.name: status.load.max_sequence_tokens for m in status.machines}
        self._note(f"{self.config.name} on {describe(status)}")
        self.changed.set()
        self.changed = asyncio.Event()
        self.backlog.dispatch()


def describe(status: WorkerStatus) -> str:
    if status.state == "failed":
        return f"{joined_names(status.machines)} failed: {status.detail}"
    return f"{joined_names(status.machines)} is {status.state}"
