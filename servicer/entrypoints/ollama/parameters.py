"""The bodies of Ollama's /api/chat and /api/generate."""

import re
from collections.abc import Mapping
from typing import Any, ClassVar, Literal

from pydantic import Field

from servicer.entrypoints.http.parameters import Body, Effort, Fields, Integer, ReasoningSetting
from servicer.processing.chat.chat_format import ThinkingOptions
from servicer.processing.fields import Json, unsupported
from servicer.processing.served_model import ServedModel
from servicer.processing.structured_output.constraints import Schema
from servicer.protocol import limits
from servicer.protocol.errors import InvalidRequestError, PreconditionError
from servicer.protocol.sampling import SamplingFields
from servicer.serving.call import Options

_NO_TIME = re.compile(r"[0.]+(ns|us|ms|s|m|h)?")


class OllamaOptions(Fields, SamplingFields):
    """The `options` field. Those that load a model, such as `num_ctx`, count as unknown."""

    repetition_penalty: float | None = Field(None, ge=0.01, le=100, alias="repeat_penalty")
    # A negative seed is a random one, and a `num_predict` below 1 is no limit.
    seed: Integer = -1
    num_predict: Integer = -1
    stop: Any = None


class OllamaParameters(Body):
    """The body fields that chat and generate share."""

    REFUSED: ClassVar[Mapping[str, str]] = {
        "template": "The model's own template is used. Send a finished prompt with raw.",
        "_debug_render_only": "",
    }

    model: str = ""
    stream: bool = True
    format: Any = None
    options: OllamaOptions = OllamaOptions()
    think: bool | Effort | None = None
    logprobs: bool = False
    top_logprobs: Integer = Field(0, ge=0, le=limits.TOP_LOGPROBS)

    def call_options(self) -> Options:
        options = self.options
        if self.top_logprobs and not self.logprobs:
            raise InvalidRequestError("top_logprobs needs logprobs to be true.", "top_logprobs")
        return Options(
            sampling=options.given(),
            seed=options.seed if options.seed >= 0 else None,
            max_tokens=options.num_predict if options.num_predict > 0 else None,
            logprobs=self.top_logprobs if self.logprobs else None,
        )

    def constraint(self) -> Schema | None:
        if self.format in (None, "", {}):
            return None
        if self.format != "json" and not isinstance(self.format, dict):
            raise unsupported(self.format, "format", 'Use "json" or a JSON schema.')
        return Schema({"type": "object"} if self.format == "json" else self.format, "format")

    def thinking(self, model: ServedModel) -> ThinkingOptions:
        """The setting for the chat template. As in Ollama, a model that can think does so."""
        if self.think is None:
            return ThinkingOptions(by_default=True if can_think(model) else None)
        if isinstance(self.think, bool):
            thinking = ThinkingOptions(on=self.think)
        else:
            thinking = ReasoningSetting(effort=self.think).thinking()
        if thinking.on and not can_think(model):
            raise PreconditionError(f"The model {model.name} does not support thinking.", "think")
        return thinking


class OllamaChatParameters(OllamaParameters):
    """The body of a request to /api/chat."""

    messages: Any = None
    tools: Any = None


class OllamaGenerateParameters(OllamaParameters):
    """The body of a request to /api/generate."""

    prompt: str = ""
    suffix: str = ""
    system: str = ""
    images: Any = None
    raw: bool = False
    # The tokens of the conversation so far, as an earlier reply gave them.
    context: list[Integer] = Field(default_factory=list, fail_fast=True)


def can_think(model: ServedModel) -> bool:
    return bool(model.optional_chat and model.optional_chat.format.reasoning_markers)


def reason_without_input(body: Json) -> Literal["load", "unload"]:
    """What a request with no prompt or messages asks for."""
    return "unload" if _NO_TIME.fullmatch(str(body.get("keep_alive"))) else "load"
