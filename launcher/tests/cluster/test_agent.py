"""Which process is stopped for a fault that no restart mends."""

import os
import shlex
import signal
import subprocess
import sys

import pytest

STOP = [sys.executable, "-c", "from text_generation_launcher.cluster.agent import *; stop_torchrun()"]
RUN = "import subprocess, sys; subprocess.run(sys.argv[1:], check=True)"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "command", "stopped"),
    [
        ("torchrun", STOP, True),
        ("torchrun", ["sh", "-c", f"{shlex.join(STOP)}; true"], True),
        ("torchrun", [sys.executable, "-c", RUN, *STOP], False),
        ("other", STOP, False),
    ],
)
def test_only_a_torchrun_that_started_the_launcher_is_stopped(tmp_path, name, command, stopped):
    (tmp_path / name).write_text(RUN)
    variables = {
        "TORCHELASTIC_RUN_ID": "a",
        "TORCHELASTIC_RESTART_COUNT": "0",
        "TORCHELASTIC_MAX_RESTARTS": "9",
    }
    ended = subprocess.run(
        [sys.executable, tmp_path / name, *command], env=os.environ | variables, timeout=60
    )
    assert ended.returncode == (-signal.SIGTERM if stopped else 0)
