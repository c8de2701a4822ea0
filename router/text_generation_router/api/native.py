"""TGI's generate routes."""

import time
from typing import Any

from fastapi import APIRouter, Response

from text_generation_router.api.context import Context
from text_generation_router.api.exchange import Exchange
from text_generation_router.api.parameters import GenerateBody, parse_body, to_request
from text_generation_router.generation import Generation, Token


def native_routes(context: Context) -> APIRouter:
    routes = APIRouter()

    def respond(stream: bool | None) -> Response:
        """`stream` is None on `/`, where the body decides."""

        async def handle(raw: bytes, exchange: Exchange) -> None:
            with context.engine.admit():
                await _generate(context, parse_body(raw), exchange, stream)

        return Exchange(handle, context.settings.payload_limit)

    @routes.post("/generate")
    async def generate() -> Response:
        return respond(stream=False)

    @routes.post("/generate_stream")
    async def generate_stream() -> Response:
        return respond(stream=True)

    @routes.post("/")
    async def generate_or_stream() -> Response:
        return respond(stream=None)

    return routes


async def _generate(context: Context, body: GenerateBody, exchange: Exchange, stream: bool | None) -> None:
    received_at = time.perf_counter()
    on_root = stream is None
    full_text = on_root if body.parameters.return_full_text is None else body.parameters.return_full_text
    prefix = body.inputs if full_text else ""
    details = bool(body.parameters.details)
    headers = {
        "x-compute-type": f"{context.settings.shards}-{context.model.device}",
        "x-compute-characters": str(len(body.inputs)),
    }
    async with context.engine.generate(await to_request(body, context)) as generation:
        if body.stream if on_root else stream:
            await exchange.open_events(headers)
            await _stream(generation, exchange, prefix, details)
        else:
            await generation.finished()
            answer: dict[str, Any] = {"generated_text": prefix + generation.text}
            if details:
                tokens = [_token(token) for token in generation.tokens]
                answer["details"] = {**_summary(generation), "prefill": [], "tokens": tokens}
            await exchange.reply([answer] if on_root else answer, headers | _timing(generation, received_at))


async def _stream(generation: Generation, exchange: Exchange, prefix: str, details: bool) -> None:
    async for fresh in generation.updates():
        events: list[dict[str, Any]] = [
            {
                "index": index + 1,
                "token": _token(generation.tokens[index]),
                "generated_text": None,
                "details": None,
            }
            for index in fresh
        ]
        last = generation.finish_reason is not None
        if last:
            events[-1]["generated_text"] = prefix + generation.text
            if details:
                events[-1]["details"] = {
                    **_summary(generation),
                    "input_length": len(generation.request.prompt),
                }
        await exchange.send_events(events, last)


def _token(token: Token) -> dict[str, Any]:
    return {"id": token.id, "text": token.text, "logprob": token.logprob, "special": token.special}


def _summary(generation: Generation) -> dict[str, Any]:
    sampling = generation.request.sampling
    return {
        "finish_reason": generation.finish_reason,
        "generated_tokens": len(generation.tokens),
        "seed": sampling.seed if sampling.sample else None,
    }


def _timing(generation: Generation, received_at: float) -> dict[str, str]:
    now = time.perf_counter()
    started_at = generation.started_at or now
    seconds = {
        "x-total-time": now - received_at,
        "x-validation-time": generation.queued_at - received_at,
        "x-queue-time": started_at - generation.queued_at,
        "x-inference-time": now - started_at,
        "x-time-per-token": (now - started_at) / len(generation.tokens),
    }
    return {
        **{name: str(int(value * 1000)) for name, value in seconds.items()},
        "x-compute-time": f"{now - received_at:.6f}",
        "x-prompt-tokens": str(len(generation.request.prompt)),
        "x-generated-tokens": str(len(generation.tokens)),
    }
