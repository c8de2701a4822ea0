"""Gives sequences the slots for their recurrent layers' states, and keeps snapshots of those.

A sequence leaves a snapshot at each of its resume points, and one that rolls along with its answer.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import TypedDict

from text_generation_router.scheduling.prefix_cache import CachedBlock, PrefixCache
from text_generation_router.scheduling.resume_points import FORK_DELAY
from text_generation_router.scheduling.side_pool import Entry, SidePool

_USUAL_SNAPSHOTS = 5  # of one running sequence


class StateSlice(TypedDict):
    """The fields of the message `Slice.State`."""

    slot: int
    restore: int | None
    snapshots: list[int]
    accepted: int
    drafted: int


@dataclass(slots=True)
class StateSlot:
    """The state of one sequence."""

    entry: Entry
    certain: int  # the tokens that it has taken in
    restore: int | None
    points: set[int]
    rolls_after: int | None  # a position. None once slots are too scarce for it
    # The serials of the snapshots in its answer, by position. The last but one awaits a late fork.
    rolling: dict[int, int] = field(default_factory=dict)
    snapshots: list[int] = field(default_factory=list)  # those of the others that it has used or taken


class States:
    def __init__(self, cache: PrefixCache, slots: int, most_drafted: int, most_idle: int) -> None:
        """Up to `most_idle` snapshots outlast their sequences."""
        self.pool = cache.add_side_pool(SidePool(slots, most_idle))
        self.running = 0
        # Some slots are left to snapshots, or under load every request would compute the system prompt.
        self.most_running = slots - min(slots // 4, most_idle)
        self._block_tokens = cache.block_tokens
        self._most_drafted = most_drafted
        self._read: list[Entry] = []  # by the latest step
        self._written: list[Entry] = []

    def begin_step(self) -> None:
        for entry in self._read + self._written:
            self.pool.release(entry)
        self._read, self._written = [], []
        self.pool.trim(_USUAL_SNAPSHOTS * self.running)

    def can_resume(self, prefix: Sequence[CachedBlock], blocks: int) -> bool:
        return prefix[blocks - 1].serial in self.pool.by_serial

    def can_start(self, prefix: Sequence[CachedBlock]) -> bool:
        """Not from a snapshot that this step writes. To wait for that is cheaper than to do without it."""
        snapshot = self.pool.by_serial[prefix[-1].serial] if prefix else None
        idle = snapshot is not None and not snapshot.users
        return snapshot not in self._written and self.pool.available > idle

    def start(self, prefix: Sequence[CachedBlock], points: set[int], prompt: int) -> StateSlot:
        self.running += 1
        serials = [cached.serial for cached in prefix[-1:]]
        self._read += map(self.pool.share, serials)
        restore = self._read[-1].number if prefix else None
        certain = len(prefix) * self._block_tokens
        serials += [prefix[point // self._block_tokens - 1].serial for point in points if point < certain]
        return StateSlot(self.pool.take(), certain, restore, points, prompt, snapshots=serials)

    def advance(
        self, state: StateSlot, chain: Sequence[CachedBlock], start: int, end: int, drafted: int
    ) -> StateSlice:
        """Over the known tokens from `start` to `end`, which `chain` has, and a draft after them."""
        snapshots: list[int] = []
        before, last_edge = state.certain, len(chain) * self._block_tokens
        self._settle(state, end)
        if last_edge > before:
            for point in sorted(point for point in state.points if before < point <= last_edge):
                state.snapshots.append(serial := chain[point // self._block_tokens - 1].serial)
                snapshots += self._snapshot(point, serial)
                self.pool.keep(serial)
            if state.rolls_after is not None and last_edge > state.rolls_after:
                snapshots += self._roll(state, last_edge, chain[-1].serial)
        # Only a replay has longer drafts than a slot has room for, and those hold.
        waiting = min(drafted, self._most_drafted)
        restore, state.restore, state.certain = state.restore, None, end + drafted - waiting
        return StateSlice(
            slot=state.entry.number,
            restore=restore,
            snapshots=snapshots,
            accepted=start - before,
            drafted=waiting,
        )

    def release(self, state: StateSlot) -> None:
        self.running -= 1
        self.pool.release(state.entry)
        for serial in (*state.snapshots, *state.rolling.values()):
            self.pool.keep(serial)

    def _settle(self, state: StateSlot, end: int) -> None:
        """A rolling snapshot stays if it is the last before a point, and goes once it can no longer be."""
        for position, following in pairwise([*state.rolling, state.certain + 1]):
            if any(position <= point < following for point in state.points):
                state.snapshots.append(serial := state.rolling.pop(position))
                self.pool.keep(serial)
            elif following in state.rolling and following + FORK_DELAY <= end:
                self._withdraw(state, position)

    def _withdraw(self, state: StateSlot, position: int) -> None:
        if (serial := state.rolling.pop(position)) not in self.pool.by_serial:
            state.rolls_after = None  # it was evicted, and to take another would only evict someone else's
        self.pool.withdraw(serial)

    def _roll(self, state: StateSlot, position: int, serial: int) -> list[int]:
        # A second slot is not worth a snapshot that a running sequence may have left.
        if not self.pool.allocator.free and self.pool.available <= _USUAL_SNAPSHOTS * self.running:
            for earlier in list(state.rolling):
                self._withdraw(state, earlier)
        if state.rolls_after is None:
            return []
        for earlier in state.snapshots:  # which must outlast a long answer
            self.pool.keep(earlier)
        if taken := self._snapshot(position, serial):
            state.rolling[position] = serial
        return taken

    def _snapshot(self, position: int, serial: int) -> list[int]:
        if serial in self.pool.by_serial or not self.pool.available:
            return []
        self._written.append(entry := self.pool.take())
        self.pool.publish(entry, serial)
        return [position, entry.number]
