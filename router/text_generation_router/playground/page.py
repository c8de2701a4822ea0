"""Serves the page's files. They hold no data, so they need no API key."""

from importlib.resources import files
from pathlib import PurePath

from fastapi import APIRouter, Request, Response

_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_POLICY = (
    "default-src 'none'",
    *(f"{kind}-src 'self'" for kind in ("script", "style", "img", "connect")),
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    # With no policy to make trusted HTML, the browser refuses to parse any string as markup.
    "require-trusted-types-for 'script'",
    "trusted-types 'none'",
)
_HEADERS = {
    "content-security-policy": "; ".join(_POLICY),
    "cache-control": "no-cache",
    "referrer-policy": "no-referrer",
    "x-content-type-options": "nosniff",
}
_FILES = {
    "/playground" if file.name == "index.html" else f"/playground/{file.name}": (file.read_bytes(), kind)
    for file in (files(__package__) / "static").iterdir()
    if (kind := _TYPES.get(PurePath(file.name).suffix))
}
PATHS = frozenset({*_FILES, "/playground/"})


def routes() -> APIRouter:
    router = APIRouter()

    async def file(request: Request) -> Response:
        content, kind = _FILES[request.scope["path"]]
        return Response(content, headers=_HEADERS, media_type=kind)

    async def without_slash(request: Request) -> Response:
        return Response(status_code=307, headers={"location": "../playground"})  # keeps a proxy's prefix

    for path in PATHS:
        router.add_route(path, file if path in _FILES else without_slash, methods=["GET", "HEAD"])
    return router
