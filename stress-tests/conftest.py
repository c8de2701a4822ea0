import multiprocessing
import resource
import time
from contextlib import contextmanager

import pytest
from tiny_server_model import save_server_model
from wire import answer, connect


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return save_server_model(tmp_path_factory.mktemp("tiny"))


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
