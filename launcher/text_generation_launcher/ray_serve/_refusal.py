"""The errors that the ingress gives itself, in the shapes of the router's."""

import json
from typing import Any

from starlette.responses import JSONResponse, Response

_KINDS = {408: "timeout", 413: "validation", 424: "generation", 429: "overloaded", 503: "healthcheck"}
_OPENAI_KINDS = {408: "invalid_request_error", 413: "invalid_request_error", 429: "rate_limit_error"}


class Refusal(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self._status = status

    def response(self, openai: bool) -> Response:
        headers = {"retry-after": "1"} if self._status in (429, 503) else None
        return JSONResponse(self._body(openai), self._status, headers)

    def last_events(self, openai: bool) -> bytes:
        return (
            f"data: {json.dumps(self._body(openai))}\n\n" + ("data: [DONE]\n\n" if openai else "")
        ).encode()

    def _body(self, openai: bool) -> dict[str, Any]:
        kind = _KINDS[self._status]
        if not openai:
            return {"error": str(self), "error_type": kind}
        family = _OPENAI_KINDS.get(self._status, "server_error")
        return {"error": {"message": str(self), "type": family, "param": None, "code": kind}}
