import multiprocessing
import resource
import time
from contextlib import contextmanager
from itertools import cycle
from pathlib import Path

import pytest
from serving import SMOLLM, Server
from tiny_server_model import save_server_model
from wire import answer, connect

from benchmarks import slow_warpers
from benchmarks.random_adapters import write_adapters


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return save_server_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture
def deploy(tiny_model, tmp_path):
    """Starts a server with the slow warpers, and with some of "135M", "hybrid", "quantized" and "adapters".

    Its `spread` shares requests out among the model and its adapters.
    """

    def start(traits, *flags):
        model, adapters = SMOLLM if "135M" in traits else tiny_model, []
        if "hybrid" in traits:
            model = save_server_model(tmp_path / "hybrid", family="qwen3.5")
        if "quantized" in traits:
            flags += ("--quantize", "int8")
        if "adapters" in traits:
            adapters = ["first", "second"]
            write_adapters(str(model), [tmp_path / name for name in adapters], rank=4, targets=None)
            flags += ("--lora-adapters", ",".join(f"{name}={tmp_path / name}" for name in adapters))
        server = Server(model, *slow_warpers.FLAGS, *flags, cwd=Path(__file__).parents[1])
        server.spread = lambda requests: [
            request | ({"adapter_id": name} if name else {})
            for request, name in zip(requests, cycle([*adapters, None]))
        ]
        return server

    return start


@pytest.fixture(scope="session", autouse=True)
def open_files():
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


@pytest.fixture
def probing():
    """`with probing(server) as waits` fails unless /health stays 200, and then has each probe's seconds."""

    def probe(server, pipe):
        seen = []
        while not (pipe.poll(0.05) and seen):
            start = time.monotonic()
            with connect(server, b"GET /health HTTP/1.1\r\nhost: localhost\r\n\r\n") as connection:
                seen.append((answer(connection).status, time.monotonic() - start))
        pipe.send(seen)

    @contextmanager
    def start(server):
        context, waits = multiprocessing.get_context("fork"), []  # a thread would wait for our own GIL
        ours, theirs = context.Pipe()
        process = context.Process(target=probe, args=(server, theirs))
        process.start()
        theirs.close()
        try:
            yield waits
            ours.send(None)
            statuses, waits[:] = zip(*ours.recv(), strict=True)
            assert set(statuses) == {200}
        finally:
            process.kill()
            process.join()

    return start
