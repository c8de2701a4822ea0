"""Warpers that only waste time, for the benchmark of neighbours and for the stress tests."""

import time
from typing import Literal

FLAGS = ["--warper", f"slow={__name__}:Slow", "--warper", f"slow_batch={__name__}:SlowBatch"]


class Slow:
    """Sleeps, or spins in Python, in one of its methods."""

    def __init__(
        self, seconds: float, where: Literal["init", "call", "close"] = "call", spin: bool = False
    ) -> None:
        self._seconds, self._where, self._spin = seconds, where, spin
        self._waste("init")

    def __call__(self, input_ids, scores):
        self._waste("call")
        return scores

    def close(self) -> None:
        self._waste("close")

    def _waste(self, where: str) -> None:
        if where == self._where:
            end = time.monotonic() + self._seconds
            while (left := end - time.monotonic()) > 0:
                if not self._spin:
                    time.sleep(left)


class SlowBatch(Slow):
    """A call takes as long as those of all its rows."""

    @staticmethod
    def call_batch(warpers, input_ids, scores):
        for warper in warpers:
            warper._waste("call")
        return scores
