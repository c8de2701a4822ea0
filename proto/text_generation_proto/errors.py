"""The errors that both the router and Ray's ingress give, with TGI's status codes and error types."""

import json
from typing import Any, ClassVar

from text_generation_proto.asgi import Send


class RequestError(Exception):
    status: ClassVar[int]
    error_type: ClassVar[str]
    code: ClassVar[str | None] = None  # OpenAI's, where its clients act on one
    retry_soon: ClassVar[bool] = False

    def __init__(self, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.field = field


class InvalidRequest(RequestError):
    status, error_type = 422, "validation"


class BodyTooLarge(InvalidRequest):
    status = 413


class TimedOut(InvalidRequest):
    status, error_type = 408, "timeout"


class Forbidden(RequestError):
    status, error_type = 403, "forbidden"


class Overloaded(RequestError):
    status, error_type, retry_soon = 429, "overloaded", True


class GenerationFailed(RequestError):
    status, error_type = 424, "generation"


class Unhealthy(RequestError):
    status, error_type = 503, "healthcheck"


def is_openai(path: str) -> bool:
    """Whether errors at this path have OpenAI's shape."""
    return path == "/v1" or path.startswith("/v1/")


class ErrorResponse:
    """An error as HTTP. Headers may be added until it is sent."""

    def __init__(self, error: RequestError, openai: bool) -> None:
        self.status = 400 if openai and error.status == InvalidRequest.status else error.status
        self.body = json.dumps(error_body(error, openai), ensure_ascii=False, separators=(",", ":")).encode()
        self.headers = {"content-length": str(len(self.body)), "content-type": "application/json"}
        if error.retry_soon:
            self.headers["retry-after"] = "1"

    @property
    def raw_headers(self) -> list[tuple[bytes, bytes]]:
        return [(name.encode(), value.encode()) for name, value in self.headers.items()]

    async def send_to(self, send: Send) -> None:
        await send({"type": "http.response.start", "status": self.status, "headers": self.raw_headers})
        await send({"type": "http.response.body", "body": self.body})


def error_body(error: RequestError, openai: bool) -> dict[str, Any]:
    if not openai:
        return {"error": str(error), "error_type": error.error_type}
    kind = "server_error" if error.status in (424, 503) else "invalid_request_error"
    kind = "rate_limit_error" if isinstance(error, Overloaded) else kind
    code = error.code or error.error_type
    return {"error": {"message": str(error), "type": kind, "param": error.field, "code": code}}
