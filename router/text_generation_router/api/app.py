"""The HTTP application, and the routes that describe the server."""

import json
from importlib.metadata import version
from typing import Any

from fastapi import FastAPI, Request, Response

from text_generation_proto.generate_pb2 import WarpersResponse
from text_generation_router.api.context import Context
from text_generation_router.api.exchange import error_response
from text_generation_router.api.native import native_routes
from text_generation_router.errors import RequestError, Unhealthy


def create_app(context: Context) -> FastAPI:
    app = FastAPI(openapi_url=None)
    app.include_router(native_routes(context))
    description = _describe(context)

    @app.get("/health")
    @app.get("/")
    async def health() -> Response:
        if context.engine.closed:
            raise Unhealthy("unhealthy")
        return Response()

    @app.get("/info")
    async def info() -> dict[str, Any]:
        return description

    @app.get("/warpers")
    async def warpers() -> dict[str, Any]:
        return {"warpers": [_describe_warper(warper) for warper in (await context.shards.warpers()).warpers]}

    @app.exception_handler(RequestError)
    async def refuse(_: Request, error: RequestError) -> Response:
        return error_response(error)

    return app


def _describe_warper(warper: WarpersResponse.Warper) -> dict[str, Any]:
    return {
        "name": warper.name,
        "description": warper.description,
        "parameters": json.loads(warper.parameters),
        "every_request": warper.every_request,
        "calls": warper.calls,
        "seconds": warper.seconds,
    }


def _describe(context: Context) -> dict[str, Any]:
    settings, model = context.settings, context.model
    return {
        "model_id": settings.model_id,
        "model_sha": settings.model_sha,
        "model_pipeline_tag": "text-generation",
        "max_concurrent_requests": settings.max_concurrent_requests,
        "max_best_of": settings.max_best_of,
        "max_stop_sequences": settings.max_stop_sequences,
        "max_input_tokens": context.limits.max_input_tokens,
        "max_total_tokens": context.limits.max_total_tokens,
        "validation_workers": settings.validation_workers,
        "max_client_batch_size": 1,
        "router": "text-generation-router",
        "version": version("text-generation-server"),
        "sha": None,
        "docker_label": None,
        # TGI's fields end here.
        "num_shard": settings.shards,
        "backend": model.backend,
        "kernels": model.kernels,
        "model_dtype": model.dtype,
        "model_device_type": model.device,
        "max_batch_prefill_tokens": settings.step_tokens,
        "max_batch_total_tokens": model.blocks * model.block_tokens,
    }
