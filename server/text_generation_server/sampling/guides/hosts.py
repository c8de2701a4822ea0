"""Rank 0's end of the hosts. They start when they are needed, and stop when they have long been idle."""

import logging
import pickle
import threading
import time
from collections import Counter, deque
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

from text_generation_server.grammar import GrammarError
from text_generation_server.grammar.internal import (
    Compiled,
    CompilerFailed,
    CompilerPool,
    WorkerProcess,
    token_index,
)
from text_generation_server.sampling.guides.host_messages import Answer, Question

logger = logging.getLogger(__name__)

IDLE_SECONDS = 60.0
_TICK = 0.1  # seconds between looks at the hosts
# Seconds of processor time for one call.
_SHARED_CALL_SECONDS = 2  # while guides of other grammars wait for the host
_LONGEST_CALL_SECONDS = 60  # or as much as a compile may take. The engine's own backstops come before this
_STOPPING = "the shard is stopping"


class HostLost(Exception):
    def __init__(self, blame: Exception | None) -> None:
        self.blame = (
            blame  # why, if this guide is the likeliest cause. A GrammarError means that it surely is
        )


class _Loss(NamedTuple):
    why: Exception
    culprit: int | None


class Host:
    """It runs one call at a time. Guides are known by their numbers."""

    def __init__(self, compilers: CompilerPool) -> None:
        self.guides: dict[int, set[str]] = {}  # with the keys of their grammars
        self.keys: set[str] = set()  # of the grammars that it was given since it was last idle
        self.for_suspects = False
        self.started = threading.Event()  # or failed to
        self.loss: _Loss | None = None
        self._compilers = compilers
        self._process: WorkerProcess | None = None
        self._turn = threading.Lock()
        self._dropped: deque[int] = deque()
        self._caller = -1  # the guide that has had the latest call
        self._call: object | None = None  # the one under way
        self._watched: tuple[object, float] = None, 0  # a call, and the processor time when it was first seen
        self._added = 0  # bytes, since it started
        self._added_by: Counter[int] = Counter()
        self._busy_at = self._running_at = time.monotonic()

    def ask(self, method: str, number: int, *arguments: object, grammars: Mapping[str, Compiled]) -> Answer:
        """Raises what the guide raises, or HostLost."""
        self.started.wait()
        with self._turn:
            if number not in self.guides:
                raise GrammarError("its request has ended")
            if self.loss or self._process is None:
                raise self._lost(number)
            dropped = [self._dropped.popleft() for _ in range(len(self._dropped))]
            message = pickle.dumps((dropped, method, (number, *arguments)))
            self._caller, self._call = number, message
            try:
                while isinstance(reply := pickle.loads(self._process.exchange(message)), Question):
                    message = self._answer(reply, grammars)
            except (OSError, EOFError):
                if not self.loss:
                    logger.warning("A process that ran slow grammars has ended")
                self.stop(CompilerFailed("its process kept ending"), number)
                raise self._lost(number) from None
            except BaseException:  # perhaps in the middle of a message
                self.stop(CompilerFailed("its process was interrupted"), number)
                raise
            finally:
                self._call = None
        if isinstance(reply, Exception):
            raise reply
        assert isinstance(reply, Answer)
        return reply

    def drop(self, number: int) -> None:
        """It takes no lock, so a finalizer may call it."""
        self.guides.pop(number, None)
        self._dropped.append(number)

    def start(self) -> None:
        try:
            self._process = self._compilers.start_process(f"{__package__}.host_main")
            logger.info("A process has started for requests with large or slow grammars")
        except (OSError, EOFError, RuntimeError) as error:  # the last is for a lack of threads
            logger.error("A process for slow grammars failed to start: %r", error)
            self.stop(CompilerFailed("no process to run it could be started"))
        self._busy_at = self._running_at = time.monotonic()
        self.started.set()

    def stop(self, why: Exception, culprit: int | None = None) -> None:
        """The first reason counts."""
        self.loss = self.loss or _Loss(why, culprit)
        if self._process:
            self._process.kill()
        self.started.set()

    def watch(self, last: bool) -> None:
        """Stops it if it is over a limit, or of no more use. The `last` host waits for the next request."""
        assert self._process
        now, caller, guides = time.monotonic(), self._caller, self.guides.copy()
        usage = self._process.usage()
        self._watch_memory(usage.resident - self._process.resident_at_start, caller, guides)
        self._watch_call(usage.seconds, caller, guides)
        self._busy_at = now if guides else self._busy_at
        self._running_at = self._running_at if usage.stopped else now
        if now - self._running_at > self._compilers.limits.stopped_seconds:
            self.stop(CompilerFailed("its process kept being stopped"), caller)
        elif not (guides or self._process.is_ready()):
            self.stop(CompilerFailed("its process had ended"))
        elif now - self._busy_at > IDLE_SECONDS and not (last and self._process.is_lean()):
            self.stop(CompilerFailed("its process was idle"))

    def _watch_memory(self, added: int, caller: int, guides: Mapping[int, set[str]]) -> None:
        """The guide that has added most is blamed, and not the one whose call passes the limit."""
        self._added_by[caller] += added - self._added
        self._added, self._added_by = added, Counter({number: self._added_by[number] for number in guides})
        if added > (most := self._compilers.limits.memory):
            culprit, share = next(iter(self._added_by.most_common(1)), (None, 0))
            why = f"its process needs over {most} bytes (--grammar-compile-memory)"
            self.stop(GrammarError(why) if share > 0.9 * most else CompilerFailed(why), culprit)

    def _watch_call(self, used: float, caller: int, guides: Mapping[int, set[str]]) -> None:
        call, (watched, since) = self._call, self._watched
        if call is None or call is not watched:
            self._watched = call, used
        elif used - since > (most := max(self._compilers.limits.seconds, _LONGEST_CALL_SECONDS)):
            self.stop(GrammarError(f"one token takes more than {most:g} s; make it simpler"), caller)
        elif not guides or (used - since > _SHARED_CALL_SECONDS and self._holds_up(caller, guides)):
            self.stop(CompilerFailed("it kept other requests waiting"), caller)

    def _holds_up(self, caller: int, guides: Mapping[int, set[str]]) -> bool:
        if caller not in guides:
            return True
        return not self.for_suspects and any(keys != guides[caller] for keys in guides.values())

    def _lost(self, number: int) -> HostLost:
        assert self.loss
        return HostLost(self.loss.why if self.loss.culprit == number or not self._process else None)

    def _answer(self, question: Question, grammars: Mapping[str, Compiled]) -> bytes:
        if question.wanted == "grammar":
            return grammars[question.text].packed
        encode = token_index(self._compilers.vocabulary).encode
        return pickle.dumps(list(encode(question.text)) if encode else [])


