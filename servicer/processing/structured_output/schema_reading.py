"""Helpers that read a JSON schema: references, properties and allowed types."""

from collections.abc import Iterable, Iterator
from urllib.parse import unquote

from servicer.processing.fields import Json

# The keys that lead from a schema's root to a part of it.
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
    """Return the JSON Schema type name of a value."""
    return _PYTHON_TYPES.get(type(value), "null")


def resolve(reference: object, root: Json) -> object:
    """Return the target of a `$ref` into the same schema, or None for any other reference."""
    path = path_of(reference)
    return None if path is None else follow(path, root)


def path_of(reference: object) -> Path | None:
    """Parse a local `$ref` into a path. Return None for any other reference."""
    if not isinstance(reference, str) or not (reference == "#" or reference.startswith("#/")):
        return None
    steps = reference.split("/")[1:]
    return tuple(unquote(step).replace("~1", "/").replace("~0", "~") for step in steps)


def pointer(path: Iterable[str]) -> str:
    """Format a path as a JSON pointer, such as `#/properties/a`."""
    return "#" + "".join("/" + step.replace("~", "~0").replace("/", "~1") for step in path)


def follow(path: Path, root: Json) -> object:
    """Return the part of the schema at a path, or None if there is none."""
    node: object = root
    for key in path:
        if isinstance(node, list):
            node = node[int(key)] if key.isdecimal() and int(key) < len(node) else None
        elif isinstance(node, dict):
            node = node.get(key)
        else:
            return None
    return node


def as_arguments(parameters: Json) -> Json:
    """Return a tool's parameter schema as an object schema that allows only the keys it names.

    A schema with a keyword that may need or allow more keys is left open.
    """
    target = resolve(parameters.get("$ref"), parameters)
    if parameters.keys() - ANNOTATIONS - {"type"} == {"$ref"} and isinstance(target, dict):
        shared: Json = {
            key: parameters[key] for key in ("$defs", "definitions") if key in parameters
        }
        parameters = {**target, **shared}
    listed, required = parameters.get("properties"), parameters.get("required", [])
    if (
        parameters.keys().isdisjoint(_MORE_KEYS)
        and isinstance(listed, dict)
        and isinstance(required, list)
    ):
        unlisted = {name: True for name in required if isinstance(name, str) and name not in listed}
        parameters = {**parameters, "properties": listed | unlisted, "additionalProperties": False}
    return parameters if "$ref" in parameters else {**parameters, "type": "object"}


def properties(parameters: Json) -> Json:
    """Return the schema of each named parameter, following references and unions."""
    found: Json = {}
    for schema in alternatives(parameters, parameters):
        if isinstance(listed := schema.get("properties"), dict):
            for key, value in listed.items():
                found[key] = {"anyOf": [found[key], value]} if key in found else value
    return found


def types_of(schema: object, root: Json) -> Types:
    """Return the types that a schema allows: all of them if it names none."""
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
    """Yield the schema and each schema that it is composed of, once even if references cycle."""
    pending = [schema]
    seen = set()
    while pending:
        node = pending.pop()
        if isinstance(node, dict) and id(node) not in seen:
            seen.add(id(node))
            yield node
            pending.append(resolve(node.get("$ref"), root))
            for keyword in ("anyOf", "oneOf", "allOf"):
                if isinstance(options := node.get(keyword), list):
                    pending += options
