"""/v1/usage: requests and tokens by day, caller and model. docs/team.md describes the reply."""

import calendar
import re
from datetime import date, timedelta

from fastapi import APIRouter, Request, Response

from servicer.auth import Identity
from servicer.entrypoints.admin.queries import read_query, uncached_json
from servicer.protocol.errors import InvalidRequestError
from servicer.serving.service import Service

COUNTS = ("requests", "prompt_tokens", "cached_tokens", "completion_tokens")


def router(service: Service) -> APIRouter:
    routes = APIRouter()

    @routes.get("/v1/usage")
    async def usage(request: Request) -> Response:
        reader: Identity = request.state.caller
        given = read_query(service, request, ("since", "until", "caller", "model"))
        today = date.today()
        last = _days(given["until"], "until", today)[1] if "until" in given else today
        first = (
            _days(given["since"], "since", today)[0] if "since" in given else last.replace(day=1)
        )
        if first > last:
            raise InvalidRequestError(f"since ({first}) is after until ({last}).", "since")
        # A Mac in a time zone further east may already count in tomorrow.
        rows = [
            row
            for row in await service.usage.totals(first, last if "until" in given else date.max)
            if reader.may_see(row.caller) and reader.may_use(row.model)
            if (given.get("caller", row.caller), given.get("model", row.model))
            == (row.caller, row.model)
        ]
        data = [
            {"day": row.day, "caller": row.caller or None, "model": row.model}
            | {name: getattr(row, name) for name in COUNTS}
            for row in rows
        ]
        total = {name: sum(getattr(row, name) for row in rows) for name in COUNTS}
        period = {"since": first.isoformat(), "until": last.isoformat()}
        return uncached_json({"object": "list", **period, "data": data, "total": total})

    return routes


def _days(text: str, param: str, today: date) -> tuple[date, date]:
    """The first and the last day of a date, a month, or the earliest of the last N days."""
    try:
        if count := re.fullmatch(r"([1-9][0-9]*)d", text):
            return (day := today - timedelta(int(count[1]) - 1)), day
        if re.fullmatch(r"[0-9]{4}-[0-9]{2}", text):
            day = date.fromisoformat(f"{text}-01")
            return day, day.replace(day=calendar.monthrange(day.year, day.month)[1])
        return (day := date.fromisoformat(text)), day
    except (ValueError, OverflowError):
        raise InvalidRequestError(
            f"{param} must be a day (2026-12-01), a month (2026-12) or a number of days (7d), "
            f"not {text!r:.40}.",
            param,
        ) from None
