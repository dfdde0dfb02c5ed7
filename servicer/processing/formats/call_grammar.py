"""Builds the grammar of one tool's call in a family's syntax, from the tool's schema."""

import re
from collections.abc import Sequence

from servicer.processing.fields import Json
from servicer.processing.formats.call_writer import written_name
from servicer.processing.formats.format import (
    JSON,
    BracketedArguments,
    ElementArguments,
    Notation,
    TaggedArguments,
    ToolCallSyntax,
    fill,
)
from servicer.processing.structured_output.lark import ANY_TEXT, LarkBuilder, escaped
from servicer.processing.structured_output.schema_reading import (
    ANNOTATIONS,
    ANY_TYPE,
    resolve,
    type_of,
    types_of,
)

_VARIABLES = {"$id": "/[A-Za-z0-9]{9}/", "$number": "/[0-9]{1,6}/"}
_PLAIN_KEY = r"[\w.$@-]+"
# Regex features that a grammar lacks: look-arounds, back-references, and anchors that are not at an
# end.
_INEXPRESSIBLE_PATTERN = re.compile(r"\(\?[=!<]|\\[bB1-9kAZz]|(?<![\[\\])\^|(?<!\\)\$")
_MAX_DEPTH = 32
_MAX_OPTIONS = 256


class InexpressibleSchemaError(Exception):
    """No grammar in this tool call syntax allows exactly the values that the schema allows."""


def call_rule(
    lark: LarkBuilder, syntax: ToolCallSyntax, name: str, parameters: Json, *, strict: bool
) -> tuple[str, set[str]]:
    """Return the rule for one call, and the schema keywords that the rule does not enforce.

    The rule leaves out the syntax's `start`, `opening` and `end`. `parameters` must already be
    fitted to llguidance (see `schema_fitting`).
    """
    arguments = _ArgumentRules(lark, parameters, strict=strict)
    variables = {**_VARIABLES, "$arguments": arguments.rule(syntax.arguments)}
    segments = re.split(r"(\$(?:arguments|id|number))", syntax.call)
    tool_name = written_name(syntax, name)
    rule = " ".join(
        variables.get(segment) or lark.markup(fill(segment, name=tool_name)) for segment in segments
    )
    return rule, arguments.unenforced


