"""The routes that show how a prompt is split into tokens."""

from typing import Any

from text_generation_router.api.body import parse_body
from text_generation_router.api.chat import read_chat
from text_generation_router.api.context import Context
from text_generation_router.api.exchange import Exchange
from text_generation_router.api.messages import ChatBody
from text_generation_router.api.native import GenerateBody
from text_generation_router.tokenizer import as_shown


async def tokenize(raw: bytes, exchange: Exchange) -> None:
    await exchange.reply(await _pieces(parse_body(GenerateBody, raw).inputs, exchange.context, True))


async def chat_tokenize(raw: bytes, exchange: Exchange) -> None:
    _, prompt = await read_chat(parse_body(ChatBody, raw), len(raw), exchange.context)
    pieces = await _pieces(prompt.text, exchange.context, False)
    await exchange.reply({"tokenize_response": pieces, "templated_text": as_shown(prompt.text)})


async def _pieces(text: str, context: Context, add_special: bool) -> list[dict[str, Any]]:
    pieces = await context.tokenizer.split(text, context.limits.max_input_tokens, add_special)
    return [piece._asdict() for piece in pieces]
