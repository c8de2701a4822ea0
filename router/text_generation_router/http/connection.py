"""One client's connection, under limits on its headers, its pace and the number of its like."""

import asyncio
import logging
import math
import socket
import struct
import time
from enum import Enum, auto
from typing import Any, cast

from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from text_generation_proto.asgi import Scope
from text_generation_proto.bodies import stalled
from text_generation_proto.dialects import ErrorResponse, dialect_of
from text_generation_proto.flags import ConnectionFlags
from text_generation_router.errors import HeadersTooLarge, MalformedBody, Overloaded, RequestError, TimedOut
from text_generation_router.http.access import OPEN_PATHS

logger = logging.getLogger(__name__)

PEER = "peer"  # the key, in a request's scope, of the address that its connection comes from

# Connections beyond --max-connections that may wait to show whether they are probes. The oldest makes way.
SPARE_CONNECTIONS = 1024
_LINGER_SECONDS = 2  # closing on unread input resets the connection, and the client would miss its refusal
_BYTES_ACKED = struct.Struct("120xQ")  # of Linux's `struct tcp_info`


class _Awaiting(Enum):
    REQUEST = auto()  # after an earlier one
    HEADERS = auto()
    BODY = auto()
    ANSWER = auto()  # ours
    CLOSE = auto()


