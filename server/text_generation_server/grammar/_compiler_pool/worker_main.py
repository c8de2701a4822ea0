"""The program of a compiling process. Its arguments are a socket's descriptor and a memory cap in bytes.

It reads a vocabulary and the `SizeLimits`, and answers with an empty message. Then it answers each text
for `read_request` with a pickle: an `EngineSpec` and packed `EndingCosts`, or the exception to raise.
"""

import ctypes
import gc
import os
import resource
import signal
import sys
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path

from .._compile import EngineSpec, lower_for_engine, refusing_deep_nesting
from .._engines.llguidance import MAX_STACK, LlguidanceEngine
from .._engines.rehearsal import rehearse
from .._errors import CompilerFailed, GrammarError
from .._runtime.ending_costs import ending_costs_of
from .._size_limits import SizeLimits
from .._source import read_request
from .._tokenizer.token_index import TokenIndex
from .pickling import pack, unpack

_PR_SET_PDEATHSIG = 1
_NICENESS = 10  # a tenth of a core beside a thread of the model


def main(connection: Connection, max_bytes: int) -> None:
    # A thread that watched the parent could not run while native code holds the GIL. If the parent is
    # gone already, the socket says so before any work is done.
    libc = ctypes.CDLL(None)
    libc.prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    token_bytes, eos, special, sizes = unpack(connection.recv_bytes())
    tokens = TokenIndex(token_bytes, eos, special, encode=None)
    llguidance = LlguidanceEngine(tokens)
    gc.freeze()
    if trim := getattr(libc, "malloc_trim", None):  # glibc keeps what building those has freed
        trim(0)
    _restrain(max_bytes)
    connection.send_bytes(b"")
    while True:
        connection.send_bytes(pack(_answer(connection.recv_bytes(), tokens, llguidance, sizes)))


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


def _answer(
    request: bytes, tokens: TokenIndex, llguidance: LlguidanceEngine, sizes: SizeLimits
) -> tuple[EngineSpec, bytes] | Exception:
    try:
        with refusing_deep_nesting():
            spec, ir = lower_for_engine(read_request(request.decode(), sizes), tokens, sizes)
            if isinstance(spec.engine, str):
                rehearse(ir, llguidance)
                llguidance.compile(spec.engine)  # what crashes or never ends does so here, not in the parent
            return spec, pack(ending_costs_of(ir, tokens))
    except GrammarError as error:
        return GrammarError(str(error))
    except MemoryError:
        return MemoryError()
    except Exception as error:  # our fault, not the grammar's
        traceback.print_exc()
        return CompilerFailed(f"the compiler raised {type(error).__name__}")


if __name__ == "__main__":
    with suppress(EOFError, OSError):  # the parent is gone, perhaps in the middle of a message
        main(Connection(int(sys.argv[1])), int(sys.argv[2]))
