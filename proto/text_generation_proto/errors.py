"""The errors that both the router and Ray's ingress give, with TGI's status codes and error types."""

from typing import Any, ClassVar

from starlette.responses import JSONResponse, Response


class RequestError(Exception):
    status: ClassVar[int]
    error_type: ClassVar[str]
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


class Overloaded(RequestError):
    status, error_type, retry_soon = 429, "overloaded", True


class GenerationFailed(RequestError):
    status, error_type = 424, "generation"


class Unhealthy(RequestError):
    status, error_type = 503, "healthcheck"


def is_openai(path: str) -> bool:
    """Whether errors at this path have OpenAI's shape."""
    return path == "/v1" or path.startswith("/v1/")


def error_response(error: RequestError, openai: bool) -> Response:
    status = 400 if openai and error.status == InvalidRequest.status else error.status
    return JSONResponse(error_body(error, openai), status, {"retry-after": "1"} if error.retry_soon else None)


def error_body(error: RequestError, openai: bool) -> dict[str, Any]:
    if not openai:
        return {"error": str(error), "error_type": error.error_type}
    kind = "server_error" if error.status in (424, 503) else "invalid_request_error"
    kind = "rate_limit_error" if isinstance(error, Overloaded) else kind
    return {"error": {"message": str(error), "type": kind, "param": error.field, "code": error.error_type}}
