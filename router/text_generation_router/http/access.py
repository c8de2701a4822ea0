"""Who may call the server: the API key, and the pages that browsers may call it from."""

import hashlib
import hmac
from collections.abc import Set

from starlette.middleware.cors import CORSMiddleware
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from text_generation_proto.browser_guard import HEALTH_PATHS, BrowserGuard
from text_generation_proto.callers import bearer_token
from text_generation_proto.errors import ErrorResponse, Forbidden, is_openai
from text_generation_proto.flags import AccessFlags

OPEN_PATHS = frozenset({*HEALTH_PATHS, "/metrics"})  # to GET and HEAD, since POST / generates
_EXPOSED_HEADERS = (
    "retry-after",
    "www-authenticate",
    "x-compute-characters",
    "x-compute-time",
    "x-compute-type",
    "x-generated-tokens",
    "x-inference-time",
    "x-prompt-tokens",
    "x-queue-time",
    "x-request-id",
    "x-time-per-token",
    "x-total-time",
    "x-validation-time",
)


def with_access_control(
    app: ASGIApp, settings: AccessFlags, guard: BrowserGuard, static_paths: Set[str]
) -> ASGIApp:
    """Beside the probes, `static_paths` may be read without the key."""
    if settings.api_key is not None:
        app = _RequireKey(app, settings.api_key, OPEN_PATHS | static_paths)
    if settings.cors_allow_origin:
        # Before the key, because a preflight carries no key and a page must be able to read its 401.
        app = CORSMiddleware(
            app,
            allow_origins=settings.cors_allow_origin,
            allow_methods=("GET", "POST"),
            allow_headers=("*",),  # echoes what is asked for; clients add headers with each release
            expose_headers=_EXPOSED_HEADERS,
        )
    return _GuardBrowsers(app, guard)


class _GuardBrowsers:
    def __init__(self, app: ASGIApp, guard: BrowserGuard) -> None:
        self._app = app
        self._guard = guard

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            self._guard.check(scope, scope["path"])
        except Forbidden as error:
            await ErrorResponse(error, is_openai(scope["path"])).send_to(send)
        else:
            await self._app(scope, receive, send)


class _RequireKey:
    def __init__(self, app: ASGIApp, key: str, open_paths: Set[str]) -> None:
        self._app = app
        self._open_paths = open_paths
        self._digest = _digest(key.encode())

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_open = scope["method"] in ("GET", "HEAD") and scope["path"] in self._open_paths
        token = bearer_token(scope)
        if is_open or hmac.compare_digest(_digest(token), self._digest):
            await self._app(scope, receive, send)
        else:
            await _refusal(scope["path"], token_sent=bool(token))(scope, receive, send)


def _digest(key: bytes) -> bytes:
    """Digests are all of one length, so the time of a comparison doesn't tell the key's."""
    return hashlib.sha256(key).digest()


def _refusal(path: str, token_sent: bool) -> JSONResponse:
    problem = "the API key is wrong" if token_sent else "this server needs an API key"
    message = f"{problem}; send the header `Authorization: Bearer <key>`"
    body: dict[str, object] = {"error": message, "error_type": "unauthorized"}
    if is_openai(path):
        kind = {"type": "invalid_request_error", "param": None, "code": "invalid_api_key"}
        body = {"error": {"message": message, **kind}}
    return JSONResponse(body, 401, {"www-authenticate": "Bearer"})
