"""The constraints that a request can put on its answer: a JSON schema or a regex."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

from servicer.processing.fields import Json, expect
from servicer.processing.structured_output.lark import escaped
from servicer.protocol.errors import InvalidRequestError


@dataclass(frozen=True, slots=True)
class Schema:
    """A JSON schema that the answer must satisfy."""

    schema: Json
    # The request field that gave the schema, for error messages.
    param: str = "json_schema"
    # Whether to refuse the request if a keyword cannot be enforced.
    strict: bool = False


@dataclass(frozen=True, slots=True)
class Regex:
    """A regular expression that the whole answer must match."""

    pattern: str
    param: str = "regex"

    @classmethod
    def of_choices(cls, choices: object, param: str) -> Self:
        """Return a regex that matches exactly the strings in `choices`."""
        items = expect(choices, list, param)
        texts = [expect(item, str, f"{param}[{index}]") for index, item in enumerate(items)]
        if not texts:
            raise InvalidRequestError(f"{param} must hold at least one choice.", param)
        return cls("|".join(map(escaped, texts)), param)


Constraint = Schema | Regex


def single_constraint(constraints: Iterable[Constraint | None]) -> Constraint | None:
    """Return the one constraint that is given, if any. Refuse a request that gives several."""
    given = [constraint for constraint in constraints if constraint]
    if len(given) > 1:
        raise InvalidRequestError(
            f"{given[0].param} and {given[1].param} both constrain the answer. Give only one.",
            given[0].param,
        )
    return given[0] if given else None
