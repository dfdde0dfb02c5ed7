"""Writes tool calls in a family's syntax, for a chat template that does not render them."""

import re
from collections.abc import Sequence

from servicer.processing.fields import Json
from servicer.processing.formats.format import (
    BracketedArguments,
    ElementArguments,
    TaggedArguments,
    ToolCallSyntax,
    fill,
)
from servicer.processing.formats.values import as_json
from servicer.processing.structured_output.schema_reading import type_of


def write_calls(syntax: ToolCallSyntax, calls: Sequence[Json]) -> str:
    """Render calls that are in OpenAI's chat form, with an object as their arguments."""
    start, end = syntax.start + syntax.opening, syntax.end
    between = syntax.between if syntax.shared else end + syntax.between + start
    return start + between.join(_call(syntax, call, n) for n, call in enumerate(calls)) + end


def written_name(syntax: ToolCallSyntax, name: str) -> str:
    """Return a tool's name as it is written in a call: escaped if the call is a JSON object."""
    return as_json(name)[1:-1] if syntax.is_object else name


def _call(syntax: ToolCallSyntax, call: Json, position: int) -> str:
    name, arguments = call["function"]["name"], call["function"]["arguments"]
    notation = syntax.arguments
    if isinstance(notation, TaggedArguments):
        written = "".join(_tagged(notation, key, value) for key, value in arguments.items())
    elif isinstance(notation, ElementArguments):
        written = _element_content(notation, arguments)
    else:
        written = notation.brackets[0] + _members(notation, arguments) + notation.brackets[1]
    numbered = re.search(r":(\d+)$", call["id"])
    number = numbered[1] if numbered else position
    return fill(
        syntax.call,
        name=written_name(syntax, name),
        arguments=written,
        id=call["id"],
        number=number,
    )


def _tagged(tags: TaggedArguments, key: str, value: object) -> str:
    if not isinstance(value, str):
        text = _json(value, python_literals=tags.python_literals)
    elif re.search("[<&\n]", value):
        text = tags.wrapper[0] + value + tags.wrapper[1]
    else:
        text = value
    opening = fill(tags.opening, key=key, type=tags.types.get(type_of(value)))
    return f"{opening}{tags.padding}{text}{tags.padding}{tags.closing}{tags.after}"


def _element_content(notation: ElementArguments, value: object) -> str:
    if isinstance(value, dict):
        children = list(value.items())
    elif isinstance(value, list):
        children = [(notation.item, item) for item in value]
    else:
        return value if isinstance(value, str) else as_json(value)
    return "".join(
        _element_content(notation, child).join(notation.tags(key)) for key, child in children
    )


def _members(notation: BracketedArguments, members: Json) -> str:
    keys = sorted(members, key=str.lower) if notation.sorted_keys else members
    return notation.comma.join(
        (key if notation.bare_keys else as_json(key))
        + notation.assign
        + _value(notation, members[key])
        for key in keys
    )


def _value(notation: BracketedArguments, value: object) -> str:
    if notation.raw_quote:
        if isinstance(value, str):
            return notation.raw_quote + value + notation.raw_quote
        if isinstance(value, dict):
            return f"{{{_members(notation, value)}}}"
        if isinstance(value, list):
            return f"[{notation.comma.join(_value(notation, item) for item in value)}]"
    return _json(value, python_literals=notation.python_literals)


def _json(value: object, *, python_literals: bool) -> str:
    return str(value) if python_literals and isinstance(value, bool | None) else as_json(value)
