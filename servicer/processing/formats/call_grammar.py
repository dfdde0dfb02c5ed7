"""The grammar of one tool's call in a family's syntax."""

import re
from collections.abc import Sequence

from servicer.processing.fields import Json
from servicer.processing.formats.call_writer import spelt_name
from servicer.processing.formats.format import JSON, Bracketed, Syntax, Tagged, fill
from servicer.processing.structured_output.lark import ANY_TEXT, Lark, escaped
from servicer.processing.structured_output.schema_reading import (
    ANNOTATIONS,
    ANY_TYPE,
    resolve,
    type_of,
    types_of,
)

_VARIABLES = {"$id": "/[A-Za-z0-9]{9}/", "$number": "/[0-9]{1,6}/"}
_PLAIN_KEY = r"[\w.$@-]+"
# Look-arounds, references to groups, and anchors that are not at an end.
_UNSAYABLE_PATTERN = re.compile(r"\(\?[=!<]|\\[bB1-9kAZz]|(?<![\[\\])\^|(?<!\\)\$")
_DEPTH = 32


class UnsayableError(Exception):
    """No grammar of this syntax allows just what the schema allows."""


def call_rule(
    lark: Lark, syntax: Syntax, name: str, parameters: Json, *, strict: bool
) -> tuple[str, set[str]]:
    """One call, without the `start`, `opening` and `end` of its syntax, and the keywords left out.

    `parameters` has been fitted to llguidance.
    """
    arguments = _Arguments(lark, parameters, strict=strict)
    variables = {**_VARIABLES, "$arguments": arguments.rule(syntax.arguments)}
    pieces = re.split(r"(\$(?:arguments|id|number))", syntax.call)
    spelt = spelt_name(syntax, name)
    rule = " ".join(
        variables.get(piece) or lark.markup(fill(piece, name=spelt)) for piece in pieces
    )
    return rule, arguments.left_out


