"""Faults that take a timeout to find, and signals that come in the middle of a recovery."""

import json
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import psutil
import pytest
from serving import Server
from traffic import shards_of, wait_for_health
from worker_helpers import eventually, is_running

STUCK = """
import os, time

if os.path.exists("never-load"):
    time.sleep(10_000)


class Stuck:
    def __init__(self, in_a_kernel: bool = False):
        self.in_a_kernel = in_a_kernel

    def __call__(self, input_ids, scores):
        if not self.in_a_kernel:
            time.sleep(10_000)
        from text_generation_server.sampling.ops import NativeOps

        NativeOps.pick = lambda *_: time.sleep(10_000)
        return scores
"""
LONG = {"inputs": "a", "ignore_eos": True, "max_new_tokens": 2000}


@pytest.fixture
def start(tiny_model, tmp_path):
    (tmp_path / "stuck.py").write_text(STUCK)
    return lambda *flags: Server(tiny_model, "--warper", "stuck=stuck:Stuck", *flags, cwd=tmp_path)


def test_a_warper_that_never_returns_fails_its_request_alone_and_nothing_restarts(start):
    with start("--step-timeout", 4) as server:
        undisturbed = list(server.stream(**LONG | {"max_new_tokens": 20}))
        with ThreadPoolExecutor(1) as pool:
            failed = pool.submit(server.post, "a", warpers=[{"name": "stuck"}])
            while not failed.done():
                assert list(server.stream(**LONG | {"max_new_tokens": 20})) == undisturbed
        assert failed.result().status_code == 424 and "4 s (--step-timeout)" in failed.result().text
        *_, last = server.stream("a", warpers=[{"name": "stuck"}])  # with no other request to drive the steps
        assert "--step-timeout" in last["error"]
        assert 'stuck.py", line 14, in __call__' in server.log
        assert "Restarting" not in server.log
        server.process.terminate()
        assert server.process.wait(30) == 0


def test_a_step_that_never_ends_fails_its_request_alone_while_the_others_are_kept_alive(start):
    with start("--step-timeout", 8) as server:
        parameters = dict(LONG)
        body = {"inputs": parameters.pop("inputs"), "parameters": parameters}
        with server.http.stream("POST", "/generate_stream", json=body) as response:
            lines = response.iter_lines()
            first = next(lines)
            stuck = server.post("a", warpers=[{"name": "stuck", "params": {"in_a_kernel": True}}])
            lines = [first, *lines]
        assert stuck.status_code == 424 and "also when it ran alone" in stuck.text
        assert ":" in lines
        events = [json.loads(line.removeprefix("data:")) for line in lines if line.startswith("data:")]
        assert events == list(server.stream(**LONG))
        assert "a step took over 8 s (--step-timeout)" in server.log
        assert 'stuck.py", line 17 in <lambda>' in server.log


def test_sigterm_in_the_middle_of_a_restart_still_drains(start):
    with start("--num-shard", 2, "--step-timeout", 8) as server:
        undisturbed = list(server.stream(**LONG))
        stream = server.stream(**LONG)
        events = list(islice(stream, 5))
        shards_of(server)[1].suspend()
        eventually(lambda: "The stacks of shard 0" in server.log)
        server.process.terminate()
        assert events + list(stream) == undisturbed
        assert server.process.wait(30) == 0
        assert server.log.index("Restarting the shards") < server.log.index("Stopping when")
        assert "Traceback" not in server.log


def test_a_second_sigterm_ends_the_drain(start):
    with start() as server:
        stream = server.stream("a", ignore_eos=True)
        next(stream)
        server.process.terminate()
        wait_for_health(server, 503)
        server.process.terminate()
        assert list(stream)[-1]["error"] == "the server is shutting down"
        assert server.process.wait(30) == 0


def test_shards_that_never_come_back_end_the_open_requests(start, tmp_path):
    with start("--start-timeout", 40, "--max-restarts", 1) as server:
        stream = server.stream("a", ignore_eos=True)
        next(stream)
        (tmp_path / "never-load").touch()
        shards_of(server)[0].kill()
        wait_for_health(server, 503)
        assert "the shards are down" in list(stream)[-1]["error"]
        assert server.process.wait(30) == 1
        assert "40 s (--start-timeout), and all 1 restarts are used up" in server.log


def test_the_routers_death_ends_everything(start):
    with start() as server:
        everyone = psutil.Process(server.process.pid).children(recursive=True)
        (router,) = (child for child in server.children if "text_generation_router" in child.cmdline())
        router.kill()
        assert server.process.wait(30) == 1
        assert "the router was killed by SIGKILL" in server.log
        eventually(lambda: not any(map(is_running, everyone)))
