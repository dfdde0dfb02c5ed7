"""Finds the way through a JSON schema, and what it says about types."""

from collections.abc import Iterable, Iterator
from urllib.parse import unquote

from servicer.processing.fields import Json

# The steps from a schema's root to a part of it.
Path = tuple[str, ...]
Types = frozenset[str]
# Keywords that say nothing about which values are valid.
ANNOTATIONS = frozenset(
    {"title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly"}
    | {"$schema", "$id", "$comment", "$defs", "definitions", "nullable"}
)
ANY_TYPE = frozenset(("string", "integer", "number", "boolean", "null", "array", "object"))

# With any of these, an object may need or allow keys that its own properties do not list.
_MORE_KEYS = frozenset(
    {"$ref", "allOf", "anyOf", "oneOf", "if", "not", "const", "enum", "minProperties"}
    | {"additionalProperties", "patternProperties", "unevaluatedProperties"}
    | {"dependencies", "dependentRequired", "dependentSchemas"}
)
_PYTHON_TYPES: dict[type, str] = {
    str: "string",
    int: "integer",
    float: "number",
    bool: "boolean",
    list: "array",
    dict: "object",
}


def type_of(value: object) -> str:
    return _PYTHON_TYPES.get(type(value), "null")


def resolve(reference: object, root: Json) -> object:
    """What a `$ref` into the same schema points at. Any other points at nothing."""
    path = path_of(reference)
    return None if path is None else follow(path, root)


def path_of(reference: object) -> Path | None:
    if not isinstance(reference, str) or not (reference == "#" or reference.startswith("#/")):
        return None
    steps = reference.split("/")[1:]
    return tuple(unquote(step).replace("~1", "/").replace("~0", "~") for step in steps)


def pointer(path: Iterable[str]) -> str:
    return "#" + "".join("/" + step.replace("~", "~0").replace("/", "~1") for step in path)


def follow(path: Path, root: Json) -> object:
    node: object = root
    for key in path:
        if isinstance(node, list):
            node = node[int(key)] if key.isdecimal() and int(key) < len(node) else None
        else:
            node = node.get(key) if isinstance(node, dict) else None
    return node


def as_arguments(parameters: Json) -> Json:
    """A function takes the parameters that its schema names and no others, unless that says so."""
    target = resolve(parameters.get("$ref"), parameters)
    if parameters.keys() - ANNOTATIONS - {"type"} == {"$ref"} and isinstance(target, dict):
        shared: Json = {
            key: parameters[key] for key in ("$defs", "definitions") if key in parameters
        }
        parameters = {**target, **shared}
    listed, needed = parameters.get("properties"), parameters.get("required", [])
    if (
        parameters.keys().isdisjoint(_MORE_KEYS)
        and isinstance(listed, dict)
        and isinstance(needed, list)
    ):
        unlisted = {name: True for name in needed if isinstance(name, str) and name not in listed}
        parameters = {**parameters, "properties": listed | unlisted, "additionalProperties": False}
    return parameters if "$ref" in parameters else {**parameters, "type": "object"}


def properties(parameters: Json) -> Json:
    """The schema of each argument that the parameters name, wherever they name it."""
    found: Json = {}
    for schema in alternatives(parameters, parameters):
        if isinstance(listed := schema.get("properties"), dict):
            for key, value in listed.items():
                found[key] = {"anyOf": [found[key], value]} if key in found else value
    return found


def types_of(schema: object, root: Json) -> Types:
    """The types that a value may have: all of them where the schema does not say."""
    types: set[str] = set()
    for option in alternatives(schema, root):
        declared, values = option.get("type"), option.get("enum")
        if "const" in option:
            types.add(type_of(option["const"]))
        elif isinstance(values, list):
            types.update(map(type_of, values))
        elif isinstance(declared, str | list):
            names = [declared] if isinstance(declared, str) else declared
            types.update(str(name).lower() for name in names)
        if option.get("nullable") is True:
            types.add("null")
    if "number" in types:
        types.add("integer")
    return ANY_TYPE & types or ANY_TYPE


def alternatives(schema: object, root: Json) -> Iterator[Json]:
    """The schema and all that it is composed of, each once, since references can form a ring."""
    waiting, seen = [schema], set()
    while waiting:
        if isinstance(node := waiting.pop(), dict) and id(node) not in seen:
            seen.add(id(node))
            yield node
            waiting.append(resolve(node.get("$ref"), root))
            for keyword in ("anyOf", "oneOf", "allOf"):
                if isinstance(options := node.get(keyword), list):
                    waiting += options
