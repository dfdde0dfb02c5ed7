"""What the scheduler tells the executor, and what it hears back. All of it is plain data.

Sequences and stored states go by number. A span is the keys and values of a stretch of tokens, in
the layers that can be cut anywhere. A checkpoint is the state of all other layers at one place.
"""

from dataclasses import dataclass, field

from servicer.protocol.backend import GenerateRequest, LogprobEntry
from servicer.protocol.images import ImageInput
from servicer.protocol.kv_transfer import KVChunk


@dataclass(frozen=True, slots=True)
class KeepSpan:
    state: int
    sequence: int
    start: int
    end: int


@dataclass(frozen=True, slots=True)
class SplitSpan:
    """The span's first `length` tokens become the span `head`."""

    state: int
    length: int
    head: int


@dataclass(frozen=True, slots=True)
class KeepSnapshot:
    state: int
    sequence: int


@dataclass(frozen=True, slots=True)
class Forget:
    state: int


@dataclass(frozen=True, slots=True)
class Release:
    sequence: int


@dataclass(frozen=True, slots=True)
class Source:
    """Where the state of `length` tokens is: in stored spans, or in a started sequence."""

    length: int = 0
    spans: tuple[int, ...] = ()
    parent: int | None = None
    snapshot: int | None = None


@dataclass(frozen=True, slots=True)
class Start:
    sequence: int
    source: Source
    # The tokens that its buffers hold before they must grow.
    capacity: int


Move = KeepSpan | SplitSpan | KeepSnapshot | Forget | Release | Start


@dataclass(frozen=True, slots=True)
class Restore:
    """A started sequence takes the piece's tokens from `start` on, without computing them."""

    sequence: int
    kv_chunk: KVChunk
    start: int
    # Otherwise its cache only holds them until the piece with the checkpoint comes.
    settles: bool


@dataclass(frozen=True, slots=True)
class ScheduledEncoderInput:
    """The tower works on an image for about this long. It forgets the sequence's earlier one."""

    sequence: int
    image: ImageInput
    seconds: float


@dataclass(frozen=True, slots=True)
class Prefill:
    sequence: int
    tokens: tuple[int, ...]
    # The token after each of those, if its logprob is wanted, and how many rivals to report.
    scored: tuple[int, ...] = ()
    alternatives: int = 0
    # Where the chunk begins, and all the prompt's images. Their tokens are negative.
    start: int = 0
    images: tuple[ImageInput, ...] = ()


@dataclass(frozen=True, slots=True)
class Join:
    """A sequence begins to decode. Its cache holds all its tokens but the last."""

    sequence: int
    # The rows of a block share each pass of the model.
    block: int
    request: GenerateRequest
    output: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Draft:
    """Guesses at a running sequence's next tokens, or how many the draft model is to make."""

    sequence: int
    tokens: tuple[int, ...] = ()
    from_model: int = 0


@dataclass(frozen=True, slots=True)
class SchedulerOutput:
    """Carried out in the order of its fields.

    Every sequence that has joined decodes a token, and one more for each draft token that is right.
    """

    moves: tuple[Move, ...] = ()
    restores: tuple[Restore, ...] = ()
    prefills: tuple[Prefill, ...] = ()
    snapshots: tuple[KeepSnapshot, ...] = ()
    joins: tuple[Join, ...] = ()
    # Only in an eager step without joins, when every earlier token has come back.
    drafts: tuple[Draft, ...] = ()
    # Otherwise the newest tokens are computed in the background, and come with the next result.
    eager: bool = True
    # No row gets a pass. The tokens in the background come, so that the next step can draft.
    only_collects: bool = False
    # In place of the prefills.
    look: ScheduledEncoderInput | None = None


@dataclass(frozen=True, slots=True)
class Decoded:
    sequence: int
    token: int
    logprobs: tuple[LogprobEntry, ...] = ()
    # If set, picking the token failed, and the token means nothing.
    error: Exception | None = None


@dataclass(frozen=True, slots=True)
class DraftVerification:
    drafted: int = 0
    accepted: int = 0


@dataclass(slots=True)
class ModelRunnerOutput:
    tokens: list[Decoded] = field(default_factory=list)
    verdicts: dict[int, DraftVerification] = field(default_factory=dict)
    prompt_logprobs: dict[int, list[LogprobEntry]] = field(default_factory=dict)
    # The sequences whose state is lost. The executor has released them.
    failed: dict[int, Exception] = field(default_factory=dict)
    # The stored states are lost, or their memory is needed.
    drop_cache: bool = False
    # Whether the step's look has finished its image.
    has_seen: bool = False
    prefill_s: float = 0.0
    decode_s: float = 0.0
    # The part of that which the draft model took.
    draft_s: float = 0.0
