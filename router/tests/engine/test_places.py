"""Who gets the places of --max-concurrent-requests, and the threads for slow Prepare calls."""

import asyncio
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from text_generation_router.engine import prepare_slots
from text_generation_router.engine.places import Places
from text_generation_router.engine.prepare_slots import PrepareSlots
from text_generation_router.errors import Overloaded


class Door(ExitStack):
    def __init__(self, limit):
        super().__init__()
        self.failed = []
        self.places = Places(limit, lambda group, error: self.failed.append(group))

    def enter(self, caller, salt=0, count=1, begun=False):
        """Returns its group, or None if it is refused."""
        group = SimpleNamespace(owner=(caller, salt), begun=begun, name=object())
        try:
            with ExitStack() as held:
                place = held.enter_context(self.places.hold(caller, lambda: salt != 0))
                held.enter_context(self.places.resize(place, group, count))
                self.push(held.pop_all())
        except Overloaded:
            return None
        return group

    def fill(self, *owner, **options):
        return list(iter(lambda: self.enter(*owner, **options), None))


@pytest.mark.parametrize("newcomer", [(2, 0), (1, 7)], ids=["caller", "salt"])
def test_a_newcomer_takes_the_newest_waiting_places_up_to_its_share(newcomer):
    with Door(16) as door:
        first = door.fill(1)
        first[-1].begun = True
        assert (len(first), door.failed) == (16, [])
        assert len(door.fill(*newcomer)) == 8 and door.failed == first[14:6:-1]
        assert not door.enter(1)
    assert len(door.fill(3)) == 16


def test_salts_gain_a_caller_nothing():
    with Door(16) as door:
        plain = door.fill(1)
        assert sum(bool(door.enter(2, salt)) for salt in range(1, 40)) == 8
        assert door.failed == plain[:7:-1]


@pytest.mark.parametrize("options", [{"begun": True}, {"count": 16}], ids=["begun", "one request"])
def test_the_limit_is_passed_by_an_eighth_where_nothing_can_be_turned_out(options):
    with Door(16) as door:
        door.fill(1, **options)
        assert (len(door.fill(2)), door.failed) == (2, [])
        assert not door.enter(1) and not door.enter(3)


def test_salts_leave_other_callers_a_part_of_that_eighth():
    with Door(32) as door:
        door.fill(1, begun=True)
        assert sum(bool(door.enter(1, salt, begun=True)) for salt in range(1, 10)) == 2
        assert len(door.fill(2)) == 2


def test_a_server_that_is_full_of_equals_refuses_before_it_parses():
    with Door(4) as door:
        assert [bool(door.enter(caller)) for caller in range(5)] == [True] * 4 + [False]
        with pytest.raises(Overloaded, match="--max-concurrent-requests"), door.places.hold(9, lambda: True):
            pass


def test_slow_prepares_of_one_caller_keep_out_no_other(monkeypatch):
    monkeypatch.setattr(prepare_slots, "_CONGESTED_SECONDS", -1)
    slots, inside = PrepareSlots(8, 4), []

    async def prepare(owner):
        async with slots.hold(owner):
            inside.append(owner)
            await asyncio.Future()

    async def begin(*owners):
        tasks = [asyncio.create_task(prepare(owner)) for owner in owners]
        await asyncio.sleep(0)
        return tasks

    async def cancel(*tasks):
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        await asyncio.sleep(0)

    async def main():
        backlog = await begin(*[(1, 0)] * 12)
        assert len(inside) == 8 and slots.congested((1, 0))
        salted = await begin(*((1, salt) for salt in range(1, 5)))
        other = await begin(*[(2, 0)] * 3)
        assert inside[8:] == [(1, 1), (1, 2), (2, 0), (2, 0)] and not slots.congested((2, 0))
        await cancel(*backlog[:5], backlog[-1])
        assert inside[12:] == [(1, 3), (1, 4)]
        await cancel(*backlog[5:8])
        assert inside[14] == (2, 0)
        await cancel(*backlog, *salted, *other)
        inside.clear()
        await cancel(*await begin(*[(3, 0)] * 9))
        assert len(inside) == 8

    asyncio.run(main())
