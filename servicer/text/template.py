"""Renders a conversation with the model's own chat template, working round what it lacks."""

import functools
import hashlib
import inspect
import itertools
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from servicer.errors import InvalidRequestError, PreconditionError
from servicer.text.fields import Json
from servicer.text.tokenizer import Tokenizer, well_formed
from servicer.text.tool_format import PLAIN_FORMAT, ToolFormat, in_plain_format

_MISTRAL_CALL_ID = re.compile("[A-Za-z0-9]{9}")


@dataclass(frozen=True, slots=True)
class Chat:
    """All that a template is given."""

    messages: list[Json]
    tools: Sequence[Json]
    variables: Mapping[str, Any]
    add_generation_prompt: bool = True
    continue_final_message: bool = False


class Template:
    """Learns what a template can do by rendering a few small conversations."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        wrapper = self._wrapper = tokenizer.wrapper
        special = "|".join(map(re.escape, tokenizer.special_tokens.values()))
        self._special_token = re.compile(special or "(?!)")
        own_arguments = inspect.signature(wrapper._tokenizer.apply_chat_template).parameters
        self._reserved = {*own_arguments, "self", "messages", "conversations"} - {"thinking"}
        self._takes_system = self._keeps_order("system", "user")
        self._takes_late_system = self._keeps_order("user", "assistant", "system", "user")
        self._takes_repeated_role = self._keeps_order("user", "user")
        self.tool_format = PLAIN_FORMAT
        if wrapper.has_tool_calling and self._shows_tools():
            self.tool_format = ToolFormat(
                wrapper.tool_call_start, wrapper.tool_call_end or "", wrapper.tool_parser
            )

    def adapt(
        self, messages: list[Json], tools: Sequence[Json]
    ) -> tuple[list[Json], Sequence[Json]]:
        """The same conversation in a form of which the template drops and moves nothing."""
        if self.tool_format is PLAIN_FORMAT:
            messages, tools = in_plain_format(messages, tools), ()
        elif self.tool_format.start == "[TOOL_CALLS]":
            messages = [_with_mistral_ids(message) for message in messages]
        leading = list(itertools.takewhile(lambda m: m["role"] == "system", messages))
        rest = messages[len(leading) :]
        if not self._takes_late_system:
            rest = [{**m, "role": "user"} if m["role"] == "system" else m for m in rest]
        if leading:
            rest.insert(0, {**_merge(leading), "role": "system" if self._takes_system else "user"})
        if self._takes_repeated_role:
            return rest, tools
        merged: list[Json] = []
        for role, run in itertools.groupby(rest, lambda message: message["role"]):
            turns = list(run)
            merged += turns if role == "tool" else [_merge(turns)]
        return merged, tools

    def render(self, chat: Chat) -> str:
        for name in chat.variables:
            if name in self._reserved:
                raise InvalidRequestError(
                    f"chat_template_kwargs cannot set {name}.", "chat_template_kwargs"
                )
        try:
            return well_formed(self._apply(chat, tokenize=False))
        except Exception as error:  # a template is a program, and can raise anything
            raise InvalidRequestError(
                f"The model's chat template refuses this conversation: {error!s:.300}", "messages"
            ) from None

    def encode(self, chat: Chat, rendered: str) -> list[int]:
        """The tokens of `rendered`, in which a special token spelt by the client is plain text."""
        written = json.dumps([chat.messages, chat.tools], ensure_ascii=False, default=str)
        if self._special_token.search(written):
            messages, tools = json.loads(well_formed(written))
            clean = replace(chat, messages=messages, tools=tools)
            try:
                return list(self._apply(clean, tokenize=True, sanitize_control_tokens=True))
            except (NotImplementedError, TypeError, ValueError):
                pass  # this tokenizer has no other spelling for the token
        # The template writes BOS itself if the model wants one.
        return self._tokenizer.encode(rendered, add_special_tokens=False)

    def _apply(self, chat: Chat, **options: bool) -> Any:
        if chat.continue_final_message:
            options["continue_final_message"] = True
        return self._wrapper.apply_chat_template(
            chat.messages,
            tools=list(chat.tools) or None,
            add_generation_prompt=chat.add_generation_prompt,
            **options,
            **chat.variables,
        )

    def _try(self, messages: list[Json], tools: Sequence[Json] = ()) -> str:
        try:
            return self.render(Chat(messages, tools, {}))
        except InvalidRequestError:
            return ""

    def _keeps_order(self, *roles: str) -> bool:
        messages = [{"role": role, "content": f"probe{i}"} for i, role in enumerate(roles)]
        return re.findall(r"probe\d", self._try(messages)) == [m["content"] for m in messages]

    def _shows_tools(self) -> bool:
        parameters = {"type": "object", "properties": {"a": {"type": "string", "description": "a"}}}
        function = {"name": "probe_tool", "description": "a", "parameters": parameters}
        tools = [{"type": "function", "function": function}]
        return "probe_tool" in self._try([{"role": "user", "content": "a"}], tools)


@functools.lru_cache(maxsize=64)
def template_of(tokenizer: Tokenizer) -> Template:
    if not tokenizer.wrapper.has_chat_template:
        raise PreconditionError("The model has no chat template. Send it a plain prompt.", "model")
    return Template(tokenizer)


def _merge(run: list[Json]) -> Json:
    merged = {key: value for message in run for key, value in message.items()}
    merged["content"] = "\n\n".join(filter(None, (message["content"] for message in run)))
    if calls := [call for message in run for call in message.get("tool_calls", ())]:
        merged["tool_calls"] = calls
    return merged


def _with_mistral_ids(message: Json) -> Json:
    """Mistral's templates refuse any call id that is not nine letters and digits."""

    def shorten(call_id: str) -> str:
        if _MISTRAL_CALL_ID.fullmatch(call_id):
            return call_id
        return hashlib.sha256(well_formed(call_id).encode()).hexdigest()[:9]

    if "tool_call_id" in message:
        return {**message, "tool_call_id": shorten(message["tool_call_id"])}
    if calls := message.get("tool_calls"):
        return {**message, "tool_calls": [{**call, "id": shorten(call["id"])} for call in calls]}
    return message
