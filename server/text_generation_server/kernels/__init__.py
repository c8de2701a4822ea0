"""The C++ kernels for the CPU, and the buffers and weight layout that they expect.

They are missing where the package was installed without a compiler. Then `BUILT` is the only name here.
"""

from importlib.util import find_spec
from typing import TYPE_CHECKING

BUILT = find_spec(f"{__name__}._native") is not None

if BUILT or TYPE_CHECKING:
    from text_generation_server.kernels._native import (
        Program,
        Runtime,
        available_isas,
        block_formats,
        convolution_words,
        head_words,
        scan_words,
    )

__all__ = [
    "BUILT",
    "Program",
    "Runtime",
    "available_isas",
    "block_formats",
    "convolution_words",
    "head_words",
    "scan_words",
]
