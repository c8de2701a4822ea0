"""Keeps responses in memory, for their callers to read or continue."""

import heapq
import secrets
import time
from collections import Counter, OrderedDict
from collections.abc import Callable, Sequence
from typing import NamedTuple

from text_generation_router.errors import NotFound

_RESPONSE_BYTES, _ITEM_BYTES = 1024, 256  # at least what Python adds to each
_KEY_DIGITS, _POSITION_DIGITS = 32, 8


class StoredItem(NamedTuple):
    id: str
    json: bytes


class StoredResponse(NamedTuple):
    """It holds its whole conversation, so it outlasts the responses that it continues."""

    json: bytes
    items: Sequence[StoredItem]
    inputs: int  # how many of those; the rest are its output
    model: str = ""  # as the response names it

    @property
    def size(self) -> int:
        items = sum(len(item.id) + len(item.json) + _ITEM_BYTES for item in self.items)
        return _RESPONSE_BYTES + len(self.json) + items


def new_response_id() -> str:
    return f"resp_{secrets.token_hex(_KEY_DIGITS // 2)}"


def item_id(prefix: str, response_id: str, position: int) -> str:
    """It says where the item is, so no index is needed to find it."""
    return f"{prefix}_{response_id[-_KEY_DIGITS:]}{position:0{_POSITION_DIGITS}d}"


class ResponseStore:
    """When it is full, the caller who holds most loses their oldest response."""

    def __init__(self, max_bytes: int, seconds: float, clock: Callable[[], float] = time.monotonic) -> None:
        self.max_bytes = max_bytes
        self._seconds = seconds
        self._clock = clock
        self._by_caller: dict[bytes, OrderedDict[str, StoredResponse]] = {}
        self._expiries: OrderedDict[tuple[bytes, str], float] = OrderedDict()
        self._held: Counter[bytes] = Counter()
        self._bytes = 0

    def put(self, caller: bytes, response_id: str, response: StoredResponse) -> bool:
        """False if it is larger than the whole store."""
        if (size := response.size) > self.max_bytes:
            return False
        self.expire()
        self._held[caller] += size
        self._bytes += size
        if self._bytes > self.max_bytes:
            self._make_room()
        self._by_caller.setdefault(caller, OrderedDict())[response_id] = response
        self._expiries[caller, response_id] = self._clock() + self._seconds
        return True

    def get(self, caller: bytes, response_id: str, field: str | None = None) -> StoredResponse:
        if found := self._find(caller, response_id):
            return found
        raise self._not_found("response", response_id, field)

    def item(self, caller: bytes, wanted: str, field: str) -> StoredItem:
        key, position = wanted[:-_POSITION_DIGITS][-_KEY_DIGITS:], wanted[-_POSITION_DIGITS:]
        if position.isdecimal() and (response := self._find(caller, f"resp_{key}")):
            for item in response.items[int(position) : int(position) + 1]:
                if item.id == wanted:
                    return item
        raise self._not_found("item", wanted, field)

    def delete(self, caller: bytes, response_id: str) -> None:
        self.get(caller, response_id)
        self._remove(caller, response_id)

    def expire(self) -> None:
        now = self._clock()
        while self._expiries and self._expiries[oldest := next(iter(self._expiries))] <= now:
            self._remove(*oldest)

    def _make_room(self) -> None:
        """One large response may displace those of very many callers, so they are ranked only once."""
        holders = [(-self._held[caller], caller) for caller in self._by_caller]
        heapq.heapify(holders)
        while self._bytes > self.max_bytes:
            _, holder = heapq.heappop(holders)
            self._remove(holder, next(iter(self._by_caller[holder])))
            if holder in self._by_caller:
                heapq.heappush(holders, (-self._held[holder], holder))

    def _find(self, caller: bytes, response_id: str) -> StoredResponse | None:
        self.expire()
        return self._by_caller[caller][response_id] if (caller, response_id) in self._expiries else None

    def _remove(self, caller: bytes, response_id: str) -> None:
        size = self._by_caller[caller].pop(response_id).size
        del self._expiries[caller, response_id]
        self._bytes -= size
        self._held[caller] -= size
        if not self._by_caller[caller]:
            del self._by_caller[caller]
        if not self._held[caller]:
            del self._held[caller]

    def _not_found(self, what: str, wanted: str, field: str | None) -> NotFound:
        return NotFound(
            f"the {what} {wanted[:100]!r} was not found. Unless `store` is false, a response is kept for its "
            f"caller for {self._seconds:g} s (--response-store-seconds), while there is room "
            "(--response-store-bytes)",
            field,
        )
