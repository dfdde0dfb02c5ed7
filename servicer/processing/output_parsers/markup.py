"""What a transcriber must know in order to read one reply."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from servicer.processing.chat.tools import Toolset
from servicer.processing.formats.format import Format, Syntax

# Where a prompt leaves off: before the reply, or within its thought or its text.
Place = Literal["reply", "thought", "text"]


@dataclass(frozen=True, slots=True)
class Spacing:
    """The white space that a template itself puts at each seam of a turn.

    A client gets whatever more the model wrote there, so that the turn comes back as it was cached.
    With None the template would trim that anyway, and the client gets none.
    """

    before_thought: str | None = None
    after_thought: str | None = None
    before_text: str | None = None
    before_calls: str | None = None


@dataclass(frozen=True, slots=True)
class Markup:
    """The default has no markers: all of the output is text."""

    format: Format | None = None
    begins_in: Place = "reply"
    spacing: Spacing = Spacing()
    tools: Toolset = field(default_factory=Toolset)
    # Empty when no tool may be called.
    syntaxes: tuple[Syntax, ...] = ()
    # Under a grammar a thought is always closed, and an answer of a given form holds no call.
    constrained: bool = False
    formal_answer: bool = False
    stream_calls: bool = False
    thought_budget: int | None = None
    # The tokens that end a thought at its budget. The last of these serves for any later thought.
    closers: tuple[tuple[int, ...], ...] = ()
    # The ids of the conversation's calls, which a new call must not repeat.
    used_ids: frozenset[str] = frozenset()
    # Is told a streamed call's id, and the one that the model gave it afterwards.
    on_late_id: Callable[[str, str], None] = lambda given, written: None
    drop_first_space: bool = False
