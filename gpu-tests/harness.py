"""What run.py tells its jobs: the device, the scale, and where files go."""

import os
from pathlib import Path

import torch

if "GPU_TESTS_WORK" not in os.environ:
    raise SystemExit("run this through `make test-gpu`, whose ARGS may name a single job")

WORK = Path(os.environ["GPU_TESTS_WORK"])
REPORT = Path(os.environ["GPU_TESTS_REPORT"])
REHEARSAL = bool(os.environ["GPU_TESTS_REHEARSAL"])
DEVICE = torch.device("cpu" if REHEARSAL else "cuda:0")


def scaled(real, rehearsed):
    return rehearsed if REHEARSAL else real


def synchronize():
    torch.get_device_module(DEVICE).synchronize()


def report(text=""):
    """Adds lines to the part's report, and to its log."""
    print(text)
    with REPORT.open("a") as file:
        file.write(f"{text}\n")


def report_row(*cells):
    report(f"| {' | '.join(map(str, cells))} |")


def report_header(*cells):
    report_row(*cells)
    report("|---" * len(cells) + "|")


if REHEARSAL:
    from cpu_as_gpu import stand_in

    stand_in()
