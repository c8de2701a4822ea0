"""Lends compiling processes to jobs: one is kept warm, and more start while jobs are slow."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager

from .._errors import CompilerFailed
from .._runtime.cache import CompileJob
from .worker_process import TICK, WorkerProcess

logger = logging.getLogger(__name__)

IDLE_SECONDS = 30.0  # after which a second idle process is stopped
_QUEUE_SECONDS = 1  # that a job waits behind quick ones before another process is worth its start


class Workers:
    """Scopes take turns with their jobs. Large ones never take the last process from small ones."""

    def __init__(self, start: Callable[[], WorkerProcess], limit: int) -> None:
        self.closed = False
        self._start = start
        self._limit = limit
        self._changed = threading.Condition()
        self._idle: list[tuple[WorkerProcess, float]] = []  # and since when; the latest comes last
        self._waiting: dict[CompileJob, bool] = {}  # and whether it is large
        self._running: dict[CompileJob, bool] = {}
        self._failed_starts = 0
        self._spare_wanted = threading.Event()
        self._keeper = threading.Thread(target=self._keep, name="grammar workers", daemon=True)
        self.want_spare()
        self._keeper.start()

    @contextmanager
    def lend(self, job: CompileJob, large: bool) -> Iterator[WorkerProcess]:
        """The process is killed if the block raises."""
        worker = self._take(job, large)
        reusable = False
        try:
            yield worker
            reusable = worker.is_lean()
        finally:
            if not reusable:
                worker.kill()
            with self._changed:
                del self._running[job]
                for other in [each for each in self._waiting if each.scope == job.scope]:
                    self._waiting[other] = self._waiting.pop(other)
                if reusable:
                    self._idle.append((worker, time.monotonic()))
                else:
                    self.want_spare()
                self._changed.notify_all()

    def want_spare(self) -> None:
        """Has a process started, if none is idle and the limit allows."""
        self._spare_wanted.set()

    def close(self) -> None:
        self.closed = True
        self._spare_wanted.set()
        self._keeper.join()

    def _take(self, job: CompileJob, large: bool) -> WorkerProcess:
        with self._changed:
            failed_starts, since = self._failed_starts, time.monotonic()
            self._waiting[job] = large
            try:
                while not (job.abandoned or self.closed):
                    self._drop_lost()
                    if self._idle and self._next_job() is job:
                        self._running[job] = large
                        return self._idle.pop()[0]
                    if self._failed_starts > failed_starts + 1 and not (self._idle or self._running):
                        raise CompilerFailed("no process to compile grammars could be started")
                    self._changed.wait(TICK)
                    if not (self._running or self._idle) or time.monotonic() > since + _QUEUE_SECONDS:
                        self.want_spare()
                raise CancelledError
            finally:
                del self._waiting[job]
                if self._idle:
                    self._changed.notify_all()

    def _drop_lost(self) -> None:
        for entry in [entry for entry in self._idle if not entry[0].is_ready()]:
            self._idle.remove(entry)
            entry[0].kill()

    def _next_job(self) -> CompileJob | None:
        room_for_large = sum(self._running.values()) < max(1, self._limit - 1)
        return next((job for job, large in self._waiting.items() if room_for_large or not large), None)

    def _keep(self) -> None:
        while True:
            wanted = self._spare_wanted.wait(1)
            self._spare_wanted.clear()
            if self.closed:
                break
            self._stop_idle(keep=1, after=IDLE_SECONDS)
            with self._changed:
                busy = len(self._running)
                short = not self._idle and busy < self._limit and (wanted or not busy)
            if short:
                self._add()
        self._stop_idle(keep=0, after=0)

    def _add(self) -> None:
        try:
            worker = self._start()
        except (OSError, EOFError, RuntimeError) as error:  # the last is for a lack of threads
            logger.error("A process to compile grammars failed to start: %r", error)
            self._failed_starts += 1
            time.sleep(0.5)
            return
        with self._changed:
            self._idle.append((worker, time.monotonic()))
            self._changed.notify_all()

    def _stop_idle(self, keep: int, after: float) -> None:
        stale = []
        with self._changed:
            self._drop_lost()
            while len(self._idle) > keep and time.monotonic() - self._idle[0][1] >= after:
                stale.append(self._idle.pop(0)[0])
        for worker in stale:
            worker.kill()
