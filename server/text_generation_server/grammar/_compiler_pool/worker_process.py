"""The parent's end of one process for grammars."""

import mmap
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import Future, wait
from contextlib import suppress
from multiprocessing.connection import Pipe
from typing import NamedTuple

TICK = 0.05  # seconds between looks at a job that is waiting or running
_START_SECONDS = 120
_MAX_LEFTOVER = 64 * 2**20  # bytes that its work may leave behind in a process that is kept for more


class Usage(NamedTuple):
    seconds: float  # of processor time
    resident: int  # bytes
    stopped: bool  # as by SIGSTOP


class WorkerProcess:
    """The kernel kills it when the thread that created it ends, so that thread must be a lasting one."""

    def __init__(self, program: str, vocabulary: bytes, max_bytes: int) -> None:
        """Returns when `program`, a module, is ready. Raises OSError or EOFError if it can't start."""
        self._connection, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", program, str(theirs.fileno()), str(max_bytes)],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env={**os.environ, "OPENBLAS_NUM_THREADS": "1"},
            )
        self._exchanging = threading.Lock()
        try:
            ready, deadline = self.ask(vocabulary), time.monotonic() + _START_SECONDS
            while not wait([ready], TICK).done:
                if self.usage().stopped or time.monotonic() > deadline:
                    raise TimeoutError(f"it was stopped, or gave no answer in {_START_SECONDS} s")
            ready.result()
            self.resident_at_start = self.usage().resident
        except BaseException:
            self.kill()
            raise

    def exchange(self, message: bytes) -> bytes:
        """Blocks until the answer, or until `kill`. Raises OSError or EOFError."""
        with self._exchanging:
            self._connection.send_bytes(message)
            return self._connection.recv_bytes()

    def ask(self, message: bytes) -> Future[bytes]:
        """Never blocks, as a process may stop in mid-message. The error is an OSError or an EOFError."""
        answer: Future[bytes] = Future()

        def exchange() -> None:
            try:
                answer.set_result(self.exchange(message))
            except Exception as error:
                answer.set_exception(error)

        threading.Thread(target=exchange, name="grammar exchange", daemon=True).start()
        return answer

    def is_ready(self) -> bool:
        with suppress(OSError):
            return self._process.poll() is None and not self.usage().stopped
        return False

    def is_lean(self) -> bool:
        with suppress(OSError):
            return self.usage().resident < self.resident_at_start + _MAX_LEFTOVER
        return False

    def usage(self) -> Usage:
        """May raise OSError."""
        with open(f"/proc/{self._process.pid}/stat", "rb") as file:
            fields = file.read().rpartition(b")")[2].split()  # from the third of proc_pid_stat(5)
        seconds = (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")
        return Usage(seconds, int(fields[21]) * mmap.PAGESIZE, fields[0] in (b"T", b"t"))

    def kill(self, grace: float = 0) -> int:
        """Returns its status, or minus its signal. One that is on its way out needs seconds of `grace`."""
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(grace)
        self._process.kill()
        status = self._process.wait()
        with self._exchanging:
            self._connection.close()
        return status