class _Arguments:
    def __init__(self, lark: Lark, root: Json, *, strict: bool) -> None:
        self.left_out: set[str] = set()
        self._lark = lark
        self._root = root
        self._strict = strict
        self._value_rules: dict[int, tuple[object, str]] = {}

    def rule(self, notation: Bracketed | Tagged) -> str:
        lark = self._lark
        if notation == JSON:
            return lark.json(self._root)
        if isinstance(notation, Bracketed):
            return self._object(self._root, notation, notation.brackets)
        members = [
            (f"{self._tagged(key, schema, notation)} {lark.markup(notation.after)}", needed)
            for key, schema, needed in self._members(self._root)
        ]
        return self._sequence(members, "")

    def _members(self, schema: Json) -> list[tuple[str, object, bool]]:
        self._allow(schema, "properties", "required", "additionalProperties")
        listed, needed = schema.get("properties", {}), schema.get("required", [])
        if not (isinstance(listed, dict) and isinstance(needed, list)):
            raise UnsayableError
        is_open = schema.get("additionalProperties", not listed) is not False
        if is_open or not all(isinstance(key, str) and key in listed for key in needed):
            raise UnsayableError
        return [(key, value, key in needed) for key, value in listed.items()]

    def _sequence(self, members: Sequence[tuple[str, bool]], comma: str) -> str:
        """The members in order, each with whether it is needed."""
        lark, first, later = self._lark, '""', '""'
        for member, needed in reversed(members):
            rule = lark.rule(member)
            first = lark.either(f"{rule} {later}", *([] if needed else [first]))
            later = lark.rule(f"({comma} {rule}){'' if needed else '?'} {later}")
        return first

    def _tagged(self, key: str, schema: object, tags: Tagged) -> str:
        lark, closer = self._lark, tags.padding + tags.closing

        def opening(kind: str) -> str:
            text = fill(tags.opening, key=key, type=tags.types.get(kind))
            return f"{lark.markup(text)} {lark.literal(tags.padding)}"

        def other(option: object) -> str:
            # Its type stands in the tag of some families, and one schema may allow several.
            words = {opening(kind) for kind in types_of(option, self._root) - {"string"}}
            value = self._json(option, python_words=tags.python_words)
            return f"({' | '.join(sorted(words))}) {value} {lark.literal(closer)}"

        if "string" not in types_of(schema, self._root):
            return other(schema)
        choices, options = [], self._options(schema)
        is_free = any(o["type"] == "string" and "enum" not in o for o in options)
        for option in options:
            if option["type"] != "string":
                # Any string may spell a value of this type too, and would be read as one.
                if is_free:
                    self._allow(option, hint="items")
                choices.append(other(option))
                continue
            text, (before, after) = self._text(option), tags.wrapper
            bare = lark.text_without(before, text=text) if before else text
            choices.append(
                f"{opening('string')} {lark.text_then(bare, closer, without=tags.closing)}"
            )
            if before:
                wrapped = lark.text_then(text, after + closer)
                choices.append(f"{opening('string')} {lark.literal(before)} {wrapped}")
        return lark.either(*choices)

    def _object(self, schema: Json, notation: Bracketed, brackets: str) -> str:
        lark = self._lark
        members = self._members(schema)
        if notation.sorted_keys:
            members.sort(key=lambda member: member[0].lower())
        if schema is not self._root and not all(re.fullmatch(_PLAIN_KEY, m[0]) for m in members):
            raise UnsayableError
        rules = [
            (f"{lark.literal(key + notation.assign)} {self._value(value, notation)}", needed)
            for key, value, needed in members
        ]
        inside = self._sequence(rules, lark.literal(notation.comma))
        return f"{lark.literal(brackets[0])} {inside} {lark.literal(brackets[1])}"

    def _value(self, schema: object, notation: Bracketed) -> str:
        if not notation.raw_quote:
            return self._json(schema, python_words=notation.python_words)
        if isinstance(schema, dict) and set(schema) - ANNOTATIONS == {"$ref"}:
            schema = resolve(schema["$ref"], self._root)
        if id(schema) not in self._value_rules:  # a schema may hold itself
            name = self._lark.rule("")
            self._value_rules[id(schema)] = (schema, name)
            choices = [self._raw_quoted(option, notation) for option in self._options(schema)]
            self._lark.rule(" | ".join(choices), name=name)
        return self._value_rules[id(schema)][1]

    def _raw_quoted(self, option: Json, notation: Bracketed) -> str:
        lark, quote, kind = self._lark, notation.raw_quote, option["type"]
        if kind == "string":
            return f"{lark.literal(quote)} {lark.text_then(self._text(option), quote)}"
        if kind == "array":
            self._allow(option, "items", "minItems", "maxItems")
            item = self._value(option.get("items", True), notation)
            return f'"[" {_repeated(item, option.get("minItems", 0), option.get("maxItems"))} "]"'
        if kind != "object":
            return self._json(option, python_words=False)
        if option.get("properties") or option.get("additionalProperties") is False:
            return self._object(option, notation, "{}")
        self._allow(option, "properties", "additionalProperties")
        value = self._value(option.get("additionalProperties", True), notation)
        member = lark.rule(f'/[A-Za-z0-9_.-]+/ ":" {value}')
        return f'"{{" {_repeated(member, 0, None)} "}}"'

    def _json(self, schema: object, *, python_words: bool) -> str:
        schema = {} if schema is True else schema
        if not isinstance(schema, dict):
            raise UnsayableError
        whole = schema
        if references := set(_references(schema)):
            shared = {key: self._root[key] for key in ("$defs", "definitions") if key in self._root}
            references.update(_references(shared))
            if not all(r.startswith(("#/$defs/", "#/definitions/")) for r in references):
                raise UnsayableError
            whole = {**schema, **shared}
        choices = [self._lark.json(whole)]
        types = types_of(schema, self._root)
        if python_words and not re.search("'(enum|const|not|allOf|.ref)'", repr(schema)):
            choices += ['"True" | "False"'] * ("boolean" in types) + ['"None"'] * ("null" in types)
        return self._lark.either(*choices)

    def _options(self, schema: object, depth: int = 0) -> list[Json]:
        """Schemas of one type each, of which a valid value meets one."""
        schema = {} if schema is True else schema
        if not isinstance(schema, dict) or depth > _DEPTH:
            raise UnsayableError
        rest = {key: value for key, value in schema.items() if key not in ANNOTATIONS}
        if list(rest) == ["$ref"]:
            return self._options(resolve(rest["$ref"], self._root), depth + 1)
        if len(rest) == 1 and isinstance(union := rest.get("anyOf", rest.get("oneOf")), list):
            options: list[Json] = []
            for member in union:
                options += self._options(member, depth + 1)
                if len(options) > 256:
                    raise UnsayableError
            kinds = [o["type"].replace("integer", "number") for o in options if "enum" not in o]
            if not options or ("oneOf" in rest and self._strict and len(set(kinds)) < len(kinds)):
                raise UnsayableError
            return options
        if not rest.keys().isdisjoint({"$ref", "anyOf", "oneOf", "allOf", "not", "if"}):
            raise UnsayableError
        values = [rest.pop("const")] if "const" in rest else rest.get("enum")
        if isinstance(values, list) and values:
            kinds = sorted(set(map(type_of, values)))
            return [
                {**rest, "type": k, "enum": [v for v in values if type_of(v) == k]} for k in kinds
            ]
        types = types_of(rest, self._root)
        if values is not None or (types == ANY_TYPE and rest.keys() - {"type"} and self._strict):
            raise UnsayableError
        types -= {"integer"} if "number" in types else set()
        return [_for_type(rest, kind) for kind in sorted(types)]

    def _text(self, option: Json) -> str:
        """A terminal for the strings that the schema allows."""
        self._allow(option, "enum", "minLength", "maxLength", "pattern")
        terms = [ANY_TEXT]
        if "enum" in option:
            terms.append(f"/(?:{'|'.join(map(escaped, option['enum']))})/")
        low, high = option.get("minLength", 0), option.get("maxLength", "")
        if low or high != "":
            if not (type(low) is int and (high == "" or type(high) is int)):
                raise UnsayableError
            terms.append(f"/(?s:.{{{low},{high}}})/")
        if "pattern" in option:
            terms.append(_pattern(option["pattern"]))
        return " & ".join(terms)

    def _allow(self, schema: Json, *keywords: str, hint: str = "format") -> None:
        """Only a strict tool gives up its own syntax for a keyword that is mostly a hint."""
        for keyword in schema.keys() - ANNOTATIONS - {"type", *keywords}:
            if keyword == hint and not self._strict:
                self.left_out.add(keyword)
            elif not keyword.startswith("x-"):
                raise UnsayableError


