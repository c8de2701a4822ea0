"""Rewrites anchors and look-around as plain expressions and intersections.

A look is a condition on all the text to one side of it. Where the expression for that text is known,
the look narrows it. One pass does this for the looks behind, and its mirror image for the looks ahead.
Inside a repeat that text includes the repeat itself, so only some repeats can be rewritten. The others go
through an automaton, which has a state for each turn of a count.
"""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import NamedTuple

from .._errors import GrammarError, WorkBudget
from .._ir import charsets as charsets
from .._ir.charsets import Ranges
from .._ir.dfa import to_expr
from .._ir.expr import (
    EMPTY,
    NOTHING,
    Alt,
    Chars,
    Expr,
    Intersection,
    Ref,
    Repeat,
    Seq,
    Text,
    alt,
    chars,
    children,
    intersection_of,
    one_character,
    rebuild,
    repeat,
    seq,
)
from .._ir.shortest_text import matches
from .look_automaton import automaton_of
from .looks import ANY_CHARACTER, ANYTHING, END, LOOSE_END, START, Look, nodes_and_bodies

MAX_STEPS = 500_000  # about 2 µs each
# What rewriting may add, in nodes and ranges with shared parts counted each time, and in levels.
MAX_GROWTH = 200_000
MAX_DEPTH = 200
_MODEST_GROWTH = 5000
MAX_UNROLLED = 16  # turns of a repeat that holds a look
MAX_AUTOMATON_NODES = 50_000  # of the expression that stands for an automaton

_TOO_COMPLEX = "the look-around is too complex; simplify it, or lower its counts"


@dataclass(frozen=True, slots=True, eq=False)
class _Previous(Ref):
    """Stands for the character before a look-ahead, while the looks behind in its body are resolved."""

    ranges: Ranges


class _Shape(NamedTuple):
    least: float  # characters in a match
    most: float
    size: int
    depth: int
    # Indexed by `ahead`: a look in that direction, and how far past that end of a match any can see.
    look: tuple[Look | None, Look | None] = (None, None)
    reach: tuple[float, float] = (0, 0)


def resolve(expr: Expr, around: Expr | None, ranges: WorkBudget) -> Expr:
    """`expr` with `around` on both sides, and no look left. None stands for text that is not known."""
    shapes = _Shapes()
    for ahead in (False, True):
        if around is None and shapes[expr].reach[ahead] and (look := _escaping(expr, ahead, shapes)):
            raise GrammarError(f"{look.name} can't see past the ends of a terminal; remove it")
    around = around or EMPTY
    try:
        rewritten, growth = _rewritten(expr, around, shapes)
    except _NotInPlace:
        return _through_automata(expr, around, ranges)
    if growth > _MODEST_GROWTH:  # each turn of a repeat has doubled it
        with suppress(GrammarError):
            return _through_automata(expr, around, ranges)
    ranges.spend(max(growth, 0))
    return rewritten


class _NotInPlace(Exception):
    """Rewriting has met a case that it doesn't cover, or has grown too large."""


def _rewritten(expr: Expr, around: Expr, shapes: "_Shapes") -> tuple[Expr, int]:
    """And by how much it has grown."""
    original = shapes[expr]
    for ahead in (False, True):
        expr = _Pass(ahead, shapes).beside(around, expr)
    growth = shapes[expr].size - original.size
    if growth > MAX_GROWTH or shapes[expr].depth > max(MAX_DEPTH, original.depth + 2):
        raise _NotInPlace
    return expr, growth


def _through_automata(expr: Expr, around: Expr, ranges: WorkBudget) -> Expr:
    """Looks ahead from the start of the text are resolved apart, as they would multiply the states."""
    items: list[Expr] = list(expr.items) if isinstance(expr, Seq) else [expr]
    if items[0] is not START and around is not EMPTY:
        items.insert(0, around)
    first = list(takewhile(lambda item: isinstance(item, Look), items))
    rest = seq([*items[len(first) :], around])
    if rest is not ANYTHING and (looks := [look for look in first if look is not START]):
        parts = [rest, *(seq([look, ANYTHING]) for look in looks)]
        return intersection_of(resolve(part, EMPTY, ranges) for part in parts)
    automaton = automaton_of(seq([*first, rest]), WorkBudget(MAX_STEPS, _TOO_COMPLEX))
    expr = to_expr(automaton, room := WorkBudget(MAX_AUTOMATON_NODES, _TOO_COMPLEX))
    ranges.spend(MAX_AUTOMATON_NODES - room.left)
    return expr


