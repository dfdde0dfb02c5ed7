"""Writes calls as their family does, for a template that does not."""

import re
from collections.abc import Sequence

from servicer.processing.fields import Json
from servicer.processing.formats.format import Bracketed, Syntax, Tagged, fill
from servicer.processing.formats.values import as_json
from servicer.processing.structured_output.schema_reading import type_of


def write_calls(syntax: Syntax, calls: Sequence[Json]) -> str:
    """The calls have OpenAI's form, with an object as their arguments."""
    start, end = syntax.start + syntax.opening, syntax.end
    between = syntax.between if syntax.shared else end + syntax.between + start
    return start + between.join(_call(syntax, call, n) for n, call in enumerate(calls)) + end


def spelt_name(syntax: Syntax, name: str) -> str:
    return as_json(name)[1:-1] if syntax.is_object else name


def _call(syntax: Syntax, call: Json, position: int) -> str:
    name, arguments = call["function"]["name"], call["function"]["arguments"]
    notation = syntax.arguments
    if isinstance(notation, Tagged):
        written = "".join(_tagged(notation, key, value) for key, value in arguments.items())
    else:
        written = _members(notation, arguments).join(notation.brackets)
    numbered = re.search(r":(\d+)$", call["id"])
    number = numbered[1] if numbered else position
    return fill(
        syntax.call, name=spelt_name(syntax, name), arguments=written, id=call["id"], number=number
    )


def _tagged(tags: Tagged, key: str, value: object) -> str:
    if not isinstance(value, str):
        text = _json(value, python_words=tags.python_words)
    else:
        text = value.join(tags.wrapper) if re.search("[<&\n]", value) else value
    opening = fill(tags.opening, key=key, type=tags.types.get(type_of(value)))
    return f"{opening}{tags.padding}{text}{tags.padding}{tags.closing}{tags.after}"


def _members(notation: Bracketed, members: Json) -> str:
    keys = sorted(members, key=str.lower) if notation.sorted_keys else members
    return notation.comma.join(
        (key if notation.bare_keys else as_json(key))
        + notation.assign
        + _value(notation, members[key])
        for key in keys
    )


def _value(notation: Bracketed, value: object) -> str:
    if notation.raw_quote:
        if isinstance(value, str):
            return notation.raw_quote + value + notation.raw_quote
        if isinstance(value, dict):
            return f"{{{_members(notation, value)}}}"
        if isinstance(value, list):
            return f"[{notation.comma.join(_value(notation, item) for item in value)}]"
    return _json(value, python_words=notation.python_words)


def _json(value: object, *, python_words: bool) -> str:
    return str(value) if python_words and isinstance(value, bool | None) else as_json(value)
