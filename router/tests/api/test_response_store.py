import random

import pytest

from text_generation_router.api.responses.store import (
    ResponseStore,
    StoredItem,
    StoredResponse,
    item_id,
    new_response_id,
)
from text_generation_router.errors import NotFound


def response(size):
    return StoredResponse(b" " * (size - StoredResponse(b"", [], 0).size), [], 0)


def holds(store, caller, name):
    try:
        return bool(store.get(caller, name))
    except NotFound:
        return False


def test_a_response_is_forgotten_at_its_age():
    now = [0]
    store = ResponseStore(10_000, 60, lambda: now[0])
    for name in "ab":
        store.put(b"", name, response(2000))
        now[0] += 30
    assert [holds(store, b"", name) for name in "ab"] == [False, True]


def test_a_caller_who_fills_the_store_loses_only_their_own():
    store = ResponseStore(10_000, 60)
    store.put(b"quiet", "q", response(2000))
    assert all(store.put(b"busy", name, response(3000)) for name in "abcd")
    assert not store.put(b"busy", "e", response(10_001))
    assert holds(store, b"quiet", "q") and [name for name in "abcde" if holds(store, b"busy", name)] == [
        "c",
        "d",
    ]


def test_one_response_displaces_those_of_very_many_callers():
    store, callers = ResponseStore(40_000 * 1100, 60), [b"%d" % number for number in range(40_000)]
    for caller in callers:
        store.put(caller, "a", response(1100))
    assert store.put(b"new", "a", response(30_000 * 1100))
    assert sum(holds(store, caller, "a") for caller in callers) == 10_000


def test_the_store_keeps_within_its_bytes_and_leaves_nothing_behind():
    draw, now, kept = random.Random(0), [0], {}
    store = ResponseStore(20_000, 25, lambda: now[0])
    for now[0] in range(400):
        key, size = (
            (bytes([draw.randrange(5)]), str(now[0])),
            draw.randrange(1100, draw.choice([2000, 20_001])),
        )
        assert store.put(*key, response(size)) and holds(store, *key)
        kept = {each: size for each, size in (kept | {key: size}).items() if holds(store, *each)}
        assert sum(kept.values()) <= 20_000
        if draw.random() < 0.2:
            store.delete(*draw.choice(list(kept)))
    now[0] += 25
    store.expire()
    assert not (store._bytes or store._held or store._by_caller or store._expiries)


@pytest.mark.parametrize("wrong", ["", "msg", "{0}0", "rs{0}", "{1}00000001", "{1}0000000²"])
def test_an_item_is_found_by_its_id_alone(wrong):
    store, made = ResponseStore(10_000, 60), new_response_id()
    item = StoredItem(item_id("msg", made, 0), b"{}")
    store.put(b"", made, StoredResponse(b"{}", [item], 0))
    assert store.item(b"", item.id, "input") == item
    with pytest.raises(NotFound):
        store.item(b"", wrong.format(item.id, item.id[:-8]), "input")
