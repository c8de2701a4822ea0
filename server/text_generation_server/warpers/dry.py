"""The `dry` warper."""

from collections.abc import Sequence
from typing import Annotated, Any

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field

from text_generation_server.host_to_device import upload
from text_generation_server.warpers.sharing import share
from text_generation_server.warpers.spelling import SPELLINGS

_LONGEST_MATCH = 50  # tokens; bounds the work, and the penalty is overwhelming long before
_LARGEST_PENALTY = 1e30  # finite, so that a token which a grammar demands can still be taken

_Breaker = Annotated[str, Field(min_length=1, max_length=128)]


class Dry:
    """DRY ("don't repeat yourself") penalises a token that would extend a repeat of earlier text.

    If the last n tokens have occurred before, with n at least `allowed_length`, the token that
    followed them loses `multiplier * base ** (n - allowed_length)`. A repeat can't reach back over a
    token that holds one of the `sequence_breakers`, and such a token is never penalised. The prompt
    counts too; `window` limits the search to that many of the latest tokens.
    """

    on_device = True

    def __init__(
        self,
        tokenizer: Any,
        multiplier: Annotated[float, Field(ge=0, le=100)] = 0.8,
        base: Annotated[float, Field(ge=1, le=100)] = 1.75,
        allowed_length: Annotated[int, Field(ge=1, le=_LONGEST_MATCH)] = 2,
        sequence_breakers: Annotated[Sequence[_Breaker], Field(max_length=64)] = ("\n", ":", '"', "*"),
        window: Annotated[int, Field(ge=1, lt=2**31)] | None = None,
    ) -> None:
        self._allowed_length, self._window = allowed_length, window or 2**31
        penalties = (multiplier * base ** (n - allowed_length) for n in range(_LONGEST_MATCH + 1))
        self._penalties = np.array([min(penalty, _LARGEST_PENALTY) for penalty in penalties], np.float32)
        texts = tuple(text.encode() for text in sequence_breakers)
        self._breaks = share(SPELLINGS[tokenizer].containing, texts)
        self._seen = 0  # tokens of `input_ids`
        # For each token of the window but the last: how long a repeat of the latest tokens ends with it.
        self._lengths = np.zeros(0, np.uint8)

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        ids = input_ids.numpy()[0]
        for end in range(max(self._seen, len(ids) - _LONGEST_MATCH) + 1, len(ids) + 1):
            self._extend(ids[:end][-self._window :])
        self._seen = len(ids)

        ends = np.flatnonzero(self._lengths >= self._allowed_length)
        if not len(ends):
            return scores
        tokens = ids[-self._window :][ends + 1]
        lengths = np.minimum(self._lengths[ends], ends + 1)  # a repeat's start may have left the window
        counted = (lengths >= self._allowed_length) & ~self._breaks.value[tokens]
        where = upload(torch.from_numpy(tokens[counted][None]), scores.device)
        penalties = upload(torch.from_numpy(self._penalties[lengths[counted]]), scores.device)
        return scores.scatter_reduce_(1, where, scores.gather(1, where) - penalties, "amin")

    def _extend(self, window: NDArray[np.int64]) -> None:
        """Each repeat grows by the window's last token, or ends."""
        lengths = np.zeros(len(window) - 1, np.uint8)
        if not self._breaks.value[window[-1]]:
            ends = np.flatnonzero(window[:-1] == window[-1])
            before = np.concatenate([np.zeros(len(lengths) - len(self._lengths), np.uint8), self._lengths])
            lengths[ends] = np.minimum(before[ends] + 1, _LONGEST_MATCH)
        self._lengths = lengths
