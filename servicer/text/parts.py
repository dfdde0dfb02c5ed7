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
class ToolCall:
    id: str
    name: str
    arguments: str  # JSON


Part = Text | Reasoning | ToolCall


def joined(parts: Iterable[Part]) -> list[Part]:
    """The same parts, with each run of text or of reasoning made into one."""
    result: list[Part] = []
    for part in parts:
        last = result[-1] if result else None
        if isinstance(last, Text | Reasoning) and type(part) is type(last):
            result[-1] = type(last)(last.text + part.text)
        else:
            result.append(part)
    return result


class Transcriber(Protocol):
    """Reads one sequence's tokens into parts. It never sees the stop token."""

    @property
    def stop_string(self) -> str | None:
        """The stop string that has matched, after which no more tokens are fed."""
        ...

    @property
    def reasoning_tokens(self) -> int:
        """How many of the tokens were thinking or its markers."""
        ...

    def feed(self, token: int) -> list[Part]: ...

    def finish(self, *, cut_off: bool) -> list[Part]:
        """Release what was held back. `cut_off` says that the model did not choose to stop."""
        ...
