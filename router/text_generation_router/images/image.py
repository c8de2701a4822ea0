"""An image of a request, and its placeholder tokens in the prompt."""

from dataclasses import dataclass
from typing import NamedTuple

from text_generation_router.errors import InvalidRequest


class FetchError(Exception):
    """The message is for the client."""


class FileTooLarge(Exception):
    pass


class ImageSource(NamedTuple):
    """An image as a client names it."""

    url: str
    label: str  # for messages, such as "`messages.0.content.1`"
    field: str
    low_detail: bool = False

    def refusal(self, reason: str) -> InvalidRequest:
        return InvalidRequest(f"{self.label}: {reason}", self.field)


@dataclass(frozen=True, kw_only=True, repr=False)
class Image:
    source: ImageSource
    file: bytes
    digest: int  # SHA-256 of the file and the detail; the engine gets it mixed with the cache scope
    text: str  # what stands for it in a prompt: image tokens, and whatever the model has round them
    rows: int  # the number of those image tokens, each of which takes a row of the vision tower's output


class ImagePlaceholder(NamedTuple):
    image: Image
    positions: list[int]  # in the prompt, of each row
