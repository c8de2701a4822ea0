"""The `dry` warper."""

from collections.abc import Sequence
from typing import Annotated, Any

import numpy as np
import torch
from pydantic import Field

from text_generation_server.host_to_device import upload
from text_generation_server.warpers.spelling import spelling_of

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
        self._multiplier, self._base, self._allowed_length = multiplier, base, allowed_length
        self._window = window
        spelling = spelling_of(tokenizer)
        breakers = {token for text in sequence_breakers for token in spelling.containing(text.encode())}
        self._breakers = np.array(list(breakers), np.int64)

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        ids = input_ids[0, -(self._window or 0) :].numpy()
        breaks = np.isin(ids, self._breakers, kind="table")

        # Each candidate is the position of a token that followed the last `length` tokens before.
        candidates = np.flatnonzero(~breaks)
        penalties = np.zeros(scores.shape[1], np.float32)
        for length in range(1, min(_LONGEST_MATCH, len(ids)) + 1):
            candidates = candidates[candidates >= length]
            candidates = candidates[ids[candidates - length] == ids[-length]]
            if breaks[-length] or not len(candidates):
                break
            if length >= self._allowed_length:
                penalty = self._multiplier * self._base ** (length - self._allowed_length)
                penalties[ids[candidates]] = min(penalty, _LARGEST_PENALTY)
        return scores - upload(torch.from_numpy(penalties), scores.device)
