"""One HTTP exchange whose work stops when the client leaves."""

import asyncio
import json
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from fastapi import Response
from fastapi.responses import JSONResponse
from starlette.types import Receive, Scope, Send

from text_generation_router.errors import BodyTooLarge, Overloaded, RequestError

_EVENT_HEADERS = {"content-type": "text/event-stream", "cache-control": "no-cache", "x-accel-buffering": "no"}
_to_json = json.JSONEncoder(separators=(",", ":")).encode  # ASCII, so no client can split a line elsewhere


def error_body(error: RequestError) -> dict[str, str]:
    return {"error": str(error), "error_type": error.error_type}


def error_response(error: RequestError) -> Response:
    return JSONResponse(
        error_body(error), error.status, {"retry-after": "1"} if isinstance(error, Overloaded) else None
    )


class Exchange(Response):
    """Runs `handler(body, exchange)`, which answers through `reply` or through events.

    A RequestError becomes a status if nothing has been sent yet, and otherwise the last event.
    """

    def __init__(self, handler: Callable[[bytes, "Exchange"], Awaitable[None]], payload_limit: int) -> None:
        super().__init__()
        self._handler = handler
        self._payload_limit = payload_limit
        self._streaming = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._scope, self._receive, self._send = scope, receive, send
        try:
            body = await self._read_body()
            if body is not None:
                await self._run_until_disconnect(body)
        except RequestError as error:
            if self._streaming:
                await self.send_events([error_body(error)], last=True)
            else:
                await error_response(error)(scope, receive, send)

    async def reply(self, content: Any, headers: Mapping[str, str]) -> None:
        await JSONResponse(content, headers=headers)(self._scope, self._receive, self._send)

    async def open_events(self, headers: Mapping[str, str]) -> None:
        self._streaming = True
        raw = [(name.encode(), value.encode()) for name, value in {**_EVENT_HEADERS, **headers}.items()]
        await self._send({"type": "http.response.start", "status": 200, "headers": raw})

    async def send_events(self, events: list[Any], last: bool) -> None:
        body = "".join(f"data: {_to_json(event)}\n\n" for event in events).encode()
        await self._send({"type": "http.response.body", "body": body, "more_body": not last})

    async def _read_body(self) -> bytes | None:
        body = bytearray()
        while (message := await self._receive())["type"] == "http.request":
            body += message.get("body", b"")
            if len(body) > self._payload_limit:
                raise BodyTooLarge(f"the body is larger than {self._payload_limit} bytes (--payload-limit)")
            if not message.get("more_body"):
                return bytes(body)
        return None

    async def _run_until_disconnect(self, body: bytes) -> None:
        work = asyncio.ensure_future(self._handler(body, self))
        # After the body, the only message left is the disconnect. It also comes once we have answered.
        gone = asyncio.ensure_future(self._receive())
        try:
            await asyncio.wait((work, gone), return_when=asyncio.FIRST_COMPLETED)
            if work.done():
                work.result()
        finally:
            work.cancel()
            gone.cancel()
