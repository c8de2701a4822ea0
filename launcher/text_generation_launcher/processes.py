"""Starts the router and the shards, watches them, and stops them."""

import contextlib
import os
import selectors
import signal
import subprocess
import sys
from collections.abc import Sequence

from text_generation_proto.launch import READY, Settings, StartupError

_ENVIRONMENT = {
    # The kernels have their own threads, and these libraries' pools would only compete with them.
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
    "GRPC_VERBOSITY": "ERROR",
}


class ChildFailed(StartupError):
    """A process ended, or said why it can't start."""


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
            env=_ENVIRONMENT | {name: value for name, value in os.environ.items() if name != "API_KEY"},
            start_new_session=True,
        )
        os.close(writer)
        assert self._process.stdin
        self._process.stdin.write(settings.encode())

    def read_answer(self) -> None:
        """Returns if the child said that it is ready. The pipe also becomes readable when it ends."""
        line = os.read(self.answers, 1 << 16).decode(errors="replace").strip()
        if line == READY:
            return
        if line:
            raise ChildFailed(line)
        status = self._process.wait()
        how = f"was killed by {signal.Signals(-status).name}" if status < 0 else f"ended with status {status}"
        raise ChildFailed(f"{self.name} {how}")

    def stop(self, how: signal.Signals, seconds: float) -> None:
        """Sends the signal, and gives the process that long to end."""
        self._process.send_signal(how)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(seconds)


def wait_until_ready(children: Sequence[Child]) -> None:
    """Raises ChildFailed as soon as any child fails."""
    _watch(children, answers=len(children))


def wait_for_failure(children: Sequence[Child]) -> None:
    _watch(children, answers=sys.maxsize)


def _watch(children: Sequence[Child], answers: int) -> None:
    with selectors.DefaultSelector() as selector:
        for child in children:
            selector.register(child.answers, selectors.EVENT_READ, child)
        while answers > 0:
            # Shards come first, as the router ends when it loses one.
            for child in sorted((key.data for key, _ in selector.select()), key=children.index):
                child.read_answer()
                answers -= 1
