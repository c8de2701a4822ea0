"""The ways in which a request can fail, with TGI's status codes and error types."""

from typing import ClassVar


class RequestError(Exception):
    status: ClassVar[int]
    error_type: ClassVar[str]

    def __init__(self, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.field = field


class InvalidRequest(RequestError):
    status, error_type = 422, "validation"


class MalformedBody(InvalidRequest):
    status = 400


class BodyTooLarge(InvalidRequest):
    status = 413


class TimedOut(InvalidRequest):
    status, error_type = 408, "timeout"


class HeadersTooLarge(InvalidRequest):
    status = 431


class TemplateError(InvalidRequest):
    error_type = "template_error"


class ToolError(InvalidRequest):
    error_type = "tool_error"


class NotFound(RequestError):
    status, error_type = 404, "not_found"


class WrongMethod(RequestError):
    status, error_type = 405, "method_not_allowed"


class Overloaded(RequestError):
    status, error_type = 429, "overloaded"


class GenerationFailed(RequestError):
    status, error_type = 424, "generation"


class Draining(RequestError):
    status, error_type = 503, "draining"


class Unhealthy(RequestError):
    status, error_type = 503, "healthcheck"
