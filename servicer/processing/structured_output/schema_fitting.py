"""Fits a JSON schema to llguidance: finds by compiling which keywords it cannot enforce.

Removing a keyword only widens a schema, so every valid value stays possible. A client's schema can
crash the compiler, so this module runs only in `compile_process`.
"""

import functools
import json
import math
import time
from collections.abc import Iterator
from typing import Any

from llguidance import LLMatcher, LLTokenizer

from servicer.processing.fields import Json
from servicer.processing.structured_output.schema_reading import (
    ANNOTATIONS,
    Path,
    alternatives,
    follow,
    path_of,
    resolve,
)
from servicer.protocol import limits

# One occurrence of a keyword: the path of its subschema, and its name.
Keyword = tuple[Path, str]

_NAMED_SUBSCHEMA_KEYWORDS = ("properties", "patternProperties")
_SUBSCHEMA_KEYWORDS = ("prefixItems", "items", "additionalItems", "additionalProperties")
_UNIONS = ("anyOf", "oneOf")
_STRUCTURE = (*_NAMED_SUBSCHEMA_KEYWORDS, *_SUBSCHEMA_KEYWORDS, "allOf", "anyOf", "$ref")
# Each value constrains what its key does not cover. Without the key it would constrain more, so the
# two are removed together.
_REMAINDERS = {
    "properties": "additionalProperties",
    "patternProperties": "additionalProperties",
    "prefixItems": "items",
}
# With these values a keyword allows everything.
_NO_OP_VALUES: Json = {
    "uniqueItems": False,
    "propertyNames": {"type": "string"},
    "minProperties": 0,
}


def fit(schema: Json, search_until: float = math.inf) -> tuple[Json, dict[Keyword, str]]:
    """Return the enforceable part of a schema, and the reason for each keyword that was removed.

    The argument is modified. Once the process has used `search_until` seconds of CPU time, a group
    of keywords that fails is removed whole instead of being bisected.
    """
    nodes = dict(_nodes(schema))
    names = {name for node in nodes.values() for name in _mapping(node, "properties")}
    for node in nodes.values():
        node.pop("$schema", None)
        for keyword in [k for k in _NO_OP_VALUES if k in node and node[k] == _NO_OP_VALUES[k]]:
            del node[keyword]
    # Compile first, so that a schema which overflows the stack does so at once.
    compiles = not _compile_error(schema)
    removed = {
        (path, key): reason
        for path, node in nodes.items()
        for key, reason in _hazards(node, schema)
    }
    hazards = set(removed)
    if hazards or not compiles:
        keywords = [(path, keyword) for path, node in nodes.items() for keyword in node]
        rest = [k for k in keywords if k not in hazards and k[1] not in ANNOTATIONS]
        for path, keyword in rest:
            if error := _keyword_error(nodes[path], keyword):
                removed[path, keyword] = error
        removed |= _conflicts(
            schema, [k for k in rest if k not in removed], set(removed), hazards, search_until
        )
    fitted = _without(schema, set(removed), hazards)
    for _, node in list(_nodes(fitted)):
        _expand_patterns(node, names)
    return fitted, removed


def _nodes(root: Json) -> Iterator[tuple[Path, Json]]:
    """Yield each subschema that the compiler reaches, with its path, outermost first."""
    pending: list[Path] = [()]
    seen = set(pending)
    for path in pending:
        if not isinstance(node := follow(path, root), dict):
            continue
        yield path, node
        inner = [
            (*path, key, name) for key in _NAMED_SUBSCHEMA_KEYWORDS for name in _mapping(node, key)
        ]
        for key in (*_SUBSCHEMA_KEYWORDS, "allOf", *_UNIONS):
            if isinstance(value := node.get(key), list):
                inner += [(*path, key, str(index)) for index in range(len(value))]
            elif value:
                inner.append((*path, key))
        for found in (*inner, path_of(node.get("$ref")) or ()):
            if found not in seen:
                seen.add(found)
                pending.append(found)


def _mapping(node: Json, keyword: str) -> Json:
    return value if isinstance(value := node.get(keyword), dict) else {}


def _without(schema: Json, keywords: set[Keyword], hazards: set[Keyword]) -> Json:
    """Return a copy of the schema without the keywords.

    A removed `oneOf` becomes an `anyOf`, unless it is in `hazards`.
    """
    result: Json = json.loads(json.dumps(schema))
    _define_targets(result)
    for node, (path, keyword) in [(follow(k[0], result), k) for k in sorted(keywords)]:
        assert isinstance(node, dict)
        value = node.pop(keyword, None)
        node.pop(_REMAINDERS.get(keyword, keyword), None)
        if keyword == "oneOf" and (path, keyword) not in hazards and value:
            if "anyOf" not in node:
                node["anyOf"] = value
            elif isinstance(others := node.setdefault("allOf", []), list):
                others.append({"anyOf": value})
    return result


