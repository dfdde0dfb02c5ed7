"""The forms that a request can impose on its answer."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

from servicer.processing.fields import Json, expect
from servicer.processing.structured_output.lark import escaped
from servicer.protocol.errors import InvalidRequestError


@dataclass(frozen=True, slots=True)
class Schema:
    schema: Json
    # The field that asked for it.
    param: str = "json_schema"
    # Refuse it rather than leave a keyword unenforced.
    strict: bool = False


@dataclass(frozen=True, slots=True)
class Regex:
    """The whole answer matches it."""

    pattern: str
    param: str = "regex"

    @classmethod
    def of_choices(cls, choices: object, param: str) -> Self:
        texts = [
            expect(c, str, f"{param}[{i}]") for i, c in enumerate(expect(choices, list, param))
        ]
        if not texts:
            raise InvalidRequestError(f"{param} must hold at least one choice.", param)
        return cls("|".join(map(escaped, texts)), param)


Constraint = Schema | Regex


def sole(constraints: Iterable[Constraint | None]) -> Constraint | None:
    given = [constraint for constraint in constraints if constraint]
    if given[1:]:
        raise InvalidRequestError(
            f"{given[0].param} and {given[1].param} both constrain the answer. Give only one.",
            given[0].param,
        )
    return given[0] if given else None
