"""Puts streamed load on any server that has OpenAI's /v1 routes.

The client shares the cores with the server, so it only stores what arrives, and parses it after the run.
"""

import asyncio
import json
import time
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import cycle
from typing import Any

import aiohttp
import jsonschema
import uvloop

Body = dict[str, Any]

_STREAMED_AND_GREEDY = {"stream": True, "stream_options": {"include_usage": True}, "temperature": 0}
_PIECE_BYTES = 1 << 18
_SETTLING_READS = 4  # of each stream, before it counts as running
_AFTERMATH_SECONDS = 0.6  # in which the server cleans up after a request that was cut


@dataclass
class Reply:
    body: Body
    sent: float = 0.0
    ended: float = 0.0
    reads: list[tuple[float, bytes]] = field(default_factory=list)
    refusal: str | None = None  # an HTTP error or a broken connection

    @cached_property
    def events(self) -> list[tuple[float, dict[str, Any]]]:
        if self.reads and self.body.get("stream") is False:
            return [(self.reads[-1][0], json.loads(b"".join(data for _, data in self.reads)))]
        events, unfinished = [], b""
        for moment, data in self.reads:
            *lines, unfinished = (unfinished + data).split(b"\n")
            payloads = (line[5:].strip() for line in lines if line.startswith(b"data:"))
            events += [(moment, json.loads(payload)) for payload in payloads if payload != b"[DONE]"]
        return events

    @property
    def answered(self) -> float | None:
        """When more came than the comments that keep a stream alive. It parses nothing."""
        return next((moment for moment, data in self.reads if data.strip(b": \n")), None)

    @property
    def arrivals(self) -> list[float]:
        """When chunks came. Events that came in one read are one chunk."""
        return sorted({moment for moment, event in self.events if event.get("choices")})

    @property
    def choices(self) -> list[dict[str, Any]]:
        return [choice for _, event in self.events for choice in event.get("choices") or ()]

    @property
    def text(self) -> str:
        pieces = (each.get("text") or (each.get("delta") or {}).get("content") for each in self.choices)
        return "".join(filter(None, pieces))

    @property
    def usage(self) -> dict[str, Any]:
        return next((event["usage"] for _, event in reversed(self.events) if event.get("usage")), {})

    @property
    def prompt_tokens(self) -> int:
        return self.usage.get("prompt_tokens", 0)

    @property
    def new_tokens(self) -> int:
        return self.usage.get("completion_tokens", 0)

    @property
    def reported_error(self) -> str | None:
        return next((str(event["error"]) for _, event in self.events if "error" in event), None)

    @property
    def error(self) -> str | None:
        return (
            self.refusal or self.reported_error or (None if self.usage else "the stream ended without usage")
        )

    @cached_property
    def document(self) -> dict[str, Any] | None:
        """The answer, if it is valid under the schema that was asked for."""
        try:
            document = json.loads(self.text)
        except ValueError:
            return None
        validator = jsonschema.Draft202012Validator(self.body["response_format"]["json_schema"]["schema"])
        return document if not self.error and validator.is_valid(document) else None


def merged(base: Body, extra: Body) -> Body:
    both = {key for key in base.keys() & extra.keys() if isinstance(base[key], dict)}
    return base | extra | {key: merged(base[key], extra[key]) for key in both}


async def _in_pieces(data: bytes) -> AsyncIterator[bytes]:
    """Lets the other streams be read while a large body is sent."""
    for start in range(0, len(data), _PIECE_BYTES):
        yield data[start : start + _PIECE_BYTES]
        await asyncio.sleep(0)


