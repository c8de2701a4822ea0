"""Keeps what one request costs the router from holding up the others.

| A request | Such as | Its work runs |
|---|---|---|
| Light | A question | On the event loop |
| Usual | An agent's chat | On a thread, at full speed |
| Heavy | A body of many megabytes | On a thread, in slices with rests between them |

Heavy work is not niced instead, as a thread that loses its core while it has the GIL would stop the loop too.
Nothing can interrupt native code that has the GIL, so work must give that only small pieces at a time.
"""

import asyncio
import gc
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from dataclasses import dataclass, field
from typing import TypeVar

# The most that a request of each kind has, and has used of the processor.
_LIGHT_BYTES, _LIGHT_SECONDS = 2**16, 0.02
USUAL_BYTES, USUAL_SECONDS = 2**21, 0.5

_SHARE = 0.2  # of a core, for all heavy work, while other requests are generating
_IDLE_SHARE = 0.9  # otherwise; in the rests, heavy requests take turns
_SAVED_SECONDS = 1  # for which the share adds up unused, so that a lone heavy request starts at full speed
_SLICE_SECONDS = 0.005
_SWITCH_SECONDS = 0.00025  # for which the loop may wait for the GIL, many times in a step
_COLLECTION_SECONDS = 60

_T = TypeVar("_T")


class _FullCollections:
    """They stop all threads for as long as the heap is large, so they are rare while heavy requests last."""

    def __init__(self) -> None:
        self.holders = 0
        self._usual = gc.get_threshold()

    def hold(self) -> None:
        if not self.holders:
            gc.set_threshold(*self._usual[:2], 2**31 - 1)
            self._plan()
        self.holders += 1

    def release(self) -> None:
        self.holders -= 1
        if not self.holders:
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
    size: int = 0  # in bytes of text that would take as long as its input, or its answer
    seconds: float = 0
    tokenized: int = 0  # characters
    holds_collections: bool | None = None  # None if it can't, as nothing would release them
    turn: asyncio.Lock = field(default_factory=asyncio.Lock)  # all its choices together get one thread

    @property
    def light(self) -> bool:
        return self.size <= _LIGHT_BYTES and self.seconds <= _LIGHT_SECONDS

    @property
    def heavy(self) -> bool:
        return self.size > USUAL_BYTES or self.seconds > USUAL_SECONDS

    def charge(self, work: Callable[[], _T]) -> _T:
        start = time.thread_time()
        try:
            return work()
        finally:
            self.seconds += time.thread_time() - start


_account: ContextVar[Account | None] = ContextVar("account", default=None)
_job: ContextVar["_HeavyJob | None"] = ContextVar("job", default=None)
_collections = _FullCollections()
_usual_threads = ThreadPoolExecutor(4, "usual", sys.setswitchinterval, (_SWITCH_SECONDS,))
_heavy_threads = ThreadPoolExecutor(128, "heavy", sys.setswitchinterval, (_SWITCH_SECONDS,))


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
    return await in_thread(work, size)


async def in_thread(work: Callable[[], _T], size: int = 0) -> _T:
    """The same, for work that is known to be too long for the loop."""
    own, in_pool = account(), asyncio.get_running_loop().run_in_executor
    own.size = max(own.size, size)
    async with own.turn:
        if not own.heavy:
            return await in_pool(_usual_threads, copy_context().run, own.charge, work)
        if own.holds_collections is False:
            own.holds_collections = True
            _collections.hold()
        job = _HeavyJob(own.others_run)
        try:
            return await in_pool(_heavy_threads, copy_context().run, job.run, work)
        finally:
            job.abandoned = True


def pause() -> None:
    """For long loops. Heavy work may rest here, or end if its client has left. No lock may be held."""
    if (job := _job.get()) and time.monotonic() > job.slice_ends:
        job.next_slice()


class _HeavyJob:
    """One runs at a time. The longer its slice was, the longer it rests, so rare pauses gain it nothing."""

    _running = threading.Lock()
    _rested_at = 0.0  # all jobs queue for the one share

    def __init__(self, others_run: Callable[[], bool]) -> None:
        self.abandoned = False
        self._others_run = others_run

    def run(self, work: Callable[[], _T]) -> _T:
        _job.set(self)
        self._begin_slice()
        try:
            self._check()
            return work()
        finally:
            self._rest()

    def next_slice(self) -> None:
        self._rest()
        self._begin_slice()
        self._check()

    def _check(self) -> None:
        if self.abandoned:
            raise asyncio.CancelledError

    def _begin_slice(self) -> None:
        self._running.acquire()
        self.slice_ends, self._began = time.monotonic() + _SLICE_SECONDS, time.thread_time()

    def _rest(self) -> None:
        now, spent = time.monotonic(), time.thread_time() - self._began
        share = _SHARE if self._others_run() else _IDLE_SHARE
        saved = _SAVED_SECONDS if _collections.holders == 1 else 0
        _HeavyJob._rested_at = until = max(_HeavyJob._rested_at, now - spent - saved) + spent / share
        self._running.release()
        if until > now:
            time.sleep(until - now)
