"""The configuration of an output parser for one request."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from servicer.processing.chat.tools import Toolset
from servicer.processing.formats.format import OutputFormat, ToolCallSyntax

# Where the output begins: at the start of the reply, inside its reasoning, or inside its text.
OutputSection = Literal["reply", "reasoning", "text"]


@dataclass(frozen=True, slots=True)
class TemplateSpacing:
    """The white space that a chat template itself writes between the sections of a turn.

    The client gets only the white space that the model wrote beyond this. When the client sends the
    turn back, it then renders to the same tokens and hits the prefix cache. None means that the
    template would trim the extra white space anyway, so the client gets none.
    """

    before_reasoning: str | None = None
    after_reasoning: str | None = None
    before_text: str | None = None
    before_calls: str | None = None


@dataclass(frozen=True, slots=True)
class ParserConfig:
    """What the output parser looks for in one reply. With the defaults, all output is text."""

    format: OutputFormat | None = None
    begins_in: OutputSection = "reply"
    spacing: TemplateSpacing = TemplateSpacing()
    tools: Toolset = field(default_factory=Toolset)
    # Empty when no tool may be called.
    syntaxes: tuple[ToolCallSyntax, ...] = ()
    # Whether a grammar constrains the output. Reasoning is then always closed by its marker.
    constrained: bool = False
    # Whether the answer has a schema or a regex. A tool call marker inside it is then text.
    structured_answer: bool = False
    stream_calls: bool = False
    reasoning_budget: int | None = None
    # The tokens that close each reasoning block at the budget. The last entry is used for all
    # further blocks.
    closers: tuple[tuple[int, ...], ...] = ()
    # The ids of the conversation's calls, which a new call must not repeat.
    used_ids: frozenset[str] = frozenset()
    # Called with a streamed call's generated id, and the id that the model wrote afterwards.
    on_late_id: Callable[[str, str], None] = lambda given, written: None
    # Whether to drop the space that a SentencePiece tokenizer puts before the first word.
    drop_first_space: bool = False
