"""TGI's generate routes."""

import math
import time
from contextlib import AsyncExitStack
from statistics import fmean
from typing import Any

from fastapi import APIRouter, Response

from text_generation_router.api.context import Context
from text_generation_router.api.exchange import Exchange
from text_generation_router.api.parameters import GenerateBody, parse_body, to_requests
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
    stream = bool(body.stream if on_root else stream)
    details = bool(body.parameters.details or body.parameters.decoder_input_details)
    headers = {
        "x-compute-type": f"{context.settings.shards}-{context.model.device}",
        "x-compute-characters": str(len(body.inputs)),
    }
    requests = await to_requests(body, context, stream)
    async with AsyncExitStack() as stack:
        stack.enter_context(context.engine.admit(len(requests) - 1))
        candidates = [await stack.enter_async_context(context.engine.generate(each)) for each in requests]
        if stream:
            await exchange.open_events(headers)
            await _stream(candidates[0], exchange, prefix, details)
            return
        for candidate in candidates:
            await candidate.finished()

    best, *others = sorted(candidates, key=lambda each: -fmean(token.logprob for token in each.tokens))
    answer: dict[str, Any] = {"generated_text": prefix + best.text}
    if details:
        answer["details"] = _details(best)
        if others:
            answer["details"]["best_of_sequences"] = [
                {"generated_text": prefix + other.text, **_details(other)} for other in others
            ]
    await exchange.reply([answer] if on_root else answer, headers | _timing(best, received_at))


async def _stream(generation: Generation, exchange: Exchange, prefix: str, details: bool) -> None:
    async for fresh in generation.updates():
        events = [_event(index + 1, generation.tokens[index]) for index in fresh]
        last = generation.finish_reason is not None
        if last:
            events[-1]["generated_text"] = prefix + generation.text
            if details:
                events[-1]["details"] = {
                    **_summary(generation),
                    "input_length": len(generation.request.prompt),
                }
        await exchange.send_events(events, last)


def _event(index: int, token: Token) -> dict[str, Any]:
    event: dict[str, Any] = {"index": index, "token": _token(token), "generated_text": None, "details": None}
    if token.top:
        event["top_tokens"] = [_token(other) for other in token.top]
    return event


def _token(token: Token) -> dict[str, Any]:
    return {"id": token.id, "text": token.text, "logprob": _finite(token.logprob), "special": token.special}


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None


def _details(generation: Generation) -> dict[str, Any]:
    details = _summary(generation)
    details["prefill"] = [
        {"id": token.id, "text": token.text, "logprob": _finite(token.logprob)}
        for token in generation.prompt_tokens
    ]
    details["tokens"] = [_token(token) for token in generation.tokens]
    if generation.request.sampling.top_n_tokens:
        details["top_tokens"] = [[_token(other) for other in token.top] for token in generation.tokens]
    return details


def _summary(generation: Generation) -> dict[str, Any]:
    sampling = generation.request.sampling
    summary = {
        "finish_reason": generation.finish_reason,
        "generated_tokens": len(generation.tokens),
        "seed": sampling.seed if sampling.sample else None,
    }
    return summary | {"complete": generation.complete} if generation.request.grammar else summary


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
