"""The tools of the Responses API as plain functions, and how a call to each goes back."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from servicer.entrypoints.openai.responses.items import CUSTOM_INPUT, Item, full_name
from servicer.processing.chat.tools import described, is_hosted
from servicer.processing.fields import Json, objects, optional, required, unsupported
from servicer.processing.ignored import Ignored
from servicer.protocol import limits

_ONE_TEXT = {
    "type": "object",
    "properties": {CUSTOM_INPUT: {"type": "string", "description": "The tool's whole input."}},
    "required": [CUSTOM_INPUT],
}


@dataclass(frozen=True, slots=True)
class Callee:
    # Its name, and its namespace if it has one.
    names: Json
    is_custom: bool = False


def chat_tools(
    offered: object, items: Iterable[Item], ignored: list[Ignored]
) -> tuple[list[Json], dict[str, Callee]]:
    """The tools in chat's form, and what stands behind each name that the model sees.

    An item of the conversation may add tools, or define one anew.
    """
    tools = list(_flattened(offered, "tools", ignored))
    for item in items:
        if item.kind == "tools":
            added = list(_flattened(json.loads(item.value), "additional_tools", ignored))
            names = {name for name, _, _ in added}
            tools = [tool for tool in tools if not tool[0] or tool[0] not in names] + added
            limits.require_at_most(len(tools), limits.TOOLS, "tools", "tools")
    return [tool for _, tool, _ in tools], {name: callee for name, _, callee in tools}


def _flattened(
    tools: object, place: str, ignored: list[Ignored], namespace: Json | None = None
) -> Iterator[tuple[str, Json, Callee]]:
    # The namespace is described once, with its first tool.
    about = optional(namespace or {}, "description", str, place)
    for tool, at in objects(tools, place):
        kind = tool.get("type") or "function"
        if is_hosted(kind):
            yield "", tool, Callee({})
        elif kind == "namespace" and namespace is None:
            required(tool, "name", str, at)
            yield from _flattened(tool.get("tools"), f"{at}.tools", ignored, tool)
        elif kind in ("function", "custom"):
            names = {"namespace": namespace["name"]} if namespace else {}
            name = full_name(names := {**names, "name": tool.get("name")}, at)
            function = _custom_function(tool, at, ignored) if kind == "custom" else tool
            lines = filter(
                None, [about, described(function, "output_schema", "Schema of output", at)]
            )
            function, about = {**function, "name": name, "description": "\n".join(lines)}, ""
            yield name, {"function": function}, Callee(names, kind == "custom")
        else:
            raise unsupported(kind, f"{at}.type", "Use a function or a custom tool.")


def chat_choice(choice: object) -> str | Json | None:
    if isinstance(choice, dict) and choice.get("type") in ("function", "custom"):
        return _named(choice, "tool_choice")
    if isinstance(choice, dict) and choice.get("type") == "allowed_tools":
        tools = objects(required(choice, "tools", list, "tool_choice"), "tool_choice.tools")
        named = [_named(tool, at) for tool, at in tools if not is_hosted(tool.get("type"))]
        return {"type": "allowed_tools", "allowed_tools": {**choice, "tools": named}}
    if choice is None or isinstance(choice, str | dict):
        return choice
    raise unsupported(choice, "tool_choice", "Use none, auto, required or a named tool.")


def _named(tool: Json, place: str) -> Json:
    return {"type": "function", "function": {"name": full_name(tool, place)}}


def _custom_function(tool: Json, place: str, ignored: list[Ignored]) -> Json:
    """Its grammar is shown and not enforced, since the input is written inside a call's quoting."""
    lines = [optional(tool, "description", str, place)]
    form = optional(tool, "format", dict, place)
    if definition := optional(form, "definition", str, f"{place}.format"):
        syntax = optional(form, "syntax", str, f"{place}.format")
        lines.append(
            f"The parameter {CUSTOM_INPUT} must match this {syntax} grammar:\n{definition}"
        )
        ignored.append(Ignored("format", f"tool {tool['name']}"))
    return {"description": "\n".join(filter(None, lines)), "parameters": _ONE_TEXT}
