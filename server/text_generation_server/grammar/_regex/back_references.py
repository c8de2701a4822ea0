"""Rewrites back-references as a choice, with one option for each text that the group can match."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from enum import Enum, auto

from .._errors import GrammarError, WorkBudget
from .._ir import charsets as charsets
from .._ir.charsets import Ranges
from .._ir.expr import (
    EMPTY,
    NOTHING,
    Alt,
    Chars,
    Expr,
    Ref,
    Repeat,
    Seq,
    Text,
    alt,
    children,
    repeat,
    seq,
)
from .looks import END, LOOSE_END, START, Look

MAX_VALUES = 1000  # of one group, or of all the groups that are waiting for their references
_MAX_STEPS = 200_000  # about 5 µs each
_TOO_MANY = f"over {MAX_VALUES} texts; list a few, as in (b|i|em), or use a small class such as [a-z]"


@dataclass(frozen=True, slots=True, eq=False)
class Group(Ref):
    """One that is referred to. Its name is its number."""

    body: Expr


@dataclass(frozen=True, slots=True, eq=False)
class BackReference(Ref):
    """Its name is the group's."""

    matching: Callable[[str | None], Expr]  # given the group's text, or None if it took no part


@dataclass(frozen=True, slots=True, eq=False)
class Conditional(Ref):
    """`(?(1)yes|no)`. Its name is the group's."""

    yes: Expr
    no: Expr


class _Unknown(Enum):
    TEXT = auto()  # the group took part, and only that is asked
    ANYTHING = auto()  # it depends on the order in which a matcher backtracks, or on the matcher


_Values = frozenset[tuple[str, str | _Unknown]]  # by group
_Ways = dict[_Values, Expr]  # the matches of an expression, by the values that they leave


def expand(expr: Expr, whole: bool) -> Expr:
    """`expr` without the three placeholders above. `whole` says that no other text stands beside a match."""
    anchored = isinstance(expr, Seq) and expr.items[:1] == (START,) and expr.items[-1] in (END, LOOSE_END)
    alphabet = charsets.ANY
    if whole or anchored:  # $ may leave a line break, and a reference may be in the other case
        alphabet = charsets.with_other_case(charsets.union(charsets.of("\n"), *_consumed(expr)), loosely=True)
    return alt(_Expander(expr, alphabet).ways(expr, frozenset(), frozenset()).values())


def _parts(expr: Expr) -> tuple[Expr, ...]:
    if isinstance(expr, Conditional):
        return expr.yes, expr.no
    return (expr.body,) if isinstance(expr, Group | Look) else children(expr)


def _consumed(expr: Expr) -> Iterator[Ranges]:
    """The characters that a match can hold. They are all that the group of `(?!.*(.)\\1)[a-z]+` can meet."""
    if isinstance(expr, Text | Chars):
        yield expr.ranges if isinstance(expr, Chars) else charsets.of(expr.text)
    elif not isinstance(expr, Look):
        for part in _parts(expr):
            yield from _consumed(part)


