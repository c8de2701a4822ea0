"""Steers an answer to an end within its budget: in the chooser, and in other programs' samplers."""

from collections.abc import Callable, Iterable

import numpy as np
from numpy.typing import NDArray

Scores = NDArray[np.float32]


def keep_fitting(
    scores: Scores, sure: int, fitting: Callable[[list[int]], Iterable[int]], tried: int
) -> bool:
    """Leaves only tokens after which the text can end in time, and sets the others to -inf.

    Those are `sure`, which is known to fit, and what `fitting` picks from the `tried` best, best first.
    Returns False, with `scores` as they were, if an earlier stage has forbidden all of them.
    """
    best = np.flatnonzero(scores > -np.inf)
    if len(best) > tried:
        best = np.sort(best[np.argpartition(scores[best], -tried)[-tried:]])
    ranked = best[np.argsort(-scores[best], kind="stable")].tolist()
    kept = [token for token in (sure, *fitting(ranked)) if token < len(scores)]
    values = scores[kept]
    if not np.any(values > -np.inf):
        return False
    scores[:] = -np.inf
    scores[kept] = values
    return True
