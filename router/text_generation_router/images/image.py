"""An image of a request, and its place in the prompt."""

from dataclasses import dataclass, field
from typing import NamedTuple


class Link(NamedTuple):
    """An image as a client names it."""

    url: str
    place: str  # for messages, such as "`messages.0.content.1`"
    low_detail: bool = False


@dataclass(frozen=True, kw_only=True)
class Image:
    file: bytes = field(repr=False)
    low_detail: bool
    digest: int  # SHA-256 of those two
    place: str
    text: str  # what stands for it in a prompt: image tokens, and whatever the model has round them
    rows: int  # the number of those image tokens, each of which takes a row of the vision tower's output


class Placed(NamedTuple):
    image: Image
    positions: list[int]  # in the prompt, of each row
