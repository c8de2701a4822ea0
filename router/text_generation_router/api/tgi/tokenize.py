"""The routes that show how a prompt is split into tokens."""

from text_generation_router.api.openai.chat import read_chat
from text_generation_router.api.openai.messages import ChatBody
from text_generation_router.api.tgi.generate import GenerateBody, read_inputs
from text_generation_router.frontend.context import Context
from text_generation_router.frontend.responder import Exchange
from text_generation_router.text.tokenizer import Piece, as_shown


async def tokenize(raw: bytes, exchange: Exchange) -> None:
    inputs = (await exchange.context.bodies.parse(GenerateBody, raw)).inputs
    prompt, spans = await read_inputs(inputs, exchange.context)
    pieces = await _pieces(prompt.text, exchange.context, True)
    end = end_byte = 0
    for span, image in zip(spans, prompt.images, strict=True):
        start_byte = end_byte + len(inputs[end : span.start].encode())
        end, end_byte = span.stop, start_byte + len(inputs[span].encode())
        pieces = _pointing_at(pieces, range(start_byte, end_byte), len(image.text.encode()))
    await exchange.reply([piece._asdict() for piece in pieces])


async def chat_tokenize(raw: bytes, exchange: Exchange) -> None:
    body = await exchange.context.bodies.parse(ChatBody, raw)
    _, prompt = await read_chat(body, len(raw), exchange.context)
    add_special = exchange.context.chat.adds_special(prompt)
    pieces = [piece._asdict() for piece in await _pieces(prompt.text, exchange.context, add_special)]
    await exchange.reply({"tokenize_response": pieces, "templated_text": as_shown(prompt.text)})


async def _pieces(text: str, context: Context, add_special: bool) -> list[Piece]:
    return await context.tokenizer.split(text, context.limits.max_input_tokens, add_special)


def _pointing_at(pieces: list[Piece], markdown: range, size: int) -> list[Piece]:
    """The tokens of an image's text, of `size` bytes, all stand for the Markdown that it replaced."""

    def moved(at: int, inside: int) -> int:
        return at + len(markdown) - size if at >= markdown.start + size else inside

    return [
        piece
        if piece.stop <= markdown.start
        else piece._replace(
            start=moved(piece.start, min(piece.start, markdown.start)), stop=moved(piece.stop, markdown.stop)
        )
        for piece in pieces
    ]
