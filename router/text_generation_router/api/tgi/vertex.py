"""The route through which Vertex AI calls a model."""

from typing import Annotated, Any

from pydantic import Field

from text_generation_router.api.openai.chat import read_chat
from text_generation_router.api.openai.messages import ChatBody
from text_generation_router.api.tgi.generate import (
    GenerateBody,
    generate_requests,
    generated_text,
)
from text_generation_router.errors import InvalidRequest
from text_generation_router.frontend.fields import CheckedModel, Items, StrictModel
from text_generation_router.frontend.requests import to_requests
from text_generation_router.frontend.responder import Responder
from text_generation_router.frontend.unsupported import Unsupported
from text_generation_router.generation.request import GenerateRequest
from text_generation_router.generation.state import Generation, likeliest


class VertexBody(CheckedModel):
    refused = dict.fromkeys(
        GenerateBody.refused.keys() - {"stream"}, Unsupported("put it into each of the `instances`")
    )

    instances: Annotated[Items[GenerateBody | ChatBody], Field(min_length=1)]


class _Unchecked(StrictModel):
    instances: list[Any]


async def vertex(raw: bytes, responder: Responder) -> None:
    context = responder.context
    count = len((await context.bodies.parse(_Unchecked, raw)).instances)  # checking very many takes seconds
    limit = min(context.settings.max_client_batch_size, context.settings.max_concurrent_requests)
    if count > limit:
        raise InvalidRequest(
            f"there are {count} `instances`, and the limit is {limit} (--max-client-batch-size)"
        )
    instances = (await context.bodies.parse(VertexBody, raw)).instances
    batches: list[list[GenerateRequest]] = []
    for body in instances:
        if body.streams if isinstance(body, GenerateBody) else body.stream:
            raise InvalidRequest("`stream` is not supported here; use /generate_stream", "stream")
        if isinstance(body, GenerateBody):
            batches.append(await generate_requests(body, context, stream=False))
        else:
            params, prompt = await read_chat(body, len(raw), context)
            batches.append(await to_requests(params, [prompt], context))
        if sum(map(len, batches)) > (most := context.settings.max_concurrent_requests):
            raise InvalidRequest(
                f"the `instances` ask for more than {most} answers (--max-concurrent-requests)"
            )
    characters = sum(len(body.inputs) for body in instances if isinstance(body, GenerateBody))
    async with responder.generate([request for batch in batches for request in batch], characters) as group:
        await group.finished()
    generations = iter(group.generations)
    best = [likeliest([next(generations) for _ in batch])[0] for batch in batches]
    await responder.reply({"predictions": list(map(generated_text, best))} | _warnings(best))


def _warnings(generations: list[Generation]) -> dict[str, Any]:
    """Predictions are bare strings, so `metadata` says which of them these are about."""
    incomplete = [index for index, each in enumerate(generations) if each.incomplete]
    steered = [index for index, each in enumerate(generations) if each.steered]
    fields: dict[str, Any] = {}
    if incomplete:
        fields["complete"] = False
    if steered:
        fields["steered"] = True
    return fields | {"metadata": {"incomplete": incomplete, "steered": steered}} if fields else {}
