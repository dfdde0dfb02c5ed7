"""Decides how much of a request's schemas is enforced, and refuses a strict one that is not."""

import asyncio
import json
from dataclasses import replace

from servicer.processing.chat.tools import Toolset
from servicer.processing.fields import Json, expect
from servicer.processing.ignored import Ignored
from servicer.processing.structured_output.compile_check import Unenforced, fit_schemas
from servicer.processing.structured_output.constraints import Constraint, Schema
from servicer.processing.structured_output.schema_reading import as_arguments
from servicer.protocol import limits
from servicer.protocol.errors import InvalidRequestError

# How llguidance says that a schema is wrong, and not only beyond it.
_MISTAKES = ("Unsatisfiable", "Invalid type", "Pointer")


async def enforceable_answer(
    constraint: Constraint | None, ignored: list[Ignored], cache_salt: str
) -> Constraint | None:
    if not isinstance(constraint, Schema):
        return constraint
    param = constraint.param
    spelt = await asyncio.to_thread(_as_json, [expect(constraint.schema, dict, param)], param)
    (fitted,) = await fit_schemas(spelt, param, cache_salt)
    for out in fitted.unenforced:
        if out.reason.startswith(_MISTAKES):
            raise InvalidRequestError(f"{param} is wrong: {_describe(out)}.", param)
        if constraint.strict:
            raise _refusal(f"The strict {param}", out, param)
        ignored.append(Ignored(out.keyword, f"{param} {out.pointer}"))
    return replace(constraint, schema=fitted.schema)


async def enforceable_arguments(
    tools: Toolset, ignored: list[Ignored], cache_salt: str
) -> dict[str, Json]:
    """The schema of each tool that may be called. Its mistakes are seldom the user's to mend."""
    schemas = {name: schema for name, schema in tools.parameters.items() if name in tools.allowed}
    if not schemas:
        return {}
    spelt = await asyncio.to_thread(
        lambda: _as_json([*map(as_arguments, schemas.values())], "tools")
    )
    for name, fitted in zip(schemas, await fit_schemas(spelt, "tools", cache_salt), strict=True):
        for out in fitted.unenforced:
            if name in tools.strict:
                raise _refusal(f"The strict tool {name!r:.80}", out, "tools")
            ignored.append(Ignored(out.keyword, f"tool {name} {out.pointer}"))
        schemas[name] = fitted.schema
    return schemas


def _as_json(schemas: list[Json], param: str) -> list[str]:
    try:
        spelt = [json.dumps(schema, allow_nan=False) for schema in schemas]
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidRequestError(f"The schema is not JSON: {error}", param) from None
    limits.require_at_most(sum(map(len, spelt)), limits.SCHEMA_BYTES, "bytes of schema", param)
    return spelt


def _refusal(owner: str, out: Unenforced, param: str) -> InvalidRequestError:
    return InvalidRequestError(
        f"{owner} cannot be enforced: {_describe(out)}. Take that keyword out, or set strict to "
        "false to have the rest enforced.",
        param,
    )


def _describe(out: Unenforced) -> str:
    return f"{out.keyword:.80} at {out.pointer:.200} ({' '.join(out.reason.split()):.200})"
