"""Typed access to the fields of a client's JSON, with errors that name the field.

A `location` is a field's path in the request, such as `messages[0].content`.
"""

from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

from servicer.protocol.errors import InvalidRequestError

T = TypeVar("T")
Json = dict[str, Any]

_TYPE_NAMES: dict[type, str] = {
    str: "a string",
    list: "an array",
    dict: "an object",
    bool: "true or false",
}


def expect(value: object, kind: type[T], location: str) -> T:
    """Return the value, or refuse the request if the value has another type."""
    if not isinstance(value, kind):
        raise InvalidRequestError(f"{location} must be {_TYPE_NAMES[kind]}.", location)
    return value


def required(owner: Mapping[str, Any], key: str, kind: type[T], location: str) -> T:
    return expect(owner.get(key), kind, f"{location}.{key}")


def optional(owner: Mapping[str, Any], key: str, kind: type[T], location: str) -> T:
    """Return the field, or the empty value of its type if the field is null or absent."""
    return kind() if owner.get(key) is None else required(owner, key, kind, location)


def objects(value: object, location: str) -> Iterator[tuple[Json, str]]:
    """Yield each object of an array with its location. Null counts as an empty array."""
    for index, item in enumerate([] if value is None else expect(value, list, location)):
        yield expect(item, dict, f"{location}[{index}]"), f"{location}[{index}]"


def unsupported(value: object, location: str, choices: str) -> InvalidRequestError:
    """Build the error for an unsupported value. `choices` is a sentence that says what to use."""
    return InvalidRequestError(f"{location} cannot be {value!r:.80}. {choices}", location)
