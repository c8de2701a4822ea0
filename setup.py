"""Builds the CPU kernels. Everything else about the package is in pyproject.toml."""

from glob import glob

from pybind11.setup_helpers import ParallelCompile, Pybind11Extension
from setuptools import setup

SOURCES = "server/text_generation_server/kernels/csrc"

ParallelCompile().install()
setup(
    ext_modules=[
        Pybind11Extension(
            "text_generation_server.kernels._native",
            sorted(glob(f"{SOURCES}/*.cpp")),
            depends=sorted(glob(f"{SOURCES}/*.h")),
            cxx_std=17,
            optional=True,  # without a compiler, the transformers backend serves
            # No -march: each instruction set names its own target, and one is chosen at run time.
            # Contraction would let the compiler round a row differently in tiles of different heights.
            extra_compile_args=["-O3", "-ffp-contract=off", "-fno-strict-aliasing", "-fno-math-errno"],
        )
    ]
)
