"""What a supervisor tells the others about itself, once a second.

Supervisors of different releases read this, so it only gains fields, each with a default.
"""

from typing import Literal

from pydantic import BaseModel


class ClusterInfo(BaseModel, frozen=True):
    """One Ray cluster. It ends with its head: the next one has another id and another port."""

    id: str
    # The record's term when it was founded.
    term: int
    # The id of its head's supervisor, and the HOST:PORT of Ray's head.
    head: str
    address: str
    release: str


class HeadedCluster(BaseModel, frozen=True):
    """A cluster as its head's supervisor sees it."""

    cluster: ClusterInfo
    # How many Macs have chosen it, and whether more may: not while its head is leaving it.
    size: int = 1
    is_open: bool = True
    # Whether its head has slept, and no other Mac has chosen it since.
    has_slept: bool = False
    # Whether Ray's head answers yet.
    is_up: bool = True


class MoveState(BaseModel, frozen=True):
    """How far a Mac is in leaving the cluster whose ingress has its ports."""

    # Whether its new cluster has every model that the old one has loaded, or would with the memory.
    may_switch: bool = False
    wants_eviction: bool = False
    is_evicting: bool = False


class PeerState(BaseModel, frozen=True):
    """One running `up` or `join`."""

    format: Literal[1] = 1
    id: str
    name: str = ""
    # The HOST:PORT of the supervisor.
    address: str = ""
    release: str = ""
    is_laptop: bool = False
    is_leaving: bool = False
    # Whether it has left, and runs no node any more.
    has_stopped: bool = False
    started_at: float = 0.0
    # Whether it has a config, and files of its own release with which to start a cluster.
    can_found: bool = True
    # The id of the cluster that it has chosen. None while it finds none with a head.
    cluster: str | None = None
    heads: tuple[HeadedCluster, ...] = ()
    # The `LocalNode.group` of each node through whose ingress requests may still run.
    uses: tuple[str, ...] = ()
    # By group.
    moves: dict[str, MoveState] = {}
    # Whether its ports are open and a model serves, and whether it announces NAME.local.
    is_serving: bool = False
    has_name: bool = False
    # Whether the fleet's keys file is on this Mac and cannot be read.
    lacks_keys_file: bool = False

    @property
    def rank(self) -> tuple[bool, str]:
        """The lowest is the best head: a desktop before a laptop."""
        return self.is_laptop, self.id
