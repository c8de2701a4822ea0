"""Talks to the server over HTTP."""

import http.client
import json
import os
import socket
import ssl
from collections.abc import Iterator
from contextlib import closing, suppress
from typing import Any
from urllib.parse import urlsplit

from ._jobs import Code, Failure, Job

_KEY_VARIABLE = "TEXT_GENERATION_API_KEY"
_CONNECT_SECONDS = 10
_MAX_ERROR_BYTES = 65536
# An answer may take any time, so a machine that vanishes is found by TCP's probes, in about a minute.
_PROBES = {socket.TCP_KEEPIDLE: 30, socket.TCP_KEEPINTVL: 10, socket.TCP_KEEPCNT: 3}
_CODES: dict[str, Code] = {
    "validation": "INVALID_ARG",
    "tool_error": "INVALID_ARG",
    "overloaded": "UNAVAILABLE",
    "draining": "UNAVAILABLE",
    "healthcheck": "UNAVAILABLE",  # Ray has no replica
    "unavailable": "UNAVAILABLE",
    "timeout": "UNAVAILABLE",
}


class Upstream:
    def __init__(self, url: str) -> None:
        self._url = urlsplit(url)
        self._tls = ssl.create_default_context() if self._url.scheme == "https" else None
        self._headers = {"Content-Type": "application/json"}
        if key := os.environ.get(_KEY_VARIABLE, "").strip():
            if not (key.isascii() and key.isprintable()):  # or http.client would quote it to a client
                raise ValueError(f"{_KEY_VARIABLE} must be printable ASCII")
            self._headers["Authorization"] = f"Bearer {key}"

    def events(self, body: bytes, stream: bool, job: Job) -> Iterator[dict[str, Any]]:
        """The events of a stream, or else the one answer. Cancelling `job` hangs up, which frees its slot."""
        try:
            with closing(self._connect(job)) as connection:
                route = self._url.path + ("/generate_stream" if stream else "/generate")
                with suppress(BrokenPipeError, ConnectionResetError):  # a refusal may come before the end
                    connection.request("POST", route, body, self._headers)
                with connection.getresponse() as answer:
                    yield from _read(answer, stream)
        except (OSError, http.client.HTTPException) as error:
            message = f"the connection to the text generation server failed: {error!r}"
            raise Failure(message, "UNAVAILABLE") from None

    def _connect(self, job: Job) -> http.client.HTTPConnection:
        connection = (
            http.client.HTTPSConnection(self._url.netloc, timeout=_CONNECT_SECONDS, context=self._tls)
            if self._tls
            else http.client.HTTPConnection(self._url.netloc, timeout=_CONNECT_SECONDS)
        )
        connection.connect()
        channel = connection.sock
        channel.settimeout(None)
        channel.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option, value in _PROBES.items():
            channel.setsockopt(socket.IPPROTO_TCP, option, value)
        job.on_cancel(lambda: _hang_up(channel))
        return connection


def _hang_up(channel: socket.socket) -> None:
    """Unlike closing, this wakes the thread that is reading. It leaves the state of TLS to that thread."""
    with suppress(OSError):  # already closed
        socket.socket.shutdown(channel, socket.SHUT_RDWR)


def _read(answer: http.client.HTTPResponse, stream: bool) -> Iterator[dict[str, Any]]:
    if answer.status != 200:
        raise _refusal(answer)
    if not stream:
        yield json.load(answer)
        return
    for line in answer:
        if line.startswith(b"data:") and line.endswith(b"\n"):
            if "error" in (event := json.loads(line[5:])):
                raise _failure(event)
            yield event


def _refusal(answer: http.client.HTTPResponse) -> Failure:
    text = answer.read(_MAX_ERROR_BYTES).decode(errors="replace")
    try:
        return _failure(json.loads(text))
    except (ValueError, KeyError, TypeError):  # from a proxy, or another program on that port
        code: Code = "UNAVAILABLE" if answer.status >= 502 else "INTERNAL"
        return Failure(f"the text generation server answers {answer.status}: {text[:500]}", code)


def _failure(error: dict[str, str]) -> Failure:
    message, kind = error["error"], error["error_type"]
    if kind == "unauthorized":
        message += f" (Triton takes the key from {_KEY_VARIABLE} in its environment)"
    return Failure(message, _CODES.get(kind, "INTERNAL"))
