"""How a model writes a tool call, and the plain format for a model that has none."""

import json
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from servicer.text.fields import Json
from servicer.text.parts import ToolCall
from servicer.text.tokenizer import well_formed


@dataclass(frozen=True, slots=True)
class ToolFormat:
    start: str
    # Empty when a call runs until the next one or the end of the output.
    end: str
    # One of mlx-lm's parsers.
    parser: Callable[[str, list[Json]], Any] | None = None

    def parse(self, body: str, tools: Sequence[Json]) -> list[ToolCall]:
        """The calls between two markers, or none if that text cannot be read."""
        # JSON comes first, because a grammar makes every model write a call that way.
        for parser in (_parse_json, self.parser):
            try:
                parsed = parser(body, list(tools)) if parser else []
                return [_call(item) for item in (parsed if isinstance(parsed, list) else [parsed])]
            except Exception:  # the parsers raise whatever the model's text provokes
                continue
        return []


PLAIN_FORMAT = ToolFormat("<tool_call>", "</tool_call>")


def ends_inside_string(body: str) -> bool:
    """Whether this is JSON with an open string, where a closing marker is only text."""
    try:
        json.loads(body, strict=False)
    except json.JSONDecodeError as error:
        return error.msg.startswith("Unterminated string")
    except (ValueError, RecursionError):
        pass
    return False


def in_plain_format(messages: list[Json], tools: Sequence[Json]) -> list[Json]:
    """The conversation with its tools, calls and results written into the messages' text."""
    result: list[Json] = []
    for message in messages:
        role, content = message["role"], message["content"]
        if role == "tool":
            role, content = "user", f"<tool_response>\n{content}\n</tool_response>"
        calls = [_plain_call(call["function"]) for call in message.get("tool_calls", ())]
        kept: Json = {key: message[key] for key in ("name", "reasoning_content") if key in message}
        result.append({**kept, "role": role, "content": "\n".join(filter(None, [content, *calls]))})
    if tools:
        place = 1 if result[0]["role"] == "system" else 0
        result.insert(place, {"role": "system", "content": _instructions(tools)})
    return result


def _instructions(tools: Sequence[Json]) -> str:
    listing = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    example = _plain_call({"name": "FUNCTION", "arguments": {"PARAMETER": "VALUE"}})
    return (
        f"You can call these functions:\n{listing}\n\n"
        f"To call one, write this and wait for the result:\n{example}"
    )


def _plain_call(function: Json) -> str:
    return f"{PLAIN_FORMAT.start}\n{json.dumps(function, ensure_ascii=False)}\n{PLAIN_FORMAT.end}"


def _parse_json(body: str, tools: list[Json]) -> Json:
    call = json.loads(body, strict=False)
    return {"name": call["name"], "arguments": call.get("arguments", call.get("parameters"))}


def _call(parsed: Json) -> ToolCall:
    name, arguments = parsed["name"], parsed.get("arguments") or {}
    if isinstance(arguments, str):
        arguments = json.loads(arguments, strict=False)
    if not (name and isinstance(name, str) and isinstance(arguments, dict)):
        raise ValueError("not a call")
    # A model that numbers its own calls expects to see the same ids in the next prompt.
    own_id = parsed.get("id")
    return ToolCall(
        own_id if own_id and isinstance(own_id, str) else new_call_id(),
        well_formed(name),
        well_formed(json.dumps(arguments, ensure_ascii=False, allow_nan=False)),
    )


def new_call_id() -> str:
    return f"call_{uuid.uuid4().hex[:24]}"
