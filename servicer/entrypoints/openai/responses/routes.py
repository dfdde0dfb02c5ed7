"""The routes that read and delete a stored response."""

import asyncio
import json
from typing import Literal

from fastapi import APIRouter, Request, Response
from pydantic import Field

from servicer.entrypoints.http.encoding import ignored_header, json_response
from servicer.entrypoints.http.parameters import Body
from servicer.entrypoints.openai.responses.fleet_store import FleetResponseStore
from servicer.entrypoints.openai.responses.items import listed_id, listed_item
from servicer.entrypoints.openai.responses.store import StoredResponse
from servicer.processing.fields import Json
from servicer.protocol.errors import InvalidRequestError, NotFoundError


class ItemPageQuery(Body):
    """The query of a request for a stored response's input items."""

    after: str = ""
    limit: int = Field(20, ge=1, le=100)
    order: Literal["asc", "desc"] = "desc"

    def select(self, stored: StoredResponse) -> Json:
        """The requested page of a stored response's input items."""
        inputs = stored.items[: len(stored.items) - len(json.loads(stored.body)["output"])]
        numbered = list(enumerate(inputs))
        if self.order == "desc":
            numbered.reverse()
        ids = [listed_id(item, index) for index, item in numbered]
        if self.after and self.after not in ids:
            raise InvalidRequestError(f"No input item has the id {self.after!r:.300}.", "after")
        # An id may occur twice. Start after its last occurrence, so that a paging client does not
        # loop.
        start = len(ids) - ids[::-1].index(self.after) if self.after else 0
        data = [listed_item(item, index) for index, item in numbered[start : start + self.limit]]
        return {
            "object": "list",
            "data": data,
            "first_id": data[0]["id"] if data else None,
            "last_id": data[-1]["id"] if data else None,
            "has_more": start + self.limit < len(ids),
        }


def router(store: FleetResponseStore) -> APIRouter:
    routes = APIRouter()
    # A response id contains the request id, which may contain slashes.
    path = "/v1/responses/{response_id:path}"

    async def find(response_id: str, request: Request) -> StoredResponse:
        if stored := await store.get(request.state.caller.id, response_id):
            return stored
        raise NotFoundError(f"Response with id {response_id!r:.300} not found.")

    @routes.get(f"{path}/input_items")
    async def input_items(response_id: str, request: Request) -> Response:
        query, ignored = ItemPageQuery.read(dict(request.query_params))
        body = await asyncio.to_thread(query.select, await find(response_id, request))
        return json_response(body, headers={"cache-control": "no-store", **ignored_header(ignored)})

    @routes.get(path)
    async def retrieve(response_id: str, request: Request) -> Response:
        if request.query_params.get("stream", "false") != "false":
            raise InvalidRequestError("A stored response cannot be streamed again.", "stream")
        stored = await find(response_id, request)
        return json_response(stored.body, headers={"cache-control": "no-store"})

    @routes.delete(path)
    async def delete(response_id: str, request: Request) -> Response:
        await find(response_id, request)
        await store.delete(request.state.caller.id, response_id)
        return json_response({"id": response_id, "object": "response.deleted", "deleted": True})

    return routes
