"""Writes a shuffle as llguidance's parametric rules, which hand 64 bits on from one member to the next.

The bits hold the state, the counts, and which members are used. Members for which they don't suffice are
only counted, and the guard keeps them from repeating.

Bits pass only into a right recursion, which costs more with each level. So members that change no bit, of
which there may be any number, stand in a loop. Those that are only counted, and may be many, come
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
_MANY = 4 * _BLOCK
# llguidance replaces a rule that is one reference without a condition by its target, and loses the change.
_ALWAYS = "ge(_, 0)"

Condition = str | bool
_Fit = Callable[[int], Condition]  # whether so many more of a member may come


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

    def raised_by_block(self) -> list[str]:
        """It may stop less than a block before it is full."""
        if 0 < self.width <= _BLOCK_BITS:
            return [f"bit_or({self.full << self.start:#x})"]
        return _Field(self.start + _BLOCK_BITS, max(self.width - _BLOCK_BITS, 0)).raised()


class _Group(NamedTuple):
    """The required or the optional members."""

    keys: tuple[str, ...]
    field: _Field
    by_bit: bool

    def has_left(self, count: int) -> Condition:
        if not self.field.width:
            return bool(self.keys)
        return self.field.at_most((self.field.full if self.by_bit else len(self.keys)) - count)


class Layout:
    """What the bits are spent on."""

    def __init__(self, plan: ShufflePlan) -> None:
        self._taken = 0
        # Any beginning of a key can then become a new key, so the guard has only whole repeats to stop.
        # It also spares the lexer, which builds new states for each set of keys that it is offered.
        self.is_open = plan.filler and plan.any_key and not plan.waiting and plan.most == math.inf
        self.state = self._field((len(plan.leaving) - 1).bit_length())
        highest = plan.least + _BLOCK * (plan.least >= _BLOCK) if plan.most == math.inf else int(plan.most)
        self.counted = self._field(highest.bit_length())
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
        self._options: list[tuple[str, Condition]] = []  # for the next member
        self._offers: list[Condition] = []  # that one of those is left
        self._runs: dict[str, Condition] = {}  # each goes on at its `_past`, with a member of another kind

    def write(self, parts: list[str]) -> list[str]:
        """`parts` are the members, the separator and the closing."""
        plan, layout, symbol = self._plan, self._layout, self._symbol
        *members, self._separator, closing = parts
        optional, filler = members[len(plan.required) : plan.first_step], members[-1:]

        def optional_fit(count: int) -> Condition:
            return self._by_state(lambda state: self._can_end(state, count, 0))

        def filler_fit(count: int) -> Condition:
            return self._by_state(lambda state: plan.has_filler(state) and self._can_end(state, count, count))

        if layout.is_open and optional_fit(1) == filler_fit(1):
            optional, filler = [], optional + filler
        self._group("r", layout.required, members[: len(plan.required)], [], lambda count: True)
        self._group("o", layout.optional, optional, [layout.counted], optional_fit)
        self._steps(members[plan.first_step :])
        if plan.filler:
            self._filler(filler, filler_fit)

        complete = _not(layout.required.has_left(1))
        whole = _all([complete, self._by_state(plan.ends.__contains__), layout.counted.at_least(plan.least)])
        for last in (*self._runs, None):
            runs = {f"{run}::_": when for run, when in self._runs.items() if run != last}
            member, after = (
                (f"{last}_other", f"{last}_past") if last else (f"{symbol}_member", f"{symbol}_after")
            )
            if more := _any([*self._offers, *runs.values()]):
                self._rule(member, [*self._options, *runs.items()])
            self._rule(after, [(f"{self._separator} {member}::_", more), (closing, whole)])
        return [f"{symbol}: {symbol}_member::0x0", *self._lines]

    def _group(self, letter: str, group: _Group, members: list[str], fields: list[_Field], fit: _Fit) -> None:
        name = f"{self._symbol}_{letter}"

        def room(count: int) -> Condition:
            return _all([fit(count), group.has_left(count)])

        if not members or not room(1):
            return
        if not group.by_bit:
            self._lines.append(f"{name}: {' | '.join(members)}")
            self._counted(name, [group.field, *fields], room, len(members))
            return
        changes = [change for field in fields for change in field.raised()]
        options: list[tuple[str, Condition]] = [
            (
                f"{member} {self._then([f'set_bit({bit})', *changes])}",
                self._layout.is_open or f"bit_clear({bit})",
            )
            for bit, member in enumerate(members, group.field.start)
        ]
        if fit(1) is not True:
            self._rule(name, options)
            options = [(f"{name}::_", fit(1))]
        self._options += options
        self._offers.append(room(1))

    def _steps(self, members: list[str]) -> None:
        plan, counting = self._plan, self._layout.counted.raised() + self._layout.fixed.raised()
        for member, (source, target, counts) in zip(members, plan.steps, strict=False):
            changes = self._moving(source, target) + (counting if counts else [])
            condition = _all([self._in(source, source), self._can_end(target, counts, counts)])
            self._options.append((f"{member} {self._then(changes)}", condition))

        def can_step(state: int) -> Condition:
            return _any(self._can_end(s.target, s.counts, s.counts) for _, s in plan.leaving[state])

        self._offers.append(self._by_state(can_step))

    def _filler(self, members: list[str], fit: _Fit) -> None:
        """It is counted up to its maximum, or else up to its minimum, and then stands in a loop."""
        plan, counted, name = self._plan, self._layout.counted, f"{self._symbol}_f"
        self._lines.append(f"{name}: {' | '.join(members)}")
        if plan.most < math.inf:
            self._counted(name, [counted], fit, plan.most)
            return
        self._counted(name, [counted], lambda n: _all([fit(n), counted.at_most(plan.least - n)]), plan.least)
        if looping := _all([fit(1), counted.at_least(plan.least)]):
            self._lines.append(f"{name}_loop: {name} | {name}_loop {self._separator} {name}")
            self._rule(f"{name}_rest", [(f"{name}_loop {name}_rest_past::_", True)])
            self._runs[f"{name}_rest"] = looping

    def _counted(self, member: str, fields: list[_Field], fit: _Fit, most: float) -> None:
        """A member that only raises `fields`. A run of many is whole blocks, and then less than a block."""
        one, fits = [change for field in fields for change in field.raised()], fit(1)
        if most < _MANY or not fit(_BLOCK):
            self._options.append((f"{member} {self._then(one)}", fits))
            self._offers.append(fits)
            return
        run, many = f"{member}_run", [change for field in fields for change in field.raised_by_block()]
        self._lines.append(f"{run}_block: {f' {self._separator} '.join([member] * _BLOCK)}")
        block = f"{run}_block {self._then(many, f'{run}_0')}", fit(_BLOCK)
        self._rule(run, [block, (f"{member} {self._then(one, f'{run}_1')}", fits)])
        for count in range(_BLOCK):
            options: list[tuple[str, Condition]] = [(f"{run}_past::_", True)]
            if count + 1 < _BLOCK:
                more = f"{member} {self._then(one, f'{run}_{count + 1}')}" if count else f"{run}::_"
                options.append((f"{self._separator} {more}", fits))
            self._rule(f"{run}_{count}", options)
        self._runs[run] = fits

    def _moving(self, source: int, target: int) -> list[str]:
        field = self._layout.state  # the lowest bits
        if target == source + 1:
            return field.raised()
        if target & source == source:
            return [f"bit_or({target:#x})"]
        return [f"bit_and({2**_BITS - 1 - field.full:#x})", f"bit_or({target:#x})"]

    def _then(self, changes: list[str], rule: str = "") -> str:
        """What follows a member. A reference can make one change, so each further one takes a rule."""
        rule = rule or f"{self._symbol}_after"
        if len(changes) < 2:
            return f"{rule}::{changes[0] if changes else '_'}"
        if (rest := (*changes[1:], rule)) not in self._chains:
            name = self._chains[rest] = f"{self._symbol}_{len(self._chains)}"
            self._rule(name, [(self._then(changes[1:], rule), True)])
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
