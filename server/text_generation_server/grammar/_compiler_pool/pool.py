"""How the server compiles: in other processes, which can be killed and hold no GIL of ours."""

import logging
import time
from collections.abc import Callable
from concurrent.futures import CancelledError, Future
from dataclasses import dataclass
from typing import Any

from .._compile import build_grammar
from .._errors import GrammarError
from .._runtime.cache import CompileJob, GrammarCache, MemoryAccount
from .._runtime.ending_costs import EndingCosts
from .._runtime.matcher import Grammar
from .._size_limits import DEFAULT_SIZES, SizeLimits
from .._vocabulary import Vocabulary
from .pickling import pack, unpack, unpack_slowly
from .worker_process import WorkerProcess
from .workers import TICK, Workers

logger = logging.getLogger(__name__)

_LARGE_REQUEST = 16 * 2**10  # characters
_SMALL_COSTS = 32 * 2**10  # bytes of pickle, which a step can afford to read: about 2 ms
_BYTES_PER_PACKED_BYTE = 8  # of ending costs, once they are read


@dataclass(frozen=True, kw_only=True)
class PoolLimits:
    """The launcher has a flag for each."""

    seconds: float  # for one compile, from when a process takes it
    memory: int  # bytes that one compile may add to its process
    workers: int
    cache_bytes: int
    refusal_seconds: float
    sizes: SizeLimits = DEFAULT_SIZES


class CompilerPool:
    def __init__(self, vocabulary: Vocabulary, limits: PoolLimits) -> None:
        """Returns at once, while the first process starts."""
        self.vocabulary = vocabulary
        self._limits = limits
        self._cache = GrammarCache(limits.cache_bytes, limits.refusal_seconds)
        tokens = pack(
            (vocabulary.token_bytes, vocabulary.eos_token_ids, vocabulary.special_token_ids, limits.sizes)
        )
        self._workers = Workers(lambda: WorkerProcess(tokens, limits.memory), limits.workers)

    def compile(self, request: str, gone: Future[None], scope: bytes = b"") -> Grammar:
        """`request` is for `read_request`. Even parsing that is left to the other process.

        Only calls with the same `scope` share a grammar, a compile or a refusal.
        Raises GrammarError, or CancelledError once `gone` is done.
        """
        return self._cache.get(request, lambda job: self._build(request, job), gone, scope)

    def close(self) -> None:
        self._workers.close()

    def _build(self, request: str, job: CompileJob) -> Grammar:
        with self._workers.lend(job, large=len(request) > _LARGE_REQUEST) as worker:
            answer = self._ask(worker, request, job)
        if isinstance(answer, Exception):
            raise answer
        spec, packed = answer
        ending_costs = _receive_costs(packed, job.account)
        if job.abandoned:
            raise CancelledError
        return build_grammar(spec, ending_costs, self.vocabulary, job.account)

    def _ask(self, worker: WorkerProcess, request: str, job: CompileJob) -> Any:
        deadline = time.monotonic() + self._limits.seconds
        ceiling = worker.resident() + self._limits.memory
        try:
            worker.connection.send_bytes(request.encode())
            while not worker.connection.poll(TICK):
                if job.abandoned or self._workers.closed:
                    raise CancelledError
                if worker.resident() > ceiling:
                    raise self._too_much_memory()
                if time.monotonic() > deadline:
                    raise GrammarError(
                        f"compiling it takes more than {self._limits.seconds:g} s "
                        "(--grammar-compile-timeout); make it smaller or simpler"
                    )
                self._workers.want_spare()
            answer = unpack(worker.connection.recv_bytes())
        except (EOFError, OSError):
            ending = worker.kill(grace=1)
            logger.warning("A process ended with %s while it compiled a grammar", ending)
            raise GrammarError(f"the process that compiled it ended with {ending}") from None
        if isinstance(answer, MemoryError) or worker.resident() > ceiling:
            raise self._too_much_memory()
        return answer

    def _too_much_memory(self) -> GrammarError:
        return GrammarError(
            f"compiling it takes more than {self._limits.memory} bytes of memory "
            "(--grammar-compile-memory); make it smaller or simpler"
        )


def _receive_costs(packed: bytes, account: MemoryAccount) -> Callable[[], EndingCosts]:
    """Large costs are read now, because whoever asks for them may be in the middle of a step."""
    account.charge(len(packed) * _BYTES_PER_PACKED_BYTE)
    if len(packed) <= _SMALL_COSTS:
        return lambda: unpack(packed)
    ending_costs: EndingCosts = unpack_slowly(packed)
    return lambda: ending_costs
