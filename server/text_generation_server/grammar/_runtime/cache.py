"""The compiled grammars of one vocabulary, the compiles under way, and the recent refusals."""

import hashlib
import threading
import time
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, CancelledError, Future, wait
from typing import Any, Generic, TypeVar

from .._errors import GrammarError

_G = TypeVar("_G")  # a compiled grammar

MAX_REFUSALS = 1024  # each is a digest and a message


class MemoryAccount:
    """The estimated bytes that one grammar holds. They grow as it is used."""

    def __init__(self, cache: "GrammarCache[Any]", key: bytes) -> None:
        self.key = key
        self.size = 0
        self._cache = cache

    def charge(self, size: int) -> None:
        self._cache._charge(self, size)


class CompileJob:
    """One compile, shared by all who wait for it. It should stop once it is `abandoned`."""

    def __init__(self, account: MemoryAccount, scope: bytes) -> None:
        self.account = account
        self.scope = scope
        self.abandoned = False
        self.waiters = 0
        self.outcome: Future[Any] = Future()


class GrammarCache(Generic[_G]):
    """Drops the least recently used. A dropped grammar lives on for the matchers that it has."""

    def __init__(self, max_bytes: int = 512 * 2**20, refusal_seconds: float = 60) -> None:
        self._max_bytes = max_bytes
        self._refusal_seconds = refusal_seconds
        self._lock = threading.Lock()
        self._size = 0
        self._ready: OrderedDict[bytes, tuple[_G, MemoryAccount]] = OrderedDict()
        self._running: dict[bytes, CompileJob] = {}
        self._refused: OrderedDict[bytes, tuple[str, float]] = OrderedDict()  # why, and until when

    def get(
        self,
        text: str,
        build: Callable[[CompileJob], _G],
        gone: Future[None] | None = None,
        scope: bytes = b"",
    ) -> _G:
        """The grammar that `text` stands for, from `build` unless it is known or already being built.

        With `gone`, `build` gets a thread of its own, and CancelledError is raised once `gone` is done.
        Calls with different values of `scope` share nothing, as speed would tell one what the other has sent.
        """
        key = hashlib.sha256(text.encode(errors="surrogatepass")).digest() + scope
        with self._lock:
            if known := self._look_up(key):
                return known
            if key not in self._running:
                self._running[key] = CompileJob(MemoryAccount(self, key), scope)
            job = self._running[key]
            job.waiters += 1
            first = job.waiters == 1
        try:
            if gone is None:
                if first:
                    self._run(job, build)
            else:
                if first:
                    threading.Thread(target=self._run, args=(job, build), name="grammar", daemon=True).start()
                wait((job.outcome, gone), return_when=FIRST_COMPLETED)
                if not job.outcome.done():
                    raise CancelledError
            grammar: _G = job.outcome.result()
            return grammar
        finally:
            self._leave(job)

    def _look_up(self, key: bytes) -> _G | None:
        if key in self._ready:
            self._ready.move_to_end(key)
            return self._ready[key][0]
        if key in self._refused:
            reason, until = self._refused[key]
            if time.monotonic() < until:
                raise GrammarError(reason)
            del self._refused[key]
        return None

    def _run(self, job: CompileJob, build: Callable[[CompileJob], _G]) -> None:
        try:
            grammar = build(job)
        except BaseException as error:
            with self._lock:
                if self._retire(job) and isinstance(error, GrammarError):
                    self._refused[job.account.key] = str(error), time.monotonic() + self._refusal_seconds
                    if len(self._refused) > MAX_REFUSALS:
                        self._refused.popitem(last=False)
            job.outcome.set_exception(error)
            return
        with self._lock:
            if self._retire(job):
                self._ready[job.account.key] = grammar, job.account
                self._grow(job.account, job.account.size)
        job.outcome.set_result(grammar)

    def _leave(self, job: CompileJob) -> None:
        with self._lock:
            job.waiters -= 1
            if not job.waiters:
                job.abandoned = self._retire(job)

    def _retire(self, job: CompileJob) -> bool:
        """Lets nobody else join the job. False if it has ended or been abandoned before."""
        if self._running.get(job.account.key) is not job:
            return False
        del self._running[job.account.key]
        return True

    def _charge(self, account: MemoryAccount, size: int) -> None:
        with self._lock:
            account.size += size
            if account.key in self._ready and self._ready[account.key][1] is account:
                self._grow(account, size)

    def _grow(self, account: MemoryAccount, size: int) -> None:
        self._size += size
        if account.size > self._max_bytes:  # it would push all the others out, and then have to go too
            self._ready.move_to_end(account.key, last=False)
        while self._size > self._max_bytes:
            _, (_, dropped) = self._ready.popitem(last=False)
            self._size -= dropped.size
