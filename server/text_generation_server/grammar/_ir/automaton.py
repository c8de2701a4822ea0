"""A position automaton over bytes, for questions about a regular expression that precede running it.

A set of byte values is an int with one bit for each.
"""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from .._errors import WorkBudget
from .charsets import Ranges
from .expr import Alt, Chars, Expr, Intersection, Ref, Repeat, Seq, Shuffle, Text

_CONTINUATION_BYTES = (1 << 0xC0) - (1 << 0x80)


class _Part(NamedTuple):
    first: list[int]
    last: list[int]
    nullable: bool


class Automaton:
    """Each position reads one byte of `labels[position]`. Position 0 is the start, and reads nothing.

    Unless `exact`, it accepts more than the expression: any character that starts with the right byte
    stands for a class outside ASCII, and a count above `unroll` is taken for "many".
    """

    def __init__(self, expr: Expr, rules: Mapping[str, Expr], budget: WorkBudget, unroll: int) -> None:
        self._rules = rules
        self._budget = budget
        self._unroll = unroll
        self.exact = True
        self.labels = [0]
        self.successors: list[list[int]] = [[]]
        whole = self._build(expr)
        self.successors[0] = whole.first
        self.finals = frozenset(whole.last)
        self.nullable = whole.nullable
        self.first_bytes = self.bytes_after(0)

    def bytes_after(self, position: int) -> int:
        found = 0
        for successor in self.successors[position]:
            found |= self.labels[successor]
        return found

    def count_states(self, limit: int) -> int:
        """The states of the equivalent DFA, or some number above `limit`.

        They are counted as outlines-core builds them: the same positions in another order differ.
        """
        seen: set[tuple[int, ...]] = {(0,)}
        pending = list(seen)
        while pending and len(seen) <= limit:
            options = dict.fromkeys(
                after for position in pending.pop() for after in self.successors[position]
            )
            for group in _partition({self.labels[option] for option in options}):
                self._budget.spend(len(options))
                state = tuple(option for option in options if self.labels[option] & group)
                if state not in seen:
                    seen.add(state)
                    pending.append(state)
        return len(seen)

    def race(self, other: "Automaton") -> tuple[bool, int]:
        """Whether `other` can match a text that this one matches, and by which bytes it can go on."""
        tie, further = False, 0
        seen = {(0, 0)}
        pending = [(0, 0)]
        while pending:
            mine, theirs = pending.pop()
            if mine in self.finals:
                tie = tie or theirs in other.finals
                further |= other.bytes_after(theirs)
            self._budget.spend(1 + len(self.successors[mine]) * len(other.successors[theirs]) // 8)
            for a in self.successors[mine]:
                for b in other.successors[theirs]:
                    if self.labels[a] & other.labels[b] and (a, b) not in seen:
                        seen.add((a, b))
                        pending.append((a, b))
        return tie, further

    def _build(self, expr: Expr) -> _Part:
        self._budget.spend(1)
        match expr:
            case Text(value):
                return self._chain([self._position(1 << byte) for byte in value.encode()])
            case Chars(ranges):
                return self._chars(ranges)
            case Ref(name):
                return self._build(self._rules[name])
            case Seq(items):
                return self._chain([self._build(item) for item in items])
            case Alt(items):
                parts = [self._build(item) for item in items]
                return _Part(
                    [position for part in parts for position in part.first],
                    [position for part in parts for position in part.last],
                    any(part.nullable for part in parts),
                )
            case Repeat():
                return self._repeat(expr)
            case Shuffle():
                raise AssertionError("only a rule can be a shuffle")
            case Intersection(keep, _):
                self.exact = False
                return self._build(keep[0])

    def _chars(self, ranges: Ranges) -> _Part:
        self._budget.spend(len(ranges) // 8)
        leads = 0
        for low, high in ranges:
            leads |= (2 << chr(high).encode()[0]) - (1 << chr(low).encode()[0])
        lead = self._position(leads & ~_CONTINUATION_BYTES)
        if ranges[-1][1] < 0x80:
            return lead
        self.exact = False
        tail = self._position(_CONTINUATION_BYTES)
        self._link(tail.last, tail.first)
        return self._chain([lead, tail._replace(nullable=True)])

    def _repeat(self, expr: Repeat) -> _Part:
        least, most = expr.least, expr.most
        if max(least, most or 0) > self._unroll:
            self.exact = False
            least, most = min(least, 1), None
        parts = [self._build(expr.item) for _ in range(most or max(least, 1))]
        if most is None:
            self._link(parts[-1].last, parts[-1].first)
        optional = _Part([], [], True)
        for part in reversed(parts[least:]):  # x{0,3} is (x(x(x)?)?)?
            optional = self._chain([part, optional])._replace(nullable=True)
        return self._chain([*parts[:least], optional])

    def _position(self, label: int) -> _Part:
        self._budget.spend(1)
        self.labels.append(label)
        self.successors.append([])
        return _Part([len(self.labels) - 1], [len(self.labels) - 1], False)

    def _chain(self, parts: list[_Part]) -> _Part:
        whole = _Part([], [], True)
        for part in parts:
            self._link(whole.last, part.first)
            whole = _Part(
                whole.first + part.first if whole.nullable else whole.first,
                whole.last + part.last if part.nullable else part.last,
                whole.nullable and part.nullable,
            )
        return whole

    def _link(self, sources: list[int], targets: list[int]) -> None:
        self._budget.spend(len(sources) * (8 + len(targets)) // 8)
        for source in sources:
            self.successors[source] += targets


def members(bits: int) -> Iterator[int]:
    while bits:
        lowest = bits & -bits
        yield lowest.bit_length() - 1
        bits ^= lowest


def _partition(labels: set[int]) -> list[int]:
    """The groups of bytes that no label tells apart."""
    groups: list[int] = []
    covered = 0
    for label in labels:
        pieces = [piece for group in groups for piece in (group & label, group & ~label)]
        groups = [piece for piece in (*pieces, label & ~covered) if piece]
        covered |= label
    return groups
