"""Writes a shuffle as llguidance's parametric rules, which hand 64 bits on from one member to the next.

The bits hold the state, the counts, and which members are used. Members for which they don't suffice are
only counted, and the guard keeps them from repeating.

Bits pass only into a right recursion, which costs more with each level. So members that change no bit, of
which there may be any number, stand in a loop. Undeclared keys that only count towards a high limit come
in blocks.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from itertools import groupby
from typing import NamedTuple

from .._errors import GrammarError
from .._ir.shuffle_plan import ShufflePlan

_BITS = 64
_BLOCK_BITS = 5
_BLOCK = 2**_BLOCK_BITS  # members
# llguidance replaces a rule that is one reference without a condition by its target, and loses the change.
_ALWAYS = "ge(_, 0)"

Condition = str | bool


class _Field(NamedTuple):
    start: int
    width: int

    def __str__(self) -> str:
        return f"[{self.start}:{self.start + self.width}]"

    @property
    def full(self) -> int:
        return (1 << self.width) - 1

    def at_least(self, value: float) -> Condition:
        return value <= 0 or (value <= self.full and f"ge({self}, {value})")

    def at_most(self, value: float) -> Condition:
        return value >= self.full or (value >= 0 and f"le({self}, {value})")

    def raised(self) -> list[str]:
        """It stops when it is full."""
        return [f"incr({self})"] if self.width else []


class _Group(NamedTuple):
    """The required or the optional members."""

    keys: tuple[str, ...]
    field: _Field
    by_bit: bool

    def is_used_up(self) -> Condition:
        if not self.field.width:
            return not self.keys
        return self.field.at_least(self.field.full if self.by_bit else len(self.keys))


class Layout:
    """What the bits are spent on."""

    def __init__(self, plan: ShufflePlan) -> None:
        self._taken = 0
        # Any beginning of a key can then become a new key, so the guard has only whole repeats to stop.
        # It also spares the lexer, which builds new states for each set of keys that it is offered.
        self.is_open = plan.filler and plan.any_key and not plan.waiting and plan.most == math.inf
        self.state = self._field((len(plan.leaving) - 1).bit_length())
        self.counted = self._field(int(plan.least if plan.most == math.inf else plan.most).bit_length())
        self.fixed = self._field(0 if plan.filler else max(plan.least - len(plan.optional), 0).bit_length())
        self.required = self._group(plan.required, 0 if self.is_open else len(plan.optional).bit_length())
        self.optional = (
            _Group(plan.optional, self._field(0), False) if self.is_open else self._group(plan.optional, 0)
        )
        if self._taken > _BITS:
            raise GrammarError('an object has too many keys and limits; use "key_order": "declared"')

    def left_to_guard(self) -> list[tuple[str, ...]]:
        """Sets of keys that the engine offers whole, even where nothing but a used key could follow."""
        groups = () if self.is_open else (self.required, self.optional)
        return [group.keys for group in groups if not group.by_bit and group.keys]

    def _field(self, width: int) -> _Field:
        self._taken += width
        return _Field(self._taken - width, width)

    def _group(self, keys: tuple[str, ...], spare: int) -> _Group:
        by_bit = self._taken + len(keys) + spare <= _BITS
        return _Group(keys, self._field(len(keys) if by_bit else len(keys).bit_length()), by_bit)


class ShuffleWriter:
    def __init__(self, symbol: str, plan: ShufflePlan) -> None:
        self._symbol = symbol
        self._plan = plan
        self._layout = Layout(plan)
        self._lines: list[str] = []
        self._chains: dict[tuple[str, ...], str] = {}

    def write(self, parts: list[str]) -> list[str]:
        """`parts` are the members, the separator and the closing."""
        plan, layout, symbol = self._plan, self._layout, self._symbol
        *members, separator, closing = parts
        counting = layout.counted.raised()
        both = counting + layout.fixed.raised()
        optional_fits = self._by_state(lambda state: self._can_end(state, 1, 0))
        filler_fits = self._by_state(lambda state: plan.has_filler(state) and self._can_end(state, 1, 1))

        looping = plan.filler and plan.most == math.inf and layout.counted.at_least(plan.least)
        in_blocks = plan.filler and 4 * _BLOCK <= plan.most < math.inf
        optional_loops = layout.is_open and optional_fits == filler_fits and looping

        options = self._loose("r", layout.required, members[: len(plan.required)], [], True)
        optional = members[len(plan.required) : plan.first_step]
        optional_fits = _all([optional_fits, _not(optional_loops)])
        options += self._loose("o", layout.optional, optional, counting, optional_fits)
        for member, (source, target, counts) in zip(members[plan.first_step :], plan.steps, strict=False):
            changes = self._moving(source, target) + (both if counts else [])
            condition = _all([self._in(source, source), self._can_end(target, counts, counts)])
            options.append((f"{member} {self._then(changes)}", condition))
        if counted_filler := _all([filler_fits, _not(looping), not in_blocks]):
            options.append((f"{members[-1]} {self._then(both)}", counted_filler))

        def can_step(state: int) -> Condition:
            return _any(self._can_end(s.target, s.counts, s.counts) for _, s in plan.leaving[state])

        complete = layout.required.is_used_up()
        optional_left = _all([_not(layout.optional.is_used_up()), optional_fits])
        changing = _any([_not(complete), optional_left, counted_filler, self._by_state(can_step)])
        whole = _all([complete, self._by_state(plan.ends.__contains__), layout.counted.at_least(plan.least)])
        if run := _all([filler_fits, in_blocks or looping]):
            if in_blocks:
                self._blocks(members[-1], separator, filler_fits)
            else:
                self._loop([*(optional if optional_loops else ()), members[-1]], separator)
            if others := any(when for _, when in options):
                self._rule(f"{symbol}_other", options)
            other = f"{separator} {symbol}_other::_", others and changing
            self._rule(f"{symbol}_past", [other, (closing, whole)])
            options = [(f"{symbol}_other::_", others), (f"{symbol}_run::_", run)]
        self._rule(f"{symbol}_member", options)
        more = _any([changing, run])
        self._rule(f"{symbol}_after", [(f"{separator} {symbol}_member::_", more), (closing, whole)])
        return [f"{symbol}: {symbol}_member::0x0", *self._lines]

    def _loop(self, members: list[str], separator: str) -> None:
        """A run of these members, up to another or the closing."""
        symbol = self._symbol
        self._lines.append(f"{symbol}_same: {' | '.join(members)}")
        self._lines.append(f"{symbol}_loop: {symbol}_same | {symbol}_loop {separator} {symbol}_same")
        self._rule(f"{symbol}_run", [(f"{symbol}_loop {symbol}_past::_", True)])

    def _blocks(self, filler: str, separator: str, fits: Condition) -> None:
        """The same for a filler that is counted: whole blocks, and then less than a block."""
        symbol, (start, width) = self._symbol, self._layout.counted
        (one,), (many,) = (
            _Field(start, width).raised(),
            _Field(start + _BLOCK_BITS, width - _BLOCK_BITS).raised(),
        )
        block = f" {separator} ".join([filler] * _BLOCK)
        block_fits = _all([fits, self._by_state(lambda state: self._can_end(state, _BLOCK, _BLOCK))])
        self._lines.append(f"{symbol}_block: {block}")
        first = f"{filler} {symbol}_n1::{one}", fits
        self._rule(f"{symbol}_run", [(f"{symbol}_block {symbol}_n0::{many}", block_fits), first])
        for count in range(_BLOCK):
            more = f"{filler} {symbol}_n{count + 1}::{one}" if count else f"{symbol}_run::_"
            going_on = f"{separator} {more}", count + 1 < _BLOCK and fits
            self._rule(f"{symbol}_n{count}", [going_on, (f"{symbol}_past::_", True)])

    def _loose(
        self, letter: str, group: _Group, members: list[str], changes: list[str], fits: Condition
    ) -> list[tuple[str, Condition]]:
        name = f"{self._symbol}_{letter}"
        if not members or not fits:
            return []
        if not group.by_bit:
            self._lines.append(f"{name}: {' | '.join(members)}")
            condition = _all([fits, _not(group.is_used_up())])
            return [(f"{name} {self._then(group.field.raised() + changes)}", condition)]
        options: list[tuple[str, Condition]] = [
            (
                f"{member} {self._then([f'set_bit({bit})', *changes])}",
                self._layout.is_open or f"bit_clear({bit})",
            )
            for bit, member in enumerate(members, group.field.start)
        ]
        if fits is True:
            return options
        self._rule(name, options)
        return [(f"{name}::_", fits)]

    def _moving(self, source: int, target: int) -> list[str]:
        field = self._layout.state  # the lowest bits
        if target == source + 1:
            return field.raised()
        if target & source == source:
            return [f"bit_or({target:#x})"]
        return [f"bit_and({2**_BITS - 1 - field.full:#x})", f"bit_or({target:#x})"]

    def _then(self, changes: list[str]) -> str:
        """What follows a member. A reference can make one change, so each further one takes a rule."""
        if len(changes) < 2:
            return f"{self._symbol}_after::{changes[0] if changes else '_'}"
        if (rest := tuple(changes[1:])) not in self._chains:
            name = self._chains[rest] = f"{self._symbol}_{len(self._chains)}"
            self._rule(name, [(self._then(changes[1:]), True)])
        return f"{self._chains[rest]}::{changes[0]}"

    def _can_end(self, state: int, counted: int, fixed: int) -> Condition:
        """`ShufflePlan.can_end_after`, once the counts have grown by so much."""
        plan, layout = self._plan, self._layout
        if not plan.is_counted:
            return bool(plan.spans[state])
        lacking = plan.least - len(plan.optional) - fixed
        return _any(
            _all([layout.counted.at_most(plan.most - counted - low), layout.fixed.at_least(lacking - high)])
            for low, high in plan.spans[state]
        )

    def _by_state(self, condition: Callable[[int], Condition]) -> Condition:
        runs = [(each, list(states)) for each, states in groupby(range(len(self._plan.leaving)), condition)]
        return _any(_all([self._in(states[0], states[-1]), each]) for each, states in runs)

    def _in(self, low: int, high: int) -> Condition:
        field = self._layout.state
        if low == high and field.width:
            return f"eq({field}, {low})"
        return _all([field.at_least(low), high == len(self._plan.leaving) - 1 or field.at_most(high)])

    def _rule(self, name: str, options: list[tuple[str, Condition]]) -> None:
        written = (f"{body} %if {_ALWAYS if when is True else when}" for body, when in options if when)
        self._lines.append(f"{name}::_: {' | '.join(written)}")


def _not(condition: Condition) -> Condition:
    return not condition if isinstance(condition, bool) else f"not({condition})"


def _all(conditions: Iterable[Condition]) -> Condition:
    parts = [each for each in dict.fromkeys(conditions) if each is not True]
    return False not in parts and (not parts or _joined("and", parts))


def _any(conditions: Iterable[Condition]) -> Condition:
    parts = [each for each in dict.fromkeys(conditions) if each is not False]
    return True in parts or (bool(parts) and _joined("or", parts))


def _joined(operator: str, parts: Sequence[Condition]) -> str:
    if len(parts) == 1:
        return str(parts[0])
    half = len(parts) // 2
    return f"{operator}({_joined(operator, parts[:half])}, {_joined(operator, parts[half:])})"
