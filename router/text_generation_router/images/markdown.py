"""Finds TGI's form of an image in a prompt: `![](URL)`."""

from collections.abc import Iterator

from text_generation_router.images.image import ImageSource

_OPENING, _CLOSING = "![](", ")"


def find_sources(text: str) -> Iterator[tuple[slice, ImageSource]]:
    """Each image's source, and the part of the text that it takes up."""
    end = number = 0
    # A regex would take quadratic time over openings that are never closed.
    while (start := text.find(_OPENING, end)) >= 0 and (end := text.find(_CLOSING, start) + 1):
        number += 1
        url = text[start + len(_OPENING) : end - 1]
        yield slice(start, end), ImageSource(url, f"image {number} of `inputs`", "inputs")
