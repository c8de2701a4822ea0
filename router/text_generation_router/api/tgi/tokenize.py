"""The routes that show how a prompt is split into tokens, and the one that joins them again."""

from functools import partial

from text_generation_proto.json_writer import LazyArray
from text_generation_router.api.openai.chat import read_chat
from text_generation_router.api.openai.messages import ChatBody
from text_generation_router.api.tgi.generate import GenerateBody, read_inputs
from text_generation_router.frontend.context import AppContext
from text_generation_router.frontend.fields import CheckedModel, CountOrZero, Items, check_limit
from text_generation_router.frontend.responder import Responder
from text_generation_router.text.tokenizer import TokenSpan, as_shown
from text_generation_router.throttling import throttled


class DetokenizeBody(CheckedModel):
    tokens: Items[CountOrZero]
    skip_special_tokens: bool | None = None


async def tokenize(raw: bytes, responder: Responder) -> None:
    body = await responder.context.bodies.parse(GenerateBody, raw)
    body.pick_adapter(responder.context)  # all have one tokenizer, but an unknown one is refused
    inputs = body.inputs
    prompt, image_spans = await read_inputs(inputs, responder.context)
    tokens = await _token_spans(prompt.text, responder.context, True)
    end = end_byte = 0
    for span, image in zip(image_spans, prompt.images, strict=True):
        start_byte = end_byte + len(inputs[end : span.start].encode())
        end, end_byte = span.stop, start_byte + len(inputs[span].encode())
        tokens = await throttled(
            partial(_pointing_at, tokens, range(start_byte, end_byte), len(image.text.encode()))
        )
    await responder.reply(_listed(tokens))


async def chat_tokenize(raw: bytes, responder: Responder) -> None:
    body = await responder.context.bodies.parse(ChatBody, raw)
    _, prompt = await read_chat(body, responder.context)
    add_special = responder.context.chat.adds_special(prompt)
    tokens = _listed(await _token_spans(prompt.text, responder.context, add_special))
    await responder.reply({"tokenize_response": tokens, "templated_text": as_shown(prompt.text)})


async def detokenize(raw: bytes, responder: Responder) -> None:
    body, tokenizer = await responder.context.bodies.parse(DetokenizeBody, raw), responder.context.tokenizer
    last = len(tokenizer.token_bytes) - 1
    check_limit("tokens", "an id in ", max(body.tokens, default=0), last, "the last token")
    skipped = tokenizer.special_ids if body.skip_special_tokens else frozenset()
    text = await throttled(lambda: tokenizer.decode(t for t in body.tokens if t not in skipped))
    await responder.reply({"prompt": text})  # vLLM's name for it; TGI has no such route


async def _token_spans(text: str, context: AppContext, add_special: bool) -> list[TokenSpan]:
    return await context.tokenizer.split(text, context.limits.max_input_tokens, add_special)


def _listed(tokens: list[TokenSpan]) -> LazyArray:
    return LazyArray(TokenSpan._asdict, tokens, 8)


def _pointing_at(tokens: list[TokenSpan], markdown: range, size: int) -> list[TokenSpan]:
    """The tokens of an image's text, of `size` bytes, all stand for the Markdown that it replaced."""

    def moved(at: int, inside: int) -> int:
        return at + len(markdown) - size if at >= markdown.start + size else inside

    return [
        token
        if token.stop <= markdown.start
        else token._replace(
            start=moved(token.start, min(token.start, markdown.start)), stop=moved(token.stop, markdown.stop)
        )
        for token in tokens
    ]
