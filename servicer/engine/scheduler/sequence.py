"""One choice of a request, inside the scheduler."""

import itertools
import time
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from servicer.protocol.backend import EngineOutput, GenerateRequest, LogprobEntry
from servicer.protocol.errors import FleetError, InternalError
from servicer.protocol.images import ImageInput
from servicer.protocol.kv_transfer import KVChunk
from servicer.protocol.prefix_keys import Tokens

# A template's opening of a reply is no longer than this.
REPLY_PREFIX_TOKENS = 16

_ids = itertools.count(1)


def common_prefix(first: Tokens, second: Tokens) -> int:
    length = min(len(first), len(second))
    differs = first[:length] != second[:length]
    position = int(differs.argmax()) if length else 0
    return position if length and differs[position] else length


@dataclass(eq=False)
class PendingKVLoad:
    """A disk or another worker has the state of a sequence's first `length` tokens."""

    length: int
    # Asks for the pieces from a place on. Safe to call from the MLX thread.
    order: Callable[[int], None]
    # How far its pieces reach, once they are ordered.
    place: int | None = None
    arrived: list[KVChunk] = field(default_factory=list)
    # No more will come.
    has_ended: bool = False


@dataclass(eq=False)
class Sequence:
    request: GenerateRequest
    # The prompt and its prefix keys, which the choices of one request share.
    prompt: Tokens
    keys: list[int]
    # Safe to call from the MLX thread.
    send: Callable[[EngineOutput | FleetError], None]
    id: int = field(default_factory=lambda: next(_ids))
    arrived: float = field(default_factory=time.monotonic)
    supply: PendingKVLoad | None = None
    # Finished or cancelled, and asked to go on elsewhere. Another thread writes only these two.
    over: bool = False
    leaving: bool = False
    admitted: bool = False
    # After a failed step: how many tokens it must still deliver before it is trusted again.
    probation: int = 0

    def __post_init__(self) -> None:
        self.output = list(self.request.resumed)
        self.owes_prompt_logprobs = self.request.prompt_logprobs is not None
        self.start_over()

    def start_over(self) -> None:
        """Forget the model's state, so that the sequence goes on after a new prefill."""
        # The last token is left for the decoder.
        self.to_prefill = self.tokens()[:-1]
        # The tokens in its cache, the tokens that it is charged for, and where it decodes.
        self.computed = self.capacity = self.block = 0
        # Where checkpoints are wanted, and the number of each that was taken.
        self.stops: set[int] = set()
        self.snapshots: dict[int, int] = {}
        # The image that the executor has ready, and the work on the next so far, as tokens.
        self.seen: ImageInput | None = None
        self.looked = 0
        self.prompt_logprobs: list[LogprobEntry] = []
        self._shared: dict[int, int] = {}
        if self.is_restoring:
            self.supply = None

    @property
    def supplied(self) -> int:
        return self.supply.length if self.supply else 0

    @property
    def is_restoring(self) -> bool:
        return self.supply is not None and self.supply.place is not None

    def tokens(self) -> Tokens:
        return (
            np.append(self.prompt, np.array(self.output, np.int32)) if self.output else self.prompt
        )

    def shared_with(self, other: "Sequence") -> int:
        """How many of the tokens to prefill the other had too, when this was first asked."""
        if other.id not in self._shared:
            self._shared[other.id] = other.reusable_length(self.to_prefill, self.request.cache_salt)
        return self._shared[other.id]

    def reusable_length(self, tokens: Tokens, cache_salt: str) -> int:
        """The length of the prefix that a request with these tokens and salt may copy from it."""
        return common_prefix(tokens, self.tokens()) if cache_salt == self.request.cache_salt else 0

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.output)

    @property
    def remaining(self) -> int:
        return len(self.to_prefill) - self.computed

    @property
    def next_stop(self) -> int:
        """Where the next chunk must end at the latest."""
        ahead = (stop for stop in self.stops if stop > self.computed)
        return min(ahead, default=len(self.to_prefill))

    @property
    def unseen(self) -> ImageInput | None:
        """The next image that the tower must work on."""
        ahead = (image for image in self.request.images if image.end > self.computed)
        return next((image for image in ahead if image is not self.seen), None)

    def fitted_to_images(self, count: int) -> int:
        """The length of the next chunk. It is 0 if that must wait for the tower."""
        end, seen = self.computed + count, self.seen
        if unseen := self.unseen:
            end = max(self.computed, min(end, unseen.start))
        if seen and seen.is_mutual and seen.start < end < seen.end:
            end = seen.end
        return end - self.computed

    @property
    def reply_start(self) -> int:
        """Where its last message ends. The next turn may write what follows in another way."""
        last = max(self.request.boundaries, default=0)
        return (
            last
            if last and len(self.prompt) - last <= REPLY_PREFIX_TOKENS
            else len(self.prompt) - 1
        )

    @property
    def system_end(self) -> int | None:
        """Where its system prompt and tools end."""
        first = min(self.request.boundaries, default=self.reply_start)
        return first if first < self.reply_start else None


def for_client(error: Exception, node: str) -> FleetError:
    if isinstance(error, FleetError):
        return error
    public = f"The model failed on this request with {type(error).__name__}, on {node}."
    return InternalError(f"The model failed on this request: {str(error)[:300]}", public=public)
