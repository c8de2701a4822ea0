"""A request's penalised and biased tokens, kept so that applying them costs little at each step."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

_SPARSE = 32  # adding to one listed token takes about as long as to this many in a row


class Tally(NamedTuple):
    """Different tokens, and how often each has come. It never changes, so copies of a state share it."""

    ids: NDArray[np.int64]  # sorted
    counts: NDArray[np.int64]

    @classmethod
    def of(cls, tokens: NDArray[np.int64]) -> "Tally":
        return cls(*np.unique(tokens, return_counts=True))

    def plus(self, token: int) -> "Tally":
        ids, counts = self
        at = ids.searchsorted(token)
        if at == len(ids) or ids[at] != token:
            return Tally(
                np.concatenate([ids[:at], [token], ids[at:]]), np.concatenate([counts[:at], [1], counts[at:]])
            )
        counts = counts.copy()
        counts[at] += 1
        return Tally(ids, counts)


class Bias(NamedTuple):
    ids: NDArray[np.int64] | None  # None for all from 0 on, as far as the values go
    values: NDArray[np.float32]

    @classmethod
    def of(cls, biases: Mapping[int, float]) -> "Bias":
        # Comprehensions, as one native call over a whole vocabulary would hold the GIL for long.
        listed = [token for token in biases]  # noqa: C416
        ids, values = np.array(listed, np.int64), np.array([biases[token] for token in listed], np.float32)
        if ids.max() >= _SPARSE * len(ids):
            return cls(ids, values)
        dense = np.zeros(ids.max() + 1, np.float32)
        dense[ids] = values
        return cls(None, dense)
