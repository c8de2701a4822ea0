"""The `banned_phrases` warper."""

from bisect import bisect_left
from typing import Annotated, Any

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field

from text_generation_server.host_to_device import upload
from text_generation_server.warpers.spelling import spelling_of

_Phrase = Annotated[str, Field(min_length=1, max_length=128)]
_MAX_BYTES = 16 * 1024  # of all phrases; bounds what one request can add to a step


class BannedPhrases:
    """Keeps phrases out of the output, however the model would split them into tokens.

    A phrase is matched exactly, case included, and inside longer words too. The token that would
    complete it is forbidden, so its beginning may still appear.
    """

    on_device = True

    def __init__(self, tokenizer: Any, phrases: Annotated[list[_Phrase], Field(max_length=1024)]) -> None:
        self._phrases = sorted({phrase.encode() for phrase in phrases})
        if sum(map(len, self._phrases)) > _MAX_BYTES:
            raise ValueError(f"the phrases may have {_MAX_BYTES} bytes in all")
        self._spelling = spelling_of(tokenizer)
        whole = {token for phrase in self._phrases for token in self._spelling.containing(phrase)}
        self._always = np.array(list(whole), np.int64)
        self._completers: dict[bytes, NDArray[np.int64]] = {}  # by the beginnings that have occurred
        self._longest = max(map(len, self._phrases), default=1)
        self._tail = b""  # of the output
        self._seen: int | None = None  # tokens of `input_ids`; at the first call, all are the prompt

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        if self._seen is not None:
            new = b"".join(map(self._spelling.of, input_ids[0, self._seen :].tolist()))
            self._tail = (self._tail + new)[-self._longest :]
        self._seen = input_ids.shape[1]

        begun = (self._tail[start:] for start in range(len(self._tail)))
        tokens = torch.from_numpy(np.concatenate([self._always, *map(self._completing, begun)]))
        tokens = tokens[tokens < scores.shape[1]]  # a tokenizer may outgrow its model
        return scores.index_fill_(1, upload(tokens, scores.device), -torch.inf)

    def _completing(self, begun: bytes) -> NDArray[np.int64]:
        """The tokens that would turn `begun` into a phrase."""
        if begun not in self._completers:
            first, end = bisect_left(self._phrases, begun), bisect_left(self._phrases, begun + b"\xff")
            rests = [phrase[len(begun) :] for phrase in self._phrases[first:end] if phrase != begun]
            if not rests:
                return self._always[:0]
            self._completers[begun] = np.concatenate(list(map(self._spelling.starting_with, rests)))
        return self._completers[begun]
