"""The seam between the fronts and whatever generates tokens: one engine, or a cluster of them."""

from collections.abc import AsyncGenerator
from dataclasses import dataclass, field
from typing import Literal, Protocol

import numpy as np
from numpy.typing import NDArray

from servicer.protocol.images import ImageInput
from servicer.protocol.sampling import SamplingParams
from servicer.protocol.status import FleetStatus, Health

FinishReason = Literal["stop", "length", "abort"]
Vectors = NDArray[np.float32]


@dataclass(frozen=True, slots=True)
class PoolingInputs:
    """For an encoder: a prompt that is several inputs, end to end."""

    lengths: tuple[int, ...]
    # How many tokens of each have the type of a pair's first text.
    firsts: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class GenerateRequest:
    """One validated sequence to generate, or a batch of inputs to encode."""

    # The same for all choices of a request.
    request_id: str
    model: str
    prompt: tuple[int, ...]
    max_tokens: int
    sampling: SamplingParams = field(default_factory=SamplingParams)
    # Every token that ends the sequence: the model's EOS ids are here unless they are ignored.
    stop_token_ids: frozenset[int] = frozenset()
    # None of those is picked before the output has this many tokens.
    min_tokens: int = 0
    # How many alternatives to report beside each token. None reports nothing.
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    # An llguidance grammar over the whole output.
    grammar: str | None = None
    # Prompt lengths at which later prompts are likely to branch off, such as message ends.
    boundaries: tuple[int, ...] = ()
    # Output that the client already has, whoever wrote it. It counts toward max_tokens.
    resumed: tuple[int, ...] = ()
    # Who asks, for fair queueing.
    tenant: str = ""
    # Requests reuse each other's cached prefixes only if this is equal.
    cache_salt: str = ""
    # Set where several choices share the prompt and grammar, so that those are handled once.
    prompt_id: str = ""
    # Which weights the tokens are for, as a name can pass to others while a request runs.
    revision_digest: str = ""
    # In the order of the prompt.
    images: tuple[ImageInput, ...] = ()
    inputs: PoolingInputs | None = None


@dataclass(frozen=True, slots=True)
class LogprobEntry:
    """A token's log-probability before penalties, bias and temperature, with its rivals."""

    token: int
    logprob: float
    top: tuple[tuple[int, float], ...] = ()


@dataclass(frozen=True, slots=True)
class SequenceStart:
    """Where and how a sequence began to run. A moved sequence has one for each worker."""

    node: str
    cached_tokens: int
    queued_s: float


@dataclass(frozen=True, slots=True)
class EngineOutput:
    """Progress of one sequence. An empty update is a beat: the sequence is alive but waiting.

    When `finish` is "stop", the last token is the stop token, or else it has vectors.
    """

    tokens: tuple[int, ...] = ()
    logprobs: tuple[LogprobEntry, ...] = ()
    # For each prompt token but the first. Sent once, no later than the first token.
    prompt_logprobs: tuple[LogprobEntry, ...] | None = None
    admission: SequenceStart | None = None
    # How many times the sequence lost its worker since the previous update.
    failovers: int = 0
    finish: FinishReason | None = None
    # The draft tokens that were verified since the previous update, and those that were right.
    drafted: int = 0
    accepted: int = 0
    # A row for each of an encoder's inputs: its vector, or a reranker's logit.
    vectors: Vectors | None = None


class Backend(Protocol):
    """Turns token requests into tokens."""

    def generate(self, request: GenerateRequest) -> AsyncGenerator[EngineOutput, None]:
        """Stream updates until one has a finish reason. Closing the stream aborts the request."""
        ...

    def health(self, model: str) -> Health:
        """Say, without waiting for anything, whether the model can be served."""
        ...

    def status(self) -> FleetStatus:
        """Describe the workers, without waiting for any of them."""
        ...

    async def flush_cache(self, model: str) -> int:
        """Empty the model's prefix caches, and return the bytes freed."""
        ...