def _escaping(expr: Expr, ahead: bool, shapes: "_Shapes") -> Look | None:
    if isinstance(expr, Look):
        return expr
    parts = children(expr)[:: -1 if ahead else 1]
    return next((_escaping(part, ahead, shapes) for part in parts if shapes[part].reach[ahead]), None)


class _Shapes(dict[Expr, _Shape]):
    def __init__(self) -> None:
        self._steps = 0

    def spend(self, steps: int) -> None:
        self._steps += steps
        if self._steps > MAX_STEPS:
            raise _NotInPlace

    def __missing__(self, expr: Expr) -> _Shape:
        self[expr] = shape = self._measure(expr)
        return shape

    def _measure(self, expr: Expr) -> _Shape:
        match expr:
            case Text(value):
                return _Shape(len(value), len(value), 1, 1)
            case Chars(ranges) | _Previous(_, ranges):
                return _Shape(1, 1, min(len(ranges), 16), 1)  # a large class is written only once
            case Look(_, ahead, _, body):
                inner = self[body]
                look, reach = list(inner.look), list(inner.reach)
                look[ahead], reach[ahead] = expr, max(1, inner.most + reach[ahead])
                return _Shape(0, 0, inner.size, inner.depth + 1, (look[0], look[1]), (reach[0], reach[1]))
        parts = [self[child] for child in children(expr)]
        if isinstance(expr, Seq):
            least, most = sum(part.least for part in parts), sum(part.most for part in parts)
        elif isinstance(expr, Repeat):
            least = parts[0].least * expr.least
            most = parts[0].most and parts[0].most * (expr.most or math.inf)
        else:
            options = parts[:1] if isinstance(expr, Intersection) else parts
            least = min((part.least for part in options), default=0)
            most = max((part.most for part in options), default=0)
        size, depth = 1 + sum(part.size for part in parts), 1 + max((p.depth for p in parts), default=0)
        look, reach = [None, None], [0, 0]
        for ahead in (False, True):
            room = 0.0
            for part in reversed(parts) if ahead else parts:
                if part.look[ahead]:
                    if not look[ahead] or part.reach[ahead] - room > reach[ahead]:
                        look[ahead] = part.look[ahead]
                    reach[ahead] = max(reach[ahead], part.reach[ahead] - room)
                room += part.least if isinstance(expr, Seq) else 0
        return _Shape(least, most, size, depth, (look[0], look[1]), (reach[0], reach[1]))


