"""The limits on bodies, without a server."""

import asyncio

import pytest

from text_generation_proto.bodies import BodyBudget, read_body
from text_generation_proto.errors import BodyTooLarge, Overloaded

LIMIT = 100_000
UNDECLARED = {"headers": []}


def sending(*sizes, leaves=False):
    messages = [{"type": "http.request", "body": b" " * size, "more_body": True} for size in sizes]
    messages.append({"type": "http.disconnect" if leaves else "http.request"})

    async def receive():
        return messages.pop(0)

    return receive


def read(budget, receive, scope=UNDECLARED):
    with budget.counting(scope, receive) as counted:
        return asyncio.run(read_body(counted))


def test_the_payload_limit_is_exact_whether_declared_or_not():
    budget = BodyBudget(LIMIT, LIMIT)
    assert read(budget, sending(LIMIT - 1, 1), {"headers": [(b"content-length", b"100000")]}) == b" " * LIMIT
    with pytest.raises(BodyTooLarge, match="larger than 100000"):
        read(budget, sending(LIMIT, 1))
    with pytest.raises(BodyTooLarge, match="has 100001 bytes"):
        read(budget, None, {"headers": [(b"content-length", b"100001")]})


def test_a_large_body_takes_room_until_its_block_ends_in_any_way():
    budget = BodyBudget(LIMIT, LIMIT - 2**16)
    with budget.counting(UNDECLARED, sending(LIMIT)) as held:
        asyncio.run(read_body(held))
        assert read(budget, sending(2**16))
        with pytest.raises(Overloaded):
            read(budget, sending(2**16, 1))
        with pytest.raises(BodyTooLarge):  # which no second try would mend
            read(budget, sending(LIMIT + 1))
    assert read(budget, sending(LIMIT, leaves=True)) is None
    with pytest.raises(BodyTooLarge):
        read(budget, sending(LIMIT, 1))
    assert read(budget, sending(LIMIT))
