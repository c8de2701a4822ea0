"""Rank 0's end of the hosts. They start when they are needed, and stop when they have long been idle."""

import logging
import pickle
import threading
import time
from collections import deque
from collections.abc import Mapping
from contextlib import suppress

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
_LEAST_CALL_SECONDS = 20  # of processor time that one call may take, or as much as a compile if that is more


class HostLost(Exception):
    def __init__(self, error: Exception, suspect: bool) -> None:
        self.error = error  # for a request that loses too many
        self.suspect = suspect  # whether it was lost to this call, and not to an earlier one


class Host:
    """It runs one call at a time."""

    def __init__(self, compilers: CompilerPool) -> None:
        self.guides: set[int] = set()
        self.keys: set[str] = set()  # of the grammars that it was given since it was last idle
        self.started = threading.Event()  # or failed to
        self.loss: Exception | None = None
        self._compilers = compilers
        self._process: WorkerProcess | None = None
        self._turn = threading.Lock()
        self._dropped: deque[int] = deque()
        self._call: object | None = None  # the one under way
        self._watched: tuple[object, float] = None, 0  # a call, and the processor time when it was first seen
        self._busy_at = self._running_at = time.monotonic()

    def ask(self, method: str, number: int, *arguments: object, grammars: Mapping[str, Compiled]) -> Answer:
        """Raises what the guide raises, or HostLost."""
        self.started.wait()
        with self._turn:
            if number not in self.guides:
                raise GrammarError("its request has ended")
            if self.loss or self._process is None:
                raise HostLost(self.loss or CompilerFailed(), suspect=self._process is None)
            dropped = [self._dropped.popleft() for _ in range(len(self._dropped))]
            self._call = message = pickle.dumps((dropped, method, (number, *arguments)))
            try:
                while isinstance(reply := pickle.loads(self._process.exchange(message)), Question):
                    message = self._answer(reply, grammars)
            except (OSError, EOFError):
                if not self.loss:
                    logger.warning("A process that ran slow grammars has ended")
                raise HostLost(self.stop(CompilerFailed("its process kept ending")), suspect=True) from None
            except BaseException:  # perhaps in the middle of a message
                self.stop(CompilerFailed("its process was interrupted"))
                raise
            finally:
                self._call = None
        if isinstance(reply, Exception):
            raise reply
        assert isinstance(reply, Answer)
        return reply

    def drop(self, number: int) -> None:
        """It takes no lock, so a finalizer may call it."""
        self.guides.discard(number)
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

    def stop(self, why: Exception) -> Exception:
        """Returns the first reason that it was given."""
        self.loss = self.loss or why
        if self._process:
            self._process.kill()
        self.started.set()
        return self.loss

    def watch(self) -> None:
        """Stops it if it is over a limit, or of no more use."""
        assert self._process
        limits, now, call = self._compilers.limits, time.monotonic(), self._call
        usage, most_seconds = self._process.usage(), max(limits.seconds, _LEAST_CALL_SECONDS)
        lasting = call is not None and call is self._watched[0]
        if not lasting:
            self._watched = call, usage.seconds
        self._busy_at = now if self.guides else self._busy_at
        self._running_at = self._running_at if usage.stopped else now
        if usage.resident > self._process.resident_at_start + limits.memory:
            self.stop(GrammarError(f"it needs over {limits.memory} bytes (--grammar-compile-memory)"))
        elif usage.seconds - self._watched[1] > most_seconds:
            self.stop(GrammarError(f"one token takes more than {most_seconds:g} s; make it simpler"))
        elif now - self._running_at > limits.stopped_seconds:
            self.stop(CompilerFailed("its process kept being stopped"))
        elif not self.guides and (lasting or now - self._busy_at > IDLE_SECONDS):
            self.stop(CompilerFailed("its process was idle"))

    def _answer(self, question: Question, grammars: Mapping[str, Compiled]) -> bytes:
        if question.wanted == "grammar":
            return grammars[question.text].packed
        encode = token_index(self._compilers.vocabulary).encode
        return pickle.dumps(list(encode(question.text)) if encode else [])


class Hosts:
    """Guides with the same grammars share a host. Others get their own, up to `--grammar-workers`."""

    def __init__(self, compilers: CompilerPool) -> None:
        self._compilers = compilers
        self._hosts: list[Host] = []
        self._changed = threading.Condition()
        self._closed = False
        # The processes end with this thread, and start with its priority.
        self._keeper = threading.Thread(target=self._keep, name="grammar hosts", daemon=True)
        self._keeper.start()

    def place(self, number: int, keys: set[str]) -> Host:
        """Gives a guide a host, which has it until `drop`."""
        with self._changed:
            if self._closed:
                raise GrammarError("the server is stopping")
            hosts = [host for host in self._hosts if not host.loss]
            host = next((host for host in hosts if keys <= host.keys), None)
            host = host or min(hosts, key=lambda host: len(host.guides), default=None)
            crowded = host and host.guides and not keys <= host.keys
            if host is None or (crowded and len(hosts) < self._compilers.limits.workers):
                self._hosts.append(host := Host(self._compilers))
                self._changed.notify()
            host.keys = keys | host.keys if host.guides else keys
            host.guides.add(number)
            return host

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify()
        self._keeper.join()

    def _keep(self) -> None:
        while not self._closed:
            for host in self._hosts.copy():
                if not host.started.is_set():
                    host.start()
                elif not host.loss:
                    with suppress(OSError):  # a caller has just stopped it
                        host.watch()
            with self._changed:
                self._hosts = [host for host in self._hosts if not host.loss]
                if not self._closed and all(host.started.is_set() for host in self._hosts):
                    self._changed.wait(_TICK if self._hosts else None)
        for host in self._hosts:
            host.stop(GrammarError("the server is stopping"))
