"""What a front asks for, before defaults and validation."""

import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from servicer.models.catalog import ServedModel
from servicer.text.parts import Transcriber

Front = Literal["grpc", "completions", "chat", "responses", "messages", "python"]


@dataclass(frozen=True, slots=True)
class Options:
    """Generation parameters as the client gave them. None is unset."""

    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int | None = None
    max_tokens: int | None = None
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    logprobs: int | None = None
    prompt_logprobs: int | None = None


@dataclass(frozen=True, slots=True)
class Prompt:
    tokens: Sequence[int]
    # See TokenRequest for these two.
    boundaries: Sequence[int] = ()
    grammar: str | None = None
    # Makes a reader for each choice. Without one, the choices are bare tokens.
    transcriber: Callable[[], Transcriber] | None = None


@dataclass(frozen=True, slots=True)
class Call:
    """`n` choices for each prompt. Choice `c` of prompt `p` has the index `p * n + c`."""

    model: ServedModel
    prompts: Sequence[Prompt]
    options: Options = Options()
    n: int = 1


def new_request_id() -> str:
    return uuid.uuid4().hex
