"""Which requests are let in: none while the server drains, and only as many large bodies as fit."""

import asyncio

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from text_generation_proto.bodies import BodyBudget
from text_generation_proto.browser_guard import HEALTH_PATHS
from text_generation_proto.dialects import TGI, ErrorResponse
from text_generation_proto.launch import RouterSettings
from text_generation_router.errors import Draining, Unhealthy


class Admission:
    """It refuses by raising from `receive`, so the route answers and logs that as any other error."""

    def __init__(self, app: ASGIApp, settings: RouterSettings) -> None:
        self._app = app
        self._bodies = BodyBudget(settings.payload_limit, settings.max_buffered_bytes)
        self._draining = False
        self._open = 0
        self._emptied = asyncio.Event()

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
        elif self._draining and scope["path"] in HEALTH_PATHS:
            await ErrorResponse(Unhealthy("the server is shutting down"), TGI).send_to(send)
        else:
            await self._app(scope, receive, send)

    async def _run(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._open += 1
        try:
            # A body counts until its request ends, as what it was parsed into lasts as long.
            with self._bodies.counting(scope, receive) as counted:
                await self._app(scope, counted, send)
        finally:
            self._open -= 1
            if not self._open:
                self._emptied.set()


async def _refuse_late() -> Message:
    raise Draining("the server is shutting down; try another")
