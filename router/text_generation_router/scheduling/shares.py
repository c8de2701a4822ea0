"""The waiting and the running sequences by their owners, and whose turn it is.

Callers compete with callers, and the salts of one caller with each other, so more salts gain it nothing.
Room goes to whoever holds least, and rows to whoever has lately had fewest. One owner's requests are served
in the order in which they came. Nothing that is done for a step takes longer when more are waiting.
"""

from collections import OrderedDict, deque
from collections.abc import Container, Iterator
from dataclasses import dataclass, field

from text_generation_router.scheduling.sequence import Owner, SequenceState

_Key = tuple[int, ...]  # the start of an owner: nothing for everyone, then a caller, then a salt


@dataclass(eq=False, slots=True)
class _Share:
    running: dict[SequenceState, int] = field(default_factory=dict)  # with their weights, oldest first
    held: int = 0  # the sum of those
    # Its parts that have sequences waiting, the one that has waited longest first.
    queued: OrderedDict["_Share", None] = field(default_factory=OrderedDict)
    groups: OrderedDict[int, deque[SequenceState]] = field(default_factory=OrderedDict)  # a salt's waiting

    def waiting(self) -> Iterator[SequenceState]:
        for group in self.groups.values():
            yield from group
        for part in self.queued:
            yield from part.waiting()

    def next_up(self, passed: Container[int]) -> Iterator[SequenceState]:
        for number, group in self.groups.items():
            if number not in passed and (first := next((each for each in group if not each.awaited), None)):
                yield first
                return
        holding = []
        for part in self.queued:
            if part.running:
                holding.append(part)
            else:
                yield from part.next_up(passed)
        for part in sorted(holding, key=lambda each: each.held):
            yield from part.next_up(passed)


class Shares:
    def __init__(self) -> None:
        self._all = _Share()
        self._shares: dict[_Key, _Share] = {(): self._all}
        self._recent_rows: dict[_Key, int] = {}  # halved with each step
        self._rows: dict[Owner, int] = {}  # in this step
        self.running = self._all.running.keys()

    @property
    def contested(self) -> bool:
        """Whether there is more than one owner."""
        return len(self._shares) > 3

    @property
    def any_waiting(self) -> bool:
        return bool(self._all.queued)

    def add(self, sequence: SequenceState) -> None:
        everyone, caller, salt = self._path(sequence.owner)
        everyone.queued[caller] = caller.queued[salt] = None
        salt.groups.setdefault(sequence.group, deque()).append(sequence)

    def start(self, sequence: SequenceState, weight: int) -> None:
        self._dequeue(sequence)
        self.weigh(sequence, weight)

    def weigh(self, sequence: SequenceState, weight: int) -> None:
        """Says how much room a running sequence takes by now."""
        for share in self._path(sequence.owner):
            share.held += weight - share.running.get(sequence, 0)
            share.running[sequence] = weight

    def pause(self, sequence: SequenceState) -> None:
        """It becomes the first of its owner's that wait."""
        self.add(sequence)
        self._stop(sequence)
        groups = self._shares[sequence.owner].groups
        groups[sequence.group].rotate()
        groups.move_to_end(sequence.group, last=False)

    def remove(self, sequence: SequenceState) -> None:
        (self._stop if sequence in self.running else self._dequeue)(sequence)
        for key in sequence.owner, sequence.owner[:1]:
            share = self._shares[key]
            if not (share.running or share.groups or share.queued):
                del self._shares[key]

    def waiting(self, like: SequenceState | None = None) -> Iterator[SequenceState]:
        """Only those of the same owner as `like`, if there are any."""
        own = like and self._shares[like.owner]
        return (own if own and own.groups else self._all).waiting()

    def next_up(self, passed: Container[int]) -> Iterator[SequenceState]:
        """Each owner's first that could be admitted, in their turn. `passed` are groups to leave out."""
        return self._all.next_up(passed)

    def turn(self, sequence: SequenceState) -> tuple[int, int]:
        """The lower, the sooner it gets rows."""
        return self._recent_rows.get(sequence.owner[:1], 0), self._recent_rows.get(sequence.owner, 0)

    def in_turn(self) -> list[SequenceState]:
        """Those that can run. Of one request's, those that have sat steps out come first."""
        ready = [each for each in self.running if not each.awaited]
        ready.sort(key=lambda each: (each.group, each.last_step))
        return sorted(ready, key=self.turn) if self.contested else ready

    def count(self, sequence: SequenceState, rows: int) -> None:
        self._rows[sequence.owner] = self._rows.get(sequence.owner, 0) + rows

    def end_step(self) -> None:
        if not (self._recent_rows or self._rows):
            return
        recent = {key: rows // 2 for key, rows in self._recent_rows.items() if rows > 1}
        for owner, rows in self._rows.items():
            for key in owner, owner[:1]:
                recent[key] = recent.get(key, 0) + rows
        self._recent_rows, self._rows = recent, {}

    def victim(self, key: _Key = ()) -> SequenceState:
        """The one to preempt: the newest of whoever holds most.

        An owner with a single sequence loses it only as the newest of all. So the oldest always gets on.
        """
        if len(key) < 2 and (heaviest := self._heaviest(key)):
            return self.victim(heaviest)
        return next(reversed(self._shares[key].running))

    def victim_for(self, sequence: SequenceState, weight: int) -> SequenceState | None:
        """One whose owner would still hold no less than this one's, and so can't take the room back."""
        for depth in range(2):
            own = sequence.owner[: depth + 1]
            if (heaviest := self._heaviest(own[:depth])) and heaviest != own:
                share, victim = self._shares[heaviest], self.victim(heaviest)
                if share.held - share.running[victim] >= self._shares[own].held + weight:
                    return victim
        return None

    def _heaviest(self, key: _Key) -> _Key | None:
        """Of that share's parts with several sequences running."""
        parts = dict.fromkeys(each.owner[: len(key) + 1] for each in self._shares[key].running)
        several = (part for part in parts if len(self._shares[part].running) > 1)
        return max(several, key=lambda part: self._shares[part].held, default=None)

    def _path(self, owner: Owner) -> tuple[_Share, _Share, _Share]:
        if owner not in self._shares:
            self._shares.setdefault(owner[:1], _Share())
            self._shares[owner] = _Share()
        return self._all, self._shares[owner[:1]], self._shares[owner]

    def _dequeue(self, sequence: SequenceState) -> None:
        everyone, caller, salt = self._path(sequence.owner)
        salt.groups[sequence.group].remove(sequence)
        if not salt.groups[sequence.group]:
            del salt.groups[sequence.group]
        if not salt.groups:
            del caller.queued[salt]
        if not caller.queued:
            del everyone.queued[caller]

    def _stop(self, sequence: SequenceState) -> None:
        everyone, caller, salt = path = self._path(sequence.owner)
        for share in path:
            share.held -= share.running.pop(sequence)
        for whole, part in (everyone, caller), (caller, salt):  # which have had their turn
            if part in whole.queued:
                whole.queued.move_to_end(part)
