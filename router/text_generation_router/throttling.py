"""Keeps what one request costs the router from holding up the others.

Light work runs on the event loop. Heavy work runs on a thread, in short slices with rests between them. It
is not niced instead, as a thread that loses its core while it has the GIL would stop the loop too. Nothing
can interrupt native code that has the GIL, so work must give that only small pieces at a time.
"""

import asyncio
import gc
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from dataclasses import dataclass
from typing import TypeVar

_LIGHT_BYTES = 2**16  # which usually take a millisecond
_FREE_SECONDS = 0.02  # of processor time that a request may use without a rest
_SLICE_SECONDS = 0.001
_SHARE = 0.2  # of a core, for all work past that, while other requests are generating
_COLLECTION_SECONDS = 60

_T = TypeVar("_T")


class _FullCollections:
    """They stop all threads for as long as the heap is large, so they are rare while heavy requests last."""

    def __init__(self) -> None:
        self._holders = 0
        self._usual = gc.get_threshold()

    def hold(self) -> None:
        if not self._holders:
            gc.set_threshold(*self._usual[:2], 2**31 - 1)
            self._plan()
        self._holders += 1

    def release(self) -> None:
        self._holders -= 1
        if not self._holders:
            gc.set_threshold(*self._usual)
            self._timer.cancel()

    def _plan(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(_COLLECTION_SECONDS, self._collect)

    def _collect(self) -> None:
        gc.collect()
        self._plan()


@dataclass
class Account:
    """What one HTTP request has cost."""

    others_run: Callable[[], bool] = bool
    size: int = 0  # of its input, in bytes
    seconds: float = 0
    holds_collections: bool | None = None  # None if it can't, as nothing would release them

    @property
    def overdrawn(self) -> bool:
        return self.seconds > _FREE_SECONDS

    @property
    def light(self) -> bool:
        return self.size <= _LIGHT_BYTES and not self.overdrawn

    def charge(self, work: Callable[[], _T]) -> _T:
        start = time.thread_time()
        try:
            return work()
        finally:
            self.seconds += time.thread_time() - start


_account: ContextVar[Account | None] = ContextVar("account", default=None)
_collections = _FullCollections()
# The loop needs the GIL many times in a step, and each time it may have to wait for this interval.
_threads = ThreadPoolExecutor(32, "throttled", sys.setswitchinterval, (_SLICE_SECONDS / 4,))


@contextmanager
def open_account(size: int, others_run: Callable[[], bool]) -> Iterator[None]:
    """For this task, and those that it starts."""
    token = _account.set(opened := Account(others_run, size, holds_collections=False))
    try:
        yield
    finally:
        _account.reset(token)
        if opened.holds_collections:
            _collections.release()
        opened.holds_collections, opened.others_run = None, bool


def account() -> Account:
    return _account.get() or Account()


async def throttled(work: Callable[[], _T], size: int = 0) -> _T:
    """For work whose time goes by the request's input, or by `size` bytes."""
    if (own := account()).light and size <= _LIGHT_BYTES:
        return own.charge(work)
    return await in_slices(work)


async def in_slices(work: Callable[[], _T]) -> _T:
    """For work that is known to be heavy."""
    if (own := account()).holds_collections is False:
        own.holds_collections = True
        _collections.hold()
    job = _Job(own)
    try:
        return await asyncio.get_running_loop().run_in_executor(_threads, copy_context().run, job.run, work)
    finally:
        job.abandoned = True


class _Job:
    """A trace function, which Python calls as any function begins, ends the slices. So any code will do."""

    _rested_at = 0.0  # all jobs queue for the one share

    def __init__(self, own: Account) -> None:
        self.abandoned = False
        self._account = own

    def run(self, work: Callable[[], _T]) -> _T:
        self._begin_slice()
        if self._account.others_run():  # only then, as it makes Python two or three times slower
            sys.settrace(self._on_call)
        try:
            return work()
        finally:
            sys.settrace(None)
            self._rest()

    def _on_call(self, frame: object, event: str, argument: object) -> None:
        if time.monotonic() > self._slice_ends:
            self._rest()
            if self.abandoned:
                raise asyncio.CancelledError
            self._begin_slice()

    def _begin_slice(self) -> None:
        self._began, self._slice_ends = time.thread_time(), time.monotonic() + _SLICE_SECONDS

    def _rest(self) -> None:
        own, now, spent = self._account, time.monotonic(), time.thread_time() - self._began
        own.seconds += spent
        if own.overdrawn and own.others_run():
            _Job._rested_at = until = max(_Job._rested_at, now - spent) + spent / _SHARE
            time.sleep(until - now)
