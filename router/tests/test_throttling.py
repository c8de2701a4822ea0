import asyncio
import gc
import threading
import time

import pytest

from text_generation_router import throttling
from text_generation_router.throttling import open_account, throttled

HEAVY = 2**20


def spin(seconds):
    end = time.thread_time() + seconds
    while (lambda: time.thread_time() < end)():
        pass


async def is_on_the_loop(size=0):
    return await throttled(threading.current_thread, size) is threading.current_thread()


def test_work_leaves_the_loop_once_it_is_large_or_adds_up():
    async def run():
        with open_account(HEAVY, bool):
            assert not await is_on_the_loop()
        with open_account(100, bool):
            assert await is_on_the_loop() and not await is_on_the_loop(HEAVY)
            await throttled(lambda: spin(0.03))
            assert not await is_on_the_loop()

    asyncio.run(run())


@pytest.mark.parametrize("others_run", [True, False])
def test_heavy_work_rests_only_beside_other_requests(monkeypatch, others_run):
    rests = []
    monkeypatch.setattr(time, "sleep", rests.append)
    monkeypatch.setattr(throttling._Job, "_rested_at", 0.0)

    async def run():
        with open_account(HEAVY, lambda: others_run):
            await throttled(lambda: spin(0.05))

    asyncio.run(run())
    assert len(rests) > 5 if others_run else not rests


def test_heavy_work_lets_other_work_pass_and_ends_with_its_request():
    began, ended = threading.Event(), threading.Event()

    def endless():
        began.set()
        try:
            spin(30)
        except asyncio.CancelledError:
            ended.set()

    async def request(work):
        with open_account(HEAVY, lambda: True):
            return await throttled(work)

    async def run():
        usual, task = gc.get_threshold(), asyncio.create_task(request(endless))
        assert await request(lambda: began.wait(30)) and not task.done()
        assert gc.get_threshold()[2] > usual[2]
        task.cancel()
        await asyncio.wait([task])
        assert gc.get_threshold() == usual and ended.wait(30)

    asyncio.run(run())
