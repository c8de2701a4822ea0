"""Starts the real launcher on the GPU."""

import os
import re
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

from harness import scaled
from random_models import GRAPH_SIZES, STEP_TOKENS, folder_of
from serving import Server

_TINY_FLAGS = ["--max-batch-prefill-tokens", STEP_TOKENS, "--cuda-graphs", ",".join(map(str, GRAPH_SIZES))]
# An aborted shard's last words must still get through. A line for each answer would bury the rest.
_COPY_LOG = '''trap "" ABRT; tee "$0" | grep --line-buffered --invert-match " status=200 "'''


@contextmanager
def launched(folder, *flags, **process_options):
    """The server and what it logged as it started. Its log also goes to ours as it comes."""
    with (
        tempfile.NamedTemporaryFile() as log,
        subprocess.Popen(["sh", "-c", _COPY_LOG, log.name], stdin=subprocess.PIPE) as tee,
        Server(folder, *scaled([], _TINY_FLAGS), *flags, stderr=tee.stdin, **process_options) as server,
    ):
        yield server, Path(log.name).read_text()


def launched_on_one_gpu(model):
    """The GPU is named, so that a failure to find it spoils only test_launcher.py."""
    return launched(folder_of(model), "--num-shard", 1, env={"CUDA_VISIBLE_DEVICES": "0"} | os.environ)


def metric(server, name):
    """The sum over its labels."""
    values = re.findall(rf"^{name}(?:\{{.*\}})? (\S+)$", server.http.get("/metrics").text, re.M)
    assert values, f"/metrics has no {name}"
    return sum(map(float, values))


def graph_sizes(log):
    return [int(size) for size in re.findall(r"\d+", re.search(r"CUDA graphs: (.*)", log)[1])]