class _ArgumentRules:
    """Translates one tool's parameter schema into grammar rules for its arguments."""

    def __init__(self, lark: LarkBuilder, root: Json, *, strict: bool) -> None:
        self.unenforced: set[str] = set()
        self._lark = lark
        self._root = root
        self._strict = strict
        self._value_rules: dict[int, tuple[object, str]] = {}
        self._element_rules: dict[tuple[str, int], tuple[object, str]] = {}

    def rule(self, notation: Notation) -> str:
        lark = self._lark
        if notation == JSON:
            return lark.json(self._root)
        if isinstance(notation, BracketedArguments):
            return self._object(self._root, notation, notation.brackets)
        if isinstance(notation, ElementArguments):
            return self._child_elements(self._root, notation)
        members = [
            (f"{self._tagged(key, schema, notation)} {lark.markup(notation.after)}", required)
            for key, schema, required in self._members(self._root)
        ]
        return self._sequence(members, "")

    def _members(self, schema: Json) -> list[tuple[str, object, bool]]:
        """Return each property's name and schema, and whether it is required.

        The object must be closed: it may allow no properties beyond those that it lists.
        """
        self._require_only(schema, "properties", "required", "additionalProperties")
        listed, required = schema.get("properties", {}), schema.get("required", [])
        if not (isinstance(listed, dict) and isinstance(required, list)):
            raise InexpressibleSchemaError
        is_open = schema.get("additionalProperties", not listed) is not False
        if is_open or not all(isinstance(key, str) and key in listed for key in required):
            raise InexpressibleSchemaError
        return [(key, value, key in required) for key, value in listed.items()]

    def _sequence(self, members: Sequence[tuple[str, bool]], comma: str) -> str:
        """Return a rule for the members in order. Each is a rule and whether it is required."""
        lark = self._lark
        # Rules for the remaining members: if none has been written yet, and if one has.
        first = later = '""'
        for member, required in reversed(members):
            rule = lark.rule(member)
            if required:
                first = lark.either(f"{rule} {later}")
                later = lark.rule(f"({comma} {rule}) {later}")
            else:
                first = lark.either(f"{rule} {later}", first)
                later = lark.rule(f"({comma} {rule})? {later}")
        return first

    def _tagged(self, key: str, schema: object, tags: TaggedArguments) -> str:
        lark = self._lark
        closer = tags.padding + tags.closing

        def opening(kind: str) -> str:
            text = fill(tags.opening, key=key, type=tags.types.get(kind))
            return f"{lark.markup(text)} {lark.literal(tags.padding)}"

        def non_string(option: object) -> str:
            # Some families write the value's type in the tag, and one schema may allow several
            # types.
            tag_choices = {opening(kind) for kind in types_of(option, self._root) - {"string"}}
            value = self._json(option, python_literals=tags.python_literals)
            return f"({' | '.join(sorted(tag_choices))}) {value} {lark.literal(closer)}"

        if "string" not in types_of(schema, self._root):
            return non_string(schema)
        choices = []
        options = self._options(schema)
        allows_any_string = any(o["type"] == "string" and "enum" not in o for o in options)
        for option in options:
            if option["type"] != "string":
                # An unconstrained string can spell a value of this type too, and would be parsed as
                # one, so this option's constraints cannot be enforced.
                if allows_any_string:
                    self._require_only(option, hint="items")
                choices.append(non_string(option))
                continue
            text = self._text(option)
            before, after = tags.wrapper
            bare = lark.text_without(before, text=text) if before else text
            choices.append(
                f"{opening('string')} {lark.text_then(bare, closer, without=tags.closing)}"
            )
            if before:
                wrapped = lark.text_then(text, after + closer)
                choices.append(f"{opening('string')} {lark.literal(before)} {wrapped}")
        return lark.either(*choices)

    def _child_elements(self, schema: Json, notation: ElementArguments) -> str:
        members = self._members(schema)
        if schema is not self._root and not all(re.fullmatch(_PLAIN_KEY, m[0]) for m in members):
            raise InexpressibleSchemaError
        rules = [
            (self._element(key, value, notation), required) for key, value, required in members
        ]
        return self._sequence(rules, "")

    def _element(self, key: str, schema: object, notation: ElementArguments) -> str:
        lark = self._lark
        if isinstance(schema, dict) and set(schema) - ANNOTATIONS == {"$ref"}:
            schema = resolve(schema["$ref"], self._root)
        if (key, id(schema)) not in self._element_rules:  # a schema may be recursive
            name = lark.rule("")
            self._element_rules[key, id(schema)] = (schema, name)
            options = self._options(schema)
            kinds = [option["type"] for option in options]
            # An element does not say its type, so the parser could not tell these apart.
            if kinds.count("array") + kinds.count("object") + ("string" in kinds) > 1:
                raise InexpressibleSchemaError
            if any(option["type"] == "string" and "enum" not in option for option in options):
                for option in options:
                    if option["type"] != "string":
                        self._require_only(option)
            contents = [self._element_content(key, option, notation) for option in options]
            lark.rule(f"{lark.literal(notation.tags(key)[0])} {lark.either(*contents)}", name=name)
        return self._element_rules[key, id(schema)][1]

    def _element_content(self, key: str, option: Json, notation: ElementArguments) -> str:
        """Return an expression for an element's content of one type, and its closing tag."""
        lark = self._lark
        closing = notation.tags(key)[1]
        if option["type"] == "string":
            return lark.text_then(self._text(option), closing, without=notation.prefix)
        if option["type"] == "array":
            self._require_only(option, "items", "minItems", "maxItems")
            item = self._element(notation.item, option.get("items", True), notation)
            content = _repeated(item, option.get("minItems", 0), option.get("maxItems"), comma="")
        elif option["type"] == "object":
            content = self._child_elements(option, notation)
        else:
            content = self._json(option, python_literals=False)
        return f"{content} {lark.literal(closing)}"

    def _object(self, schema: Json, notation: BracketedArguments, brackets: str) -> str:
        lark = self._lark
        members = self._members(schema)
        if notation.sorted_keys:
            members.sort(key=lambda member: member[0].lower())
        if schema is not self._root and not all(re.fullmatch(_PLAIN_KEY, m[0]) for m in members):
            raise InexpressibleSchemaError
        rules = [
            (f"{lark.literal(key + notation.assign)} {self._value(value, notation)}", required)
            for key, value, required in members
        ]
        inside = self._sequence(rules, lark.literal(notation.comma))
        return f"{lark.literal(brackets[0])} {inside} {lark.literal(brackets[1])}"

    def _value(self, schema: object, notation: BracketedArguments) -> str:
        if not notation.raw_quote:
            return self._json(schema, python_literals=notation.python_literals)
        if isinstance(schema, dict) and set(schema) - ANNOTATIONS == {"$ref"}:
            schema = resolve(schema["$ref"], self._root)
        if id(schema) not in self._value_rules:  # a schema may be recursive
            name = self._lark.rule("")
            self._value_rules[id(schema)] = (schema, name)
            choices = [self._raw_quoted(option, notation) for option in self._options(schema)]
            self._lark.rule(" | ".join(choices), name=name)
        return self._value_rules[id(schema)][1]

    def _raw_quoted(self, option: Json, notation: BracketedArguments) -> str:
        lark = self._lark
        quote = notation.raw_quote
        kind = option["type"]
        if kind == "string":
            return f"{lark.literal(quote)} {lark.text_then(self._text(option), quote)}"
        if kind == "array":
            self._require_only(option, "items", "minItems", "maxItems")
            item = self._value(option.get("items", True), notation)
            return f'"[" {_repeated(item, option.get("minItems", 0), option.get("maxItems"))} "]"'
        if kind != "object":
            return self._json(option, python_literals=False)
        if option.get("properties") or option.get("additionalProperties") is False:
            return self._object(option, notation, "{}")
        self._require_only(option, "properties", "additionalProperties")
        value = self._value(option.get("additionalProperties", True), notation)
        member = lark.rule(f'/[A-Za-z0-9_.-]+/ ":" {value}')
        return f'"{{" {_repeated(member, 0, None)} "}}"'

    def _json(self, schema: object, *, python_literals: bool) -> str:
        schema = {} if schema is True else schema
        if not isinstance(schema, dict):
            raise InexpressibleSchemaError
        whole = schema
        if references := set(_references(schema)):
            shared = {key: self._root[key] for key in ("$defs", "definitions") if key in self._root}
            references.update(_references(shared))
            if not all(r.startswith(("#/$defs/", "#/definitions/")) for r in references):
                raise InexpressibleSchemaError
            whole = {**schema, **shared}
        choices = [self._lark.json(whole)]
        types = types_of(schema, self._root)
        if python_literals and not re.search("'(enum|const|not|allOf|.ref)'", repr(schema)):
            if "boolean" in types:
                choices.append('"True" | "False"')
            if "null" in types:
                choices.append('"None"')
        return self._lark.either(*choices)

    def _options(self, schema: object, depth: int = 0) -> list[Json]:
        """Split a schema into alternatives that each have a single type."""
        schema = {} if schema is True else schema
        if not isinstance(schema, dict) or depth > _MAX_DEPTH:
            raise InexpressibleSchemaError
        rest = {key: value for key, value in schema.items() if key not in ANNOTATIONS}
        if list(rest) == ["$ref"]:
            return self._options(resolve(rest["$ref"], self._root), depth + 1)
        if len(rest) == 1 and isinstance(union := rest.get("anyOf", rest.get("oneOf")), list):
            options: list[Json] = []
            for member in union:
                options += self._options(member, depth + 1)
                if len(options) > _MAX_OPTIONS:
                    raise InexpressibleSchemaError
            kinds = [o["type"].replace("integer", "number") for o in options if "enum" not in o]
            if not options or ("oneOf" in rest and self._strict and len(set(kinds)) < len(kinds)):
                raise InexpressibleSchemaError
            return options
        if not rest.keys().isdisjoint({"$ref", "anyOf", "oneOf", "allOf", "not", "if"}):
            raise InexpressibleSchemaError
        values = [rest.pop("const")] if "const" in rest else rest.get("enum")
        if isinstance(values, list) and values:
            kinds = sorted(set(map(type_of, values)))
            return [
                {**rest, "type": k, "enum": [v for v in values if type_of(v) == k]} for k in kinds
            ]
        types = types_of(rest, self._root)
        if values is not None or (types == ANY_TYPE and rest.keys() - {"type"} and self._strict):
            raise InexpressibleSchemaError
        if "number" in types:
            types -= {"integer"}
        return [_for_type(rest, kind) for kind in sorted(types)]

    def _text(self, option: Json) -> str:
        """Return a terminal for the strings that the schema allows."""
        self._require_only(option, "enum", "minLength", "maxLength", "pattern")
        terms = [ANY_TEXT]
        if "enum" in option:
            terms.append(f"/(?:{'|'.join(map(escaped, option['enum']))})/")
        low, high = option.get("minLength", 0), option.get("maxLength", "")
        if low or high != "":
            if not (type(low) is int and (high == "" or type(high) is int)):
                raise InexpressibleSchemaError
            terms.append(f"/(?s:.{{{low},{high}}})/")
        if "pattern" in option:
            terms.append(_pattern(option["pattern"]))
        return " & ".join(terms)

    def _require_only(self, schema: Json, *keywords: str, hint: str = "format") -> None:
        """Raise if the schema has a constraint other than `keywords`.

        The keyword `hint` is mostly advisory. Unless the tool is strict, it is left unenforced, so
        that the tool keeps the family's own syntax.
        """
        for keyword in schema.keys() - ANNOTATIONS - {"type", *keywords}:
            if keyword == hint and not self._strict:
                self.unenforced.add(keyword)
            elif not keyword.startswith("x-"):
                raise InexpressibleSchemaError


