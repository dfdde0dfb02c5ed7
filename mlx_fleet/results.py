"""The types that the Python client takes and returns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Self, TypedDict


class GenerationOptions(TypedDict, total=False):
    model: str
    request_id: str
    max_tokens: int
    min_tokens: int
    temperature: float
    top_p: float
    top_k: int
    min_p: float
    repetition_penalty: float
    frequency_penalty: float
    presence_penalty: float
    logit_bias: Mapping[int, float]
    seed: int
    stop: str | Sequence[str]
    stop_token_ids: Sequence[int]
    ignore_eos: bool
    logprobs: int
    json_schema: Mapping[str, Any]
    regex: str
    choice: Sequence[str]
    tools: Sequence[Mapping[str, Any]]
    tool_choice: str | Mapping[str, Any]
    chat_template_kwargs: Mapping[str, Any]
    cache_salt: str


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: str  # JSON


@dataclass(frozen=True)
class TokenLogprob:
    token_id: int
    logprob: float
    # The likeliest tokens, from id to log-probability.
    top: dict[int, float]


@dataclass(frozen=True)
class Usage:
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int


@dataclass(frozen=True)
class Output:
    """A whole answer, or one new piece of a stream. Only the last piece has a reason and usage."""

    request_id: str
    model: str
    text: str
    reasoning: str
    tool_calls: list[ToolCall]
    token_ids: list[int]
    logprobs: list[TokenLogprob]
    finish_reason: Literal["stop", "length", "abort"] | None
    usage: Usage | None
    # What the request held that had no effect, such as an image or a keyword of its schema.
    ignored: list[str] = field(default_factory=list)

    @classmethod
    def from_dict(cls, reply: Mapping[str, Any]) -> Self:
        """Read a reply of the plain Serve handle."""
        return cls(
            request_id=reply["request_id"],
            model=reply["model"],
            text=reply["text"],
            reasoning=reply["reasoning"],
            tool_calls=[ToolCall(**call) for call in reply["tool_calls"]],
            token_ids=reply["token_ids"],
            logprobs=[TokenLogprob(**entry) for entry in reply["logprobs"]],
            finish_reason=reply["finish_reason"],
            usage=Usage(**reply["usage"]) if reply["usage"] else None,
            ignored=reply.get("ignored", []),
        )


class EmbedOptions(TypedDict, total=False):
    model: str
    request_id: str
    truncate: bool
    dimensions: int


class RerankOptions(TypedDict, total=False):
    model: str
    request_id: str
    truncate: bool
    top_n: int


@dataclass(frozen=True)
class Embeddings:
    request_id: str
    model: str
    # One for each input, in their order.
    vectors: list[list[float]]
    prompt_tokens: int
    # What was cut though `truncate` was not given.
    ignored: Sequence[str] = ()

    @classmethod
    def from_dict(cls, reply: Mapping[str, Any]) -> Self:
        return cls(**{**reply, "vectors": reply["vectors"].tolist()})


@dataclass(frozen=True)
class Ranked:
    index: int
    score: float


@dataclass(frozen=True)
class Ranking:
    request_id: str
    model: str
    # Best first.
    results: list[Ranked]
    prompt_tokens: int
    ignored: Sequence[str] = ()

    @classmethod
    def from_dict(cls, reply: Mapping[str, Any]) -> Self:
        return cls(**{**reply, "results": [Ranked(**result) for result in reply["results"]]})
