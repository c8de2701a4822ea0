"""How each protocol writes an error and the events of a stream."""

import json
from typing import Any

from text_generation_proto.asgi import Send
from text_generation_proto.errors import InvalidRequest, Overloaded, RequestError
from text_generation_proto.json_writer import JsonWriter

to_json = JsonWriter(separators=(",", ":")).encode  # ASCII, so no client can split a line elsewhere

_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    424: "api_error",
    429: "rate_limit_error",
    503: "overloaded_error",
}


class Dialect:
    """TGI's. The others say how they differ."""

    invalid_status = InvalidRequest.status
    names_events = False  # by their `type`
    stream_end = ""

    def error_body(self, error: RequestError) -> dict[str, Any]:
        return {"error": str(error), "error_type": error.error_type}

    def error_event(self, error: RequestError, number: int) -> dict[str, Any]:
        """The end of a stream that has failed after `number` events."""
        return self.error_body(error)

    def write_events(self, events: list[Any], last: bool) -> str:
        if self.names_events:
            text = "".join([f"event: {event['type']}\ndata: {to_json(event)}\n\n" for event in events])
        else:
            text = "".join([f"data: {to_json(event)}\n\n" for event in events])
        return text + self.stream_end if last else text


class _Openai(Dialect):
    invalid_status, stream_end = 400, "data: [DONE]\n\n"

    def error_body(self, error: RequestError) -> dict[str, Any]:
        kind = "server_error" if error.status in (424, 503) else "invalid_request_error"
        kind = "rate_limit_error" if isinstance(error, Overloaded) else kind
        code = error.code or error.error_type
        return {"error": {"message": str(error), "type": kind, "param": error.field, "code": code}}


class _Responses(_Openai):
    names_events, stream_end = True, ""

    def error_event(self, error: RequestError, number: int) -> dict[str, Any]:
        """OpenAI's types have the fields at the top, but its clients raise only for an `error` inside."""
        body = self.error_body(error)
        return {**body["error"], "type": "error", "sequence_number": number, **body}


class _Anthropic(Dialect):
    invalid_status, names_events = 400, True

    def error_body(self, error: RequestError) -> dict[str, Any]:
        kind = _ANTHROPIC_TYPES.get(error.status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": str(error)}}


TGI, OPENAI, RESPONSES, ANTHROPIC = Dialect(), _Openai(), _Responses(), _Anthropic()
_BY_PREFIX = {"/v1/responses/": RESPONSES, "/v1/messages/": ANTHROPIC, "/v1/": OPENAI}


def dialect_of(path: str) -> Dialect:
    return next((each for prefix, each in _BY_PREFIX.items() if f"{path}/".startswith(prefix)), TGI)


class ErrorResponse:
    """An error as HTTP. Headers may be added until it is sent."""

    def __init__(self, error: RequestError, dialect: Dialect) -> None:
        self.status = dialect.invalid_status if error.status == InvalidRequest.status else error.status
        self.body = json.dumps(dialect.error_body(error), ensure_ascii=False, separators=(",", ":")).encode()
        self.headers = {"content-length": str(len(self.body)), "content-type": "application/json"}
        if error.retry_soon:
            self.headers["retry-after"] = "1"

    @property
    def raw_headers(self) -> list[tuple[bytes, bytes]]:
        return [(name.encode(), value.encode()) for name, value in self.headers.items()]

    async def send_to(self, send: Send) -> None:
        await send({"type": "http.response.start", "status": self.status, "headers": self.raw_headers})
        await send({"type": "http.response.body", "body": self.body})
