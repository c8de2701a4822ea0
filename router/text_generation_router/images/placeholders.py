"""Puts images into the text of a prompt, and finds them again among its tokens."""

from collections.abc import Sequence
from itertools import chain

from text_generation_proto.generate_pb2 import Vision
from text_generation_router.errors import InvalidRequest
from text_generation_router.images.image import Image, ImagePlaceholder


def interleave(texts: Sequence[str], images: Sequence[Image]) -> str:
    """There is one more text than there are images."""
    between = zip((image.text for image in images), texts[1:], strict=True)
    return "".join([texts[0], *chain.from_iterable(between)])


def text_after(text: str, images: Sequence[Image]) -> str:
    """What follows the last of `images`, which are the first ones in `text`."""
    end = 0
    for image in images:
        end = text.index(image.text, end) + len(image.text)
    return text[end:]


def count_cut(ids: list[int], images: Sequence[Image], vision: Vision) -> int:
    """If a truncated prompt starts inside an image, the number of images up to and with it. Otherwise 0."""
    left = ids.count(vision.token_id)
    for number in range(len(images), 0, -1):
        if 0 < left < images[number - 1].rows:
            return number
        left -= images[number - 1].rows
    return 0


def find_placeholders(
    ids: list[int], images: Sequence[Image], vision: Vision
) -> tuple[ImagePlaceholder, ...]:
    """Gives the image tokens to the images, from the end: a truncated prompt may lack the first ones."""
    token_id = vision.token_id
    positions = [at for at, token in enumerate(ids) if token == token_id] if token_id in ids else []
    placeholders = []
    for image in reversed(images):
        if len(positions) < image.rows:
            break
        placeholders.append(ImagePlaceholder(image, positions[-image.rows :]))
        del positions[-image.rows :]
    if positions:
        raise stray_token(vision)
    return tuple(reversed(placeholders))


def stray_token(vision: Vision) -> InvalidRequest:
    return InvalidRequest(
        f"the prompt holds the token {vision.token!r} where there is no image; leave it out, and "
        "give an image as ![](URL) on /generate or as an `image_url` part in a chat"
    )


def cache_tokens(prompt: list[int], images: Sequence[ImagePlaceholder]) -> list[int]:
    """The prompt for the scheduler. An image's tokens are its digest, negative so as to be no other token.

    So the prefix cache tells images apart, and with them everything that follows one.
    """
    tokens = list(prompt)
    for image, positions in images:
        for position in positions:
            tokens[position] = ~image.digest
    return tokens
