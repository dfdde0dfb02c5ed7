"""The measurements of one request. All times are on this process's clock."""

import time
from dataclasses import dataclass, field
from typing import Literal, Protocol

Entrypoint = Literal[
    "grpc", "completions", "chat", "responses", "messages", "embeddings", "rerank", "python"
]

Outcome = Literal["finished", "aborted", "refused", "failed"]


@dataclass(slots=True)
class ChoiceTrace:
    index: int
    prompt_index: int
    prompt_tokens: int
    cached_tokens: int = 0
    completion_tokens: int = 0
    reasoning_tokens: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    queued_s: float | None = None
    first_token_at: float | None = None
    last_token_at: float | None = None
    finished_at: float | None = None
    # "stop", "length", "abort" or "error".
    finish_reason: str | None = None
    nodes: list[str] = field(default_factory=list)
    # For each failover, the last node that had admitted the choice, if any had.
    lost: list[str | None] = field(default_factory=list)

    @property
    def failovers(self) -> int:
        return len(self.lost)


@dataclass(frozen=True, slots=True)
class TokenUsage:
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int
    # Those of the completion that were thinking.
    reasoning_tokens: int = 0


@dataclass(slots=True)
class Trace:
    request_id: str
    entrypoint: Entrypoint
    # Empty when the request was refused before it named a served model.
    model: str = ""
    choices: list[ChoiceTrace] = field(default_factory=list)
    # The class of the error that ended the request. Its message may quote the user's text.
    error: str | None = None
    cause: str | None = None
    # The name of the caller's key.
    caller: str | None = None
    outcome: Outcome | None = None
    received_at: float = field(default_factory=time.time)
    sent_at: float | None = None
    _received_monotonic: float = field(default_factory=time.monotonic)

    def now(self) -> float:
        """The wall-clock time, unaffected by changes of the clock since the request arrived."""
        return self.received_at + time.monotonic() - self._received_monotonic

    def usage(self) -> TokenUsage:
        """Totals in which a prompt counts once, as cached only if no choice had to compute it."""
        prompts: dict[int, list[ChoiceTrace]] = {}
        for choice in self.choices:
            prompts.setdefault(choice.prompt_index, []).append(choice)
        return TokenUsage(
            prompt_tokens=sum(group[0].prompt_tokens for group in prompts.values()),
            completion_tokens=sum(choice.completion_tokens for choice in self.choices),
            cached_tokens=sum(min(c.cached_tokens for c in group) for group in prompts.values()),
            reasoning_tokens=sum(choice.reasoning_tokens for choice in self.choices),
        )


class Observer(Protocol):
    """Is told of each request's progress, on the event loop. It must be quick."""

    def opened(self, trace: Trace) -> None: ...

    def generating(self, trace: Trace, choice: ChoiceTrace, tokens: int, now: float) -> None:
        """`tokens` new tokens arrived. `choice` does not count them yet."""
        ...

    def closed(self, trace: Trace) -> None:
        """Called exactly once for each opened trace."""
        ...
