"""Starts `vllm serve` on the CPU for the tests, and is the plugin that it loads."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
import tomllib
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONTEXT = 128
ROOT = Path(__file__).parents[1]
ENVIRONMENT = {
    **os.environ,
    "PYTHONPATH": os.pathsep.join(str(ROOT / each) for each in ("server", "proto", "host-tests")),
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # no process for the worker alone
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
}
# So little room that prompts are read in chunks, and requests wait and are preempted.
_TIGHT = (
    f"--max-model-len {CONTEXT} --max-num-seqs 6 --max-num-batched-tokens 32 --block-size 32 "
    "--num-gpu-blocks-override 8 --kv-cache-memory-bytes 100000000"
)
# What installing registers. V2 goes without, as under a VLLM_PLUGINS that leaves it out.
_PLUGINS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"][
    "vllm.general_plugins"
]
_ENTRY_POINTS = {
    "v1": "[vllm.general_plugins]\ngrammars = vllm_server:swap_backend\n"
    + "".join(f"{name} = {target}\n" for name, target in _PLUGINS.items()),
    # V2 is written in Triton, and starts on a CPU only if Triton lists a backend of that name. The
    # interpreter runs the kernels without using it.
    "v2": "[triton.backends]\ncpu = triton.backends.nvidia\n",
}


def swap_backend():
    import vllm.v1.structured_output

    from text_generation_server.integrations.vllm.backend import GrammarBackend

    vllm.v1.structured_output.GuidanceBackend = GrammarBackend


@contextmanager
def serve(runner, folder):
    """Yields a client. `folder` gets the log."""
    (plugin := folder / "test_plugin-0.dist-info").mkdir()
    (plugin / "METADATA").write_text("Metadata-Version: 2.1\nName: test-plugin\nVersion: 0\n")
    (plugin / "entry_points.txt").write_text(_ENTRY_POINTS[runner])
    environment = {
        **ENVIRONMENT,
        "PYTHONPATH": f"{ENVIRONMENT['PYTHONPATH']}{os.pathsep}{folder}",
        "TRITON_INTERPRET": str(int(runner == "v2")),
        "VLLM_USE_V2_MODEL_RUNNER": str(int(runner == "v2")),
    }
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [
        *(Path(sys.executable).with_name("vllm"), "serve", MODEL),
        *f"--host 127.0.0.1 --port {port} --dtype float32 --enforce-eager {_TIGHT}".split(),
        *("--logits-processors", f"text_generation_server.integrations.vllm.{runner}:GrammarLogitsProcessor"),
        *("--structured-outputs-config", json.dumps({"backend": "guidance"})),
    ]
    log = folder / "vllm.log"
    with log.open("w") as sink, httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=600) as client:
        process = subprocess.Popen(command, env=environment, stdout=sink, stderr=sink, process_group=0)
        try:
            deadline = time.monotonic() + 600
            while not _is_healthy(client):
                assert process.poll() is None and time.monotonic() < deadline, log.read_text()
                time.sleep(0.5)
            assert ("Using V2 Model Runner" in log.read_text()) == (runner == "v2")
            yield client
            assert _is_healthy(client), log.read_text()
        finally:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(20)
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def _is_healthy(client):
    try:
        return client.get("/health").is_success
    except httpx.TransportError:
        return False
