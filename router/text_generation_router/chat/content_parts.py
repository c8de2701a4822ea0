"""Hands messages with images to a chat template.

Until then a message's content is one string, with a mark where each image stands.
"""

import secrets
from typing import Any

from text_generation_router.chat.history import Message
from text_generation_router.errors import TemplateError
from text_generation_router.text.tokenizer import Tokenizer

IMAGE_MARK = f"[{secrets.token_hex(12)}]"  # no client can guess it


def as_parts(message: Message, tokenizer: Tokenizer) -> Message:
    """With a list for its content, as the templates of vision-language models expect."""
    texts = (message["content"] or "").split(IMAGE_MARK)
    # Some templates move the images to the front, and join the texts that were round them.
    if len(texts) > 1 and tokenizer.as_text(joined := "".join(texts)) != joined:
        raise TemplateError("the texts round an image join into a special token; put a space between them")
    parts: list[dict[str, Any]] = []
    for number, text in enumerate(texts):
        if number:
            parts.append({"type": "image"})
        if text or len(texts) == 1:
            parts.append({"type": "text", "text": text})
    return message | {"content": parts}


def with_tokens(message: Message, image_token: str) -> Message:
    """For a template that takes only strings."""
    return message | {"content": message["content"] and message["content"].replace(IMAGE_MARK, image_token)}