class _Pass:
    """Resolves the looks of one direction. `outer` is always the text that they look at, to its end."""

    def __init__(self, ahead: bool, shapes: _Shapes) -> None:
        self._ahead = ahead
        self._shapes = shapes
        self._spend = shapes.spend

    def beside(self, outer: Expr, expr: Expr) -> Expr:
        """`outer` and `expr` joined, with the looks of `expr` applied."""
        shape = self._shapes[expr]
        if outer is NOTHING or not shape.look[self._ahead]:
            return self._join(outer, expr)
        # Only what is within reach gets rewritten, or copied into alternatives.
        far, near, room = self._inward(outer), list[Expr](), 0.0
        while far and room < shape.reach[self._ahead]:
            near.insert(0, far.pop())
            room += self._shapes[near[0]].least
        outer = self._join(*near)
        match expr:
            case Look():
                outer = self._look(outer, expr) if expr.ahead == self._ahead else self._within(outer, expr)
            case Repeat():
                outer = self._repeat(outer, expr)
            case Alt(items):
                plain = alt(item for item in items if not self._shapes[item].look[self._ahead])
                others = (self.beside(outer, item) for item in items if self._shapes[item].look[self._ahead])
                outer = alt([self._join(outer, plain), *others])
            case _:
                for item in self._inward(expr):
                    outer = self.beside(outer, item)
        return self._join(*far, outer)

    def _inward(self, expr: Expr) -> list[Expr]:
        items = expr.items if isinstance(expr, Seq) else (expr,)
        self._spend(1 + len(items) // 16)
        return list(reversed(items) if self._ahead else items)

    def _join(self, *inward: Expr) -> Expr:
        items = [item for part in inward for item in self._inward(part)]
        return seq(reversed(items) if self._ahead else items)

    def _look(self, outer: Expr, look: Look) -> Expr:
        if look is LOOSE_END:
            line_break = outer is ANYTHING or (self._shapes[outer].least <= 1 and self._matches(outer, "\n"))
            return alt([self._empty(outer), Text("\n") if line_break else NOTHING])
        if (ranges := one_character(look.body)) is not None:
            if look.negative:
                return alt([self._empty(outer), self._edged(outer, charsets.complement(ranges))])
            return self._edged(outer, ranges)
        if self._shapes[look.body].look[not self._ahead]:
            raise _NotInPlace
        # Looks ahead that come first hold whatever this one takes away, so they stay in front.
        items = self._inward(outer)
        first = [items.pop(0) for _ in range(len(items)) if isinstance(items[0], Look)]
        known = self._join(*items)
        if self._shapes[known].look[not self._ahead] or self._holds_previous(known):
            raise _NotInPlace
        return self._join(*first, self._narrowed(known, self.beside(ANYTHING, look.body), look.negative))

    def _narrowed(self, expr: Expr, condition: Expr, negative: bool) -> Expr:
        if expr is EMPTY:
            return EMPTY if (self._empty(condition) is NOTHING) == negative else NOTHING
        keep, drop = (expr.keep, expr.drop) if isinstance(expr, Intersection) else ((expr,), ())
        if negative:
            return intersection_of(keep, (*drop, condition))
        return intersection_of((*(part for part in keep if part is not ANYTHING), condition), drop)

    def _within(self, outer: Expr, look: Look) -> Expr:
        """A look-ahead that holds looks behind: one copy of it for each kind of character before it."""
        if not self._shapes[look].reach[False]:
            return self._join(outer, replace(look, body=self.beside(EMPTY, look.body)))
        kinds = [charsets.ANY]
        for inner in self._looks(look.body):
            if not inner.ahead and (ranges := one_character(inner.body)):
                sides = ranges, charsets.complement(ranges)
                kinds = [part for kind in kinds for side in sides if (part := self._common(kind, side))]
        cases: list[tuple[Expr, Expr]] = [(self._empty(outer), EMPTY)]
        cases += [(self._edged(outer, kind), _Previous("", kind)) for kind in kinds]
        return alt(
            self._join(before, replace(look, body=self._erased(self.beside(previous, look.body))))
            for before, previous in cases
            if before is not NOTHING
        )

    def _repeat(self, outer: Expr, expr: Repeat) -> Expr:
        item, least, most = expr.item, expr.least, expr.most
        shape = self._shapes[item]
        if not shape.reach[self._ahead]:
            return self._join(outer, repeat(self.beside(EMPTY, item), least, most))
        if most == 1 or not shape.most:
            return alt([NOTHING if least else outer, self.beside(outer, item)])
        looks = [each for each in self._looks(item) if each.ahead == self._ahead]
        anchors = {END, LOOSE_END} if self._ahead else {START}
        anchored = anchors.issuperset(looks) and least <= MAX_UNROLLED
        if anchored and self._negates_an_anchor(item) and not shape.least * least:
            # To a turn with (?!^), a failing anchor is a gain. So some text must be sure to come before it.
            if shape.least:
                return alt([outer, self._repeat(outer, Repeat(item, 1, most))])
        elif anchored:
            # An anchor can hold only in the turns that are nearest to the end of the text.
            spare = min(2 if LOOSE_END in looks else 1, 2 if most is None else most - least)
            rest = repeat(self._without(item, anchors), 0, most and most - least - spare)
            return self.beside(self._unrolled(outer, item, least, spare), rest)
        if shape.least == shape.most == 1 and not shape.look[not self._ahead]:
            options = children(outer) if isinstance(outer, Alt) else (outer,)
            if all(self._is_fixed(option) for option in options):
                return alt(self._tempered(option, expr) for option in options)
        if most is None or most > MAX_UNROLLED:
            raise _NotInPlace
        return self._unrolled(outer, item, least, most - least)

    def _negates_an_anchor(self, item: Expr) -> bool:
        """For an item whose looks in this direction are all anchors."""
        others = (look for look in self._looks(item) if look.ahead != self._ahead)
        return any(look.negative and self._shapes[look].look[self._ahead] for look in others)

    def _unrolled(self, outer: Expr, item: Expr, needed: int, spare: int) -> Expr:
        for turn in range(needed + spare):
            outer = alt([NOTHING if turn < needed else outer, self.beside(outer, item)])
        return outer

    def _is_fixed(self, expr: Expr) -> bool:
        shape = self._shapes[expr]
        return shape.least == shape.most and not any(shape.look) and not self._holds_previous(expr)

    def _tempered(self, outer: Expr, loop: Repeat) -> Expr:
        """`((?!abc).)*` beside a text of fixed length: no character before that text may fail its turn."""
        in_loop = repeat(ANY_CHARACTER, int(self._shapes[outer].least) + 1, None)
        failing = intersection_of([in_loop], [self.beside(ANYTHING, loop.item)])
        unchecked = repeat(self._erased(loop.item, looks=True), loop.least, loop.most)
        return intersection_of([self._join(outer, unchecked)], [self._join(failing, ANYTHING)])

    def _empty(self, expr: Expr) -> Expr:
        """The ways in which `expr` matches no characters: only looks are left in them."""
        self._spend(1)
        if self._shapes[expr].least or expr is NOTHING:
            return NOTHING
        if isinstance(expr, Repeat):
            return self._empty(expr.item) if expr.least else EMPTY
        parts = [self._empty(child) for child in children(expr)]
        if isinstance(expr, Intersection):
            kept = len(expr.keep)
            return NOTHING if NOTHING in parts[:kept] or EMPTY in parts[kept:] else EMPTY
        return EMPTY if isinstance(expr, Alt) and EMPTY in parts else rebuild(expr, parts)

    def _edged(self, expr: Expr, ranges: Ranges) -> Expr:
        """The matches of `expr` whose character nearest to the look is in `ranges`."""
        self._spend(1)
        shape = self._shapes[expr]
        if not ranges or not shape.most:
            return NOTHING
        match expr:
            case Text(value):
                return expr if charsets.holds(ranges, ord(value[0 if self._ahead else -1])) else NOTHING
            case Chars(own):
                return chars(self._common(own, ranges))
            case _Previous(_, own):
                return expr if self._common(own, ranges) else NOTHING
            case Alt(items):
                return alt(self._edged(item, ranges) for item in items)
            case Repeat(item, least, most):
                if least > 1 and not shape.least and any(shape.look):
                    raise _NotInPlace
                return self._join(
                    repeat(item, max(least - 1, 0), most and most - 1), self._edged(item, ranges)
                )
            case Seq():
                far, options = self._inward(expr), []
                passed: Expr = EMPTY
                while far and passed is not NOTHING:
                    item = far.pop()
                    options.append(self._join(*far, self._edged(item, ranges), passed))
                    passed = self._join(self._empty(item), passed)
                return alt(options)
        return self._narrowed(expr, self._join(ANYTHING, chars(ranges)), negative=False)

    def _common(self, first: Ranges, second: Ranges) -> Ranges:
        self._spend(1 + (len(first) + len(second)) // 8)
        return charsets.intersection(first, second)

    def _matches(self, expr: Expr, text: str) -> bool:
        self._spend(self._shapes[expr].size)
        return matches(expr, text)

    def _erased(self, expr: Expr, looks: bool = False) -> Expr:
        self._spend(1)
        if isinstance(expr, Look if looks else _Previous):
            return EMPTY
        return rebuild(expr, [self._erased(child, looks) for child in children(expr)])

    def _without(self, expr: Expr, anchors: set[Look]) -> Expr:
        """`expr` where none of the anchors holds."""
        self._spend(1)
        if isinstance(expr, Look):
            if expr in anchors or not self._shapes[expr].look[self._ahead]:
                return NOTHING if expr in anchors else expr
            return replace(expr, body=self._without(expr.body, anchors))
        return rebuild(expr, [self._without(child, anchors) for child in children(expr)])

    def _looks(self, expr: Expr) -> list[Look]:
        return [node for node in self._nodes(expr) if isinstance(node, Look)]

    def _holds_previous(self, expr: Expr) -> bool:
        return not self._ahead and any(isinstance(node, _Previous) for node in self._nodes(expr))

    def _nodes(self, expr: Expr) -> Iterator[Expr]:
        for node in nodes_and_bodies(expr):
            self._spend(1)
            yield node