@dataclass(frozen=True)
class Client:
    url: str
    fields: Body = field(default_factory=dict)  # added to every request
    timeout: float = 600  # seconds for one request
    models: Sequence[str] = ()  # that the requests of a run name in turn

    def send(
        self, bodies: Sequence[Body], clients: int = 1, on_reply: Callable[[int, Reply], None] | None = None
    ) -> list[Reply]:
        """Each client sends its next request when its last one ends."""
        replies = self._unsent(bodies)
        pending = enumerate(replies)

        async def client(session: aiohttp.ClientSession) -> None:
            for index, reply in pending:
                await self._stream(session, reply)
                if on_reply:
                    on_reply(index, reply)

        async def run() -> None:
            async with self._session() as session:
                await asyncio.gather(*(client(session) for _ in range(clients)))

        uvloop.run(run())
        return replies

    def interrupt(self, running: Sequence[Body], newcomer: Body) -> list[Reply]:
        """Sends `newcomer` among running streams, which are cut at their first chunk after its answer.

        The newcomer's reply is the last.
        """
        *streams, late = self._unsent([*running, newcomer])

        async def until(reached: Callable[[Reply], bool]) -> None:
            while not all(stream.ended or reached(stream) for stream in streams):
                await asyncio.sleep(0.02)

        async def run() -> None:
            async with self._session() as session, asyncio.TaskGroup() as group:
                tasks = [group.create_task(self._stream(session, stream)) for stream in streams]
                await until(lambda stream: len(stream.reads) >= _SETTLING_READS)
                await self._stream(session, late)
                await until(lambda stream: stream.reads[-1][0] > late.ended)
                for task in tasks:
                    task.cancel()

        uvloop.run(run())
        return [*streams, late]

    def overtake(self, backlog: Sequence[Body], newcomer: Body) -> list[Reply]:
        """Sends `newcomer` at the backlog's first chunk, and then cuts the backlog. Its reply is the last."""
        *earlier, late = self._unsent([*backlog, newcomer])

        async def run() -> None:
            async with self._session() as session, asyncio.TaskGroup() as group:
                tasks = [group.create_task(self._stream(session, reply)) for reply in earlier]
                while not any(reply.reads or reply.ended for reply in earlier):
                    await asyncio.sleep(0.02)
                await self._stream(session, late)
                for task in tasks:
                    task.cancel()

        uvloop.run(run())
        return [*earlier, late]

    def disturb(self, watched: Body, neighbour: Body, seconds: float, patience: float) -> list[Reply]:
        """Keeps `neighbour` running beside a stream, whose reply is the first.

        The neighbour is sent again when it ends, unless it was refused. It is cut `seconds` after its first
        chunk, or `patience` after it was sent if none has come. The stream is cut a little later.
        """
        stream, first = self._unsent([watched, neighbour])
        replies, payload = [first], json.dumps(first.body).encode()

        async def until(reached: Callable[[], object]) -> None:
            while not (stream.ended or reached()):
                await asyncio.sleep(0.02)

        async def repeat(session: aiohttp.ClientSession) -> None:
            await self._stream(session, first, payload)
            while not replies[-1].refusal:
                replies.append(Reply(first.body))
                await self._stream(session, replies[-1], payload)

        def is_over() -> bool:
            if first.body["stream"] is False and replies[-1].reads:  # a part of that can't be parsed
                return bool(replies[-1].ended)
            if answered := first.answered:
                return time.perf_counter() > answered + seconds
            return bool(first.ended) or time.perf_counter() > first.sent + patience

        async def run() -> None:
            async with self._session() as session, asyncio.TaskGroup() as group:
                watching = group.create_task(self._stream(session, stream))
                await until(lambda: len(stream.reads) >= _SETTLING_READS)
                first.sent, repeating = time.perf_counter(), group.create_task(repeat(session))
                await until(is_over)
                repeating.cancel()
                end = time.perf_counter() + _AFTERMATH_SECONDS
                await until(lambda: stream.reads[-1][0] > end)
                watching.cancel()

        uvloop.run(run())
        return [stream, *replies]

    def _unsent(self, bodies: Sequence[Body]) -> list[Reply]:
        turns = cycle([self.fields | {"model": name} for name in self.models] or [self.fields])
        return [Reply(merged(_STREAMED_AND_GREEDY | body, next(turns))) for body in bodies]

    def _session(self) -> aiohttp.ClientSession:
        # llama.cpp closes a connection after a stream, which would race with the next request on it.
        connector = aiohttp.TCPConnector(limit=0, force_close=True)
        return aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout(self.timeout))

    async def _stream(self, session: aiohttp.ClientSession, reply: Reply, encoded: bytes = b"") -> None:
        route = "chat/completions" if "messages" in reply.body else "completions"
        encoded = encoded or json.dumps(reply.body).encode()
        data = encoded if len(encoded) <= _PIECE_BYTES else _in_pieces(encoded)
        headers = {"Content-Type": "application/json", "Content-Length": str(len(encoded))}
        reply.sent = time.perf_counter()
        try:
            async with session.post(f"{self.url}/v1/{route}", data=data, headers=headers) as response:
                if response.status != 200:
                    reply.refusal = f"HTTP {response.status}: {(await response.text())[:300]}"
                else:
                    async for piece in response.content.iter_any():
                        reply.reads.append((time.perf_counter(), piece))
        except (aiohttp.ClientError, TimeoutError) as error:
            reply.refusal = f"{type(error).__name__}: {error}"
        finally:
            reply.ended = time.perf_counter()
