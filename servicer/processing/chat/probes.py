"""Small conversations whose texts can be found again, to learn what a template does with them."""

import itertools
import re

from servicer.processing.fields import Json

TOOL_NAME = "probe_tool"
# A tool that is never called, so that its name shows whether a template lists the tools.
LISTED_NAME = "probe_listed"
THOUGHT = "probethought"
# The key of an assistant's message that holds text which is to be inserted before its calls.
TEXT_BEFORE_CALLS = "text_before_calls"

_ROLES = {"S": "system", "U": "user", "A": "assistant"}


def tool(properties: Json | None = None, name: str = TOOL_NAME) -> Json:
    properties = properties or {"text": {"type": "string", "description": "a"}}
    parameters = {"type": "object", "properties": properties, "required": []}
    function = {"name": name, "description": "a", "parameters": parameters}
    return {"type": "function", "function": function}


def call(call_id: str, arguments: Json) -> Json:
    return {
        "id": call_id,
        "type": "function",
        "function": {"name": TOOL_NAME, "arguments": arguments},
    }


def conversation(shape: str) -> list[Json]:
    """A message for each letter.

    S, U and A are text by system, user and assistant. C is a call, D two calls, and B a call with
    a thought and text. T is a result that names its tool, and t one that does not.
    """
    messages: list[Json] = []
    calls, results = (map("probeid{:02}".format, itertools.count()) for _ in range(2))
    for letter in shape:
        message: Json = {"role": _ROLES.get(letter, "assistant"), "content": "a"}
        if letter in "Tt":
            message.update(role="tool", tool_call_id=next(results))
        elif letter in "BCD":
            count = 2 if letter == "D" else 1
            message["tool_calls"] = [call(next(calls), {"text": "a"}) for _ in range(count)]
        extra = {"T": {"name": TOOL_NAME}, "B": {"reasoning_content": THOUGHT}}
        messages.append({**message, **extra.get(letter, {"content": ""} if letter in "CD" else {})})
    return messages


class Skeleton:
    """The same conversation with a numbered word in place of each text."""

    def __init__(self, messages: list[Json]) -> None:
        self._count = 0
        self.messages = [self._bare(message) for message in messages]
        leading = itertools.takewhile(lambda message: message["role"] == "system", messages)
        self._leading = sum(bool(message["content"]) for message in leading)

    def is_kept_in(self, rendered: str) -> bool:
        """All is there and in order, but for the system prompt, which may stand anywhere."""
        numbers = list(dict.fromkeys(map(int, re.findall(r"probe(\d+)x", rendered))))
        placed = [number for number in numbers if number >= self._leading]
        return bool(rendered) and len(numbers) == self._count and placed == sorted(placed)

    def _bare(self, message: Json) -> Json:
        bare = dict(message)
        if message.get("reasoning_content"):
            bare["reasoning_content"] = THOUGHT
        for key in ("content", TEXT_BEFORE_CALLS):
            if message.get(key):
                bare[key] = self._word()
        if calls := message.get("tool_calls"):
            bare["tool_calls"] = [call(old["id"], {"text": self._word()}) for old in calls]
        return bare

    def _word(self) -> str:
        self._count += 1
        return f"probe{self._count - 1}x"
