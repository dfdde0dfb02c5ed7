"""Translates the tools of the Responses API into plain functions for the chat template."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from servicer.entrypoints.openai.responses.items import CUSTOM_INPUT, Item, full_name
from servicer.processing.chat.tools import described, is_hosted
from servicer.processing.fields import Json, objects, optional, required, unsupported
from servicer.processing.ignored import Ignored
from servicer.protocol import limits

_CUSTOM_TOOL_PARAMETERS = {
    "type": "object",
    "properties": {CUSTOM_INPUT: {"type": "string", "description": "The tool's whole input."}},
    "required": [CUSTOM_INPUT],
}


@dataclass(frozen=True, slots=True)
class DeclaredTool:
    """A tool as the client declared it, which is how a call to it must be reported."""

    # The tool's "name", and its "namespace" if it has one.
    names: Json
    is_custom: bool = False


def chat_tools(
    offered: object, items: Iterable[Item], ignored: list[Ignored]
) -> tuple[list[Json], dict[str, DeclaredTool]]:
    """The tools in the chat format, and the declared tool for each name that the model sees.

    An item of the conversation may add tools or redefine them.
    """
    tools = list(_flattened(offered, "tools", ignored))
    for item in items:
        if item.kind == "tools":
            added = list(_flattened(json.loads(item.value), "additional_tools", ignored))
            names = {name for name, _, _ in added}
            names.discard("")  # hosted tools have no name, and are never redefined
            tools = [(name, tool, declared) for name, tool, declared in tools if name not in names]
            tools += added
            limits.require_at_most(len(tools), limits.TOOLS, "tools", "tools")
    return [tool for _, tool, _ in tools], {name: declared for name, _, declared in tools}


def _flattened(
    tools: object, path: str, ignored: list[Ignored], namespace: Json | None = None
) -> Iterator[tuple[str, Json, DeclaredTool]]:
    """Yield each tool's full name, chat format and declaration, with namespaces expanded."""
    # The namespace is described once, with its first tool.
    namespace_description = optional(namespace or {}, "description", str, path)
    for tool, tool_path in objects(tools, path):
        kind = tool.get("type") or "function"
        if is_hosted(kind):
            yield "", tool, DeclaredTool({})
        elif kind == "namespace" and namespace is None:
            required(tool, "name", str, tool_path)
            yield from _flattened(tool.get("tools"), f"{tool_path}.tools", ignored, tool)
        elif kind in ("function", "custom"):
            names = {"namespace": namespace["name"]} if namespace else {}
            names["name"] = tool.get("name")
            name = full_name(names, tool_path)
            function = _custom_function(tool, tool_path, ignored) if kind == "custom" else tool
            lines = [
                namespace_description,
                described(function, "output_schema", "Schema of output", tool_path),
            ]
            function = {**function, "name": name, "description": "\n".join(filter(None, lines))}
            namespace_description = ""
            yield name, {"function": function}, DeclaredTool(names, kind == "custom")
        else:
            raise unsupported(kind, f"{tool_path}.type", "Use a function or a custom tool.")


def chat_choice(choice: object) -> str | Json | None:
    """Translate `tool_choice` into the chat format."""
    if isinstance(choice, dict) and choice.get("type") in ("function", "custom"):
        return _named(choice, "tool_choice")
    if isinstance(choice, dict) and choice.get("type") == "allowed_tools":
        tools = objects(required(choice, "tools", list, "tool_choice"), "tool_choice.tools")
        named = [
            _named(tool, tool_path) for tool, tool_path in tools if not is_hosted(tool.get("type"))
        ]
        return {"type": "allowed_tools", "allowed_tools": {**choice, "tools": named}}
    if choice is None or isinstance(choice, str | dict):
        return choice
    raise unsupported(choice, "tool_choice", "Use none, auto, required or a named tool.")


def _named(tool: Json, path: str) -> Json:
    return {"type": "function", "function": {"name": full_name(tool, path)}}


def _custom_function(tool: Json, path: str, ignored: list[Ignored]) -> Json:
    """A custom tool as a function with one text parameter.

    The tool's grammar is shown to the model but not enforced, because the model writes the input
    inside a tool call's own quoting.
    """
    lines = [optional(tool, "description", str, path)]
    input_format = optional(tool, "format", dict, path)
    if definition := optional(input_format, "definition", str, f"{path}.format"):
        syntax = optional(input_format, "syntax", str, f"{path}.format")
        lines.append(
            f"The parameter {CUSTOM_INPUT} must match this {syntax} grammar:\n{definition}"
        )
        ignored.append(Ignored("format", f"tool {tool['name']}"))
    return {"description": "\n".join(filter(None, lines)), "parameters": _CUSTOM_TOOL_PARAMETERS}
