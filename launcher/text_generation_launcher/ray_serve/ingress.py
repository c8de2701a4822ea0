"""Stands before the replicas, because Ray's proxy neither reads a prompt nor tries a request again."""

import asyncio
import json
import logging
from collections.abc import Iterator
from typing import Any
from urllib.parse import quote

from ray.exceptions import RayActorError
from ray.serve.exceptions import BackPressureError, DeploymentUnavailableError
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from text_generation_launcher.ray_serve.messages import Call, end_to_end
from text_generation_launcher.ray_serve.metrics import join_pages

logger = logging.getLogger("ray.serve")

_TRIES = 3  # so that a request which kills its replica can't go on to kill them all
_PROBE_SECONDS = 5  # that a request other than a POST waits for a replica
_PROMPT_CHARACTERS = 65536  # that routing looks at
_PROMPT_KEYS = ("instances", "inputs", "prompt", "messages", "content", "text")


class Ingress:
    def __init__(self, model: Any, payload_limit: int, queue_seconds: float) -> None:
        self._model = model
        self._answer = model.options(method_name="answer", stream=True)
        self._payload_limit = payload_limit
        self._queue_seconds = queue_seconds

    async def __call__(self, request: Request) -> Response:
        body = bytearray()
        async for data in request.stream():
            body += data
            if len(body) > self._payload_limit:
                del body[self._payload_limit + 1 :]  # enough for the replica to refuse it
                break
        scope = request.scope
        target = quote(scope["path"].removeprefix(scope["root_path"]) or "/")
        if (request.method, target) == ("GET", "/metrics"):
            return await self._metrics()
        if query := scope["query_string"]:
            target += "?" + quote(query, safe="%&=+")
        headers = end_to_end(scope["headers"], b"content-length")
        call = Call(request.method, target, headers, bytes(body), _prompt(body))
        return _Relay(self._answer, call, self._queue_seconds if call.method == "POST" else _PROBE_SECONDS)

    async def _metrics(self) -> Response:
        try:
            asked = self._model.broadcast("metrics")
            answers = await asked.results_async(timeout_s=_PROBE_SECONDS, return_exceptions=True)
        except (TimeoutError, DeploymentUnavailableError):
            answers = []
        pages = [answer for answer in answers if not isinstance(answer, BaseException)]
        if not pages:
            return _refusal(503, "healthcheck", "the replicas did not send their metrics", openai=False)
        if len(pages) < len(answers):
            logger.warning("Only %d of %d replicas sent their metrics", len(pages), len(answers))
        return Response(join_pages(pages), media_type="text/plain; version=0.0.4")


class _Relay(Response):
    """Has a replica answer, and another if that one dies before the client has heard from it."""

    def __init__(self, answer: Any, call: Call, wait_seconds: float) -> None:
        super().__init__()
        self._answer = answer
        self._call = call
        self._wait_seconds = wait_seconds
        self._openai = call.target.startswith("/v1/")
        self._started = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        for _ in range(_TRIES):
            try:
                return await self._try(send)
            except (RayActorError, ConnectionError) as error:
                logger.warning("A replica died under a request (%s)", type(error).__name__)
                if self._started:
                    return await self._end_stream(send)
            except BackPressureError:
                refusal = 429, "overloaded", "too many requests are waiting for a replica"
                break
            except (TimeoutError, DeploymentUnavailableError):
                refusal = 503, "healthcheck", "no replica is available"
                break
        else:
            refusal = 503, "healthcheck", f"{_TRIES} replicas died under this request"
        await _refusal(*refusal, self._openai)(scope, receive, send)

    async def _try(self, send: Send) -> None:
        parts = self._answer.remote(self._call)
        try:
            async with asyncio.timeout(self._wait_seconds):
                await anext(parts)
            async for part in parts:
                if part.head:
                    status, headers = part.head
                    # Ray's proxy adds the request's id to the answer, so an echo would double it.
                    headers = [each for each in headers if not self._echoes_id(each)]
                    await send({"type": "http.response.start", "status": status, "headers": headers})
                    self._started = True
                await send({"type": "http.response.body", "body": part.body, "more_body": not part.last})
                if part.last:
                    return
        except (asyncio.CancelledError, TimeoutError):
            parts.cancel()  # the replica then hangs up on its router
            raise

    def _echoes_id(self, header: tuple[bytes, bytes]) -> bool:
        return header[0] == b"x-request-id" and header in self._call.headers

    async def _end_stream(self, send: Send) -> None:
        error = _error(
            "generation", "the replica died during this stream; send the request again", self._openai
        )
        text = f"data: {json.dumps(error)}\n\n" + ("data: [DONE]\n\n" if self._openai else "")
        await send({"type": "http.response.body", "body": text.encode()})


def _refusal(status: int, kind: str, problem: str, openai: bool) -> Response:
    return JSONResponse(_error(kind, f"{problem}; try again soon", openai), status, {"retry-after": "1"})


def _error(kind: str, message: str, openai: bool) -> dict[str, Any]:
    if not openai:
        return {"error": message, "error_type": kind}
    family = "rate_limit_error" if kind == "overloaded" else "server_error"
    return {"error": {"message": message, "type": family, "param": None, "code": kind}}


def _prompt(body: bytearray) -> str:
    """The start of the text, from any route's body. It is for the replica to refuse a malformed one."""
    text = ""
    try:
        for piece in _pieces(json.loads(body)):
            text += piece[: _PROMPT_CHARACTERS - len(text)]
            if len(text) == _PROMPT_CHARACTERS:
                break
    except (ValueError, RecursionError):
        return ""
    return text


def _pieces(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, int):  # a prompt may be token ids
        yield f"{value} "
    elif isinstance(value, list):
        for each in value:
            yield from _pieces(each)
    elif isinstance(value, dict):
        for key in _PROMPT_KEYS:
            yield from _pieces(value.get(key))
