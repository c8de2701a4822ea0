"""Window blocks or state slots, of which the prefix cache keeps one beside some of its blocks."""

from collections import OrderedDict
from dataclasses import dataclass

from text_generation_router.scheduling.blocks import BlockAllocator


@dataclass(eq=False, slots=True)
class Entry:
    number: int
    users: int = 1
    serial: int | None = None  # of the cached block that it goes with
    kept: bool = False  # or else it is provisional


class SidePool:
    def __init__(self, count: int, most_idle: int) -> None:
        self.allocator = BlockAllocator(count)
        self.by_serial: dict[int, Entry] = {}
        self._most_idle = most_idle
        self._idle: OrderedDict[Entry, None] = OrderedDict()  # least recently used first

    @property
    def available(self) -> int:
        return self.allocator.free + len(self._idle)

    def take(self) -> Entry:
        if not self.allocator.free:
            self._evict()
        return Entry(self.allocator.take())

    def publish(self, entry: Entry, serial: int) -> None:
        """Unless that block has one already."""
        if entry.serial is None and self.by_serial.setdefault(serial, entry) is entry:
            entry.serial = serial

    def share(self, serial: int) -> Entry:
        entry = self.by_serial[serial]
        entry.users, entry.kept = entry.users + 1, True
        self._idle.pop(entry, None)
        return entry

    def release(self, entry: Entry) -> None:
        entry.users -= 1
        if entry.users:
            return
        if entry.serial is None:
            self.allocator.give_back(entry.number)
        else:
            self._idle[entry] = None

    def keep(self, serial: int) -> None:
        """It counts as used just now, and is no longer provisional."""
        if serial in self.by_serial:
            self.release(self.share(serial))

    def withdraw(self, serial: int) -> None:
        """If it is still provisional."""
        if (entry := self.by_serial.get(serial)) and not entry.kept:
            self.forget(serial)

    def forget(self, serial: int) -> None:
        if entry := self.by_serial.pop(serial, None):
            entry.serial = None
            if not entry.users:
                del self._idle[entry]
                self.allocator.give_back(entry.number)

    def trim(self, allowance: int) -> None:
        """The `allowance` is for what running sequences have left here, beside those that have ended."""
        while len(self._idle) > self._most_idle + allowance:
            self._evict()

    def _evict(self) -> None:
        serial = next(iter(self._idle)).serial
        assert serial is not None
        self.forget(serial)
