"""The routes through which SageMaker and Vertex AI call a model."""

from typing import Annotated, Any

from pydantic import Field

from text_generation_router.api.openai.chat import chat_completions, read_chat
from text_generation_router.api.openai.completions import completions
from text_generation_router.api.openai.messages import ChatBody
from text_generation_router.api.tgi.generate import (
    GenerateBody,
    generate_or_stream,
    generated_text,
    native_requests,
)
from text_generation_router.errors import InvalidRequest
from text_generation_router.frontend.fields import Items, Strict
from text_generation_router.frontend.requests import to_requests
from text_generation_router.frontend.responder import Exchange
from text_generation_router.generation.request import GenerateRequest
from text_generation_router.generation.state import likeliest


class _Invocation(Strict):
    inputs: Any = None
    messages: Any = None
    prompt: Any = None


class VertexBody(Strict):
    instances: Annotated[Items[GenerateBody | ChatBody], Field(min_length=1)]


async def invocations(raw: bytes, exchange: Exchange) -> None:
    body = await exchange.context.bodies.parse(_Invocation, raw)
    if body.inputs is not None:
        return await generate_or_stream(raw, exchange)
    if body.messages is None and body.prompt is None:
        raise InvalidRequest("the body needs `inputs`, `messages` or `prompt`")
    exchange.openai = True
    await (completions if body.messages is None else chat_completions)(raw, exchange)


async def vertex(raw: bytes, exchange: Exchange) -> None:
    context = exchange.context
    instances = (await context.bodies.parse(VertexBody, raw)).instances
    limit = min(context.settings.max_client_batch_size, context.settings.max_concurrent_requests)
    if len(instances) > limit:
        raise InvalidRequest(
            f"there are {len(instances)} `instances`, and the limit is {limit} (--max-client-batch-size)"
        )
    batches: list[list[GenerateRequest]] = []
    for body in instances:
        if isinstance(body, GenerateBody):
            batches.append(await native_requests(body, context, stream=False))
        else:
            asked, prompt = await read_chat(body, len(raw), context)
            batches.append(await to_requests(asked, [prompt], context))
        if sum(map(len, batches)) > (most := context.settings.max_concurrent_requests):
            raise InvalidRequest(
                f"the `instances` ask for more than {most} answers (--max-concurrent-requests)"
            )
    characters = sum(len(body.inputs) for body in instances if isinstance(body, GenerateBody))
    async with exchange.generate([request for batch in batches for request in batch], characters) as group:
        await group.finished()
    generations = iter(group.generations)
    best = [likeliest([next(generations) for _ in batch])[0] for batch in batches]
    await exchange.reply({"predictions": list(map(generated_text, best))})
