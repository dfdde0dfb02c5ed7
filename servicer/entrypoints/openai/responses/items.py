"""The conversation items of the Responses API, and their translation into chat messages."""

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

# A custom tool takes free text. The model sees it as a function with this one parameter.
CUSTOM_INPUT = "input"
# The memory that Python needs to hold and index an item, apart from its strings.
ITEM_BYTES = 1024
# The prefix of a compaction item's `encrypted_content`. It has a version because clients store
# these items.
SUMMARY_PREFIX = "mlx-fleet summary 1:"
_FOREIGN_SUMMARY = (
    "[The conversation so far is left out: only another server can read its summary.]"
)
# The item types of OpenAI's built-in tools that are not hosted. Only OpenAI's models know their
# schemas.
_BUILT_IN_TOOL = re.compile(
    "((local_shell|shell|apply_patch|computer|multi_agent|video_metadata)_call|program)(_output)?"
)


@dataclass(frozen=True, slots=True)
class Item:
    """One item of a conversation: a message, reasoning, a tool call, a tool result or a setting."""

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
        """The item's strings, for measuring its size."""
        parts = (part if isinstance(part, str) else part.location for part in self.content)
        return [self.id, self.call_id, self.name, self.value, *parts]

    @property
    def nbytes(self) -> int:
        """An estimate of the item's memory."""
        images = (part.source for part in self.content if isinstance(part, ImagePart))
        return ITEM_BYTES + sum(map(sys.getsizeof, [*self.texts, *images, self.original]))


def read_item(item: Json, path: str) -> Item:
    return replace(_read(item, path), original=encode_json(item))


def listed_id(item: Item, index: int) -> str:
    """An item's id in a listing. An item without an id gets one from its index."""
    return item.id or f"item_{index}"


def listed_item(item: Item, index: int) -> Json:
    """An item as the API lists it: with an id and a type, and a message's content in parts."""
    fields: Json = {"type": "message", **json.loads(item.original), "id": listed_id(item, index)}
    if isinstance(text := fields.get("content"), str) and fields["type"] == "message":
        is_output = fields["role"] == "assistant"
        part = {"type": "output_text", "annotations": []} if is_output else {"type": "input_text"}
        fields["content"] = [{**part, "text": text}]
    return {"status": "completed", **fields}


def _read(item: Json, path: str) -> Item:
    kind = optional(item, "type", str, path) or "message"
    item_id, call_id = optional(item, "id", str, path), optional(item, "call_id", str, path)
    if kind == "message":
        if (role := item.get("role")) not in ("user", "assistant", "system", "developer"):
            raise unsupported(role, f"{path}.role", "Use user, assistant, system or developer.")
        return Item(role, item_id, read_content(item.get("content"), f"{path}.content"))
    if kind == "agent_message":
        author, recipient = (optional(item, key, str, path) for key in ("author", "recipient"))
        content = read_content(item.get("content"), f"{path}.content")
        return Item("user", item_id, Content([f"Message from {author} to {recipient}:", *content]))
    if kind == "reasoning":
        key = "content" if item.get("content") else "summary"
        return Item(kind, item_id, read_content(item.get(key), f"{path}.{key}"))
    if kind in ("function_call", "custom_tool_call"):
        given = item.get("arguments")
        if kind == "custom_tool_call":
            given = {CUSTOM_INPUT: optional(item, "input", str, path)}
        arguments = given if isinstance(given, str) else json.dumps(given, ensure_ascii=False)
        return Item("call", item_id, Content(), call_id, full_name(item, path), arguments)
    if kind in ("function_call_output", "custom_tool_call_output"):
        return Item("tool", item_id, read_content(item.get("output"), f"{path}.output"), call_id)
    if kind in ("additional_tools", "tool_search_output"):
        tools = json.dumps(required(item, "tools", list, path))
        return Item("tools", item_id, value=tools)
    if kind == "configuration_update" and not (item.get("text") or item.get("tools")):
        effort = optional(item, "reasoning", dict, path).get("effort")
        if effort not in get_args(Effort):
            raise unsupported(effort, f"{path}.reasoning.effort", "Use a level such as low.")
        return Item("effort", item_id, value=str(effort))
    if kind == "current_time_reminder":
        time = required(item, "current_time", str, path)
        return Item("developer", item_id, Content([f"The time is {time}."]))
    if kind == "compaction_trigger":
        return Item(kind, item_id)
    if kind == "compaction":
        payload = optional(item, "encrypted_content", str, path)
        if payload.startswith(SUMMARY_PREFIX):
            return Item("summary", item_id, Content([payload.removeprefix(SUMMARY_PREFIX)]))
        return Item("user", item_id, Content([_FOREIGN_SUMMARY, Ignored(kind, path)]))
    if kind in ("mcp_list_tools", "reasoning_deadline"):
        return Item("ignored", item_id, Content([Ignored(kind, path)]))
    if is_hosted(kind) or _BUILT_IN_TOOL.fullmatch(kind):
        is_result = kind.endswith(("_output", "_response"))
        return Item("user" if is_result else "assistant", item_id, tool_record(item, path))
    advice = (
        "Use a message, reasoning, a function's or custom tool's call or output, or a reference."
    )
    raise unsupported(kind, f"{path}.type", advice)


def full_name(fields: Json, path: str) -> str:
    """The name under which the model sees a tool: `namespace__name`, or else the bare name."""
    name, namespace = required(fields, "name", str, path), optional(fields, "namespace", str, path)
    # "functions" is the default namespace, and prompts call its tools by their bare names.
    return name if namespace in ("", "functions") else f"{namespace}__{name}"


def chat_messages(items: Iterable[Item], ignored: list[Ignored]) -> list[Json]:
    """Translate items into chat messages.

    The reasoning, text and tool calls of one assistant turn are separate items, and become one
    message.
    """
    messages: list[Json] = []

    def assistant_turn(*unless: str) -> Json:
        """The last assistant message, or a new one if it already has a field in `unless`."""
        last = messages[-1] if messages else {}
        if last.get("role") != "assistant" or any(last.get(key) for key in unless):
            messages.append({"role": "assistant", "tool_calls": []})
        return messages[-1]

    for item in items:
        if item.kind == "assistant":
            assistant_turn("content")["content"] = item.content
        elif item.kind == "reasoning":
            if reasoning := item.content.text():
                message = assistant_turn("reasoning_content", "content", "tool_calls")
                message["reasoning_content"] = reasoning
        elif item.kind == "call":
            function = {"name": item.name, "arguments": item.value}
            assistant_turn()["tool_calls"].append({"id": item.call_id, "function": function})
        elif item.kind == "summary":
            messages.append(summary_message(item.content.text()))
        elif item.kind == "ignored":
            ignored += (part for part in item.content if isinstance(part, Ignored))
        elif item.kind not in ("tools", "effort"):
            messages.append(
                {"role": item.kind, "content": item.content, "tool_call_id": item.call_id}
            )
    return messages
