"""torchrun's own process, the agent, which starts a launcher again whatever it has failed of."""

import logging
import os
import signal
import threading
import time
from contextlib import suppress
from pathlib import Path

from text_generation_launcher.flags.torchrun import RESTART_COUNT, RUN_ID

logger = logging.getLogger(__name__)

_PROGRAMS = {b"torchrun", b"torch.distributed.run", b"torch.distributed.launch"}
_SHELLS = {b"sh", b"bash", b"dash", b"zsh"}


def end_with_torchrun() -> None:
    """Its workers have sessions of their own, so nothing else tells them that it was killed."""
    parent = os.getppid()

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)

    threading.Thread(target=watch, daemon=True).start()


def stop_torchrun() -> None:
    """No exit status makes it give up, bar 0, which it would report as a success."""
    is_last_try = os.environ.get(RESTART_COUNT) == os.environ.get("TORCHELASTIC_MAX_RESTARTS")
    if RUN_ID not in os.environ or is_last_try:
        return
    with suppress(OSError):
        process = os.getppid()
        # Past a shell script, but no other program: a training job that has started us is not ours to end.
        while _command(process)[0] in _SHELLS:
            process = int(Path(f"/proc/{process}/stat").read_bytes().rpartition(b")")[2].split()[1])
        if _PROGRAMS.intersection(_command(process)[:4]):
            signal.signal(signal.SIGTERM, signal.SIG_IGN)  # it passes that on
            logger.error("Stopping torchrun, since its restarts won't mend that")
            os.kill(process, signal.SIGTERM)


def _command(process: int) -> list[bytes]:
    return [os.path.basename(word) for word in Path(f"/proc/{process}/cmdline").read_bytes().split(b"\0")]
