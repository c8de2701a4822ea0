"""The ways in which a request can fail. Those that Ray's ingress gives too are defined in `proto`."""

from text_generation_proto.errors import (
    BodyTooLarge,
    GenerationFailed,
    InvalidRequest,
    Overloaded,
    RequestError,
    TemplateError,
    TimedOut,
    Unhealthy,
)

__all__ = [
    "BodyTooLarge",
    "ContextOverflow",
    "Draining",
    "GenerationFailed",
    "HeadersTooLarge",
    "InvalidRequest",
    "MalformedBody",
    "ModelNotFound",
    "NotFound",
    "Overloaded",
    "RequestError",
    "TemplateError",
    "TimedOut",
    "ToolError",
    "Unauthorized",
    "Unavailable",
    "Unhealthy",
    "WrongMethod",
]


class MalformedBody(InvalidRequest):
    status = 400


class HeadersTooLarge(InvalidRequest):
    status = 431


class ContextOverflow(InvalidRequest):
    """Agents shorten their history on this error. Some know it by its code, and some by these very words."""

    code = "context_length_exceeded"

    def __init__(self, reason: str, context_length: int, field: str | None = None) -> None:
        limit = f"This model's maximum context length is {context_length} tokens ({self.code})"
        super().__init__(f"the prompt is too long: {reason}. {limit}", field)


class ToolError(InvalidRequest):
    error_type = "tool_error"


class Unauthorized(RequestError):
    status, error_type, code = 401, "unauthorized", "invalid_api_key"


class NotFound(RequestError):
    status, error_type = 404, "not_found"


class ModelNotFound(NotFound):
    code = "model_not_found"


class WrongMethod(RequestError):
    status, error_type = 405, "method_not_allowed"


class Draining(RequestError):
    status, error_type = 503, "draining"


class Unavailable(RequestError):
    """The server's own fault, which the same request may not meet again."""

    status, error_type, retry_soon = 503, "unavailable", True
