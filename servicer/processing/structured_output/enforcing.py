"""Reduces a request's schemas to what can be enforced. A strict schema is refused instead."""

import asyncio
import json
from dataclasses import replace

from servicer.processing.chat.tools import Toolset
from servicer.processing.fields import Json, expect
from servicer.processing.ignored import Ignored
from servicer.processing.structured_output.compile_check import UnenforcedKeyword, fit_schemas
from servicer.processing.structured_output.constraints import Constraint, Schema
from servicer.processing.structured_output.schema_reading import as_arguments
from servicer.protocol import limits
from servicer.protocol.errors import InvalidRequestError

# How llguidance's errors begin for a schema that is invalid, and not merely unsupported.
_INVALID_SCHEMA_ERRORS = ("Unsatisfiable", "Invalid type", "Pointer")


async def enforceable_answer(
    constraint: Constraint | None, ignored: list[Ignored], cache_salt: str
) -> Constraint | None:
    """Return the answer's constraint without its unenforceable keywords, which go to `ignored`."""
    if not isinstance(constraint, Schema):
        return constraint
    param = constraint.param
    serialised = await asyncio.to_thread(_as_json, [expect(constraint.schema, dict, param)], param)
    (fitted,) = await fit_schemas(serialised, param, cache_salt)
    for removed in fitted.unenforced:
        if removed.reason.startswith(_INVALID_SCHEMA_ERRORS):
            raise InvalidRequestError(f"{param} is wrong: {_describe(removed)}.", param)
        if constraint.strict:
            raise _strict_error(f"The strict {param}", removed, param)
        ignored.append(Ignored(removed.keyword, f"{param} {removed.pointer}"))
    return replace(constraint, schema=fitted.schema)


async def enforceable_arguments(
    tools: Toolset, ignored: list[Ignored], cache_salt: str
) -> dict[str, Json]:
    """Return the enforceable parameter schema of each tool that may be called.

    A mistake in a non-strict tool's schema is only reported in `ignored`, because the user can
    seldom fix it.
    """
    schemas = {name: schema for name, schema in tools.parameters.items() if name in tools.allowed}
    if not schemas:
        return {}
    serialised = await asyncio.to_thread(
        lambda: _as_json([*map(as_arguments, schemas.values())], "tools")
    )
    for name, fitted in zip(
        schemas, await fit_schemas(serialised, "tools", cache_salt), strict=True
    ):
        for removed in fitted.unenforced:
            if name in tools.strict:
                raise _strict_error(f"The strict tool {name!r:.80}", removed, "tools")
            ignored.append(Ignored(removed.keyword, f"tool {name} {removed.pointer}"))
        schemas[name] = fitted.schema
    return schemas


def _as_json(schemas: list[Json], param: str) -> list[str]:
    try:
        serialised = [json.dumps(schema, allow_nan=False) for schema in schemas]
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidRequestError(f"The schema is not JSON: {error}", param) from None
    limits.require_at_most(sum(map(len, serialised)), limits.SCHEMA_BYTES, "bytes of schema", param)
    return serialised


def _strict_error(owner: str, removed: UnenforcedKeyword, param: str) -> InvalidRequestError:
    return InvalidRequestError(
        f"{owner} cannot be enforced: {_describe(removed)}. Take that keyword out, or set "
        "strict to false to have the rest enforced.",
        param,
    )


def _describe(removed: UnenforcedKeyword) -> str:
    return (
        f"{removed.keyword:.80} at {removed.pointer:.200} ({' '.join(removed.reason.split()):.200})"
    )
