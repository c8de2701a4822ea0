"""Who may call the server: the API key, and the pages that browsers may call it from."""

import hashlib
import hmac
from collections.abc import Set

from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from text_generation_proto.browser_guard import HEALTH_PATHS, BrowserGuard
from text_generation_proto.callers import key_of
from text_generation_proto.dialects import ErrorResponse, dialect_of
from text_generation_proto.errors import Forbidden
from text_generation_proto.flags import AccessFlags
from text_generation_router.errors import Unauthorized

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
            allow_methods=("GET", "POST", "DELETE"),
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
            await ErrorResponse(error, dialect_of(scope["path"])).send_to(send)
        else:
            await self._app(scope, receive, send)


class _RequireKey:
    def __init__(self, app: ASGIApp, key: str, open_paths: Set[str]) -> None:
        self._app = app
        self._open_paths = open_paths
        self._digest = _digest(key.encode())

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_open = scope["method"] in ("GET", "HEAD") and scope["path"] in self._open_paths
        token = key_of(scope)
        if is_open or hmac.compare_digest(_digest(token), self._digest):
            await self._app(scope, receive, send)
        else:
            await _refusal(scope["path"], token_sent=bool(token)).send_to(send)


def _digest(key: bytes) -> bytes:
    """Digests are all of one length, so the time of a comparison doesn't tell the key's."""
    return hashlib.sha256(key).digest()


def _refusal(path: str, token_sent: bool) -> ErrorResponse:
    problem = "the API key is wrong" if token_sent else "this server needs an API key"
    error = Unauthorized(f"{problem}; send the header `Authorization: Bearer <key>`, or else `x-api-key`")
    response = ErrorResponse(error, dialect_of(path))
    response.headers["www-authenticate"] = "Bearer"
    return response
