"""Starts the real launcher and talks to it over real sockets."""

import json
import os
import re
import signal
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import psutil

# Tests that run in another environment name the project's.
LAUNCHER = Path(os.environ.get("LAUNCHER") or Path(sys.executable).with_name("text-generation-launcher"))
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Server:
    def __init__(self, model, *flags, **process_options):
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115
        command = [LAUNCHER, "--model-id", model, "--hostname", "127.0.0.1", "--port", 0, *flags]
        options = {"stdout": subprocess.PIPE, "stderr": self._log, "text": True} | process_options
        self.process = subprocess.Popen(list(map(str, command)), **options)
        ready = re.search(r"http://\S+", self.process.stdout.readline())
        assert ready, self.log
        self.url = ready[0]
        self.children = psutil.Process(self.process.pid).children()
        self.http = httpx.Client(
            base_url=self.url, timeout=120, trust_env=False, limits=httpx.Limits(max_keepalive_connections=0)
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.http.close()
        self.process.send_signal(signal.SIGINT)
        self.process.communicate(timeout=30)
        self._log.close()

    @property
    def log(self):
        return Path(self._log.name).read_text()

    def post(self, inputs, route="/generate", **parameters):
        return self.http.post(route, json={"inputs": inputs, "parameters": parameters})

    def generate(self, inputs, **parameters):
        response = self.post(inputs, **{"details": True} | parameters)
        assert response.status_code == 200, response.text
        return response.json()

    def generate_all(self, requests):
        with ThreadPoolExecutor(len(requests)) as pool:
            return list(pool.map(lambda request: self.generate(**request), requests))

    def stream(self, inputs, **parameters):
        """Yields the events. Closing the generator hangs up."""
        body = {"inputs": inputs, "parameters": parameters}
        with self.http.stream("POST", "/generate_stream", json=body) as response:
            assert response.status_code == 200, response.read()
            assert response.headers["content-type"] == "text/event-stream"
            for line in response.iter_lines():
                if line.startswith("data:"):  # others keep a paused stream alive
                    yield json.loads(line.removeprefix("data:"))


def token_ids(answer):
    return [token["id"] for token in answer["details"]["tokens"]]
