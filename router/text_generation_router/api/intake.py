"""Which requests are let in: none while the server drains, and only as many large bodies as fit."""

import asyncio

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from text_generation_proto.launch import RouterSettings
from text_generation_router.api.exchange import error_response
from text_generation_router.errors import BodyTooLarge, Draining, Overloaded, Unhealthy

_HEALTH_PATHS = frozenset({"/", "/health", "/ping"})
_FREE_BYTES = 2**16  # of each body, so that stalled uploads can't shut out the usual request


class Intake:
    """It refuses by raising from `receive`, so the route answers and logs that as any other error."""

    def __init__(self, app: ASGIApp, settings: RouterSettings) -> None:
        self._app = app
        self._settings = settings
        self._draining = False
        self._open = 0
        self._emptied = asyncio.Event()
        self._buffered = 0  # a body counts until its request ends, as what it was parsed into lasts as long

    async def drain(self) -> None:
        """Takes no more requests, and returns when the open ones have ended."""
        self._draining = True
        while self._open:
            self._emptied.clear()
            await self._emptied.wait()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["method"] == "POST":
            await (
                self._app(scope, _refuse_late, send) if self._draining else self._run(scope, receive, send)
            )
        elif self._draining and scope["path"] in _HEALTH_PATHS:
            await error_response(Unhealthy("the server is shutting down"), openai=False)(scope, receive, send)
        else:
            await self._app(scope, receive, send)

    async def _run(self, scope: Scope, receive: Receive, send: Send) -> None:
        declared = next((int(value) for name, value in scope["headers"] if name == b"content-length"), 0)
        size = held = 0

        async def counted() -> Message:
            nonlocal size, held
            if declared > (limit := self._settings.payload_limit):
                raise BodyTooLarge(
                    f"the body has {declared} bytes, and the limit is {limit} (--payload-limit)"
                )
            message = await receive()
            size += len(message.get("body", b""))
            if (more := min(size, limit) - _FREE_BYTES - held) > 0:
                if self._buffered + more > (most := self._settings.max_buffered_bytes):
                    raise Overloaded(
                        f"the server holds {most} bytes of bodies (--max-buffered-bytes); try again soon"
                    )
                self._buffered += more
                held += more
            return message

        self._open += 1
        try:
            await self._app(scope, counted, send)
        finally:
            self._buffered -= held
            self._open -= 1
            if not self._open:
                self._emptied.set()


async def _refuse_late() -> Message:
    raise Draining("the server is shutting down; try another")
