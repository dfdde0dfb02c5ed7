"""Translates Ollama's messages into OpenAI's chat form."""

import itertools

from servicer.processing.fields import Json, objects, optional, required
from servicer.protocol import limits


def chat_messages(given: object) -> list[Json]:
    """Return the messages with an id on every tool call and on its result.

    Ollama's clients may send no ids. Those made here count the calls, so that they stay the same in
    later turns and do not change the cached prefix.
    """
    if isinstance(given, list):
        limits.require_at_most(len(given), limits.MESSAGES, "messages", "messages")
    messages, numbers = [], itertools.count()
    # The names of the last turn's calls that have no result yet, by id.
    unanswered: dict[str, str] = {}
    for original, location in objects(given, "messages"):
        message = {**original, "role": required(original, "role", str, location).lower()}
        if message["role"] == "assistant":
            message["reasoning_content"] = optional(message, "thinking", str, location)
            message["tool_calls"], unanswered = [], {}
            for call, where in objects(original.get("tool_calls"), f"{location}.tool_calls"):
                id = optional(call, "id", str, where) or f"call{next(numbers):05}"
                function = required(call, "function", dict, where)
                unanswered[id] = required(function, "name", str, f"{where}.function")
                message["tool_calls"].append({"id": id, "function": function})
        elif message["role"] == "tool":
            name = message["name"] = message.get("tool_name") or message.get("name")
            id = optional(message, "tool_call_id", str, location)
            message["tool_call_id"] = id = _answered_call(unanswered, id, name)
            unanswered.pop(id, None)
        messages.append(message)
    return messages


def _answered_call(unanswered: dict[str, str], id: str, name: object) -> str:
    """The id of the call that a result answers: by its id, else by its name, else by order."""
    if id in unanswered:
        return id
    named = (own for own, own_name in unanswered.items() if own_name == name)
    return next(named, next(iter(unanswered), id))