class Hosts:
    """Guides with the same grammars share a host. Others get their own, up to `--grammar-workers`.

    One more is for the *suspects*, whose requests have been blamed for the loss of a host.
    """

    def __init__(self, compilers: CompilerPool) -> None:
        self._compilers = compilers
        self._hosts: list[Host] = []
        self._changed = threading.Condition()
        self._closed = False
        # The processes end with this thread, and start with its priority.
        self._keeper = threading.Thread(target=self._keep, name="grammar hosts", daemon=True)
        self._keeper.start()

    def place(self, number: int, keys: set[str], suspect: bool) -> Host:
        """Gives a guide a host, which has it until `drop`."""
        with self._changed:
            if self._closed:
                raise CompilerFailed(_STOPPING)
            if (host := self._choose(keys, suspect)) is None:
                self._hosts.append(host := Host(self._compilers))
                self._changed.notify()
            if not host.guides:
                host.keys, host.for_suspects = set(), suspect
            host.keys |= keys
            host.guides[number] = keys
            return host

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify()
        self._keeper.join()

    def _choose(self, keys: set[str], suspect: bool) -> Host | None:
        """None for a new one."""
        hosts = [host for host in self._hosts if not host.loss]
        idle = [host for host in hosts if not host.guides]
        suspects = [host for host in hosts if host.for_suspects and host not in idle]
        usual = [host for host in hosts if host not in suspects]
        if suspect:
            return next(iter(suspects + idle), None)
        if found := [host for host in suspects + usual if keys and keys <= host.keys] + idle:
            return found[0]
        full = len(usual) >= self._compilers.limits.workers
        return min(usual, key=lambda host: len(host.guides)) if full else None

    def _keep(self) -> None:
        while not self._closed:
            for host in self._hosts.copy():
                if not host.started.is_set():
                    host.start()
                elif not host.loss:
                    with suppress(OSError):  # a caller has just stopped it
                        host.watch(last=all(other is host or other.loss for other in self._hosts))
            with self._changed:
                self._hosts = [host for host in self._hosts if not host.loss]
                if not self._closed and all(host.started.is_set() for host in self._hosts):
                    self._changed.wait(_TICK if self._hosts else None)
        for host in self._hosts:
            host.stop(CompilerFailed(_STOPPING))
