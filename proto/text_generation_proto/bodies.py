"""The limits on the bodies of requests, which the router and Ray's ingress each keep."""

from collections.abc import Iterator
from contextlib import contextmanager

from text_generation_proto.asgi import Message, Receive, Scope
from text_generation_proto.errors import BodyTooLarge, Overloaded, TimedOut

_FREE_BYTES = 2**16  # of each body, so that stalled uploads can't shut out the usual request


class BodyBudget:
    """Bounds each body, and all of them together."""

    def __init__(self, payload_limit: int, max_buffered_bytes: int) -> None:
        self._payload_limit = payload_limit
        self._max_buffered_bytes = max_buffered_bytes
        self._buffered = 0

    @contextmanager
    def counting(self, scope: Scope, receive: Receive) -> Iterator[Receive]:
        """Gives a `receive` that raises RequestError past a limit. The body counts until the block ends."""
        declared = next((int(value) for name, value in scope["headers"] if name == b"content-length"), 0)
        size = held = 0

        async def counted() -> Message:
            nonlocal size, held
            if declared > (limit := self._payload_limit):
                raise BodyTooLarge(
                    f"the body has {declared} bytes, and the limit is {limit} (--payload-limit)"
                )
            message = await receive()
            size += len(message.get("body", b""))
            if size > limit:
                raise BodyTooLarge(f"the body is larger than {limit} bytes (--payload-limit)")
            if (more := size - _FREE_BYTES - held) > 0:
                if self._buffered + more > (most := self._max_buffered_bytes):
                    raise Overloaded(
                        f"the server holds {most} bytes of bodies (--max-buffered-bytes); try again soon"
                    )
                self._buffered += more
                held += more
            return message

        try:
            yield counted
        finally:
            self._buffered -= held


async def read_body(receive: Receive) -> bytes | None:
    """None if the client has left."""
    body = bytearray()
    while (message := await receive())["type"] == "http.request":
        body += message.get("body", b"")
        if not message.get("more_body"):
            return bytes(body)
    return None


def stalled(seconds: float) -> TimedOut:
    return TimedOut(f"the body stalled for {seconds:g} s (--body-timeout)")
