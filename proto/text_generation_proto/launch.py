"""How the launcher starts a child process, and how the child answers.

A child reads its settings as one line of JSON from standard input, which keeps them off the command
line. The launcher then holds that pipe open: its end tells the child that the launcher is gone.
The child answers with one line, `ready` or the reason why not, on the descriptor named in argv. The router
may later say there that the shards hang or, if remote, are lost; and it is `ready` again when they are back.
A reason is marked if a restart may mend it. A shard under torchrun repeats `ready` every second.
"""

import ctypes
import faulthandler
import json
import logging
import os
import signal
import sys
import threading
from collections.abc import Callable
from dataclasses import asdict, field
from typing import NoReturn, TypeVar

from text_generation_proto import flags, private_folder
from text_generation_proto.logs import configure_logging
from text_generation_proto.remote import PING_SECONDS

READY = "ready"
HUNG = "hung: "
TRANSIENT = "transient: "

_PR_SET_PDEATHSIG = 1


class StartupError(Exception):
    """The server can't start. The message is for the user, and says what to change."""

    def __init__(self, message: str, *, transient: bool = False) -> None:
        super().__init__(message)
        self.transient = transient  # a restart may mend it, as when the cause is another process or host


class CommonFlags(
    flags.ModelFlags,
    flags.ShardingFlags,
    flags.BudgetFlags,
    flags.ShortcutFlags,
    flags.GrammarFlags,
    flags.WarperFlags,
):
    """The sections that both the router and the shards read."""


class RouterFlags(
    flags.AccessFlags, flags.RequestFlags, flags.ConnectionFlags, flags.ImageFlags, flags.RunningFlags
):
    """The sections that no shard gets."""


class Settings(CommonFlags):
    private_folder: str  # readable by this user alone, for as long as no cleaner has removed it
    handover: int = -1  # an end of the socket pair over which the shards give the router their sockets
    log_level: str
    json_logs: bool
    secret: str | None = field(default=None, repr=False)  # of calls over TCP
    shared_settings: dict[str, str] = field(default_factory=dict)  # to compare with other launchers' children
    given_flags: list[str] = field(default_factory=list)  # their keys, for the same purpose
    chat_templates: dict[str, str] = field(default_factory=dict)  # by name; empty to use the model's own
    template_tokens: dict[str, str] = field(default_factory=dict)  # such as bos_token, from the same file

    def encode(self) -> bytes:
        return json.dumps(asdict(self)).encode() + b"\n"


class ShardSettings(Settings, flags.GpuFlags):
    rank: int
    local_rank: int  # among the shards of this host
    local_shards: int
    rendezvous: str  # a file in memory through which the ranks meet; each group has a new one
    address: str | None = None  # under torchrun, where to listen; the ranks then meet in its store
    interface: str = "lo"  # over which the ranks exchange tensors
    step_timeout: float = 600  # after which a call of a warper or a grammar counts as hung
    ping_seconds: float = PING_SECONDS  # of silence, after which the router counts as cut off
    model_folder: str  # or a GGUF file
    # The LoRA adapters by name, in the order in which `Span.adapter` counts them from 1.
    adapter_folders: dict[str, str] = field(default_factory=dict)
    draft_folder: str | None = None  # the same for --draft-model; only rank 0 needs it
    device: str  # "cpu", or "cuda" for the visible GPU whose number is the local rank
    check_only: bool = False  # before a download: answer whether the model would be served, and end
    gguf_sizes: dict[str, int] = field(default_factory=dict)  # the other files of its repository, by tag


class RouterSettings(Settings, RouterFlags, flags.AddressFlags):
    listener: int  # the descriptor of a socket that is bound but not yet listening
    first_shard: str | None = None  # the address of rank 0, if torchrun starts the shards
    model_sha: str | None
    compute_type: str | None  # for the x-compute-type header


S = TypeVar("S", bound=Settings)


def token_limits(settings: flags.BudgetFlags, positions: int, capacity: int) -> tuple[int, int]:
    """The most tokens of a prompt and of a request, for a model's positions and a KV cache's tokens."""
    total = settings.max_total_tokens or min(positions, capacity)
    if total > positions:
        raise StartupError(f"--max-total-tokens {total} exceeds the model's {positions} positions")
    if total > capacity:
        raise StartupError(
            f"--max-total-tokens {total} exceeds the KV cache's {capacity} tokens; "
            "lower it, or raise --max-batch-total-tokens"
        )
    prompt = settings.max_input_tokens or total - 1
    if not 0 < prompt < total:
        raise StartupError(f"--max-input-tokens {prompt} must be below the {total} total tokens of a request")
    return prompt, total


def gigabytes(size: int) -> str:
    return f"{size / 1e9:,.{1 if size >= 1e10 else 2}f} GB"


def run_child(kind: type[S], main: Callable[[S, Callable[[], None]], None]) -> NoReturn:
    """Call `main(settings, announce_ready)`. Heavy imports belong in `main`, so that they are watched."""
    # The thread below can't run in a process that is frozen, or whose GIL native code holds. So the kernel
    # kills a shard with its launcher, and wakes the router, which has the private folder to remove.
    last_signal = signal.SIGCONT if kind is RouterSettings else signal.SIGKILL
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(last_signal))
    settings = kind(**json.loads(sys.stdin.buffer.readline()))
    threading.Thread(target=_exit_with_launcher, args=(settings,), daemon=True).start()
    configure_logging(settings.log_level, settings.json_logs)
    faulthandler.register(signal.SIGUSR1)

    status = 1
    try:
        main(settings, lambda: _answer(READY))
        status = 0
    except StartupError as error:
        _answer(TRANSIENT * error.transient + str(error))
    except Exception as error:
        logging.getLogger(__name__).exception("Unexpected failure")
        # These may be the machine's state, or torch's word for a lost rank.
        transient = isinstance(error, RuntimeError | OSError | MemoryError)
        if isinstance(settings, ShardSettings) and not transient:
            _answer(f"shard {settings.rank} failed with {type(error).__name__}: {error}")
    os._exit(status)  # threads that wait in native code would hold up a normal exit


def release_memory() -> None:
    """Gives the system what has been freed, which glibc would keep. Reading a tokenizer leaves much."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def report_hang(reason: str) -> None:
    """Has the launcher restart the shards."""
    _answer(HUNG + reason)


def abandon(reason: str, transient: bool = True) -> NoReturn:
    """Ends this child from any thread."""
    _answer(TRANSIENT * transient + reason)
    os._exit(1)


def _answer(line: str) -> None:
    os.write(int(sys.argv[1]), " ".join(line.split()).encode(errors="replace") + b"\n")


def _exit_with_launcher(settings: Settings) -> None:
    while os.read(sys.stdin.fileno(), 1):
        pass
    private_folder.remove(settings.private_folder)
    os._exit(1)
