"""The `banned_phrases` warper."""

from collections import defaultdict
from typing import Annotated, Any

import numpy as np
import torch
from pydantic import Field

from text_generation_server.warpers.spelling import spelling_of

_Phrase = Annotated[str, Field(min_length=1, max_length=128)]


class BannedPhrases:
    """Keeps phrases out of the output, however the model would split them into tokens.

    A phrase is matched exactly, case included, and inside longer words too. The token that would
    complete it is forbidden, so its beginning may still appear.
    """

    def __init__(self, tokenizer: Any, phrases: Annotated[list[_Phrase], Field(max_length=1024)]) -> None:
        self._spelling = spelling_of(tokenizer)
        encoded = {phrase.encode() for phrase in phrases}
        self._always = np.array(
            list({token for phrase in encoded for token in self._spelling.containing(phrase)}), np.int64
        )
        self._endings: defaultdict[bytes, list[bytes]] = defaultdict(list)  # of phrases, by their beginnings
        for phrase in encoded:
            for cut in range(1, len(phrase)):
                self._endings[phrase[:cut]].append(phrase[cut:])
        self._longest = max(map(len, encoded), default=1)
        self._tail = b""  # of the output
        self._seen: int | None = None  # tokens of `input_ids`; at the first call, all are the prompt

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        if self._seen is not None:
            new = b"".join(map(self._spelling.of, input_ids[0, self._seen :].tolist()))
            self._tail = (self._tail + new)[-self._longest :]
        self._seen = input_ids.shape[1]

        banned = [self._always]
        for start in range(len(self._tail)):
            banned += map(self._spelling.starting_with, self._endings.get(self._tail[start:], ()))
        tokens = torch.from_numpy(np.concatenate(banned))
        scores[0, tokens[tokens < scores.shape[1]]] = -torch.inf  # a tokenizer may outgrow its model
        return scores
