"""Builds the CPU kernels. Everything else about the package is in pyproject.toml."""

import sys
from contextlib import suppress
from glob import glob
from pathlib import Path

from pybind11.setup_helpers import ParallelCompile, Pybind11Extension
from setuptools import setup
from setuptools.command.build_ext import build_ext

SOURCES = "server/text_generation_server/kernels/csrc"
WITHOUT_KERNELS = """
text-generation-server: the C++ kernels could not be built. Every model will still be served, but several
times slower on a CPU, and without --quantize. To get them, install a C++17 compiler and then this again.
"""


class BuildKernels(build_ext):
    def run(self):
        super().run()
        if not Path(self.get_ext_fullpath(self.extensions[0].name)).exists():
            print(WITHOUT_KERNELS, file=sys.stderr)
            # pip shows a build's output only if the build fails, or with -v.
            if not sys.stderr.isatty():
                with suppress(OSError), open("/dev/tty", "w") as terminal:
                    print(WITHOUT_KERNELS, file=terminal)


ParallelCompile().install()
setup(
    cmdclass={"build_ext": BuildKernels},
    ext_modules=[
        Pybind11Extension(
            "text_generation_server.kernels._native",
            sorted(glob(f"{SOURCES}/**/*.cpp", recursive=True)),
            depends=sorted(glob(f"{SOURCES}/**/*.h", recursive=True)),
            cxx_std=17,
            optional=True,  # without a compiler, the transformers backend serves
            # No -march: each instruction set names its own target, and one is chosen at run time.
            # Contraction would let the compiler round a row differently in tiles of different heights.
            extra_compile_args=["-O3", "-ffp-contract=off", "-fno-strict-aliasing", "-fno-math-errno"],
        )
    ],
)
