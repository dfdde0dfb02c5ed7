"""One try of a sequence to get a row on a worker."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from servicer.protocol.backend import GenerateRequest

if TYPE_CHECKING:
    from deployments.ingress.link import Link


@dataclass(eq=False)
class SharedPrompt:
    """What the choices of one prompt have in common. It lives as long as any of them."""

    id: str
    keys: list[int]
    # The choice that takes the prompt to a worker. The others hold no row until it has been read.
    carrier: "Claim | None" = None


@dataclass(eq=False)
class Claim:
    request: GenerateRequest
    prompt: SharedPrompt
    # When the sequence first came, so that a moved one keeps its place in line.
    arrived: float
    # A worker that has more of its opening than the one that it goes to.
    kv_peer: "Link | None" = None
    length: int = field(init=False)
    awaits_memory: bool = False
    # The tokens that its worker is thought to have to compute before the first comes back.
    unanswered: int = 0

    def __post_init__(self) -> None:
        self.length = len(self.request.prompt) + len(self.request.resumed)
