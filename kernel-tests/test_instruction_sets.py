"""Runs check.cpp on the instructions that this machine may lack: x86's through SIMDe, and Arm's in QEMU.

On Debian for x86-64: apt-get install libsimde-dev qemu-user g++-aarch64-linux-gnu
"""

import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

HERE = Path(__file__).parent
SOURCES = HERE.parent / "server/text_generation_server/kernels/csrc"
CXX = os.environ.get("CXX", "c++")
FLAGS = ["-std=c++17", "-ffp-contract=off", "-fno-strict-aliasing", "-fno-math-errno", f"-I{SOURCES}"]


def build(folder, compiler, *flags):
    def run(*arguments):
        subprocess.run([compiler, *FLAGS, *flags, *arguments], cwd=folder, check=True)

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(lambda source: run("-c", source), [*SOURCES.glob("*/*.cpp"), HERE / "check.cpp"]))
    run("-pthread", *folder.glob("*.o"), "-o", "check")
    return folder / "check"


def digests(*command):
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    return dict(line.split() for line in result.stdout.splitlines())


@pytest.fixture(scope="module")
def native(tmp_path_factory):
    return build(tmp_path_factory.mktemp("native"), CXX, "-O3")


@pytest.fixture(scope="module")
def digest(native):
    """Of the weights as this processor's own sets read them, which `make test` holds against gguf."""
    (digest,) = set(digests(native).values())
    return digest


@pytest.fixture(scope="module")
def arm(tmp_path_factory):
    return build(tmp_path_factory.mktemp("arm"), "aarch64-linux-gnu-g++", "-O3", "-static")


def test_every_set_of_x86(tmp_path, digest):
    check = build(tmp_path, CXX, "-O0", "-Wno-psabi", "-DEMULATE_INTRINSICS", f"-I{HERE / 'simde_headers'}")
    names = ["avx512_bf16", "avx512", "avx512bw", "avx_vnni", "avx2", "portable"]
    assert digests(check) == dict.fromkeys(names, digest)


@pytest.mark.parametrize(
    ("processor", "names"), [("neoverse-n1", ["neon_dot", "portable"]), ("cortex-a72", ["portable"])]
)
def test_arm(arm, digest, processor, names):
    assert digests("qemu-aarch64", "-cpu", processor, arm) == dict.fromkeys(names, digest)


@pytest.mark.parametrize("lacking", ["avx2", "fma", "f16c", "xsave"])
def test_a_set_needs_each_of_its_features(native, lacking):
    assert list(digests("qemu-x86_64", "-cpu", "Haswell", native, "names")) == ["avx2", "portable"]
    assert list(digests("qemu-x86_64", "-cpu", f"Haswell,-{lacking}", native, "names")) == ["portable"]
