"""The pieces that a model's output is read into."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Protocol


@dataclass(frozen=True, slots=True)
class Text:
    text: str


@dataclass(frozen=True, slots=True)
class Reasoning:
    text: str


@dataclass(frozen=True, slots=True)
class CallStart:
    id: str
    name: str


@dataclass(frozen=True, slots=True)
class Arguments:
    """More of the JSON of the call that has started."""

    text: str


@dataclass(frozen=True, slots=True)
class ParsedToolCall:
    """Ends the call that has started. If anything else follows its arguments, it is unfinished."""

    id: str
    name: str
    arguments: str  # JSON


Part = Text | Reasoning | CallStart | Arguments | ParsedToolCall


def joined(parts: Iterable[Part]) -> list[Part]:
    """The same parts, with each run of text, reasoning or arguments made into one."""
    result: list[Part] = []
    for part in parts:
        last = result[-1] if result else None
        if isinstance(last, Text | Reasoning | Arguments) and type(part) is type(last):
            result[-1] = type(last)(last.text + part.text)
        else:
            result.append(part)
    return result


class OutputParser(Protocol):
    """Reads one sequence's tokens into parts. It never sees the stop token."""

    @property
    def stopped(self) -> bool:
        """Whether the output has all that was asked for, after which no more tokens are fed."""
        ...

    @property
    def stop_string(self) -> str | None:
        """The stop string that has stopped it, if one has."""
        ...

    @property
    def reasoning_tokens(self) -> int:
        """How many of the tokens were thinking or its markers."""
        ...

    def feed(self, token: int) -> list[Part]: ...

    def interruption(self) -> tuple[int, ...]:
        """Tokens to write in the model's place now, as at the end of a thought's budget."""
        ...

    def finish(self, *, cut_off: bool) -> list[Part]:
        """Release what was held back. `cut_off` says that the model did not choose to stop."""
        ...