class HttpConnection(HttpToolsProtocol):
    """It sets no timer, and adds nothing to a write: the server calls `check` a few times a second."""

    def __init__(self, settings: ConnectionFlags, spares: dict["HttpConnection", None], **given: Any) -> None:
        """`spares` is shared by all connections, and has the oldest first."""
        super().__init__(**given)
        self._settings = settings
        self._spares = spares
        self._ignores_input = False  # all further input is dropped
        self._reusable = True
        self._unparsed = 0  # bytes since the headers or some of a body last came out of the parser
        self._unsent = self._acked = 0  # at the last check
        self._moved_at = time.monotonic()  # when the client last took something, or had nothing to take
        self._await(_Awaiting.HEADERS, settings.header_timeout)

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        transport.set_write_buffer_limits(self._settings.max_unsent_bytes)
        if len(self.connections) - len(self._spares) > self._settings.max_connections:
            self._spares[self] = None
            if len(self._spares) > SPARE_CONNECTIONS:
                next(iter(self._spares))._evict()

    def connection_lost(self, exc: Exception | None) -> None:
        self._spares.pop(self, None)
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if self._ignores_input:
            return
        if self._awaiting is _Awaiting.REQUEST:
            self._await(_Awaiting.HEADERS, self._settings.header_timeout)
        self._unparsed += len(data)
        super().data_received(data)
        if not self._ignores_input:
            self._check_size(self._unparsed)  # the parser hoards a field until it ends

    def on_message_begin(self) -> None:
        if self._awaiting is _Awaiting.ANSWER:
            # A pipelined request. uvicorn would queue any number, and miss a hang-up behind them.
            self._ignores_input, self.cycle.keep_alive = True, False
        elif not self._ignores_input:
            super().on_message_begin()

    def on_header(self, name: bytes, value: bytes) -> None:
        if self._ignores_input:
            return
        super().on_header(name, value)
        if len(self.headers) > (limit := self._settings.max_headers):
            self._refuse(HeadersTooLarge(f"the request has more than {limit} headers (--max-headers)"))

    def on_headers_complete(self) -> None:
        if not self._ignores_input:
            self._check_size(len(self.url) + sum(len(name) + len(value) + 4 for name, value in self.headers))
        if not self._ignores_input and self in self._spares and not self._is_probe():
            self._refuse(self._crowded())
        if self._ignores_input:
            return
        # uvicorn replaces `client` with whatever a local program puts into X-Forwarded-For.
        cast(Scope, self.scope)[PEER] = self.client[0] if self.client else ""
        super().on_headers_complete()
        # If it is refused before its body has come, the connection must stay open to drop that.
        self._reusable, self.cycle.keep_alive = self.cycle.keep_alive and self not in self._spares, True
        self._unparsed = 0
        self._await(_Awaiting.BODY, self._settings.body_timeout)

    def on_body(self, body: bytes) -> None:
        if not self._ignores_input:
            self._unparsed = 0
            self._await(_Awaiting.BODY, self._settings.body_timeout)
            super().on_body(body)

    def on_message_complete(self) -> None:
        if self._ignores_input:
            return
        super().on_message_complete()
        self._unparsed = 0
        self.cycle.keep_alive &= self._reusable
        if not self.cycle.response_complete:
            self._await(_Awaiting.ANSWER, math.inf)
        elif self._reusable:
            self._await(_Awaiting.REQUEST, self._settings.keep_alive_timeout)
        else:
            self.transport.close()

    def on_response_complete(self) -> None:
        super().on_response_complete()
        self._unset_keepalive_if_required()
        if self._awaiting is _Awaiting.ANSWER:
            self._await(_Awaiting.REQUEST, self._settings.keep_alive_timeout)

    def send_400_response(self, msg: str) -> None:
        if not self._ignores_input:
            self._refuse(MalformedBody("the request is not valid HTTP/1.1"))

    def check(self, now: float) -> None:
        """Ends the connection if its client is too slow."""
        self._check_reader(now)
        if now < self._deadline or self.transport.is_closing():
            return
        settings = self._settings
        if self._awaiting is _Awaiting.HEADERS:
            limit = f"{settings.header_timeout:g} s (--header-timeout)"
            self._refuse(TimedOut(f"the headers did not arrive within {limit}"))
        elif self._awaiting is _Awaiting.BODY:
            self._refuse(stalled(settings.body_timeout))
        else:
            self.transport.close()

    def _check_reader(self, now: float) -> None:
        settings, before, acked_before = self._settings, self._unsent, self._acked
        self._unsent = self.transport.get_write_buffer_size()
        if self._unsent:
            info = self.transport.get_extra_info("socket").getsockopt(
                socket.IPPROTO_TCP, socket.TCP_INFO, _BYTES_ACKED.size
            )
            (self._acked,) = _BYTES_ACKED.unpack(info)
        if not self._unsent or self._unsent < before or self._acked != acked_before:
            self._moved_at = now
        # One large write is no fault, so a stream must be behind at two checks in a row.
        if min(before, self._unsent) > settings.max_unsent_bytes and self._answering:
            self._drop(f"it is over {settings.max_unsent_bytes} bytes behind its stream (--max-unsent-bytes)")
        elif now - self._moved_at > settings.write_timeout:
            self._drop(f"it has read nothing for {settings.write_timeout:g} s (--write-timeout)")

    @property
    def _answering(self) -> bool:
        return self.cycle is not None and self.cycle.response_started and not self.cycle.response_complete

    def _await(self, what: _Awaiting, seconds: float) -> None:
        self._awaiting, self._deadline = what, time.monotonic() + seconds

    @property
    def _path(self) -> str:
        return getattr(self, "url", b"").partition(b"?")[0].decode("latin-1")

    def _is_probe(self) -> bool:
        return self.parser.get_method() in (b"GET", b"HEAD") and self._path in OPEN_PATHS

    def _check_size(self, size: int) -> None:
        if size > (limit := self._settings.max_header_bytes):
            self._refuse(HeadersTooLarge(f"the headers are larger than {limit} bytes (--max-header-bytes)"))

    def _crowded(self) -> Overloaded:
        limit = self._settings.max_connections
        return Overloaded(f"the server has {limit} connections (--max-connections); try again soon")

    def _evict(self) -> None:
        del self._spares[self]
        self.connections.discard(self)
        if not self._ignores_input:
            self._refuse(self._crowded())
        self.transport.abort()

    def _refuse(self, error: RequestError) -> None:
        """Answers in the place of the application, unless that has begun to, and takes no more requests."""
        cycle, in_body = self.cycle, self._awaiting is _Awaiting.BODY
        answered = self._answering or (in_body and cycle.response_started)
        self._ignores_input = True
        self._await(_Awaiting.CLOSE, _LINGER_SECONDS)
        if cycle is not None and not cycle.response_complete:
            cycle.disconnected = True
            cycle.message_event.set()
        if self.transport.is_closing():
            return
        if not answered:
            response = ErrorResponse(error, dialect_of(self._path))
            headers = [*self.server_state.default_headers, *response.raw_headers, (b"connection", b"close")]
            head = STATUS_LINE[response.status] + b"".join(b"%s: %s\r\n" % each for each in headers)
            self.transport.write(head + b"\r\n" + response.body)
        self.transport.write_eof()
        self.flow.resume_reading()

    def _drop(self, reason: str) -> None:
        logger.warning("Dropping a client: %s", reason)
        self.transport.abort()
