"""Intersections and differences inside a context-free grammar, whose engine knows them only in a lexeme."""

from collections.abc import Iterator
from itertools import pairwise

from .._errors import WorkBudget
from .._ir import charsets as charsets
from .._ir.charsets import Ranges
from .._ir.derivatives import DEAD, Derivatives, State, StateKind
from .._ir.expr import (
    EMPTY,
    NOTHING,
    Alt,
    Chars,
    Expr,
    Intersection,
    Ref,
    Rules,
    Text,
    alt,
    chars,
    children,
    rebuild,
    seq,
)
from .._ir.shortest_text import example_of

MAX_STATES = 500  # the parser holds an item for each way into each
_MAX_STEPS = 100_000  # about 20 µs each
_TOO_LARGE = "a difference or look-around is too large to use in a recursive grammar; lower its counts"


def intersections_in(expr: Expr) -> Iterator[Intersection]:
    """The outermost ones."""
    pending = [expr]
    while pending:
        if isinstance(node := pending.pop(), Intersection):
            yield node
        else:
            pending += children(node)


def simplified(expr: Expr, regular: Rules) -> Expr:
    """`expr` with a class for each difference of classes, and without empty intersections."""
    expr = rebuild(expr, [simplified(child, regular) for child in children(expr)])
    if not isinstance(expr, Intersection):
        return expr
    if (ranges := as_class(expr, regular)) is not None:
        return chars(ranges)
    return NOTHING if example_of(expr, regular) is None else expr


def as_class(expr: Expr, regular: Rules) -> Ranges | None:
    """Its characters, if it matches just one."""
    match expr:
        case Chars(ranges):
            return ranges
        case Text(value) if len(value) == 1:
            return charsets.of(value)
        case Ref(name):
            return as_class(regular[name], regular) if name in regular else None
        case Alt() | Intersection((_,), _):
            parts = [found for child in children(expr) if (found := as_class(child, regular)) is not None]
            if len(parts) == len(children(expr)):
                if isinstance(expr, Alt):
                    return charsets.union(*parts)
                return charsets.difference(parts[0], charsets.union(*parts[1:]))
    return None


def as_rules(name: str, expr: Intersection, regular: Rules) -> Rules:
    """Rules that read one character at a time, for the same texts. They start at `name`.

    Each stands for the texts that lead to one state of the automaton. That makes them left-recursive,
    which costs an Earley parser the same for every character.
    """
    derivatives, budget = Derivatives(regular), WorkBudget(_MAX_STEPS, _TOO_LARGE)
    room = WorkBudget(MAX_STATES, _TOO_LARGE)
    states = [derivatives.terminal(expr)]
    ways_in: dict[State, dict[State, list[tuple[int, int]]]] = {states[0]: {}}
    for state in states:
        room.spend(1)
        for low, high in _runs(derivatives, state):
            budget.spend(1)
            if (following := derivatives.step(state, chr(low))) is not DEAD:
                if following not in ways_in:
                    ways_in[following] = {}
                    states.append(following)
                ways_in[following].setdefault(state, []).append((low, high))

    # Going back from the ends leaves out every state from which no text finishes.
    live = [state for state in states if state.nullable]
    symbols = {state: Ref(f"{name}.{number}") for number, state in enumerate(states)}
    rules = {name: alt(symbols[state] for state in live)}
    while live:
        if symbols[state := live.pop()].name not in rules:
            options = [seq([symbols[old], chars(charsets.union(by))]) for old, by in ways_in[state].items()]
            rules[symbols[state].name] = alt([*options, EMPTY if state is states[0] else NOTHING])
            live += ways_in[state]
    return rules


def _runs(derivatives: Derivatives, state: State) -> list[tuple[int, int]]:
    """The runs of characters that the state can't tell apart."""
    cuts = {0, 0xD800, 0xE000, 0x110000}
    for first in derivatives.firsts(state):
        ranges = (
            charsets.of(first.parts[0][first.parts[1]]) if first.kind is StateKind.TEXT else first.parts[0]
        )
        cuts.update(cut for low, high in ranges for cut in (low, high + 1))
    return [(start, end - 1) for start, end in pairwise(sorted(cuts)) if start != 0xD800]
