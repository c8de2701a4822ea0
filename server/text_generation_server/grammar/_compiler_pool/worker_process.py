"""The parent's end of one compiling process."""

import mmap
import os
import signal
import subprocess
import sys
from contextlib import suppress
from multiprocessing.connection import Pipe
from pathlib import Path

_START_SECONDS = 120


class WorkerProcess:
    """The kernel kills it when the thread that created it ends, so that thread must be a lasting one."""

    def __init__(self, vocabulary: bytes, max_bytes: int) -> None:
        """Returns when it is ready for work. Raises OSError or EOFError if it can't start."""
        self.connection, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [
                    sys.executable,
                    "-P",
                    "-m",
                    f"{__package__}.worker_main",
                    str(theirs.fileno()),
                    str(max_bytes),
                ],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env={**os.environ, "OPENBLAS_NUM_THREADS": "1"},
            )
        try:
            self.connection.send_bytes(vocabulary)
            if not self.connection.poll(_START_SECONDS):
                raise TimeoutError(f"no answer in {_START_SECONDS} s")
            self.connection.recv_bytes()
        except BaseException:
            self.kill()
            raise
        self.resident_at_start = self.resident()

    def is_alive(self) -> bool:
        return self._process.poll() is None

    def resident(self) -> int:
        """Its memory in bytes; 0 once it has ended."""
        try:
            pages = Path(f"/proc/{self._process.pid}/statm").read_bytes().split()[1]
        except (OSError, IndexError):
            return 0
        return int(pages) * mmap.PAGESIZE

    def kill(self, grace: float = 0) -> str:
        """Returns how it ended. One that is already on its way out needs some seconds of `grace`."""
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(grace)
        self._process.kill()
        status = self._process.wait()
        self.connection.close()
        return signal.Signals(-status).name if status < 0 else f"status {status}"