def _for_type(schema: Json, kind: str) -> Json:
    """Return the schema narrowed to one type, without the keywords that apply to other types."""
    keywords_by_type = {
        "string": ("minLength", "maxLength", "pattern", "format"),
        "array": ("items", "prefixItems", "minItems", "maxItems", "uniqueItems"),
        "object": ("properties", "required", "additionalProperties", "propertyNames"),
        "number": ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
    }
    category = kind.replace("integer", "number")
    irrelevant = {
        key for other, keys in keywords_by_type.items() if other != category for key in keys
    }
    return {**{key: value for key, value in schema.items() if key not in irrelevant}, "type": kind}


def _repeated(item: str, low: object, high: object, *, comma: str = '","') -> str:
    """Return an expression for `low` to `high` items with `comma` between. None is no maximum."""
    if not (isinstance(low, int) and isinstance(high, int | None)):
        raise InexpressibleSchemaError
    if high == 0:
        return ""
    more = ""
    if high != 1:
        max_more = "" if high is None else high - 1
        more = f"({comma} {item}){{{max(low - 1, 0)},{max_more}}}"
    items = f"({item} {more})"
    return items if low else f"{items}?"


def _pattern(pattern: object) -> str:
    """Translate a schema's `pattern` into a terminal.

    Such a pattern matches anywhere unless it is anchored, and its character classes are ASCII.
    """
    if not isinstance(pattern, str):
        raise InexpressibleSchemaError
    anchors_start = pattern.startswith("^")
    anchors_end = bool(re.search(r"(?<!\\)\$$", pattern))
    body = pattern.removeprefix("^")
    if anchors_end:
        body = body[:-1]
    # Remove escapes, classes and groups, to find a "|" at the top level.
    top_level = body
    while (shorter := re.sub(r"\\.|\[[^\]]*\]|\([^()]*\)", "", top_level)) != top_level:
        top_level = shorter
    if _INEXPRESSIBLE_PATTERN.search(body) or ("|" in top_level and (anchors_start or anchors_end)):
        raise InexpressibleSchemaError
    replacements = {"/": r"\/", "\n": r"\n", r"\d": "[0-9]", r"\w": "[0-9A-Za-z_]"}
    body = re.sub(r"\\.|[/\n]", lambda found: replacements.get(found[0], found[0]), body)
    before = "" if anchors_start else "(?s:.*)"
    after = "" if anchors_end else "(?s:.*)"
    return f"/{before}(?:{body}){after}/"


def _references(value: object) -> list[str]:
    if isinstance(value, dict):
        own = [value["$ref"]] if isinstance(value.get("$ref"), str) else []
        return own + _references(list(value.values()))
    if isinstance(value, list):
        return [reference for item in value for reference in _references(item)]
    return []
