"""The routes under /v1/responses."""

import asyncio
from collections.abc import Sequence
from functools import partial
from typing import Literal

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, Field

from text_generation_proto.dialects import to_json
from text_generation_router.api.responses.body import ResponsesBody
from text_generation_router.api.responses.reply import ResponseWriter
from text_generation_router.api.responses.request import ResponseRequest
from text_generation_router.api.responses.store import ResponseStore, StoredItem
from text_generation_router.errors import BodyTooLarge, InvalidRequest, NotFound
from text_generation_router.frontend.context import AppContext
from text_generation_router.frontend.fields import check_limit
from text_generation_router.frontend.responder import Handler, Responder
from text_generation_router.http.validation import validate
from text_generation_router.throttling import account, throttled

_SWEEP_SECONDS = 60  # so that an idle server forgets too


class ItemsQuery(BaseModel):
    order: Literal["asc", "desc"] = "desc"
    limit: int = Field(default=20, ge=1, le=100)
    after: str | None = Field(default=None, description="The id of an item")


class ResponsesApi:
    def __init__(self, context: AppContext) -> None:
        self._context = context
        self._store = ResponseStore(
            context.settings.response_store_bytes, context.settings.response_store_seconds
        )
        self._sweep()

    def post_routes(self) -> dict[str, Handler]:
        return {"/v1/responses": self._create, "/v1/responses/input_tokens": self._input_tokens}

    def store_routes(self) -> APIRouter:
        routes = APIRouter()
        routes.add_route("/v1/responses/{id}", self._retrieve, methods=["GET"])
        routes.add_route("/v1/responses/{id}", self._delete, methods=["DELETE"])
        routes.add_route("/v1/responses/{id}/input_items", self._input_items, methods=["GET"])
        return routes

    def _sweep(self) -> None:
        self._store.expire()
        asyncio.get_running_loop().call_later(_SWEEP_SECONDS, self._sweep)

    async def _create(self, raw: bytes, responder: Responder) -> None:
        request = await self._read(raw, responder.caller)
        keeps = request.body.store is not False and self._store.max_bytes > 0
        keep = partial(self._store.put, responder.caller, request.id) if keeps else None
        await request.chat.answer(responder, ResponseWriter(request, self._context, keep))

    async def _input_tokens(self, raw: bytes, responder: Responder) -> None:
        tokens = await (await self._read(raw, responder.caller)).chat.count_tokens(self._context)
        await responder.reply({"object": "response.input_tokens", "input_tokens": tokens})

    async def _read(self, raw: bytes, caller: bytes) -> ResponseRequest:
        """With the stored items, it has the limits of a body that holds them."""
        bodies, settings = self._context.bodies, self._context.settings
        body = await bodies.parse(ResponsesBody, raw)
        given = body.input if isinstance(body.input, list) else []
        earlier: Sequence[StoredItem] = ()
        if body.previous_response_id:
            previous = self._store.get(caller, body.previous_response_id, "previous_response_id")
            earlier = previous.items
            names_none = not (body.model or (body.model_extra or {}).get("adapter_id"))
            if names_none and previous.model in self._context.adapters.names:
                body.model = previous.model
        what = "with the previous response's items, the length of "
        check_limit("input", what, len(earlier) + len(given), settings.max_messages, "--max-messages")
        referred = {
            index: self._store.item(caller, str(item.id), f"input.{index}.id")
            for index, item in enumerate(given)
            if item.type == "item_reference"
        }
        size = len(raw) + sum(len(item.json) for item in (*earlier, *referred.values()))
        if size > (limit := settings.payload_limit):
            raise BodyTooLarge(
                f"with its stored items, the body has {size} bytes, and the limit is {limit} "
                "(--payload-limit)"
            )
        account().size += size - len(raw)
        return await throttled(lambda: ResponseRequest(body, earlier, referred))

    async def _retrieve(self, request: Request) -> Response:
        stored = self._store.get(self._context.caller(request.scope), request.path_params["id"])
        if request.query_params.get("stream", "").lower() == "true":
            raise InvalidRequest("a stored response can't be streamed again; leave `stream` out", "stream")
        return _json(stored.json)

    async def _delete(self, request: Request) -> Response:
        self._store.delete(self._context.caller(request.scope), response_id := request.path_params["id"])
        return _json(to_json({"id": response_id, "object": "response", "deleted": True}).encode())

    async def _input_items(self, request: Request) -> Response:
        query = validate(ItemsQuery, dict(request.query_params))
        stored = self._store.get(self._context.caller(request.scope), request.path_params["id"])
        items = list(stored.items[: stored.inputs])[:: 1 if query.order == "asc" else -1]
        if query.after is not None:
            # From the last with this id, so that a client whose ids repeat still comes to an end.
            positions = {item.id: position for position, item in enumerate(items)}
            if query.after not in positions:
                raise NotFound(f"the response has no input item {query.after[:100]!r}", "after")
            items = items[positions[query.after] + 1 :]
        return _json(_page(items[: query.limit], len(items) > query.limit))


def _page(items: list[StoredItem], has_more: bool) -> bytes:
    first, last = (items[0].id, items[-1].id) if items else ("", "")
    head = to_json({"object": "list", "first_id": first, "last_id": last, "has_more": has_more})
    return b'%s,"data":[%s]}' % (head[:-1].encode(), b",".join([item.json for item in items]))


def _json(content: bytes) -> Response:
    return Response(content, media_type="application/json")
