"""Describes the machine, and refuses one on which the check could only fail."""

import os
import platform
import sys
from importlib.metadata import requires, version

import torch
from harness import REHEARSAL, report
from packaging.requirements import Requirement

_LEAST_GIB = 38  # for the 8B model and the KV cache of the profile


def main():
    if not (REHEARSAL or torch.cuda.is_available()):
        sys.exit(
            f"make test-gpu needs a GPU, and torch {torch.__version__} finds none. "
            "ARGS=--rehearse runs it on the CPU instead, which says nothing about a GPU"
        )
    for needed in map(Requirement, requires("text-generation-server")):
        if not needed.marker and not needed.specifier.contains(found := version(needed.name), True):
            sys.exit(f"the server needs {needed}, and this machine has {found}")

    if REHEARSAL:
        device = "**A rehearsal on the CPU, with tiny shapes. Its times mean nothing.** No GPU"
    else:
        free, total = (size / 2**30 for size in torch.cuda.mem_get_info())
        device = f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()} with {total:.0f} GiB"
        if free < _LEAST_GIB:
            sys.exit(f"make test-gpu needs {_LEAST_GIB} GiB of GPU memory, and {free:.0f} GiB are free")
    versions = ", ".join(f"{name} {version(name)}" for name in ("transformers", "triton"))
    report(
        f"{device}, {len(os.sched_getaffinity(0))} cores, Python {platform.python_version()}, "
        f"torch {torch.__version__}, {versions}.\n"
    )


if __name__ == "__main__":
    main()
