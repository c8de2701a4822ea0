"""The OpenAPI description, and the page that shows it. The page loads nothing from elsewhere."""

from functools import cache
from importlib.metadata import version
from importlib.resources import files
from typing import Any, NamedTuple

from fastapi import APIRouter, Response
from fastapi.openapi.docs import get_swagger_ui_html
from fastapi.responses import FileResponse
from pydantic import TypeAdapter

from text_generation_proto.browser_guard import HEALTH_PATHS
from text_generation_proto.dialects import TGI, dialect_of
from text_generation_router.api.openai.completions import CompletionBody
from text_generation_router.api.openai.messages import ChatBody
from text_generation_router.api.openapi import responses
from text_generation_router.api.tgi.generate import GenerateBody
from text_generation_router.api.tgi.tokenize import DetokenizeBody
from text_generation_router.api.tgi.vertex import VertexBody
from text_generation_router.errors import NotFound

METRICS_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_ASSETS = ("swagger-ui-bundle.js", "swagger-ui.css", "favicon-32x32.png")
_REFUSALS = {
    400: "The body is not JSON; under /v1, any fault in the request",
    413: "The body exceeds --payload-limit or --max-body-values",
    422: "A field, a length, the grammar, a tool or a warper",
    424: "The request failed while it ran, or the server is stopping",
    429: "The server is overloaded",
    503: "The server is draining",
}


class _Operation(NamedTuple):
    path: str
    summary: str
    body: Any = None  # None for a GET
    answer: Any = None
    event: Any = None  # of a stream
    example: Any = None


_TEXT = {"inputs": "Ada Lovelace was born in", "parameters": {"max_new_tokens": 8}}
_CHAT = {"messages": [{"role": "user", "content": "Who was Ada Lovelace?"}], "max_tokens": 8}
_OPERATIONS = (
    _Operation(
        "/v1/chat/completions",
        "Answer a conversation",
        ChatBody,
        responses.ChatAnswer,
        responses.ChatChunk,
        _CHAT,
    ),
    _Operation(
        "/v1/completions",
        "Continue one or more prompts",
        CompletionBody,
        responses.Completion,
        responses.Completion,
        {"prompt": "Ada Lovelace was born in", "max_tokens": 8},
    ),
    _Operation(
        "/generate",
        "Continue a prompt",
        GenerateBody,
        responses.GenerateAnswer,
        responses.GenerateEvent,
        _TEXT,
    ),
    _Operation(
        "/generate_stream",
        "Continue a prompt, token by token",
        GenerateBody,
        None,
        responses.GenerateEvent,
        _TEXT,
    ),
    _Operation(
        "/",
        "Continue a prompt, streamed or not",
        GenerateBody,
        list[responses.GenerateAnswer],
        responses.GenerateEvent,
        _TEXT,
    ),
    _Operation("/tokenize", "Split a prompt into tokens", GenerateBody, list[responses.Piece], example=_TEXT),
    _Operation(
        "/chat_tokenize",
        "Show a conversation's prompt and tokens",
        ChatBody,
        responses.ChatPieces,
        example=_CHAT,
    ),
    _Operation(
        "/detokenize",
        "Join tokens into text",
        DetokenizeBody,
        responses.Detokenized,
        example={"tokens": [81, 82]},
    ),
    _Operation(
        "/invocations",
        "For SageMaker: `/`, a chat or a completion, by the body's fields",
        GenerateBody | ChatBody | CompletionBody,
        list[responses.GenerateAnswer] | responses.ChatAnswer | responses.Completion,
        responses.GenerateEvent | responses.ChatChunk | responses.Completion,
        _TEXT,
    ),
    _Operation("/vertex", "For Vertex AI", VertexBody, responses.Predictions, example={"instances": [_TEXT]}),
    _Operation("/v1/models", "List the model's names", answer=responses.Models),
    _Operation("/v1/models/{name}", "Describe the model, under any name", answer=responses.Model),
    _Operation("/info", "Describe the model and the limits", answer=responses.Info),
    _Operation("/warpers", "List the warpers that requests may name", answer=responses.Warpers),
    _Operation("/metrics", "Prometheus metrics"),
    *(_Operation(path, "Whether the server can generate") for path in HEALTH_PATHS),
)


