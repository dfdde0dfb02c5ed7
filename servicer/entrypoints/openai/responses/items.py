"""The items of a conversation in the Responses API, and the chat messages that they make."""

import json
import re
import sys
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import get_args

from servicer.entrypoints.http.encoding import encode_json
from servicer.entrypoints.http.parameters import Effort
from servicer.processing.chat.content import Content, ImagePart, read_content, tool_record
from servicer.processing.chat.messages import summary_message
from servicer.processing.chat.tools import is_hosted
from servicer.processing.fields import Json, optional, required, unsupported
from servicer.processing.ignored import Ignored

# A custom tool takes one text. The model sees a function with this one parameter.
CUSTOM_INPUT = "input"
# What Python needs to hold and index an item, apart from its texts.
ITEM_BYTES = 1024
# Begins a compaction item's `encrypted_content`. Clients store those, so it has a version.
SUMMARY_PREFIX = "mlx-fleet summary 1:"
_FOREIGN_SUMMARY = (
    "[The conversation so far is left out: only another server can read its summary.]"
)
# The items of OpenAI's tools that are not hosted, but whose schemas only its own models know.
_BUILT_IN_TOOL = re.compile(
    "((local_shell|shell|apply_patch|computer|multi_agent|video_metadata)_call|program)(_output)?"
)


@dataclass(frozen=True, slots=True)
class Item:
    # A role, "reasoning", "call", "tools", "effort", "summary", "compaction_trigger", or "ignored"
    # for what only OpenAI can use.
    kind: str
    id: str
    content: Content = field(default_factory=Content)
    call_id: str = ""
    name: str = ""
    # A call's arguments or a list of tools, as JSON, or a level of effort.
    value: str = ""
    # The item as its client sent it, in JSON.
    original: bytes = b""

    @property
    def texts(self) -> list[str]:
        pieces = (p if isinstance(p, str) else p.place for p in self.content)
        return [self.id, self.call_id, self.name, self.value, *pieces]

    @property
    def nbytes(self) -> int:
        images = (piece.source for piece in self.content if isinstance(piece, ImagePart))
        return ITEM_BYTES + sum(map(sys.getsizeof, [*self.texts, *images, self.original]))


def read_item(item: Json, place: str) -> Item:
    return replace(_read(item, place), original=encode_json(item))


def listed_id(item: Item, number: int) -> str:
    return item.id or f"item_{number}"


def listed_item(item: Item, number: int) -> Json:
    """An item as the API lists it: with an id and a type, and a message's content in parts."""
    fields: Json = {"type": "message", **json.loads(item.original), "id": listed_id(item, number)}
    if isinstance(text := fields.get("content"), str) and fields["type"] == "message":
        is_output = fields["role"] == "assistant"
        part = {"type": "output_text", "annotations": []} if is_output else {"type": "input_text"}
        fields["content"] = [{**part, "text": text}]
    return {"status": "completed", **fields}


def _read(item: Json, place: str) -> Item:
    kind = optional(item, "type", str, place) or "message"
    item_id, call_id = optional(item, "id", str, place), optional(item, "call_id", str, place)
    if kind == "message":
        if (role := item.get("role")) not in ("user", "assistant", "system", "developer"):
            raise unsupported(role, f"{place}.role", "Use user, assistant, system or developer.")
        return Item(role, item_id, read_content(item.get("content"), f"{place}.content"))
    if kind == "agent_message":
        author, recipient = (optional(item, key, str, place) for key in ("author", "recipient"))
        content = read_content(item.get("content"), f"{place}.content")
        return Item("user", item_id, Content([f"Message from {author} to {recipient}:", *content]))
    if kind == "reasoning":
        key = "content" if item.get("content") else "summary"
        return Item(kind, item_id, read_content(item.get(key), f"{place}.{key}"))
    if kind in ("function_call", "custom_tool_call"):
        given = item.get("arguments")
        if kind == "custom_tool_call":
            given = {CUSTOM_INPUT: optional(item, "input", str, place)}
        arguments = given if isinstance(given, str) else json.dumps(given, ensure_ascii=False)
        return Item("call", item_id, Content(), call_id, full_name(item, place), arguments)
    if kind in ("function_call_output", "custom_tool_call_output"):
        return Item("tool", item_id, read_content(item.get("output"), f"{place}.output"), call_id)
    if kind in ("additional_tools", "tool_search_output"):
        tools = json.dumps(required(item, "tools", list, place))
        return Item("tools", item_id, value=tools)
    if kind == "configuration_update" and not (item.get("text") or item.get("tools")):
        effort = optional(item, "reasoning", dict, place).get("effort")
        if effort not in get_args(Effort):
            raise unsupported(effort, f"{place}.reasoning.effort", "Use a level such as low.")
        return Item("effort", item_id, value=str(effort))
    if kind == "current_time_reminder":
        time = required(item, "current_time", str, place)
        return Item("developer", item_id, Content([f"The time is {time}."]))
    if kind == "compaction_trigger":
        return Item(kind, item_id)
    if kind == "compaction":
        carried = optional(item, "encrypted_content", str, place)
        if carried.startswith(SUMMARY_PREFIX):
            return Item("summary", item_id, Content([carried.removeprefix(SUMMARY_PREFIX)]))
        return Item("user", item_id, Content([_FOREIGN_SUMMARY, Ignored(kind, place)]))
    if kind in ("mcp_list_tools", "reasoning_deadline"):
        return Item("ignored", item_id, Content([Ignored(kind, place)]))
    if is_hosted(kind) or _BUILT_IN_TOOL.fullmatch(kind):
        is_result = kind.endswith(("_output", "_response"))
        return Item("user" if is_result else "assistant", item_id, tool_record(item, place))
    kinds = (
        "Use a message, reasoning, a function's or custom tool's call or output, or a reference."
    )
    raise unsupported(kind, f"{place}.type", kinds)


def full_name(named: Json, place: str) -> str:
    name, namespace = required(named, "name", str, place), optional(named, "namespace", str, place)
    # This is where a tool is that has no namespace, and prompts call it by its bare name.
    return name if namespace in ("", "functions") else f"{namespace}__{name}"


def chat_messages(items: Iterable[Item], ignored: list[Ignored]) -> list[Json]:
    """The reasoning, text and calls of one turn come as items, and leave as one message."""
    messages: list[Json] = []

    def turn(*unless: str) -> Json:
        last = messages[-1] if messages else {}
        if last.get("role") != "assistant" or any(last.get(key) for key in unless):
            messages.append({"role": "assistant", "tool_calls": []})
        return messages[-1]

    for item in items:
        if item.kind == "assistant":
            turn("content")["content"] = item.content
        elif item.kind == "reasoning":
            if thought := item.content.text():
                turn("reasoning_content", "content", "tool_calls")["reasoning_content"] = thought
        elif item.kind == "call":
            function = {"name": item.name, "arguments": item.value}
            turn()["tool_calls"].append({"id": item.call_id, "function": function})
        elif item.kind == "summary":
            messages.append(summary_message(item.content.text()))
        elif item.kind == "ignored":
            ignored += (piece for piece in item.content if isinstance(piece, Ignored))
        elif item.kind not in ("tools", "effort"):
            messages.append(
                {"role": item.kind, "content": item.content, "tool_call_id": item.call_id}
            )
    return messages
