"""Rank 0's threads for Prepare calls that may take long, shared out among their owners."""

import asyncio
import time
from collections import Counter, deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from text_generation_router.scheduling.sequence import Owner

_FEW = 2  # slots, below which an owner may take a spare one
_CONGESTED_SECONDS = 1  # a burst of grammars that compile quickly moves faster than this


class PrepareSlots:
    """A slot can't be taken away, so spare ones are kept for those who hold few.

    Half of them are for callers only, or one caller's salts could take them all.
    """

    def __init__(self, slots: int, spare: int) -> None:
        self._slots, self._spare = slots, spare
        self._held: Counter[tuple[int, ...]] = Counter()  # by everyone, by caller and by owner
        self._waiting: dict[Owner, deque[asyncio.Future[None]]] = {}
        self._taken_at = 0.0

    def congested(self, owner: Owner) -> bool:
        """Whether it would wait behind slow calls, of which it has its share already."""
        if self._has_room(owner) or time.monotonic() - self._taken_at <= _CONGESTED_SECONDS:
            return False
        callers = sum(len(key) == 1 for key in self._held)
        salts = sum(len(key) == 2 and key[0] == owner[0] for key in self._held)
        callers_slots = self._held[owner[:1]]
        return callers_slots >= self._slots // callers and self._held[owner] >= callers_slots // (salts + 1)

    @asynccontextmanager
    async def hold(self, owner: Owner) -> AsyncIterator[None]:
        given = asyncio.get_running_loop().create_future()
        self._waiting.setdefault(owner, deque()).append(given)
        self._hand_out()
        try:
            await given
            yield
        finally:
            if given.done() and not given.cancelled():
                self._held -= Counter(_keys(owner))
            elif given in self._waiting.get(owner, ()):
                self._dequeue(owner, given)
            self._hand_out()

    def _has_room(self, owner: Owner) -> bool:
        over = self._held[()] - self._slots
        return (
            over < 0
            or (over < self._spare // 2 and self._held[owner] < _FEW)
            or (over < self._spare and self._held[owner[:1]] < _FEW)
        )

    def _hand_out(self) -> None:
        while owner := min(
            filter(self._has_room, self._waiting),
            key=lambda each: (self._held[each[:1]], self._held[each]),
            default=None,
        ):
            self._dequeue(owner, given := self._waiting[owner][0])
            if not given.cancelled():
                given.set_result(None)
                self._held.update(_keys(owner))
                self._taken_at = time.monotonic()

    def _dequeue(self, owner: Owner, given: asyncio.Future[None]) -> None:
        (queue := self._waiting.pop(owner)).remove(given)
        if queue:
            self._waiting[owner] = queue


def _keys(owner: Owner) -> tuple[tuple[int, ...], ...]:
    return (), owner[:1], owner
