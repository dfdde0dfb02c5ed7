"""Probe conversations: small inputs with recognisable texts, to learn how a template behaves."""

import itertools
import re
from collections.abc import Iterator

from servicer.processing.fields import Json

TOOL_NAME = "probe_tool"
# A tool that is never called, so that its name shows whether a template lists the tools.
LISTED_NAME = "probe_listed"
REASONING = "probethought"
# A key of an assistant message. Its text is inserted before the message's tool calls after
# rendering, for a template that would drop or move it.
TEXT_BEFORE_CALLS = "text_before_calls"

_ROLES = {"S": "system", "U": "user", "A": "assistant"}


def tool(properties: Json | None = None, name: str = TOOL_NAME) -> Json:
    """Return the definition of a probe tool, in OpenAI's chat form."""
    properties = properties or {"text": {"type": "string", "description": "a"}}
    parameters = {"type": "object", "properties": properties, "required": []}
    function = {"name": name, "description": "a", "parameters": parameters}
    return {"type": "function", "function": function}


def call(call_id: str, arguments: Json) -> Json:
    """Return a call of the probe tool, in OpenAI's chat form."""
    return {
        "id": call_id,
        "type": "function",
        "function": {"name": TOOL_NAME, "arguments": arguments},
    }


def conversation(shape: str) -> list[Json]:
    """Build a conversation with one message for each letter of `shape`.

    S, U, A: a text message by the system, the user or the assistant.
    C, D: an assistant message with one tool call, or with two.
    B: an assistant message with reasoning, text and one tool call.
    T, t: a tool result that names its tool, or one that does not.
    """
    messages: list[Json] = []
    call_ids, result_ids = _call_ids(), _call_ids()
    for letter in shape:
        message: Json = {"role": _ROLES.get(letter, "assistant"), "content": "a"}
        if letter in "Tt":
            message.update(role="tool", tool_call_id=next(result_ids))
        elif letter in "BCD":
            count = 2 if letter == "D" else 1
            message["tool_calls"] = [call(next(call_ids), {"text": "a"}) for _ in range(count)]
        if letter == "T":
            message["name"] = TOOL_NAME
        elif letter == "B":
            message["reasoning_content"] = REASONING
        elif letter in "CD":
            message["content"] = ""
        messages.append(message)
    return messages


def _call_ids() -> Iterator[str]:
    return (f"probeid{number:02}" for number in itertools.count())


class NumberedConversation:
    """A copy of a conversation with a numbered word in place of each text.

    Rendering the copy shows whether the template drops or reorders any text.
    """

    def __init__(self, messages: list[Json]) -> None:
        self._count = 0
        self.messages = [self._numbered(message) for message in messages]
        leading = itertools.takewhile(lambda message: message["role"] == "system", messages)
        self._system_words = sum(1 for message in leading if message["content"])

    def is_preserved_in(self, rendered: str) -> bool:
        """Whether `rendered` has every word in order. The system prompt's may be anywhere."""
        numbers = list(dict.fromkeys(map(int, re.findall(r"probe(\d+)x", rendered))))
        ordered = [number for number in numbers if number >= self._system_words]
        return bool(rendered) and len(numbers) == self._count and ordered == sorted(ordered)

    def _numbered(self, message: Json) -> Json:
        numbered = dict(message)
        if message.get("reasoning_content"):
            numbered["reasoning_content"] = REASONING
        for key in ("content", TEXT_BEFORE_CALLS):
            if message.get(key):
                numbered[key] = self._next_word()
        if calls := message.get("tool_calls"):
            numbered["tool_calls"] = [call(old["id"], {"text": self._next_word()}) for old in calls]
        return numbered

    def _next_word(self) -> str:
        self._count += 1
        return f"probe{self._count - 1}x"
