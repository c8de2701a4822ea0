"""The places of --max-concurrent-requests. When all are taken, whoever is below its share still gets in."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from text_generation_router.errors import Overloaded
from text_generation_router.generation.state import GenerationGroup
from text_generation_router.scheduling.sequence import Owner

# Of the limit, the part by which it is passed for those below their share when nothing can be turned out.
# Salts get less, or one caller's could take it all.
_CALLERS_OVERDRAFT, _SALTS_OVERDRAFT = 1 / 8, 1 / 16


@dataclass(eq=False, slots=True)
class Place:
    """What one HTTP request holds."""

    owner: Owner
    count: int = 0
    group: GenerationGroup | None = None


class Places:
    def __init__(self, limit: int, fail: Callable[[GenerationGroup, Overloaded], None]) -> None:
        self._limit = limit
        self._fail = fail
        self._taken = 0
        self._callers: Counter[int] = Counter()
        self._salts: dict[int, Counter[int]] = {}  # by caller
        self._places: dict[Place, None] = {}  # oldest first

    @contextmanager
    def hold(self, caller: int, may_have_salt: Callable[[], bool]) -> Iterator[Place]:
        """One place, before the body is parsed, so that a refusal costs next to nothing."""
        place = Place((caller, 0))
        # Only its salt can tell whether it is below its share of the caller's, so `resize` decides that.
        over = self._taken - self._limit
        if not (0 <= over < self._limit * _SALTS_OVERDRAFT and caller in self._callers and may_have_salt()):
            self._make_room(place.owner, 1, evict=False)
        self._places[place] = None
        self._set(place, 1)
        try:
            yield place
        finally:
            self._set(place, 0)
            del self._places[place]

    @contextmanager
    def resize(self, place: Place, group: GenerationGroup, count: int) -> Iterator[None]:
        """One for each choice. Until the group has begun, it may be failed to make room for another's."""
        self._set(place, 0)
        self._make_room(group.owner, count, evict=True)
        place.owner, place.group = group.owner, group
        self._set(place, count)
        try:
            yield
        finally:
            place.group = None
            self._set(place, min(place.count, 1))

    def _make_room(self, owner: Owner, count: int, evict: bool) -> None:
        if (missing := self._taken + count - self._limit) <= 0:
            return
        rival, surplus = self._rival(owner, count)
        victims = []
        if surplus >= count:
            for place in self._not_begun(rival):
                if missing <= 0:
                    break
                if place.count <= surplus:
                    victims.append(place)
                    missing, surplus = missing - place.count, surplus - place.count
            if missing <= math.ceil(self._limit * (_SALTS_OVERDRAFT if rival[1:] else _CALLERS_OVERDRAFT)):
                for place in victims if evict else ():
                    self._evict(place)
                return
        raise Overloaded(f"the server has {self._limit} requests (--max-concurrent-requests); try again soon")

    def _rival(self, owner: Owner, count: int) -> tuple[tuple[int, ...], int]:
        """Whoever holds most, and how much more that is than the owner would hold."""
        caller, salt = owner
        heaviest, held = max(self._callers.items(), key=lambda item: item[1], default=(caller, 0))
        if (surplus := held - self._callers[caller] - count) >= count or caller not in self._salts:
            return (heaviest,), surplus
        ((heaviest, held),) = self._salts[caller].most_common(1)
        return (caller, heaviest), held - self._salts[caller][salt] - count

    def _not_begun(self, rival: tuple[int, ...]) -> list[Place]:
        """The newest first, of the salt that holds most."""
        salts = self._salts[rival[0]]
        places = (
            place
            for place in reversed(self._places)
            if place.owner[: len(rival)] == rival and place.count and place.group and not place.group.begun
        )
        return sorted(places, key=lambda place: -salts[place.owner[1]])

    def _evict(self, place: Place) -> None:
        assert place.group
        self._set(place, 0)
        reason = (
            f"the server has {self._limit} requests (--max-concurrent-requests), and this caller the most"
        )
        self._fail(place.group, Overloaded(f"{reason}; try again soon"))

    def _set(self, place: Place, count: int) -> None:
        (caller, salt), change, place.count = place.owner, count - place.count, count
        salts = self._salts.setdefault(caller, Counter())
        self._taken += change
        self._callers[caller] += change
        salts[salt] += change
        if not salts[salt]:
            del salts[salt]
        if not salts:
            del self._salts[caller], self._callers[caller]
