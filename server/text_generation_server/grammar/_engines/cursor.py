"""What a matcher needs from an engine."""

from typing import Protocol

from .._tokenizer.token_index import Bitmask

# The most text that one `forced_tokens` call tokenizes; the next call goes on from there.
MAX_FORCED_BYTES = 1024


class Cursor(Protocol):
    """An engine's position in a text. It is given text tokens only: `Matcher` deals with EOS."""

    def fill(self, row: Bitmask) -> None:
        """Write the mask, with the EOS tokens if the text is complete."""

    def count_valid(self, tokens: list[int]) -> int: ...

    def advance(self, tokens: list[int]) -> None:
        """Move past tokens that are known to be valid."""

    def retreat(self, count: int) -> None: ...

    def is_complete(self) -> bool: ...

    def forced_bytes(self) -> bytes: ...

    def copy(self) -> "Cursor": ...