class _Expander:
    def __init__(self, expr: Expr, alphabet: Ranges) -> None:
        self._alphabet = alphabet
        self._budget = WorkBudget(_MAX_STEPS, "the back-references have too many cases; use fewer of them")
        self._spelt: set[str] = set()  # the groups whose text is asked for
        self._groups: dict[Expr, frozenset[str]] = {}  # those in each node
        self._asked: dict[Expr, frozenset[str]] = {}  # those that each node refers to
        self._survey(expr)

    def _survey(self, expr: Expr) -> None:
        for part in (parts := _parts(expr)):
            self._survey(part)
        if isinstance(expr, BackReference):
            self._spelt.add(expr.name)
        for found, kind in ((self._groups, Group), (self._asked, BackReference | Conditional)):
            own = [expr.name] if isinstance(expr, Ref) and isinstance(expr, kind) else []
            found[expr] = frozenset(own).union(*(found[part] for part in parts))

    def ways(self, expr: Expr, values: _Values, later: frozenset[str]) -> _Ways:
        """`later` has the groups that are referred to after `expr`. Only their values are kept."""
        self._budget.spend(1)
        if not self._groups[expr] and not self._asked[expr]:
            return {_only(values, later): expr}
        match expr:
            case BackReference(name, matching):
                value = _value(values, name)
                assert not isinstance(value, _Unknown)
                return _gathered([(_only(values, later), matching(value))])
            case Conditional(name, yes, no):
                return self.ways(no if _value(values, name) is None else yes, values, later)
            case Group():
                return self._group(expr, values, later)
            case Look(_, _, negative, body):
                look = replace(expr, body=alt(self.ways(body, values, frozenset()).values()))
                return {_only(values if negative else _unknown(values, self._groups[body]), later): look}
            case Alt(items):
                return _gathered(way for item in items for way in self.ways(item, values, later).items())
            case Repeat():
                return self._repeat(expr, values, later)
        return self._sequence(children(expr), values, later)

    def _sequence(self, items: tuple[Expr, ...], values: _Values, later: frozenset[str]) -> _Ways:
        waiting = Counter([*later, *(name for item in items for name in self._asked[item])])
        shared: list[Expr] = []  # by all ways
        begun: dict[_Values, list[Expr]] = {values: []}
        for item in items:
            waiting -= Counter(self._asked[item])
            joined: dict[_Values, list[list[Expr]]] = {}
            for before, parts in begun.items():
                for after, part in self.ways(item, before, frozenset(waiting)).items():
                    self._budget.spend(1 + len(parts) // 16)
                    joined.setdefault(after, []).append([*parts, part])
            begun = {
                after: ways[0] if len(ways) == 1 else [alt(map(seq, ways))] for after, ways in joined.items()
            }
            if len(begun) > MAX_VALUES:
                raise GrammarError(f"the groups of the back-references can together match {_TOO_MANY}")
            if len(begun) == 1:
                [(after, parts)] = begun.items()
                shared, begun = shared + parts, {after: []}
        return {after: seq([*shared, *parts]) for after, parts in begun.items()}

    def _group(self, group: Group, values: _Values, later: frozenset[str]) -> _Ways:
        name, ways = group.name, self.ways(group.body, values, later - {group.name})
        if name not in later:
            return ways
        if name not in self._spelt:
            return {after | {(name, _Unknown.TEXT)}: part for after, part in ways.items()}
        return _gathered(
            (after | {(name, text)}, spelling)
            for after, part in ways.items()
            for text, spelling in self._texts(part, name)
        )

    def _repeat(self, expr: Repeat, values: _Values, later: frozenset[str]) -> _Ways:
        item, least, most = expr.item, expr.least, expr.most
        skipped = [] if least else [(_only(values, later), EMPTY)]
        if most == 1:
            return _gathered([*self.ways(item, values, later).items(), *skipped])
        # What an earlier turn has left, Python keeps and JavaScript forgets.
        inside = _unknown(values, self._groups[item])
        turn = alt(self.ways(item, inside, frozenset()).values())
        if not later & self._groups[item] or _may_be_empty(turn):
            same = repeat(turn, least, most) if turn in (EMPTY, NOTHING) else type(expr)(turn, least, most)
            return _gathered([(_only(inside, later), same)])
        earlier = repeat(turn, max(least - 1, 0), most and most - 1)
        last = [(after, seq([earlier, part])) for after, part in self.ways(item, inside, later).items()]
        return _gathered([*last, *skipped])

    def _texts(self, expr: Expr, name: str) -> list[tuple[str, Expr]]:
        """Each with what matches it: the text itself, and any looks that it passes."""
        found: list[tuple[str, Expr]] = [("", EMPTY)]
        match expr:
            case Text(value):
                return [(value, expr)]
            case Chars(ranges):
                ranges = charsets.intersection(ranges, self._alphabet)
                _check_count(sum(high - low + 1 for low, high in ranges), name)
                return [(chr(code), Text(chr(code))) for low, high in ranges for code in range(low, high + 1)]
            case Alt(items):
                found = [text for item in items for text in self._texts(item, name)]
            case Seq(items):
                for item in items:
                    found = self._joined(found, self._texts(item, name), name)
            case Repeat(item, least, most):
                _check_count(MAX_VALUES + 1 if most is None else most - least, name)
                turns, once, found = found, self._texts(item, name), [] if least else found
                for count in range(1, (most or 0) + 1):
                    turns = self._joined(turns, once, name)
                    found = turns + found if count >= least else found
            case _:
                return [("", expr)]
        _check_count(len(found), name)
        return found

    def _joined(
        self, heads: list[tuple[str, Expr]], tails: list[tuple[str, Expr]], name: str
    ) -> list[tuple[str, Expr]]:
        _check_count(len(heads) * len(tails), name)
        self._budget.spend(1 + len(heads) * len(tails))
        return [
            (a + b, Text(a + b) if a + b and _is_text(head) and _is_text(tail) else seq([head, tail]))
            for a, head in heads
            for b, tail in tails
        ]


def _value(values: _Values, name: str) -> str | _Unknown | None:
    if (value := dict(values).get(name)) is _Unknown.ANYTHING:
        raise GrammarError(
            f"a back-reference to group {name} is not supported here: the group is in a look-around, or in "
            "a repeat whose last turn may leave it out or be empty; move the group out of that"
        )
    return value


def _only(values: _Values, names: frozenset[str]) -> _Values:
    return frozenset(pair for pair in values if pair[0] in names)


def _unknown(values: _Values, names: frozenset[str]) -> _Values:
    return frozenset((dict(values) | dict.fromkeys(names, _Unknown.ANYTHING)).items())


def _gathered(ways: Iterable[tuple[_Values, Expr]]) -> _Ways:
    options: dict[_Values, list[Expr]] = {}
    for values, expr in ways:
        if expr is not NOTHING:
            options.setdefault(values, []).append(expr)
    return {values: alt(each) for values, each in options.items()}


def _may_be_empty(expr: Expr) -> bool:
    if isinstance(expr, Repeat) and not expr.least:
        return True
    combine = any if isinstance(expr, Alt | Text | Chars) else all
    return combine(map(_may_be_empty, children(expr)))


def _is_text(expr: Expr) -> bool:
    return expr is EMPTY or isinstance(expr, Text)


def _check_count(count: int, name: str) -> None:
    if count > MAX_VALUES:
        raise GrammarError(f"a back-reference refers to group {name}, which can match {_TOO_MANY}")
