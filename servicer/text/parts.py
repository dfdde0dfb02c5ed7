"""The pieces that a model's output is read into."""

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


class Transcriber(Protocol):
    """Reads one sequence's tokens into parts. It never sees the stop token."""

    @property
    def stop_string(self) -> str | None:
        """The stop string that has matched, after which no more tokens are fed."""
        ...

    def feed(self, token: int) -> list[Part]: ...

    def finish(self, *, cut_off: bool) -> list[Part]:
        """Release what was held back. `cut_off` says that the model did not choose to stop."""
        ...
