"""Tells a prompt from what was generated, in hosts that never say when a generation starts."""

import numpy as np
from numpy.typing import NDArray

Ids = NDArray[np.integer]  # [rows, length]


class PromptTracker:
    """A call begins a new generation unless it carries on from the last one.

    Carrying on is one token more than some row of the last step, as beams change rows.
    """

    def __init__(self, *, repeats: bool) -> None:
        """A host that `repeats` may come to a step again, for another beam or to check a lone row's draft."""
        self._repeats = repeats
        self.reset()

    def reset(self) -> None:
        self._prompt: Ids = np.empty((0, 0), np.int64)
        self._last = self._prompt
        self._went_back = False
        self._seen: dict[int, set[bytes]] = {}  # the rows of the last two steps, by their length

    def width(self, ids: Ids) -> int:
        """How many tokens of each row are its prompt. `ids` is not kept."""
        ids = np.array(ids, np.int64)
        length = ids.shape[1]
        if not self._carries_on(ids):
            self.reset()
            self._prompt = ids
        self._went_back |= length < self._last.shape[1]
        self._last = ids
        self._seen = {each: self._seen.get(each, set()) for each in (length - 1, length)}
        self._seen[length].update(row.tobytes() for row in ids)
        return int(self._prompt.shape[1])

    def _carries_on(self, ids: Ids) -> bool:
        (rows, length), (_, width) = ids.shape, self._prompt.shape
        if not np.array_equal(ids[:, :width], self._prompt):
            return False
        if not self._repeats:
            return np.array_equal(ids[:, :-1], self._last)
        before = self._seen.get(length - 1, set())
        if length == width or all(row[:-1].tobytes() in before for row in ids):
            return True
        # The check of a draft starts on known tokens. Only after that can a corrected token come.
        known = length - 1 if self._went_back else length
        return rows == 1 and np.array_equal(ids[:, :known], self._last[:, :known])