def docs_routes() -> APIRouter:
    routes = APIRouter()

    @routes.get("/api-doc/openapi.json")  # TGI's place for it
    @routes.get("/openapi.json")
    async def description() -> dict[str, Any]:
        return _describe()

    @routes.get("/docs")
    async def page() -> Response:
        script, style, icon = (f"docs/{name}" for name in _ASSETS)  # relative, so a proxy may add a prefix
        return get_swagger_ui_html(
            openapi_url="api-doc/openapi.json",
            title="Text Generation Server",
            swagger_js_url=script,
            swagger_css_url=style,
            swagger_favicon_url=icon,
            swagger_ui_parameters={"validatorUrl": None},
        )

    @routes.get("/docs/{name}")
    async def asset(name: str) -> Response:
        if name not in _ASSETS:
            raise NotFound("no such file; see /docs")
        return FileResponse(str(files("fastapi_swagger") / "resources" / name))

    return routes


def _event(data: dict[str, Any], ends_in_done: bool) -> dict[str, Any]:
    forms = [{"type": "string", "contentMediaType": "application/json", "contentSchema": data}]
    forms += [{"const": "[DONE]"}] if ends_in_done else []
    return {"type": "object", "properties": {"data": {"anyOf": forms}}, "required": ["data"]}


@cache
def _describe() -> dict[str, Any]:
    either_error = responses.Error | responses.OpenaiError
    types: set[Any] = {responses.Error, responses.OpenaiError, either_error}
    types |= {kind for each in _OPERATIONS for kind in (each.body, each.answer, each.event) if kind}
    schemas, shared = TypeAdapter.json_schemas(
        [(kind, "validation", TypeAdapter(kind)) for kind in sorted(types, key=str)],
        ref_template="#/components/schemas/{model}",
    )

    def as_json(kind: Any) -> dict[str, Any]:
        return {"application/json": {"schema": schemas[kind, "validation"]}}

    paths: dict[str, dict[str, Any]] = {}
    for each in _OPERATIONS:
        error: Any = responses.Error if dialect_of(each.path) is TGI else responses.OpenaiError
        error = either_error if each.path == "/invocations" else error
        success: dict[str, Any] = {
            "description": "Success",
            "content": as_json(each.answer) if each.answer else {},
        }
        if each.path == "/metrics":
            success["content"] = {METRICS_TYPE: {"schema": {"type": "string"}}}
        if each.event:
            success["description"] = "Success. The schema of a stream is that of each event."
            data = {"anyOf": [schemas[kind, "validation"] for kind in (each.event, error)]}
            success["content"]["text/event-stream"] = {"schema": _event(data, error is not responses.Error)}
        refusals = {401: "With --api-key, the key is missing or wrong"}
        operation: dict[str, Any] = {"summary": each.summary}
        if each.body:
            refusals |= {
                code: why
                for code, why in _REFUSALS.items()
                if code != 422 or error is not responses.OpenaiError
            }
            content = {
                "application/json": {"schema": schemas[each.body, "validation"], "example": each.example}
            }
            operation["requestBody"] = {"required": True, "content": content}
        elif each.path == "/metrics":
            refusals, operation["security"] = {}, []
        elif not each.answer:
            refusals, operation["security"] = {503: "The shards are lost, or the server is draining"}, []
        if "{name}" in each.path:
            operation["parameters"] = [
                {"name": "name", "in": "path", "required": True, "schema": {"type": "string"}}
            ]
        refusals[403] = "The Origin or the Host is not allowed (--cors-allow-origin, --allow-host)"
        failures = {
            str(code): {"description": refusals[code], "content": as_json(error)} for code in sorted(refusals)
        }
        operation["responses"] = {"200": success, **failures}
        paths.setdefault(each.path, {})["post" if each.body else "get"] = operation
    return {
        "openapi": "3.1.0",
        "info": {"title": "Text Generation Server", "version": version("text-generation-server")},
        "paths": paths,
        "security": [{}, {"key": []}],
        "components": {
            "schemas": shared["$defs"],
            "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}},
        },
    }
