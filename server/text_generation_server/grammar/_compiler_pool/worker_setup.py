"""How a `WorkerProcess` begins. Its arguments are a socket's descriptor and a memory cap in bytes."""

import ctypes
import gc
import os
import resource
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path

from .._engines.llguidance_lexers import MAX_STACK
from .._size_limits import SizeLimits
from .._vocabulary import Vocabulary
from .pickling import unpack

_PR_SET_PDEATHSIG = 1
_NICENESS = 10  # beside a thread of the model, a tenth of a core and what that yields as it waits


def run_worker(main: Callable[[Connection, Vocabulary, SizeLimits], None]) -> None:
    """Reads a vocabulary and the `SizeLimits`, answers with an empty message, and calls `main`."""
    # A thread that watched the parent could not run while native code holds the GIL. If the parent is
    # gone already, the socket says so before any work is done.
    libc = ctypes.CDLL(None)
    libc.prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    connection = Connection(int(sys.argv[1]))
    with suppress(EOFError, OSError):  # the parent is gone, perhaps in the middle of a message
        token_bytes, eos, special, sizes = unpack(connection.recv_bytes())
        vocabulary = Vocabulary(token_bytes, eos_token_ids=eos, special_token_ids=special)
        gc.freeze()
        if trim := getattr(libc, "malloc_trim", None):  # glibc keeps what building that has freed
            trim(0)
        _restrain(int(sys.argv[2]))
        connection.send_bytes(b"")
        main(connection, vocabulary, sizes)


def _restrain(max_bytes: int) -> None:
    os.nice(_NICENESS)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # The parent enforces the cap on resident memory. This one stops an allocation that would outrun it,
    # and is looser because it also counts pages that are never touched.
    data = int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()
    backstop = data + 2 * max_bytes + MAX_STACK + 2**28
    with suppress(ValueError):  # the operator has set a lower one
        resource.setrlimit(resource.RLIMIT_DATA, (backstop, backstop))
    with suppress(OSError):  # if the machine runs out first, the kernel should pick this process
        Path("/proc/self/oom_score_adj").write_text("1000")
