"""One model of the config, with what the supervisor has learnt of it."""

import asyncio
import hashlib
import time
from collections.abc import Iterable
from dataclasses import dataclass

from deployments.controller import placement
from deployments.controller.autoscaler import Autoscaler
from deployments.worker.model_distribution import measure_division, measure_footprint, use_of_extra
from servicer.config import ModelConfig
from servicer.models.footprint import Footprint, LayerFootprint
from servicer.protocol.errors import UnavailableError
from servicer.protocol.status import Machine, WorkerStatus

MEASURE_AGAIN_S = 10.0
FIRST_RETRY_S = 5.0
LAST_RETRY_S = 300.0
# A failure that nothing has come back to is no longer shown after this long.
FORGET_AFTER_S = 600.0
# By then Ray has given up a node that does not answer.
SHUN_FOR_S = 90.0


@dataclass(frozen=True, slots=True)
class Failure:
    status: WorkerStatus
    pause_s: float
    retry_at: float


class Wish:
    def __init__(self, config: ModelConfig, code: str, demand: Autoscaler) -> None:
        """`code` stands for all that shapes a worker apart from its model's config."""
        self.config = config
        self.version = version_of(config, code)
        self.demand = demand
        self.footprint: Footprint | None = None
        self.division: LayerFootprint | None = None
        self.extra: placement.ExtraUse | None = None
        # Why the size is not known.
        self.fault = ""
        # By node.
        self.failures: dict[str, Failure] = {}
        self.vacated: set[str] = set()
        # By node: when a group last lost it, and how many in a row did before they served.
        self._losses: dict[str, tuple[float, int]] = {}
        self._may_be_split = config.shards not in ("auto", 1)
        self._awaits_layers = False
        self._measuring = asyncio.create_task(self._measure())

    @property
    def is_sized(self) -> bool:
        """Whether placement may act on it. Without its layers, a group would seem out of place."""
        return self.footprint is not None and not self._awaits_layers

    @property
    def is_measuring(self) -> bool:
        return not (self.is_sized or self.fault)

    def note_nodes(self, nodes: Iterable[placement.NodeCapacity]) -> None:
        """Its layers are read once two Macs are too small, so before the large ones can go."""
        if self._may_be_split or self.config.shards == 1 or not self.footprint:
            return
        if sum(node.memory < self.footprint.least for node in nodes) > 1:
            self._may_be_split = self._awaits_layers = True
            self._measuring.cancel()
            self._measuring = asyncio.create_task(self._measure())

    def note_failure(self, node: str, machine: Machine, cause: str, now: float) -> None:
        earlier = self.failures.get(node)
        pause = min(2 * earlier.pause_s, LAST_RETRY_S) if earlier else FIRST_RETRY_S
        name = f"failed-{self.version}-{node[:8]}"
        status = WorkerStatus(name, self.config.name, machine, "failed", cause)
        self.failures[node] = Failure(status, pause, now + pause)

    def note_loss(self, node: str, now: float, *, had_served: bool) -> int:
        """Return how many groups in a row have lost that node while they loaded."""
        count = 0 if had_served else self._losses.get(node, (0, 0))[1] + 1
        self._losses[node] = now, count
        return count

    def forget_failures(self, *, live: set[str], trying: set[str], now: float) -> None:
        self.failures = {
            node: failure
            for node, failure in self.failures.items()
            if node in live and (node in trying or now < failure.retry_at + FORGET_AFTER_S)
        }

    def as_model(self) -> placement.ModelNeeds:
        config, demand, now = self.config, self.demand, time.monotonic()
        return placement.ModelNeeds(
            config.name,
            self.version,
            self.footprint if self.is_sized else None,
            config.min_replicas,
            config.max_replicas,
            tuple(config.nodes),
            demand.wanted,
            demand.kept,
            demand.busy_since,
            demand.used_at,
            frozenset(self.failures),
            frozenset(node for node, failure in self.failures.items() if now < failure.retry_at),
            frozenset(self.vacated),
            self.division,
            config.shards,
            frozenset(node for node, (at, _) in self._losses.items() if now < at + SHUN_FOR_S),
            self.extra or "unused",
        )

    def close(self) -> None:
        self._measuring.cancel()

    async def _measure(self) -> None:
        config = self.config
        while True:
            try:
                self.extra = self.extra or await asyncio.to_thread(use_of_extra, config)
                footprint = self.footprint or await measure_footprint(config)
                if self._may_be_split and not self.division:
                    self.division = await measure_division(config)
                if not self.division and config.shards not in ("auto", 1):
                    raise UnavailableError(
                        f"{config.model} cannot be split yet: no Mac has its weights, and "
                        "the Hub does not tell their layers. Check the name and the connection."
                    )
                self.footprint, self.fault, self._awaits_layers = footprint, "", False
                if self.extra and (self.division or not self._may_be_split):
                    return
            except Exception as error:
                self.fault = str(error) or type(error).__name__
            await asyncio.sleep(MEASURE_AGAIN_S)


def version_of(config: ModelConfig, code: str) -> str:
    return hashlib.sha256(f"{code} {config.for_worker()}".encode()).hexdigest()[:12]
