"""Starts the real Triton, and talks to it over real sockets."""

import json
import os
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import httpx
import psutil

ROOT = Path(__file__).parents[1]
BIN = Path(os.environ.get("HOSTS", ROOT / ".hosts")).absolute() / "triton" / "bin"


def wait_until(condition, seconds=10):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"still waiting after {seconds} s"
        time.sleep(0.05)


def free_ports(count):
    with ExitStack() as stack:
        return [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)
        ]


class Triton:
    def __init__(self, repository, *flags, **variables):
        assert (BIN / "tritonserver").exists(), f"run host-tests/environments/triton.sh {BIN.parent}"
        ports = dict(zip(("http", "grpc", "metrics"), free_ports(3), strict=True))
        command = [BIN / "tritonserver", f"--model-repository={repository}", *flags]
        for name, port in ports.items():
            command += [f"--{name}-address=127.0.0.1", f"--{name}-port={port}"]
        # Without PYTHONPATH, the models can't reach this project's packages.
        self._environment = {"PATH": os.defpath, **variables}
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115
        self.process = subprocess.Popen(command, env=self._environment, stdout=self._log, stderr=self._log)
        self._children = []
        self.url, self._grpc = f"http://127.0.0.1:{ports['http']}", f"127.0.0.1:{ports['grpc']}"
        self.http = httpx.Client(base_url=self.url, timeout=120, trust_env=False)

    def __enter__(self):
        try:
            wait_until(self._is_ready, 120)
        except BaseException:
            self._kill()
            raise
        return self

    def __exit__(self, *_):
        self.http.close()
        self.process.send_signal(signal.SIGINT)
        try:
            assert self.process.wait(timeout=60) == 0, self.log
            assert "Traceback" not in self.log, self.log
        finally:
            self._kill()

    def _kill(self):
        """A Python model's process may outlive a Triton that fails."""
        self.process.kill()
        for child in self._children:
            with suppress(psutil.NoSuchProcess):
                child.kill()
        self._log.close()

    def _is_ready(self):
        assert self.process.poll() is None, self.log
        self._children = psutil.Process(self.process.pid).children()
        try:
            return self.http.get("/v2/health/ready").is_success
        except httpx.TransportError:
            return False

    @property
    def log(self):
        return Path(self._log.name).read_text(errors="replace")

    def post(self, model, text_input, **inputs):
        return self.http.post(f"/v2/models/{model}/generate", json={"text_input": text_input, **inputs})

    def generate(self, model, text_input, **inputs):
        response = self.post(model, text_input, **inputs)
        assert response.status_code == 200, response.text
        return response.json()

    def events(self, model, text_input, **inputs):
        """Yields the events of /generate_stream. Closing the generator hangs up."""
        body = {"text_input": text_input, **inputs}
        with self.http.stream("POST", f"/v2/models/{model}/generate_stream", json=body) as response:
            rest = b""
            for chunk in response.iter_bytes():  # `iter_lines` would also split at U+2028
                *events, rest = (rest + chunk).split(b"\n\n")
                yield from (json.loads(event.removeprefix(b"data:")) for event in events)
            assert not rest

    @contextmanager
    def grpc_call(self, model, text_input, **inputs):
        """Gives the responses as they come. Leaving the block cancels a request that is still running."""
        request = json.dumps({"text_input": text_input, **inputs})
        command = [BIN / "python", Path(__file__).with_name("triton_grpc.py"), self._grpc, model, request]
        with subprocess.Popen(
            command, env=self._environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE
        ) as client:
            try:
                yield map(json.loads, client.stdout)
                client.communicate(b"\n", timeout=30)
                assert client.returncode == 0
            finally:
                client.kill()

    def grpc(self, model, text_input, **inputs):
        with self.grpc_call(model, text_input, **inputs) as responses:
            return list(responses)
