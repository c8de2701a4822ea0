"""The ways in which a request can fail, with TGI's status codes and error types."""

from typing import ClassVar


class RequestError(Exception):
    status: ClassVar[int]
    error_type: ClassVar[str]


class InvalidRequest(RequestError):
    status, error_type = 422, "validation"


class MalformedBody(InvalidRequest):
    status = 400


class BodyTooLarge(InvalidRequest):
    status = 413


class Overloaded(RequestError):
    status, error_type = 429, "overloaded"


class GenerationFailed(RequestError):
    status, error_type = 424, "generation"


class Unhealthy(RequestError):
    status, error_type = 503, "healthcheck"
