"""Validates a request's `tools` and `tool_choice`."""

import json
import re
from collections.abc import Collection
from dataclasses import dataclass

from servicer.processing.fields import Json, objects, optional, required, unsupported
from servicer.processing.ignored import Ignored
from servicer.protocol import limits
from servicer.protocol.errors import InvalidRequestError

# The tools that run on OpenAI's or Anthropic's servers. A version may follow the name.
_HOSTED = re.compile(
    "(web_search|web_fetch|file_search|code_interpreter|code_execution|image_generation|mcp|advisor"
    "|tool_search|programmatic_tool_calling|clock|video_read|wait)(_.*)?"
)


@dataclass(frozen=True, slots=True)
class Toolset:
    """A request's tools, and the rules by which the model may call them."""

    # The tools that the model is shown, in OpenAI's chat form.
    definitions: tuple[Json, ...] = ()
    # The names of the tools that the model may call, and of those whose schema is enforced even if
    # `tool_choice` is "auto".
    allowed: frozenset[str] = frozenset()
    strict: frozenset[str] = frozenset()
    required: bool = False
    parallel: bool = True
    # Whether a grammar must keep the model from calling a tool that it knows from earlier turns.
    restricted: bool = False

    @property
    def parameters(self) -> dict[str, Json]:
        """The parameter schema of each tool, by name."""
        return {t["function"]["name"]: t["function"]["parameters"] for t in self.definitions}


def is_hosted(kind: object) -> bool:
    """Whether a tool of this type runs on its vendor's servers."""
    return isinstance(kind, str) and _HOSTED.fullmatch(kind) is not None


def described(tool: Json, field: str, heading: str, location: str) -> str:
    """Return a tool's description, followed by a field of the tool that templates do not render."""
    lines = [optional(tool, "description", str, location)]
    if tool.get(field):
        lines.append(f"{heading}: {json.dumps(tool[field], ensure_ascii=False)}")
    return "\n".join(filter(None, lines))


def read_tools(
    tools: object, choice: object, ignored: list[Ignored], *, parallel: bool = True
) -> Toolset:
    """Validate the tools and the choice. A hosted tool is ignored, or refused if it is forced."""
    if isinstance(tools, list):
        limits.require_at_most(len(tools), limits.TOOLS, "tools", "tools")
    definitions: dict[str, Json] = {}
    strict = set()
    hosted: dict[str, str] = {}
    for tool, location in objects(tools, "tools"):
        if is_hosted(kind := tool.get("type")):
            hosted[optional(tool, "name", str, location) or location] = str(kind)
            ignored.append(Ignored(str(kind), "tools"))
            continue
        function = _function(tool, location)
        name = function["name"]
        if name in definitions:
            raise InvalidRequestError(f"Two tools are named {name!r:.80}.", "tools")
        definitions[name] = {"type": "function", "function": function}
        if optional(tool["function"], "strict", bool, f"{location}.function"):
            strict.add(name)

    restricted = False
    if isinstance(choice, dict) and choice.get("type") == "allowed_tools":
        choice, names = _allowed_tools(choice, definitions.keys())
        definitions = {name: tool for name, tool in definitions.items() if name in names}
        restricted = bool(definitions)
    allowed = frozenset(definitions)
    if isinstance(choice, dict) and is_hosted(choice.get("type")):
        raise _cannot_force(choice["type"])
    if isinstance(choice, dict) and choice.get("type") == "function":
        function = required(choice, "function", dict, "tool_choice")
        name = required(function, "name", str, "tool_choice.function")
        if name not in definitions:
            if name in hosted:
                raise _cannot_force(hosted[name])
            raise _not_offered(name)
        choice = "required"
        allowed = frozenset([name])
        parallel = False
    if choice == "none":
        return Toolset()
    if choice not in (None, "", "auto", "required"):
        raise unsupported(
            choice, "tool_choice", "Use none, auto, required, a named function or allowed_tools."
        )
    if choice == "required" and not definitions:
        if hosted:
            raise _cannot_force(next(iter(hosted.values())))
        raise InvalidRequestError("tool_choice asks for a call, but tools is empty.", "tool_choice")
    return Toolset(
        definitions=tuple(definitions.values()),
        allowed=allowed,
        strict=allowed & strict,
        required=choice == "required",
        parallel=parallel,
        restricted=restricted,
    )


def _allowed_tools(choice: Json, offered: Collection[str]) -> tuple[str, set[str]]:
    """The mode of an `allowed_tools` choice, and the names of its functions."""
    location = "tool_choice.allowed_tools"
    names = set()
    subset = required(choice, "allowed_tools", dict, "tool_choice")
    if (mode := subset.get("mode") or "auto") not in ("auto", "required"):
        raise unsupported(mode, f"{location}.mode", "Use auto or required.")
    for tool, tool_location in objects(
        required(subset, "tools", list, location), f"{location}.tools"
    ):
        if not is_hosted(tool.get("type")):
            name = required(
                required(tool, "function", dict, tool_location),
                "name",
                str,
                f"{tool_location}.function",
            )
            if name not in offered:
                raise _not_offered(name)
            names.add(name)
    return mode, names


def _not_offered(name: str) -> InvalidRequestError:
    return InvalidRequestError(
        f"tool_choice names {name!r:.80}, which is not among the tools.", "tool_choice"
    )


def _cannot_force(kind: str) -> InvalidRequestError:
    return InvalidRequestError(
        f"tool_choice forces {kind:.80}, which runs on its vendor's servers and not here. "
        "Offer a function that the client runs.",
        "tool_choice",
    )


def _function(tool: Json, location: str) -> Json:
    if (kind := tool.get("type") or "function") != "function":
        raise unsupported(kind, f"{location}.type", "Only function tools are supported.")
    function = required(tool, "function", dict, location)
    location = f"{location}.function"
    if not (name := required(function, "name", str, location)):
        raise InvalidRequestError(f"{location}.name is empty.", f"{location}.name")
    # Templates read `description` and `parameters` without checking that they exist.
    return {
        "name": name,
        "description": optional(function, "description", str, location),
        "parameters": optional(function, "parameters", dict, location)
        or {"type": "object", "properties": {}},
    }
