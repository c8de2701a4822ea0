"""Shards that die or hang, under open requests."""

import os
import shutil
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path

import psutil
import pytest
from serving import Server
from traffic import mixed_requests, shards_of, wait_for_health
from worker_helpers import eventually

WARPERS = '''
import os, random, signal
from dataclasses import dataclass


@dataclass
class Poison:
    after: int

    def __call__(self, input_ids, scores):
        self.after -= 1
        if self.after < 0:
            os.kill(os.getpid(), signal.SIGKILL)
        return scores


class Restless:
    """Favours other tokens in each process."""

    def __call__(self, input_ids, scores):
        scores[:, random.randrange(100, 40_000)] += 100
        return scores


@dataclass
class Counting:
    """Its state depends on the scores that it has seen."""

    def __post_init__(self):
        self.total = 0

    def __call__(self, input_ids, scores):
        self.total += int(scores.argmax())
        scores[:, 100 + self.total % 40_000] += 100
        return scores
'''


def test_streams_go_on_unchanged_after_a_kill_and_a_hang_until_the_restarts_run_out(tiny_model):
    requests, sockets = mixed_requests(8, 300), tempfile.mkdtemp()
    flags = ["--num-shard", 2, "--max-restarts", 2, "--step-timeout", 8, "--shard-uds-path", f"{sockets}/s"]
    with Server(tiny_model, *flags) as server:
        shutil.rmtree(sockets)  # as a cleaner may
        streams = [server.stream(**request) for request in requests]
        with ThreadPoolExecutor(len(streams)) as pool:
            starts = list(pool.map(lambda stream: list(islice(stream, 5)), streams))
            shards_of(server)[1].kill()
            wait_for_health(server, 503)
            late = pool.submit(server.generate, "Sent during the pause", max_new_tokens=5)
            disturbed = [start + list(stream) for start, stream in zip(starts, streams, strict=True)]
            assert late.result() == server.generate("Sent during the pause", max_new_tokens=5)
            assert "Replaying" in server.log and "Replaying 0" not in server.log
            assert server.http.get("/health").status_code == 200
            assert disturbed == list(pool.map(lambda request: list(server.stream(**request)), requests))
        assert all(events[-1]["details"] for events in disturbed)

        stream = server.stream("a", ignore_eos=True, max_new_tokens=1000)
        start = [next(stream)]
        shards_of(server)[0].suspend()
        wait_for_health(server, 503)
        assert start + list(stream) == list(server.stream("a", ignore_eos=True, max_new_tokens=1000))
        assert "stacks of shard 1" in server.log and server.log.count(" in serve\n") == 2

        stream = server.stream("a", ignore_eos=True)
        next(stream)
        children = psutil.Process(server.process.pid).children(recursive=True)
        shards_of(server)[0].kill()
        assert "the shards are down" in list(stream)[-1]["error"]
        assert server.process.wait(30) == 1
        assert "killed by SIGKILL" in server.log and "--max-restarts" in server.log
        _, alive = psutil.wait_procs(children, 10)
        assert not [child for child in alive if child.status() != psutil.STATUS_ZOMBIE]


@pytest.mark.slow
def test_a_request_that_keeps_killing_the_shard_fails_alone(tiny_model, tmp_path):
    (tmp_path / "unruly.py").write_text(WARPERS)
    flags = [f"--warper={name.lower()}=unruly:{name}" for name in ("Poison", "Restless", "Counting")]
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    long = {"inputs": "a b c", "ignore_eos": True, "max_new_tokens": 1500}
    innocent = [long, long | {"warpers": [{"name": "counting"}]}]
    with Server(tiny_model, *flags, env=os.environ | {"PYTHONPATH": path}) as server:
        streams = [server.stream(**each) for each in (*innocent, long | {"warpers": [{"name": "restless"}]})]
        with ThreadPoolExecutor(len(streams)) as pool:
            starts = list(pool.map(next, streams))
            poison = [{"name": "poison", "params": {"after": 3}}]
            # More choices than there are restarts.
            poisoned = server.post("a", warpers=poison, ignore_eos=True, do_sample=True, best_of=12)
        assert poisoned.status_code == 424
        assert "also when it ran alone" in poisoned.json()["error"]
        *whole, restless = ([start, *stream] for start, stream in zip(starts, streams, strict=True))
        assert "can't be resumed" in restless[-1]["error"] and "'restless'" in restless[-1]["error"]
        assert whole == [list(server.stream(**request)) for request in innocent]
        assert "\ntgi_shard_restarts 4\n" in server.http.get("/metrics").text


@pytest.mark.slow
def test_a_cleaner_that_never_rests_costs_no_restart(tiny_model):
    with tempfile.TemporaryDirectory() as root:
        done, temporary = threading.Event(), Path(root, "tmp")
        temporary.mkdir()

        def clean():
            eventually(lambda: list(temporary.glob("text-generation-server-*")))
            while not done.wait(0.002):
                shutil.rmtree(temporary, ignore_errors=True)
                temporary.mkdir(exist_ok=True)

        (cleaner := threading.Thread(target=clean)).start()
        try:
            with Server(tiny_model, "--num-shard", 2, env=os.environ | {"TMPDIR": str(temporary)}) as server:
                before = server.generate("a", max_new_tokens=5)
                shards_of(server)[1].kill()
                wait_for_health(server, 503)
                assert server.generate("a", max_new_tokens=5) == before
                assert server.log.count("Restarting") == 1
        finally:
            done.set()
            cleaner.join()
