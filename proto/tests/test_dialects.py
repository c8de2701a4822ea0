"""An error as HTTP, as an ASGI client sees it."""

import asyncio

import httpx
import pytest

from text_generation_proto.dialects import OPENAI, ErrorResponse, dialect_of
from text_generation_proto.errors import InvalidRequest, Overloaded


def received(error, dialect):
    async def app(scope, receive, send):
        await ErrorResponse(error, dialect).send_to(send)

    request = httpx.Request("GET", "http://server/")

    async def ask():
        response = await httpx.ASGITransport(app).handle_async_request(request)
        await response.aread()
        return response

    return asyncio.run(ask())


@pytest.mark.parametrize(
    ("path", "status", "body"),
    [
        ("/v10", 422, {"error": "é", "error_type": "validation"}),
        (
            "/v1/messages_log",
            400,
            {"error": {"message": "é", "type": "invalid_request_error", "param": "n", "code": "validation"}},
        ),
        ("/v1/messages", 400, {"type": "error", "error": {"type": "invalid_request_error", "message": "é"}}),
    ],
)
def test_an_error_has_the_shape_of_its_route(path, status, body):
    response = received(InvalidRequest("é", "n"), dialect_of(path))
    assert (response.status_code, response.json()) == (status, body)
    assert response.headers == {
        "content-type": "application/json",
        "content-length": str(len(response.content)),
    }


def test_a_busy_server_says_when_to_try_again():
    response = received(Overloaded("full"), OPENAI)
    assert (response.status_code, response.headers["retry-after"]) == (429, "1")
