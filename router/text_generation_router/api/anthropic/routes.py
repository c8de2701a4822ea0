"""The routes under /v1/messages."""

from text_generation_router.api.anthropic.body import CountTokensBody, MessagesBody
from text_generation_router.api.anthropic.reply import MessageWriter
from text_generation_router.api.anthropic.request import to_chat
from text_generation_router.api.translation.request import ChatRequest
from text_generation_router.frontend.context import AppContext
from text_generation_router.frontend.responder import Responder
from text_generation_router.throttling import throttled


async def messages(raw: bytes, responder: Responder) -> None:
    body, context = await responder.context.bodies.parse(MessagesBody, raw), responder.context
    omits_thinking = body.thinking is not None and body.thinking.display == "omitted"
    chat = await _to_chat(body, context)
    await chat.answer(responder, MessageWriter(chat.model_name(context), omits_thinking))


async def count_tokens(raw: bytes, responder: Responder) -> None:
    body, context = await responder.context.bodies.parse(CountTokensBody, raw), responder.context
    chat = await _to_chat(body, context)
    await responder.reply({"input_tokens": await chat.count_tokens(context)})


async def _to_chat(body: CountTokensBody, context: AppContext) -> ChatRequest:
    return await throttled(lambda: to_chat(body, bool(context.chat.format.thinking)))
