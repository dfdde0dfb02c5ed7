"""How a supervisor was started. After an upgrade the next release reads this."""

import secrets
import time
from typing import Literal

from pydantic import BaseModel, Field

from mlx_fleet.cli.node.launch import Launch
from mlx_fleet.cli.supervisor.local_node import NodeFacts


class SupervisorOptions(BaseModel):
    """The arguments of `up` or `join`, once they have been checked."""

    format: Literal[1] = 1
    launch: Launch
    memory: int
    # The node's address, and whether the user has chosen it. If not, it follows the network.
    address: str
    is_pinned: bool
    # 0 takes any free port.
    port: int
    id: str = Field(default_factory=lambda: secrets.token_hex(6))
    started_at: float = Field(default_factory=time.time)
    # The nodes that the release before has left running.
    nodes: list[NodeFacts] = []
