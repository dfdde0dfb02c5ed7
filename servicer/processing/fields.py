"""Reads the fields of a client's JSON, with errors that name the place."""

from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

from servicer.protocol.errors import InvalidRequestError

T = TypeVar("T")
Json = dict[str, Any]

_KIND_NAMES: dict[type, str] = {
    str: "a string",
    list: "an array",
    dict: "an object",
    bool: "true or false",
}


def expect(value: object, kind: type[T], place: str) -> T:
    if not isinstance(value, kind):
        raise InvalidRequestError(f"{place} must be {_KIND_NAMES[kind]}.", place)
    return value


def required(owner: Mapping[str, Any], key: str, kind: type[T], place: str) -> T:
    return expect(owner.get(key), kind, f"{place}.{key}")


def optional(owner: Mapping[str, Any], key: str, kind: type[T], place: str) -> T:
    """The field, or the empty value of its kind when it is null or absent."""
    return kind() if owner.get(key) is None else required(owner, key, kind, place)


def objects(value: object, place: str) -> Iterator[tuple[Json, str]]:
    """Each object of an array, with its place. Null is an empty array."""
    for index, item in enumerate([] if value is None else expect(value, list, place)):
        yield expect(item, dict, f"{place}[{index}]"), f"{place}[{index}]"


def unsupported(value: object, place: str, choices: str) -> InvalidRequestError:
    return InvalidRequestError(f"{place} cannot be {value!r:.80}. {choices}", place)