def _for_type(schema: Json, kind: str) -> Json:
    """The schema without the keywords that concern other types."""
    concerns = {
        "string": ("minLength", "maxLength", "pattern", "format"),
        "array": ("items", "prefixItems", "minItems", "maxItems", "uniqueItems"),
        "object": ("properties", "required", "additionalProperties", "propertyNames"),
        "number": ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
    }
    own = kind.replace("integer", "number")
    foreign = {key for other, keys in concerns.items() if other != own for key in keys}
    return {**{key: value for key, value in schema.items() if key not in foreign}, "type": kind}


def _repeated(item: str, low: object, high: object) -> str:
    if not (isinstance(low, int) and isinstance(high, int | None)):
        raise UnsayableError
    if high == 0:
        return ""
    more = f'("," {item}){{{max(low - 1, 0)},{"" if high is None else high - 1}}}'
    return f"({item} {'' if high == 1 else more}){'' if low else '?'}"


def _pattern(pattern: object) -> str:
    """A schema's pattern matches anywhere unless it is anchored, and its classes are ASCII."""
    if not isinstance(pattern, str):
        raise UnsayableError
    starts, ends = pattern.startswith("^"), bool(re.search(r"(?<!\\)\$$", pattern))
    body = pattern[starts : len(pattern) - ends]
    outside = body
    while (shorter := re.sub(r"\\.|\[[^\]]*\]|\([^()]*\)", "", outside)) != outside:
        outside = shorter
    if _UNSAYABLE_PATTERN.search(body) or ("|" in outside and (starts or ends)):
        raise UnsayableError
    spellings = {"/": r"\/", "\n": r"\n", r"\d": "[0-9]", r"\w": "[0-9A-Za-z_]"}
    body = re.sub(r"\\.|[/\n]", lambda found: spellings.get(found[0], found[0]), body)
    return f"/{'' if starts else '(?s:.*)'}(?:{body}){'' if ends else '(?s:.*)'}/"


def _references(value: object) -> list[str]:
    if isinstance(value, dict):
        own = [value["$ref"]] if isinstance(value.get("$ref"), str) else []
        return own + _references(list(value.values()))
    return [r for item in value for r in _references(item)] if isinstance(value, list) else []
