"""The two files through which `up` or `join` and its node's ingress talk. Neither needs a head.

After an upgrade, a supervisor reads the report of the release before it. So both formats only gain
fields, and each new field has a default.
"""

import os
import time
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

from pydantic import BaseModel, Field, ValidationError

from servicer.protocol.listening import ListenOptions

FOLDER_VARIABLE = "MLX_FLEET_NODE_FOLDER"
# A node with this label was started beside an old one, which may still hold all of its memory.
MOVING_LABEL = "mlx-fleet/moving"
SOCKET_NAME = "ingress.sock"
# An ingress admits no key when its supervisor has not asked the other Macs for this long.
KEYS_LEASE_S = 15.0


def coarse_time(now: float | None = None) -> float:
    """The time in steps of 2 s, so that an idle Mac does not write these files at each turn."""
    return (now or time.time()) // 2 * 2


def node_folder() -> Path | None:
    """The folder of this process's node, or None if `up` or `join` did not start that."""
    return Path(name) if (name := os.environ.get(FOLDER_VARIABLE)) else None


class _NodeFile(BaseModel, frozen=True):
    NAME: ClassVar[str]
    format: Literal[1] = 1

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        try:
            return cls.model_validate_json((folder / cls.NAME).read_bytes())
        except (FileNotFoundError, ValidationError):
            return None

    def write(self, folder: Path) -> None:
        """Replace the file, unless it says this already."""
        if self.read(folder) != self:
            draft = folder / f"{self.NAME}.{os.getpid()}"
            draft.write_text(self.model_dump_json(), "utf-8")
            draft.replace(folder / self.NAME)


class NodeOrders(_NodeFile, frozen=True):
    """What the supervisor wants of its node."""

    NAME = "orders.json"

    # None keeps the ports shut.
    listening: ListenOptions | None = None
    # The name of each valid API key by its digest, and when the other Macs were last asked.
    keys: dict[str, str] = {}
    keys_checked_at: float = 0.0
    drained: tuple[str, ...] = ()
    # Whether the node has given up its head, and must ignore it from now on.
    is_headless: bool = False
    # While the Mac moves between clusters: the folder of its node in the other one.
    sibling: Path | None = None
    # For the new node: the bytes that the old one holds, and the models that that has loaded.
    held_bytes: int = 0
    preloads: tuple[str, ...] = ()
    # For the old node: the bytes that its workers are to shrink to, and whether they must exit.
    retires_to_bytes: int | None = None
    evicts: bool = False


class IngressReport(_NodeFile, frozen=True):
    """What an ingress tells its supervisor."""

    NAME = "report.json"

    written_at: float = Field(default_factory=coarse_time)
    is_listening: bool = False
    listen_error: str = ""
    # Whether no request is running, and whether none can come either.
    is_idle: bool = True
    is_finished: bool = True
    # The config's models, those of them with a ready replica, and those that can get none until a
    # node of another cluster has ended.
    models: tuple[str, ...] = ()
    loaded: tuple[str, ...] = ()
    blocked: tuple[str, ...] = ()
    # The memory of this node's workers, and whether their models are all ready on other nodes too.
    held_bytes: int = 0
    is_redundant: bool = True
    # For the terminal. `workers` is as in /status, without their load.
    is_ready: bool = False
    reason: str = ""
    have_all_failed: bool = False
    workers: list[dict[str, Any]] = []


def current_orders() -> NodeOrders:
    """The orders for this process's node. They are empty if it has no supervisor."""
    folder = node_folder()
    return (folder and NodeOrders.read(folder)) or NodeOrders()
