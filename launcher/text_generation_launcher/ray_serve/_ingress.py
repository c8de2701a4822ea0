"""Stands before the replicas, because Ray's proxy neither reads a prompt nor tries a request again."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any
from urllib.parse import quote

from ray.exceptions import RayActorError
from ray.serve.context import _get_global_client
from ray.serve.exceptions import BackPressureError, DeploymentUnavailableError
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from text_generation_launcher.ray_serve._messages import ProxiedRequest, end_to_end
from text_generation_launcher.ray_serve._metrics import join_pages
from text_generation_launcher.ray_serve._prompts import prompt_of, routing_scope
from text_generation_proto.bodies import BodyBudget, read_body, stalled
from text_generation_proto.browser_guard import BrowserGuard
from text_generation_proto.callers import FORWARDED_FOR, caller_of, forwarded_for
from text_generation_proto.dialects import Dialect, ErrorResponse, dialect_of
from text_generation_proto.errors import GenerationFailed, Overloaded, RequestError, Unhealthy
from text_generation_proto.flags import AccessFlags

logger = logging.getLogger("ray.serve")

_TRIES = 3  # so that a request which kills its replica can't go on to kill them all
_PROBE_SECONDS = 5  # that a request other than a POST waits for a replica


class _NoReplica(Unhealthy):
    retry_soon = True


class Ingress:
    def __init__(
        self,
        model: Any,
        bodies: BodyBudget,
        stall_seconds: float,
        queue_seconds: float,
        access: AccessFlags,
        has_key: bool,
    ) -> None:
        host = _get_global_client().http_config.host  # where Ray's proxy listens
        self._guard = BrowserGuard.of(access, has_key, host, host)
        self._share_cache = access.share_cache
        self._has_key = has_key
        self._model = model
        self._answer = model.options(method_name="answer", stream=True)
        self._bodies = bodies
        self._stall_seconds = stall_seconds
        self._queue_seconds = queue_seconds

    async def __call__(self, request: Request) -> Response:
        return _Later(partial(self._serve, request))

    async def _serve(self, request: Request, send: Send) -> None:
        scope = request.scope
        target = quote(scope["path"].removeprefix(scope["root_path"]) or "/")
        dialect = dialect_of(target)
        try:
            self._guard.check(scope, target)
            if (request.method, target) == ("GET", "/metrics"):
                return await (await self._metrics())(scope, request.receive, send)
            if query := scope["query_string"]:
                target += "?" + quote(query, safe="%&=+")
            # A replica guards its own port, under its own name. It needs only the origins that get CORS.
            own = () if self._guard.lists(request.headers.get("origin", "")) else (b"origin",)
            headers = end_to_end(scope["headers"], b"content-length", b"host", FORWARDED_FOR, *own)
            caller = self._caller(scope)
            seconds = self._queue_seconds if request.method == "POST" else _PROBE_SECONDS
            # The body is held until its answer ends, to try it again.
            with self._bodies.counting(scope, partial(self._in_time, request.receive)) as receive:
                if (body := await read_body(receive)) is not None:
                    proxied = ProxiedRequest(
                        request.method,
                        target,
                        headers,
                        body,
                        prompt_of(body),
                        caller,
                        routing_scope(b"" if self._share_cache else caller, body),
                    )
                    await _Relay(self._answer, proxied, seconds, send).run(dialect)
        except RequestError as error:
            await ErrorResponse(error, dialect).send_to(send)

    def _caller(self, scope: Scope) -> bytes:
        """Also where caches are shared, since stored responses never are."""
        peer = scope["client"][0]
        # Ray's proxy takes a local program's X-Forwarded-For for the peer, so that one may be a mere claim.
        claimed = peer.encode() in forwarded_for(scope)
        return caller_of(scope, f"claimed {peer}" if claimed else peer, self._has_key)

    async def _in_time(self, receive: Receive) -> Message:
        try:
            async with asyncio.timeout(self._stall_seconds):
                return await receive()
        except TimeoutError:
            raise stalled(self._stall_seconds) from None

    async def _metrics(self) -> Response:
        try:
            asked = self._model.broadcast("metrics")
            answers = await asked.results_async(timeout_s=_PROBE_SECONDS, return_exceptions=True)
        except (TimeoutError, DeploymentUnavailableError):
            answers = []
        pages = [answer for answer in answers if not isinstance(answer, BaseException)]
        if not pages:
            raise _NoReplica("the replicas did not send their metrics; try again soon")
        if len(pages) < len(answers):
            logger.warning("Only %d of %d replicas sent their metrics", len(pages), len(answers))
        return Response(join_pages(pages), media_type="text/plain; version=0.0.4")


class _Later(Response):
    """Ray lets only a response send."""

    def __init__(self, serve: Callable[[Send], Awaitable[None]]) -> None:
        super().__init__()
        self._serve = serve

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._serve(send)


class _Relay:
    """Has a replica answer, and another if that one dies before the client has heard from it."""

    def __init__(self, answer: Any, request: ProxiedRequest, wait_seconds: float, send: Send) -> None:
        self._answer = answer
        self._request = request
        self._wait_seconds = wait_seconds
        self._send = send
        self._started = False
        self._events = 0  # passed on, where each has a name

    async def run(self, dialect: Dialect) -> None:
        """Raises RequestError, unless the answer has begun."""
        for _ in range(_TRIES):
            try:
                return await self._try()
            except (RayActorError, ConnectionError) as error:
                logger.warning("A replica died under a request (%s)", type(error).__name__)
                if self._started:
                    return await self._break_off(dialect)
            except BackPressureError:
                raise Overloaded("too many requests are waiting for a replica; try again soon") from None
            except (TimeoutError, DeploymentUnavailableError):
                raise _NoReplica("no replica is available; try again soon") from None
        raise _NoReplica(f"{_TRIES} replicas died under this request")

    async def _try(self) -> None:
        chunks = self._answer.remote(self._request)
        try:
            async with asyncio.timeout(self._wait_seconds):
                await anext(chunks)
            async for chunk in chunks:
                if chunk.head:
                    status, headers = chunk.head
                    # Ray's proxy adds the request's id to the answer, so an echo would double it.
                    headers = [each for each in headers if not self._echoes_id(each)]
                    await self._send({"type": "http.response.start", "status": status, "headers": headers})
                    self._started = True
                await self._send(
                    {"type": "http.response.body", "body": chunk.body, "more_body": not chunk.last}
                )
                self._events += chunk.body.count(b"\ndata: ")
                if chunk.last:
                    return
        except (asyncio.CancelledError, TimeoutError):
            chunks.cancel()  # the replica then hangs up on its router
            raise

    async def _break_off(self, dialect: Dialect) -> None:
        error = GenerationFailed("the replica died during this stream; send the request again")
        events = dialect.write_events([dialect.error_event(error, self._events)], last=True)
        await self._send({"type": "http.response.body", "body": events.encode()})

    def _echoes_id(self, header: tuple[bytes, bytes]) -> bool:
        return header[0] == b"x-request-id" and header in self._request.headers
