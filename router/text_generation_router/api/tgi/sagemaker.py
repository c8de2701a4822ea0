"""The route through which SageMaker calls a model."""

from typing import Any

from text_generation_proto.dialects import OPENAI
from text_generation_router.api.openai.chat import chat_completions
from text_generation_router.api.openai.completions import completions
from text_generation_router.api.tgi.generate import (
    generate_or_stream,
)
from text_generation_router.errors import InvalidRequest
from text_generation_router.frontend.fields import StrictModel
from text_generation_router.frontend.responder import Responder


class _Invocation(StrictModel):
    inputs: Any = None
    messages: Any = None
    prompt: Any = None


async def invocations(raw: bytes, responder: Responder) -> None:
    body = await responder.context.bodies.parse(_Invocation, raw)
    if body.inputs is not None:
        return await generate_or_stream(raw, responder)
    if body.messages is None and body.prompt is None:
        raise InvalidRequest("the body needs `inputs`, `messages` or `prompt`")
    responder.dialect = OPENAI
    await (completions if body.messages is None else chat_completions)(raw, responder)
