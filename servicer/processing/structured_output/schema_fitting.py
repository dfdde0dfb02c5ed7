"""Finds the keywords of a schema that llguidance cannot enforce, by asking it.

Taking a keyword out only widens a schema, so whatever was valid stays possible. A client's schema
can crash the compiler, so this runs only in a trial's process.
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

Keyword = tuple[Path, str]

_HOLD_NAMED_SCHEMAS = ("properties", "patternProperties")
_HOLD_SCHEMAS = ("prefixItems", "items", "additionalItems", "additionalProperties")
_UNIONS = ("anyOf", "oneOf")
_STRUCTURE = (*_HOLD_NAMED_SCHEMAS, *_HOLD_SCHEMAS, "allOf", "anyOf", "$ref")
# Each of these binds what its keys leave over, and would bind more without them.
_REMAINDERS = {
    "properties": "additionalProperties",
    "patternProperties": "additionalProperties",
    "prefixItems": "items",
}
# With these values a keyword allows everything.
_IDLE: Json = {"uniqueItems": False, "propertyNames": {"type": "string"}, "minProperties": 0}


def fit(schema: Json, search_until: float = math.inf) -> tuple[Json, dict[Keyword, str]]:
    """The schema as far as it can be enforced, and why each other keyword is out. Changes it.

    Once the process has had `search_until` seconds, keywords that fail together go together.
    """
    nodes = dict(_nodes(schema))
    names = {name for node in nodes.values() for name in _mapping(node, "properties")}
    for node in nodes.values():
        node.pop("$schema", None)
        for keyword in [k for k in _IDLE if k in node and node[k] == _IDLE[k]]:
            del node[keyword]
    # First, so that a schema which overflows the stack does so at once.
    compiles = not _fault(schema)
    out = {(path, key): why for path, node in nodes.items() for key, why in _hazards(node, schema)}
    gone = set(out)
    if gone or not compiles:
        keywords = [(path, keyword) for path, node in nodes.items() for keyword in node]
        rest = [k for k in keywords if k not in gone and k[1] not in ANNOTATIONS]
        out |= {k: fault for k in rest if (fault := _fault_alone(nodes[k[0]], k[1]))}
        out |= _clashes(schema, [k for k in rest if k not in out], set(out), gone, search_until)
    fitted = _without(schema, set(out), gone)
    for _, node in list(_nodes(fitted)):
        _spell_out_patterns(node, names)
    return fitted, out


def _nodes(root: Json) -> Iterator[tuple[Path, Json]]:
    """Each schema that the compiler reaches, outermost first."""
    waiting: list[Path] = [()]
    seen = set(waiting)
    for path in waiting:
        if not isinstance(node := follow(path, root), dict):
            continue
        yield path, node
        inner = [(*path, key, name) for key in _HOLD_NAMED_SCHEMAS for name in _mapping(node, key)]
        for key in (*_HOLD_SCHEMAS, "allOf", *_UNIONS):
            if isinstance(held := node.get(key), list):
                inner += [(*path, key, str(index)) for index in range(len(held))]
            elif held:
                inner.append((*path, key))
        for found in (*inner, path_of(node.get("$ref")) or ()):
            if found not in seen:
                seen.add(found)
                waiting.append(found)


def _mapping(node: Json, keyword: str) -> Json:
    return value if isinstance(value := node.get(keyword), dict) else {}


def _without(schema: Json, keywords: set[Keyword], gone: set[Keyword]) -> Json:
    """A oneOf that is not `gone` loses only its demand that the choices exclude each other."""
    result: Json = json.loads(json.dumps(schema))
    _define_targets(result)
    for node, (path, keyword) in [(follow(k[0], result), k) for k in sorted(keywords)]:
        assert isinstance(node, dict)
        value = node.pop(keyword, None)
        node.pop(_REMAINDERS.get(keyword, keyword), None)
        if keyword == "oneOf" and (path, keyword) not in gone and value:
            if "anyOf" not in node:
                node["anyOf"] = value
            elif isinstance(others := node.setdefault("allOf", []), list):
                others.append({"anyOf": value})
    return result


def _define_targets(root: Json) -> None:
    """zod refers to a schema where it first stood, and that place may be about to go."""
    names: dict[Path, str] = {}
    for _, node in list(_nodes(root)):
        path = path_of(node.get("$ref"))
        is_defined = path and len(path) == 2 and path[0] in ("$defs", "definitions")
        if path and not is_defined and (target := follow(path, root)) is not None:
            name = names.setdefault(path, f"mlx-fleet-{len(names)}")
            root["$defs"] = _mapping(root, "$defs")
            root["$defs"][name], node["$ref"] = target, f"#/$defs/{name}"


def _grammar(schema: Json) -> str:
    return json.dumps({"grammars": [{"json_schema": {**schema, "x-guidance": {}}}]})


def _fault(schema: Json) -> str:
    failed, messages = LLMatcher.validate_grammar_with_warnings(_grammar(schema))
    return messages[0] if failed else ""


def _fault_alone(node: Json, keyword: str) -> str:
    """Most faults show in a schema of one keyword, which compiles far sooner than the whole."""
    if keyword in (*_STRUCTURE, "oneOf"):
        return ""
    # A format means nothing to a number.
    typed = keyword == "format" and node.get("type") in ("integer", "number")
    fault = "" if typed else _remembered_fault(json.dumps({keyword: node[keyword]}))
    # The part may be optional.
    return "" if fault.startswith("Unsatisfiable") else fault


@functools.cache
def _remembered_fault(schema: str) -> str:
    return _fault(json.loads(schema))


def _clashes(
    schema: Json, keywords: list[Keyword], out: set[Keyword], gone: set[Keyword], until: float
) -> dict[Keyword, str]:
    """Put the keywords back, structure first, and halve any group with which compiling fails."""
    ranked = sorted(keywords, key=lambda k: (k[1] not in _STRUCTURE, k[1] == "oneOf"))
    absent, groups = out.union(ranked), [ranked]
    clashes: dict[Keyword, str] = {}
    while groups:
        group = groups.pop()
        if not (fault := _fault(_without(schema, absent.difference(group), gone))):
            absent.difference_update(group)
        elif group[1:] and time.process_time() < until:
            groups += [group[len(group) // 2 :], group[: len(group) // 2]]
        else:
            clashes |= dict.fromkeys(group, fault)
    return clashes


def _hazards(node: Json, root: Json) -> Iterator[tuple[str, str]]:
    """Keywords that compile, and then fail in the middle of an answer."""
    target: Any = node
    passed = set()
    while isinstance(target, dict) and id(target) not in passed:
        passed.add(id(target))
        target = resolve(target.get("$ref"), root)
    if target is node:
        yield "$ref", "it leads only to itself"
    if keywords := [keyword for keyword in ("properties", "allOf", *_UNIONS) if keyword in node]:
        width = sum(1 + _optional_count(option) for option in alternatives(node, root))
        for keyword in keywords if width > limits.SCHEMA_CHOICES else ():
            yield keyword, f"it has over {limits.SCHEMA_CHOICES:,} choices or optional properties"


def _optional_count(node: Json) -> int:
    needed = node.get("required")
    return max(0, len(_mapping(node, "properties")) - len(needed if type(needed) is list else ()))


def _spell_out_patterns(node: Json, names: set[str]) -> None:
    """The grammar lets a comma announce another key even if a pattern has none left to offer."""
    patterns = _mapping(node, "patternProperties")
    for pattern in list(patterns):
        if (matching := _only_matches(pattern, names)) is not None:
            value = patterns.pop(pattern)
            listed = node["properties"] = _mapping(node, "properties")
            for name in matching:
                listed[name] = {"allOf": [listed[name], value]} if name in listed else value


def _only_matches(pattern: str, names: set[str]) -> list[str] | None:
    """All the strings that the pattern matches, unless one of them is not among the names."""
    spelt = {json.dumps(name, ensure_ascii=False).encode(errors="replace"): name for name in names}
    start = LLMatcher(_bytes(), _grammar({"type": "string", "pattern": pattern}), log_level=0)
    waiting, found = [(start, b"")], []
    while waiting:
        matcher, begun = waiting.pop()
        if begun in spelt:
            found.append(spelt[begun])
            continue
        for byte in (b for b, allowed in enumerate(matcher.compute_logit_bias()[:256]) if allowed):
            longer, branch = begun + bytes([byte]), matcher.deep_copy()
            if not any(spelling.startswith(longer) for spelling in spelt):
                return None
            branch.consume_token(byte)
            waiting.append((branch, longer))
    return found


@functools.cache
def _bytes() -> LLTokenizer:
    return LLTokenizer("byte")