def _define_targets(root: Json) -> None:
    """Make each `$ref` to an inline subschema point into `$defs`.

    zod refers to a subschema at its first occurrence, which may be about to be removed.
    """
    names: dict[Path, str] = {}
    for _, node in list(_nodes(root)):
        path = path_of(node.get("$ref"))
        is_defined = path and len(path) == 2 and path[0] in ("$defs", "definitions")
        if path and not is_defined and (target := follow(path, root)) is not None:
            name = names.setdefault(path, f"mlx-fleet-{len(names)}")
            root["$defs"] = _mapping(root, "$defs")
            root["$defs"][name] = target
            node["$ref"] = f"#/$defs/{name}"


def _grammar(schema: Json) -> str:
    return json.dumps({"grammars": [{"json_schema": {**schema, "x-guidance": {}}}]})


def _compile_error(schema: Json) -> str:
    """Return the compiler's error for a schema, or "" if it compiles."""
    failed, messages = LLMatcher.validate_grammar_with_warnings(_grammar(schema))
    return messages[0] if failed else ""


def _keyword_error(node: Json, keyword: str) -> str:
    """Return the compiler's error for a schema that has only this keyword.

    Most errors show in such a schema, which compiles far faster than the whole.
    """
    if keyword in (*_STRUCTURE, "oneOf"):
        return ""
    # A format means nothing to a number.
    typed = keyword == "format" and node.get("type") in ("integer", "number")
    error = "" if typed else _cached_compile_error(json.dumps({keyword: node[keyword]}))
    # An unsatisfiable subschema is harmless if it is optional.
    return "" if error.startswith("Unsatisfiable") else error


@functools.cache
def _cached_compile_error(schema: str) -> str:
    return _compile_error(json.loads(schema))


def _conflicts(
    schema: Json,
    keywords: list[Keyword],
    removed: set[Keyword],
    hazards: set[Keyword],
    until: float,
) -> dict[Keyword, str]:
    """Find the keywords that fail only in combination with others.

    The keywords are added back, structural ones first, and any group that fails to compile is
    bisected.
    """
    ranked = sorted(keywords, key=lambda k: (k[1] not in _STRUCTURE, k[1] == "oneOf"))
    absent = removed.union(ranked)
    groups = [ranked]
    conflicts: dict[Keyword, str] = {}
    while groups:
        group = groups.pop()
        if not (error := _compile_error(_without(schema, absent.difference(group), hazards))):
            absent.difference_update(group)
        elif len(group) > 1 and time.process_time() < until:
            groups += [group[len(group) // 2 :], group[: len(group) // 2]]
        else:
            conflicts |= dict.fromkeys(group, error)
    return conflicts


def _hazards(node: Json, root: Json) -> Iterator[tuple[str, str]]:
    """Yield the keywords that compile but would fail during generation, each with the reason."""
    target: Any = node
    visited = set()
    while isinstance(target, dict) and id(target) not in visited:
        visited.add(id(target))
        target = resolve(target.get("$ref"), root)
    if target is node:
        yield "$ref", "it leads only to itself"
    if keywords := [keyword for keyword in ("properties", "allOf", *_UNIONS) if keyword in node]:
        width = sum(1 + _optional_count(option) for option in alternatives(node, root))
        if width > limits.SCHEMA_CHOICES:
            reason = f"it has over {limits.SCHEMA_CHOICES:,} choices or optional properties"
            for keyword in keywords:
                yield keyword, reason


def _optional_count(node: Json) -> int:
    required = node.get("required")
    required_count = len(required) if type(required) is list else 0
    return max(0, len(_mapping(node, "properties")) - required_count)


def _expand_patterns(node: Json, names: set[str]) -> None:
    """Turn `patternProperties` that match only known property names into `properties`.

    Otherwise the grammar allows a comma even when the pattern has no unused key left to follow it.
    """
    patterns = _mapping(node, "patternProperties")
    for pattern in list(patterns):
        if (matching := _only_matches(pattern, names)) is not None:
            value = patterns.pop(pattern)
            listed = _mapping(node, "properties")
            node["properties"] = listed
            for name in matching:
                listed[name] = {"allOf": [listed[name], value]} if name in listed else value


def _only_matches(pattern: str, names: set[str]) -> list[str] | None:
    """Return all the strings that the pattern matches, or None if one is not in `names`."""
    names_by_json = {
        json.dumps(name, ensure_ascii=False).encode(errors="replace"): name for name in names
    }
    start = LLMatcher(
        _byte_tokenizer(), _grammar({"type": "string", "pattern": pattern}), log_level=0
    )
    pending = [(start, b"")]
    found = []
    while pending:
        matcher, prefix = pending.pop()
        if prefix in names_by_json:
            found.append(names_by_json[prefix])
            continue
        for byte, is_allowed in enumerate(matcher.compute_logit_bias()[:256]):
            if not is_allowed:
                continue
            longer = prefix + bytes([byte])
            if not any(encoded.startswith(longer) for encoded in names_by_json):
                return None
            branch = matcher.deep_copy()
            branch.consume_token(byte)
            pending.append((branch, longer))
    return found


@functools.cache
def _byte_tokenizer() -> LLTokenizer:
    return LLTokenizer("byte")
