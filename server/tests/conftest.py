import fcntl
import hashlib
import platform
import subprocess
import sysconfig
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

SOURCES = Path(__file__).parents[1] / "text_generation_server/kernels/csrc"
EMULATED = "-emulated"


def pytest_generate_tests(metafunc):
    if "isa" in metafunc.fixturenames:
        from text_generation_server.kernels import available_isas

        names = available_isas()
        if platform.machine() == "x86_64":
            names += [name + EMULATED for name in ("avx512_bf16", "avx512") if name not in names]
        metafunc.parametrize("isa", names, indirect=True)


@pytest.fixture
def isa(request):
    """Each instruction set that runs here. Where AVX-512 doesn't, a build that emulates it."""
    name = request.param.removesuffix(EMULATED)
    return name if name == request.param else (request.getfixturevalue("emulating_build"), name)


@pytest.fixture(scope="session")
def emulating_build(pytestconfig):
    """Built by the first worker that asks, and kept in pytest's cache while its inputs stay the same."""
    import pybind11

    from text_generation_server.kernels import available_isas

    compiler = ["c++", "-std=c++17", "-fPIC", "-fvisibility=hidden", "-Wno-psabi", "-DEMULATE_AVX512"]
    compiler += ["-ffp-contract=off", "-fno-strict-aliasing"]
    if "avx2" in available_isas():  # faster to compile and to run, and rounds the same
        compiler.append("-mavx2")
    compiler += [f"-I{pybind11.get_include()}", f"-I{sysconfig.get_path('include')}"]
    inputs = [compiler, subprocess.check_output(["c++", "--version"]), pybind11.__version__]
    inputs += [(path.name, path.read_bytes()) for path in (Path(__file__), *sorted(SOURCES.rglob("*.*")))]

    cache = pytestconfig.cache.mkdir("emulated")
    built = cache / f"{hashlib.sha256(repr(inputs).encode()).hexdigest()}.so"
    with (cache / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not built.exists():
            with tempfile.TemporaryDirectory(dir=cache) as folder:
                build(compiler, Path(folder)).rename(built)
    return built


def build(compiler, folder):
    def compile_one(source):
        level = "-O1" if source.stem.startswith("avx512") else "-O0"
        subprocess.run([*compiler, level, "-c", source], cwd=folder, check=True)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(compile_one, SOURCES.rglob("*.cpp")))
    subprocess.run(["c++", "-shared", *folder.glob("*.o"), "-o", folder / "_native.so"], check=True)
    return folder / "_native.so"
