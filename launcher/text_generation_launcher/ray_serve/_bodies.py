"""Reads bodies within the launcher's limits. The ingress holds each until its answer ends, to retry it."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from starlette.requests import Request

from text_generation_launcher.ray_serve._refusal import Refusal

_FREE_BYTES = 2**16  # of each body, as in the router


class Bodies:
    def __init__(self, payload_limit: int, most_held: int, stall_seconds: float) -> None:
        self._payload_limit = payload_limit
        self._most_held = most_held
        self._stall_seconds = stall_seconds
        self._held = 0

    @asynccontextmanager
    async def hold(self, request: Request) -> AsyncIterator[bytes]:
        """Raises Refusal."""
        limit = self._payload_limit
        if (declared := int(request.headers.get("content-length", 0))) > limit:
            raise Refusal(413, f"the body has {declared} bytes, and the limit is {limit} (--payload-limit)")
        chunks, body, held = request.stream(), bytearray(), 0
        try:
            while data := await self._next(chunks):
                body += data
                if len(body) > limit:
                    raise Refusal(413, f"the body is larger than {limit} bytes (--payload-limit)")
                more = max(len(body) - _FREE_BYTES, 0) - held
                if self._held + more > self._most_held:
                    raise Refusal(
                        429,
                        f"the server holds {self._most_held} bytes of bodies (--max-buffered-bytes); "
                        "try again soon",
                    )
                self._held += more
                held += more
            whole = bytes(body)
            del body
            yield whole
        finally:
            self._held -= held

    async def _next(self, chunks: AsyncIterator[bytes]) -> bytes:
        """Empty at the end."""
        try:
            async with asyncio.timeout(self._stall_seconds):
                return await anext(chunks, b"")
        except TimeoutError:
            raise Refusal(408, f"the body stalled for {self._stall_seconds:g} s (--body-timeout)") from None
