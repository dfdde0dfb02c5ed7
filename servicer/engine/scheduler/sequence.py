"""The scheduler's record of one sequence: a request has one for each of its `n` choices."""

import itertools
import time
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from servicer.engine.scheduler.capabilities import HEADROOM_TOKENS
from servicer.protocol.backend import EngineOutput, GenerateRequest, LogprobEntry
from servicer.protocol.errors import FleetError, InternalError
from servicer.protocol.images import ImageInput
from servicer.protocol.kv_transfer import KVChunk
from servicer.protocol.prefix_keys import Tokens

# The most tokens that a chat template adds to begin the assistant's reply.
REPLY_PREFIX_TOKENS = 16

_ids = itertools.count(1)


def common_prefix_length(first: Tokens, second: Tokens) -> int:
    length = min(len(first), len(second))
    differs = first[:length] != second[:length]
    position = int(differs.argmax()) if length else 0
    return position if length and differs[position] else length


@dataclass(eq=False)
class PendingKVLoad:
    """A load of the KV cache of a sequence's first `length` tokens, from disk or a KV peer."""

    length: int
    # Starts the transfer of the KV chunks from a position on. Safe to call from the MLX thread.
    start: Callable[[int], None]
    # Says that so many KV chunks have been used or dropped, so that as many more may be read.
    release: Callable[[int], None] = lambda count: None
    # The end of the KV chunks that have been scheduled. None until the transfer starts.
    position: int | None = None
    received: list[KVChunk] = field(default_factory=list)
    # Whether no more KV chunks will arrive.
    has_ended: bool = False


@dataclass(eq=False)
class Sequence:
    """One stream of tokens to generate, with its progress and its KV cache accounting."""

    request: GenerateRequest
    # The prompt and its prefix keys, which the choices of one request share.
    prompt: Tokens
    keys: list[int]
    # Delivers an output to the request's reader. Safe to call from the MLX thread.
    send: Callable[[EngineOutput | FleetError], None]
    id: int = field(default_factory=lambda: next(_ids))
    arrived: float = field(default_factory=time.monotonic)
    kv_load: PendingKVLoad | None = None
    # Other threads write only these two: whether the sequence has ended or been cancelled, and
    # whether it is to continue on another worker.
    is_finished: bool = False
    must_migrate: bool = False
    admitted: bool = False
    # After a failed step: how many tokens the sequence must deliver before it is trusted again.
    # Another failure before then ends it.
    probation: int = 0
    # Since when interactive work has kept this background sequence from its next token, by taking
    # the memory that it needs.
    displaced_at: float | None = None

    def __post_init__(self) -> None:
        self.output = list(self.request.resumed)
        self.needs_prompt_logprobs = self.request.prompt_logprobs is not None
        self.reset()

    def reset(self) -> None:
        """Discard the record of the KV cache, so that the sequence resumes with a new prefill."""
        # The last token is left for the decoder.
        self.to_prefill = self.tokens()[:-1]
        # The tokens in the KV cache, and the tokens for which KV memory is reserved.
        self.computed = 0
        self.capacity = 0
        # The positions at which state snapshots are wanted, and the id of each that was taken.
        self.snapshot_positions: set[int] = set()
        self.snapshots: dict[int, int] = {}
        # The image whose features the executor holds, and the work on the next image so far, in
        # prefill tokens of equal time.
        self.encoded_image: ImageInput | None = None
        self.encoder_work = 0
        self.prompt_logprobs: list[LogprobEntry] = []
        self._shared: dict[int, int] = {}
        if self.kv_load and self.is_restoring:
            self.kv_load.release(len(self.kv_load.received))
            self.kv_load.received.clear()
            self.kv_load = None

    @property
    def loadable_tokens(self) -> int:
        """The length of the prefix that the pending KV load offers."""
        return self.kv_load.length if self.kv_load else 0

    @property
    def is_restoring(self) -> bool:
        return self.kv_load is not None and self.kv_load.position is not None

    def tokens(self) -> Tokens:
        return (
            np.append(self.prompt, np.array(self.output, np.int32)) if self.output else self.prompt
        )

    def shared_prefix_with(self, other: "Sequence") -> int:
        """Return how many tokens to prefill match `other`, as of the first call for that pair."""
        if other.id not in self._shared:
            self._shared[other.id] = other.reusable_length(self.to_prefill, self.request.cache_salt)
        return self._shared[other.id]

    def reusable_length(self, tokens: Tokens, cache_salt: str) -> int:
        """Return how many of `tokens` a request with this salt may copy from this sequence."""
        return (
            common_prefix_length(tokens, self.tokens())
            if cache_salt == self.request.cache_salt
            else 0
        )

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.output)

    @property
    def buffer_tokens(self) -> int:
        """The tokens for which to allocate buffers: its reservation, unless it ends before that."""
        return min(self.capacity, len(self.prompt) + self.request.max_tokens + HEADROOM_TOKENS)

    @property
    def remaining(self) -> int:
        """The number of tokens still to prefill."""
        return len(self.to_prefill) - self.computed

    @property
    def chunk_limit(self) -> int:
        """The position at which the next prefill chunk must end at the latest."""
        ahead = (position for position in self.snapshot_positions if position > self.computed)
        return min(ahead, default=len(self.to_prefill))

    @property
    def next_image(self) -> ImageInput | None:
        """The next image that the vision tower must encode."""
        ahead = (image for image in self.request.images if image.end > self.computed)
        return next((image for image in ahead if image is not self.encoded_image), None)

    def fitted_to_images(self, count: int) -> int:
        """Adjust a chunk of `count` tokens to the images in it, and return the new length.

        A chunk ends before an image that is not encoded yet, so 0 means that the vision tower must
        run first. An image with bidirectional attention is never split.
        """
        end = self.computed + count
        encoded_image = self.encoded_image
        if next_image := self.next_image:
            end = max(self.computed, min(end, next_image.start))
        if (
            encoded_image
            and encoded_image.is_bidirectional
            and encoded_image.start < end < encoded_image.end
        ):
            end = encoded_image.end
        return end - self.computed

    @property
    def reply_start(self) -> int:
        """The end of the prompt's last message.

        The next turn may render what follows differently.
        """
        last = max(self.request.boundaries, default=0)
        if last and len(self.prompt) - last <= REPLY_PREFIX_TOKENS:
            return last
        return len(self.prompt) - 1

    @property
    def system_end(self) -> int | None:
        """The end of the system prompt and the tool definitions, if the prompt has them."""
        first = min(self.request.boundaries, default=self.reply_start)
        return first if first < self.reply_start else None


def client_error(error: Exception, node: str) -> FleetError:
    """Convert an exception from a step into an error that can be sent to the client."""
    if isinstance(error, FleetError):
        return error
    public = f"The model failed on this request with {type(error).__name__}, on {node}."
    return InternalError(f"The model failed on this request: {str(error)[:300]}", public=public)
