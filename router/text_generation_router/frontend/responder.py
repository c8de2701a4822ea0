"""Answers one HTTP request, whole or as events. Its work stops when the client leaves."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from functools import partial
from itertools import islice
from typing import Any

from fastapi import Response
from starlette.types import Receive, Scope, Send

from text_generation_proto.bodies import read_body
from text_generation_proto.dialects import TGI, Dialect, ErrorResponse
from text_generation_proto.json_writer import JsonWriter, is_small
from text_generation_router.errors import RequestError
from text_generation_router.frontend.cache_scope import for_caller
from text_generation_router.frontend.context import AppContext
from text_generation_router.frontend.spellings import may_name
from text_generation_router.generation.request import GenerateRequest
from text_generation_router.generation.state import GenerationGroup
from text_generation_router.throttling import in_thread, open_account

_EVENT_HEADERS = {"content-type": "text/event-stream", "cache-control": "no-cache", "x-accel-buffering": "no"}
_KEEP_ALIVE_SECONDS = 15  # as in TGI; proxies drop a stream that is silent while it waits in the queue
_PIECES_PER_JOB = 256
_REPLY_WRITER = JsonWriter(ensure_ascii=False, allow_nan=False, separators=(",", ":"))

Handler = Callable[[bytes, "Responder"], Awaitable[None]]
FailureEvents = Callable[[RequestError], list[Any]]


class Responder(Response):
    """Runs `handler(body, responder)`, which answers through `reply` or through events.

    It holds one of the server's request slots meanwhile. A RequestError becomes a status if nothing has been
    sent yet, and otherwise the last event.
    """

    def __init__(self, context: AppContext, handler: Handler, dialect: Dialect = TGI) -> None:
        super().__init__()
        self.context = context
        self.dialect = dialect
        self._handler = handler
        self._failure_events: FailureEvents = lambda error: [self.dialect.error_body(error)]
        self._streaming = False
        self._written = False  # to the stream, since the last look
        self._group = GenerationGroup()
        self._extra_headers: dict[str, str] = {}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._scope, self._receive, self._send = scope, receive, send
        self._stats = stats = self.context.reporter.begin(scope)
        self._extra_headers["x-request-id"] = stats.id
        try:
            body = await read_body(receive)
            self._received_at = stats.received_at = time.perf_counter()
            if body is not None:
                caller = int.from_bytes(self.caller)
                with (
                    self.context.engine.places.hold(
                        caller, partial(may_name, "cache_salt", body)
                    ) as self._place,
                    open_account(len(body), self._others_run),
                ):
                    await self._run_until_disconnect(body)
        except RequestError as error:
            if self._streaming:
                await self.send_events(self._failure_events(error), last=True)
            else:
                response = ErrorResponse(error, self.dialect)
                response.headers["x-request-id"], stats.status = stats.id, response.status
                await response.send_to(send)
            stats.fail(error)
            error.__traceback__ = error.__context__ = None  # whose frames hold the parsed body, in a cycle
        except Exception:
            stats.status, stats.failure = 500, "incomplete"
            raise
        finally:
            stats.generations = self._group.generations
            self.context.reporter.end(stats)

    @property
    def caller(self) -> bytes:
        return self.context.caller(self._scope)

    @asynccontextmanager
    async def generate(
        self, requests: Sequence[GenerateRequest], characters: int
    ) -> AsyncIterator[GenerationGroup]:
        context = self.context
        compute_type = context.settings.compute_type or f"{context.settings.num_shard}-{context.model.device}"
        self._extra_headers |= {"x-compute-type": compute_type, "x-compute-characters": str(characters)}
        # Callers that trust each other with their caches still get a share each.
        caller, salt = b"" if context.settings.share_cache else self.caller, requests[0].cache_scope
        scoped = [for_caller(each, caller) for each in requests]
        async with context.engine.generate(scoped, self._place, salt) as self._group:
            yield self._group

    async def reply(self, content: Any, usage: tuple[int, int] | None = None) -> None:
        """`usage` is the tokens of the prompts and of the outputs, for the headers. Bytes are JSON."""
        if not isinstance(content, bytes):
            content = await _written(content)
        headers = self._extra_headers | (self._timing(*usage) if usage else {})
        self._stats.status, self._stats.failure = 200, None
        await Response(content, 200, headers, "application/json")(self._scope, self._receive, self._send)

    async def send_events(self, events: list[Any], last: bool) -> None:
        if not is_small(events):
            size = self._group.size
            for event in events:
                write = partial(self.dialect.write_events, [event], False)
                await self._send_text(await in_thread(write, size), False)
            events = []
        if last:
            self._stats.failure = None
        await self._send_text(self.dialect.write_events(events, last), last)

    async def open_events(self, on_failure: FailureEvents | None = None) -> None:
        """`on_failure` gives the last events of a failed stream, if they are more than the error."""
        self._failure_events = on_failure or self._failure_events
        headers: Mapping[str, str] = _EVENT_HEADERS | self._extra_headers
        raw = [(name.encode(), value.encode()) for name, value in headers.items()]
        await self._send({"type": "http.response.start", "status": 200, "headers": raw})
        self._streaming, self._stats.status = True, 200

    def _others_run(self) -> bool:
        return self.context.engine.runs_other_than(self._group)

    async def _send_text(self, text: str, last: bool) -> None:
        self._streaming, self._written = not last, True
        await self._send({"type": "http.response.body", "body": text.encode(), "more_body": not last})

    def _timing(self, prompt_tokens: int, generated_tokens: int) -> dict[str, str]:
        now, first = time.perf_counter(), self._group.generations[0]
        started_at = first.started_at or now
        seconds = {
            "x-total-time": now - self._received_at,
            "x-validation-time": first.queued_at - self._received_at,
            "x-queue-time": started_at - first.queued_at,
            "x-inference-time": now - started_at,
            "x-time-per-token": (now - started_at) / max(generated_tokens, 1),
        }
        return {
            **{name: str(int(value * 1000)) for name, value in seconds.items()},
            "x-compute-time": f"{now - self._received_at:.6f}",
            "x-prompt-tokens": str(prompt_tokens),
            "x-generated-tokens": str(generated_tokens),
        }

    async def _run_until_disconnect(self, body: bytes) -> None:
        work = asyncio.ensure_future(self._handler(body, self))
        # After the body, the only message left is the disconnect. It also comes once we have answered.
        gone = asyncio.ensure_future(self._receive())
        try:
            while not (work.done() or gone.done()):
                self._written = False
                ended, _ = await asyncio.wait(
                    (work, gone), timeout=_KEEP_ALIVE_SECONDS, return_when=asyncio.FIRST_COMPLETED
                )
                if self._streaming and not (ended or self._written):
                    await self._send_text(":\n\n", last=False)
            if work.done():
                work.result()
        finally:
            work.cancel()
            gone.cancel()


async def _written(content: Any) -> bytes:
    if is_small(content):
        return _REPLY_WRITER.encode(content).encode()
    pieces, parts = _REPLY_WRITER.pieces(content), []
    while part := await in_thread(lambda: [piece.encode() for piece in islice(pieces, _PIECES_PER_JOB)]):
        parts += part
    return await in_thread(lambda: b"".join(parts))  # which releases the GIL
