"""One model of the config, with what the supervisor has learnt of it."""

import asyncio
import hashlib
import time
from dataclasses import dataclass
from typing import Any

from deployments import placement
from deployments.scaling import Demand
from deployments.worker.model_supply import measure, measure_division, use_of_extra
from servicer.config import ModelConfig
from servicer.models.footprint import Division, Footprint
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
    def __init__(self, config: ModelConfig, code: str, demand: Demand) -> None:
        """`code` stands for all that shapes a worker apart from its model's config."""
        self.config = config
        self.version = version_of(config, code)
        self.demand = demand
        self.footprint: Footprint | None = None
        self.division: Division | None = None
        self.extra: Any = None
        # Why the size is not known.
        self.fault = ""
        # By node.
        self.failures: dict[str, Failure] = {}
        self.vacated: set[str] = set()
        # By node: when a group last lost it, and how many in a row did before they served.
        self._losses: dict[str, tuple[float, int]] = {}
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

    def as_model(self) -> placement.Model:
        config, demand, now = self.config, self.demand, time.monotonic()
        return placement.Model(
            config.name,
            self.version,
            self.footprint,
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
        while True:
            try:
                self.extra = await asyncio.to_thread(use_of_extra, self.config)
                footprint, shards = await measure(self.config), self.config.shards
                self.division = None if shards == 1 else await measure_division(self.config)
                if not self.division and shards not in ("auto", 1):
                    raise UnavailableError(
                        f"{self.config.model} cannot be split yet: no Mac has its weights, and "
                        "the Hub does not tell their layers. Check the name and the connection."
                    )
                self.footprint, self.fault = footprint, ""
                if self.extra and (self.division or shards == 1):
                    return
            except Exception as error:
                self.fault = str(error) or type(error).__name__
            await asyncio.sleep(MEASURE_AGAIN_S)


def version_of(config: ModelConfig, code: str) -> str:
    return hashlib.sha256(f"{code} {config.for_worker()}".encode()).hexdigest()[:12]
