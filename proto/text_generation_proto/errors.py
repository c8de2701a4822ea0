"""The errors that both the router and Ray's ingress give, with TGI's status codes and error types."""

from typing import ClassVar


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


class TemplateError(InvalidRequest):
    error_type = "template_error"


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
