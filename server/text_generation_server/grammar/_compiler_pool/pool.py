"""How the server compiles: in other processes, which can be killed and hold no GIL of ours."""

import logging
import signal
import time
from concurrent.futures import CancelledError, Future, wait
from dataclasses import dataclass

from .._errors import CompilerFailed, GrammarError
from .._runtime.cache import CompileJob, GrammarCache
from .._size_limits import DEFAULT_SIZES, SizeLimits
from .._vocabulary import Vocabulary
from .compiled import Compiled
from .pickling import pack, unpack
from .worker_process import TICK, WorkerProcess
from .workers import Workers

logger = logging.getLogger(__name__)

_LARGE_REQUEST = 16 * 2**10  # characters
_TRIES = 3  # processes that one compile may lose
_CRASHES = (signal.SIGSEGV, signal.SIGABRT, signal.SIGILL, signal.SIGFPE)  # other signals come from outside


@dataclass(frozen=True, kw_only=True)
class PoolLimits:
    """The launcher has a flag for each."""

    seconds: float  # of processor time for one compile
    memory: int  # bytes that one compile may add to its process
    workers: int
    cache_bytes: int
    refusal_seconds: float
    sizes: SizeLimits = DEFAULT_SIZES

    @property
    def wall_seconds(self) -> float:
        """Beside a busy model, a process has a tenth of a core."""
        return max(15 * self.seconds, 60)

    @property
    def stopped_seconds(self) -> float:
        """A short stop is no loss: some profilers and throttlers work that way."""
        return max(self.seconds / 10, 1)


class _WorkerLost(Exception):
    def __init__(self, how: str, crashed: bool = False) -> None:
        super().__init__(how)
        self.crashed = crashed


class CompilerPool:
    def __init__(self, vocabulary: Vocabulary, limits: PoolLimits) -> None:
        """Returns at once, while the first process starts."""
        self.vocabulary = vocabulary
        self.limits = limits
        self._cache = GrammarCache[Compiled](limits.cache_bytes, limits.refusal_seconds)
        self._tokens = pack(
            (vocabulary.token_bytes, vocabulary.eos_token_ids, vocabulary.special_token_ids, limits.sizes)
        )
        self._workers = Workers(lambda: self.start_process(f"{__package__}.worker_main"), limits.workers)

    def start_process(self, program: str) -> WorkerProcess:
        """Of a module that calls `run_worker`."""
        return WorkerProcess(program, self._tokens, self.limits.memory)

    def compile(self, request: str, gone: Future[None], scope: bytes = b"") -> Compiled:
        """`request` is for `read_request`. Even parsing that is left to the other process.

        Only calls with the same `scope` share a grammar, a compile or a refusal.
        Raises GrammarError, which is remembered, CompilerFailed, or CancelledError once `gone` is done.
        """
        return self._cache.get(request, lambda job: self._build(request, job), gone, scope)

    def close(self) -> None:
        self._workers.close()

    def _build(self, request: str, job: CompileJob) -> Compiled:
        answer = self._ask_until_answered(request, job)
        if isinstance(error := unpack(answer), Exception):
            raise error
        if job.abandoned:
            raise CancelledError
        return Compiled(answer, self.vocabulary, job.account)

    def _ask_until_answered(self, request: str, job: CompileJob) -> bytes:
        """Anything may kill a process, so only a second crash is laid to the grammar."""
        losses: list[_WorkerLost] = []
        while len(losses) < _TRIES:
            try:
                with self._workers.lend(job, large=len(request) > _LARGE_REQUEST) as worker:
                    return self._ask(worker, request, job)
            except _WorkerLost as lost:
                logger.warning("A process %s while it compiled a grammar", lost)
                losses.append(lost)
                if sum(each.crashed for each in losses) == 2:
                    raise GrammarError(f"it crashes the compiler, whose process {lost}") from None
        raise CompilerFailed(f"{_TRIES} compiling processes were lost, and the last {losses[-1]}")

    def _ask(self, worker: WorkerProcess, request: str, job: CompileJob) -> bytes:
        limits, began_at, stopped_for = self.limits, time.monotonic(), 0.0
        try:
            before = worker.usage()
            ceiling = max(before.resident, worker.resident_at_start) + limits.memory
            reply = worker.ask(request.encode())
            while not wait([reply], TICK).done:
                if job.abandoned or self._workers.closed:
                    raise CancelledError
                usage = worker.usage()
                if usage.resident > ceiling:
                    raise self._too_much_memory()
                if usage.seconds - before.seconds > limits.seconds:
                    raise GrammarError(
                        f"compiling it takes more than {limits.seconds:g} s "
                        "(--grammar-compile-timeout); make it smaller or simpler"
                    )
                stopped_for = stopped_for + TICK if usage.stopped else 0
                if stopped_for > limits.stopped_seconds:
                    raise _WorkerLost("was stopped")
                if time.monotonic() - began_at > limits.wall_seconds:
                    raise CompilerFailed(f"the machine was too busy to do so in {limits.wall_seconds:g} s")
                if usage.seconds - before.seconds > TICK:  # another would not help one that lacks a core
                    self._workers.want_spare()
            answer = reply.result()
            if isinstance(unpack(answer), MemoryError) or worker.usage().resident > ceiling:
                raise self._too_much_memory()
            return answer
        except (EOFError, OSError):
            status = worker.kill(grace=1)
            ending = f"signal {-status} ({signal.strsignal(-status)})" if status < 0 else f"status {status}"
            raise _WorkerLost(f"ended with {ending}", crashed=status > 0 or -status in _CRASHES) from None

    def _too_much_memory(self) -> GrammarError:
        return GrammarError(
            f"compiling it takes more than {self.limits.memory} bytes of memory "
            "(--grammar-compile-memory); make it smaller or simpler"
        )
