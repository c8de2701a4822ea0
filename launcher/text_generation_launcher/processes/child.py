"""One child process: the router or a shard."""

import contextlib
import os
import signal
import subprocess
import sys
from collections.abc import Sequence

from text_generation_proto.flags import FLAGS
from text_generation_proto.launch import HUNG, READY, TRANSIENT, Settings, StartupError

EXIT_SECONDS = 5  # that a process gets to send its last errors, or to die
_ENVIRONMENT = {
    # The kernels have their own threads, and these libraries' pools would only compete with them.
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
    "GRPC_VERBOSITY": "ERROR",
}
# The children that need these get them in their settings.
_SECRETS = ("SHARD_SECRET", *(flag.variable for flag in FLAGS if flag.secret))


class ChildFailed(StartupError):
    """A process ended, or said why it can't start."""

    def __init__(self, message: str, status: int = 1, *, transient: bool) -> None:
        super().__init__(message, transient=transient)
        self.status = status


class Child:
    def __init__(self, name: str, module: str, settings: Settings, pass_fds: Sequence[int] = ()) -> None:
        self.name = name
        self.answers, writer = os.pipe()
        # In a session of its own, Ctrl-C reaches the launcher alone, which then sets the order.
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", module, str(writer)],
            stdin=subprocess.PIPE,
            bufsize=0,
            pass_fds=(writer, *pass_fds),
            env=_ENVIRONMENT | {name: value for name, value in os.environ.items() if name not in _SECRETS},
            start_new_session=True,
        )
        os.close(writer)
        assert self._process.stdin
        self._process.stdin.write(settings.encode())

    def read_answer(self) -> str:
        """READY, or why the shards hang. The pipe also becomes readable when the child ends."""
        data = bytearray()
        while (byte := os.read(self.answers, 1)) not in (b"", b"\n"):
            data += byte
        line = data.decode(errors="replace")
        if line == READY or line.startswith(HUNG):
            return line.removeprefix(HUNG)
        if line:
            raise ChildFailed(line.removeprefix(TRANSIENT), transient=line.startswith(TRANSIENT))
        status = self._process.wait()
        how = f"was killed by {signal.Signals(-status).name}" if status < 0 else f"ended with status {status}"
        raise ChildFailed(f"{self.name} {how}", status, transient=True)

    def send(self, how: signal.Signals) -> None:
        self._process.send_signal(how)

    def stop(self, how: signal.Signals, seconds: float) -> None:
        """Sends the signal, and gives the process that long to end."""
        self.send(how)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(seconds)

    def close(self, seconds: float) -> None:
        """Kills it first, since a child that sees its input end takes the launcher for gone."""
        self.stop(signal.SIGKILL, seconds)
        assert self._process.stdin
        self._process.stdin.close()
        os.close(self.answers)
