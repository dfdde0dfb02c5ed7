"""The parts that a model's output is parsed into, and the output parser's interface."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Protocol


@dataclass(frozen=True, slots=True)
class Text:
    """A fragment of the answer's text."""

    text: str


@dataclass(frozen=True, slots=True)
class Reasoning:
    """A fragment of the model's reasoning."""

    text: str


@dataclass(frozen=True, slots=True)
class CallStart:
    """The start of a tool call."""

    id: str
    name: str


@dataclass(frozen=True, slots=True)
class Arguments:
    """A fragment of the JSON arguments of the tool call that has started."""

    text: str


@dataclass(frozen=True, slots=True)
class ParsedToolCall:
    """A complete tool call, which ends the call that has started.

    If any other part follows a call's arguments, that call is unfinished.
    """

    id: str
    name: str
    arguments: str  # JSON


Part = Text | Reasoning | CallStart | Arguments | ParsedToolCall


def joined(parts: Iterable[Part]) -> list[Part]:
    """Merge each run of consecutive text, reasoning or argument fragments into one part."""
    result: list[Part] = []
    for part in parts:
        last = result[-1] if result else None
        if isinstance(last, Text | Reasoning | Arguments) and type(part) is type(last):
            result[-1] = type(last)(last.text + part.text)
        else:
            result.append(part)
    return result


class OutputParser(Protocol):
    """Parses one sequence's tokens into parts, incrementally. It is never fed the stop token."""

    @property
    def stopped(self) -> bool:
        """Whether the parser has ended the output, as at a stop string. Feed it no more then."""
        ...

    @property
    def stop_string(self) -> str | None:
        """The stop string that ended the output, if any."""
        ...

    @property
    def reasoning_tokens(self) -> int:
        """The number of tokens so far that were reasoning or its markers."""
        ...

    def feed(self, token: int) -> list[Part]:
        """Parse one token, and return the parts that have become certain."""
        ...

    def forced_tokens(self) -> tuple[int, ...]:
        """Return tokens to force into the output now, as when the reasoning budget runs out."""
        ...

    def finish(self, *, cut_off: bool) -> list[Part]:
        """Return the buffered parts. `cut_off` means that the model did not choose to stop."""
        ...
