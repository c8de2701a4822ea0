import asyncio
import gc
import threading
import time

import pytest

from text_generation_router import throttling
from text_generation_router.http.json_body import load_json
from text_generation_router.throttling import open_account, pause, throttled

USUAL, HEAVY = 2**20, 2**25


def spin(seconds):
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        pause()


async def place(size=0):
    return (await throttled(threading.current_thread, size)).name.partition("_")[0]


async def request(size, work, others_run=lambda: True):
    with open_account(size, others_run):
        return await throttled(work)


@pytest.fixture
def rests(monkeypatch):
    taken = []
    monkeypatch.setattr(time, "sleep", taken.append)
    monkeypatch.setattr(throttling._HeavyJob, "_rested_at", 0.0)
    monkeypatch.setattr(throttling, "_SAVED_SECONDS", 0)
    return taken


def test_work_moves_away_from_the_loop_as_it_grows_or_adds_up(monkeypatch):
    monkeypatch.setattr(throttling, "USUAL_SECONDS", 0.04)

    async def run():
        with open_account(100, bool):
            assert [await place(size) for size in (0, USUAL, HEAVY)] == ["MainThread", "usual", "heavy"]
        with open_account(100, bool):
            for expected in ("usual", "heavy"):
                await throttled(lambda: spin(0.025))
                assert await place() == expected
        with open_account(100, bool):
            await throttled(lambda: load_json(b"[%s0]" % (b"0," * 5000), 10**6))
            assert await place() == "usual"

    asyncio.run(run())


def test_a_usual_request_never_rests(rests):
    asyncio.run(request(USUAL, lambda: spin(0.05)))
    assert not rests


def test_heavy_work_slows_down_for_a_request_that_begins_after_it(rests):
    others, began = [], time.monotonic()
    asyncio.run(request(HEAVY, lambda: (others.append(1), spin(0.05)), lambda: bool(others)))
    assert len(rests) > 5 and throttling._HeavyJob._rested_at - began > 4 * 0.05


def test_heavy_requests_keep_no_other_waiting_and_end_with_their_clients(rests):
    ended = threading.Semaphore(0)

    def endless():
        try:
            spin(30)
        finally:
            ended.release()

    async def run():
        usual, began = gc.get_threshold(), threading.Event()
        tasks = [asyncio.create_task(request(HEAVY, lambda: (began.set(), endless()))) for _ in range(40)]
        assert await request(USUAL, lambda: began.wait(30)) and not any(task.done() for task in tasks)
        assert gc.get_threshold()[2] > usual[2]
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        assert gc.get_threshold() == usual and ended.acquire(timeout=30)
        assert await request(HEAVY, lambda: "served") == "served"

    asyncio.run(run())
