"""How long a model's forward pass takes, by its rows. It is told the times, and reads no clock."""

import math
from collections import deque
from statistics import median_low

import numpy as np

# Reading the weights takes as long as computing `knee` rows. The two add up if `overlap` is 1, and the
# larger it is, the better the shorter one hides behind the longer. Below 1, the first rows cost most,
# as in a mixture of experts, where each brings more weights to read.
_CURVES = np.meshgrid(np.geomspace(0.5, 256, 55), (0.35, 0.5, 0.7, 1, 1.4, 2, 3, 5))
_KNEES, _OVERLAPS = (axis.ravel() for axis in _CURVES)
EXPERTS_OVERLAP = 0.5  # a first guess
_MEMORY = 100  # evidence fades to 1/e over this many changes of the rows by a factor of e
_OUTLIER = 0.8  # an error in the logarithm of a ratio, beyond which all count alike
# So large a change comes from a prompt, whose rows are cheaper than a draft's: most need no logits.
_PROMPT, _PROMPT_WEIGHT = math.log(10), 0.2
_PULL = 0.1  # of the first guess, which settles what the evidence leaves open
_RECENT = 7  # passes that give the scale


class PassCosts:
    """A curve's shape is fitted to the ratios of successive passes alone.

    Those have nearly the same contexts and the same competition for the processor, so that neither is
    mistaken for the cost of a row. A prompt and the step after it are such a pair too, so the curve is
    learned, and corrected, even while nothing is drafted.
    """

    def __init__(self, knee: float, overlap: float = 2, scale: float = 1) -> None:
        self._knee, self._overlap = knee, overlap
        self.scale = self._first_scale = scale  # the time of a pass that only reads the weights
        self._distances = _PULL * (abs(np.log(_KNEES / knee)) + abs(np.log(_OVERLAPS / overlap)))
        self._errors = np.zeros_like(_KNEES)
        self._recent: deque[tuple[int, float]] = deque(maxlen=_RECENT)

    def __call__(self, rows: int) -> float:
        return self.scale * self.relative(rows)

    @property
    def known(self) -> bool:
        """Whether the scale is measured."""
        return bool(self._recent)

    def relative(self, rows: int) -> float:
        """In units of `scale`."""
        return math.pow(1 + math.pow(rows / self._knee, self._overlap), 1 / self._overlap)

    def record(self, rows: int, time: float, follows: bool) -> None:
        """A pass `follows` the one recorded last if it went on with the same requests."""
        if time <= 0:
            return
        if follows and self._recent and rows != self._recent[-1][0]:
            earlier_rows, earlier_time = self._recent[-1]
            now, earlier = (np.log1p((n / _KNEES) ** _OVERLAPS) / _OVERLAPS for n in (rows, earlier_rows))
            change = abs(math.log(rows / earlier_rows))
            weight = 1 if change < _PROMPT else _PROMPT_WEIGHT
            self._errors *= math.exp(-weight * change / _MEMORY)
            self._errors += weight * np.minimum(abs(now - earlier - math.log(time / earlier_time)), _OUTLIER)
            best = np.argmin(self._errors + self._distances)
            self._knee, self._overlap = float(_KNEES[best]), float(_OVERLAPS[best])
        self._recent.append((rows, time))
        self.scale = median_low([time / self.relative(rows) for rows, time in self._recent])

    def forget_scale(self) -> None:
        self._recent.clear()
        self.scale = self._first_scale
