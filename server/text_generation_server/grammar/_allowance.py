"""Bounds the processor time of grammar work in a process whose GIL the model's steps need too.

Long loops call `check`. Outside `Allowance.run` that does nothing.
"""

import math
import threading
from collections.abc import Callable
from time import perf_counter, thread_time
from typing import TypeVar

_T = TypeVar("_T")

# The clock of processor time takes a system call, so it is read again only after this many seconds.
_SHORT = 0.0002


class TooSlow(Exception):
    """The work must go on in another process. Its matcher is lost, but all that matchers share is intact."""


class Allowance:
    """Seconds of processor time, which are spent and earned again. Threads may share it."""

    def __init__(self, most: float) -> None:
        self.left = self._most = most

    def earn(self, seconds: float) -> None:
        """Once it is overdrawn, it stays so."""
        if self.left >= 0:
            self.left = min(self.left + seconds, self._most)

    def widen(self, seconds: float) -> None:
        self._most += seconds
        self.earn(seconds)

    def revoke(self) -> None:
        self.left = -math.inf

    def run(self, work: Callable[..., _T], *arguments: object) -> _T:
        """Raises TooSlow if nothing is left, before the work or at one of its checks."""
        if self.left < 0:
            raise TooSlow
        meter = _thread.meter
        if (now := perf_counter()) > meter.compared_at + _SHORT:
            meter.compared_at, meter.lead = now, thread_time() - now
        meter.allowance, meter.used, meter.read_at = self, now + meter.lead, now
        try:
            return work(*arguments)
        finally:
            if (seconds := perf_counter() - meter.read_at) > _SHORT:
                seconds = thread_time() - meter.used
            self.left -= seconds
            meter.allowance = None


class _Meter:
    __slots__ = ("allowance", "compared_at", "lead", "read_at", "used")

    def __init__(self) -> None:
        self.allowance: Allowance | None = None
        self.used = self.read_at = 0.0  # the thread's processor time when it was last charged, and when
        self.lead = self.compared_at = 0.0  # of that clock over the wall's, and when that was seen


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.meter = _Meter()


_thread = _PerThread()


def check() -> None:
    meter = _thread.meter
    if (allowance := meter.allowance) and (now := perf_counter()) > meter.read_at + _SHORT:
        before, meter.used, meter.read_at = meter.used, thread_time(), now
        allowance.left -= meter.used - before
        if allowance.left < 0:
            raise TooSlow


def excuse(seconds: float) -> None:
    """For work just done that held no GIL, or was not for this request."""
    _thread.meter.used += seconds
