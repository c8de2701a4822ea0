"""Deterministic automata over characters, and the way back from one to a plain expression."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from functools import cache
from itertools import pairwise
from typing import NamedTuple, TypeVar

from .._errors import WorkBudget
from . import charsets as charsets
from .charsets import Ranges
from .expr import EMPTY, NOTHING, Chars, Expr, Text, chars
from .state_elimination import Edge, paths

_State = TypeVar("_State", bound=Hashable)


class Dfa(NamedTuple):
    """It is minimal, and state 0 is the start."""

    classes: list[Ranges]
    moves: list[list[int]]  # by state, then by class
    finals: frozenset[int]


def classes_of(nodes: Iterable[Expr]) -> list[Ranges]:
    """The groups of characters that no text or class among `nodes` tells apart."""
    sets: set[Ranges] = {charsets.ANY}
    for node in nodes:
        if isinstance(node, Text):
            sets.update(((ord(char), ord(char)),) for char in node.text)
        elif isinstance(node, Chars):
            sets.add(node.ranges)
    flips: defaultdict[int, int] = defaultdict(int)
    for bit, ranges in enumerate(sets):
        for low, high in ranges:
            flips[low] ^= 1 << bit
            flips[high + 1] ^= 1 << bit
    groups: defaultdict[int, list[tuple[int, int]]] = defaultdict(list)  # by the sets that hold them
    holders = 0
    for start, end in pairwise(sorted(flips)):
        if holders := holders ^ flips[start]:
            groups[holders].append((start, end - 1))
    return [tuple(spans) for spans in groups.values()]


def explore(
    start: _State,
    step: Callable[[_State, str], _State],
    accepts: Callable[[_State], bool],
    classes: list[Ranges],
    budget: WorkBudget,
) -> Dfa:
    states, moves = reachable(start, step, classes, budget)
    return _minimal(classes, moves, {number for number, state in enumerate(states) if accepts(state)})


def reachable(
    start: _State, step: Callable[[_State, str], _State], classes: list[Ranges], budget: WorkBudget
) -> tuple[list[_State], list[list[int]]]:
    """The states, and their moves as in a `Dfa`. Each move costs one unit."""
    letters = [chr(ranges[0][0]) for ranges in classes]
    states, numbers = [start], {start: 0}
    moves: list[list[int]] = []
    for state in states:
        budget.spend(len(letters))
        moves.append([])
        for letter in letters:
            if (number := numbers.setdefault(after := step(state, letter), len(states))) == len(states):
                states.append(after)
            moves[-1].append(number)
    return states, moves


def leading_to(goals: Iterable[int], moves: list[list[int]]) -> set[int]:
    sources: list[list[int]] = [[] for _ in moves]
    for state, row in enumerate(moves):
        for target in set(row):
            sources[target].append(state)
    found, pending = set(), list(goals)
    while pending:
        if (state := pending.pop()) not in found:
            found.add(state)
            pending += sources[state]
    return found


def product(first: Dfa, second: Dfa, budget: WorkBudget) -> Dfa:
    """Accepts what both do. They must have the same classes."""
    columns = {chr(ranges[0][0]): column for column, ranges in enumerate(first.classes)}
    return explore(
        (0, 0),
        lambda pair, letter: (first.moves[pair[0]][columns[letter]], second.moves[pair[1]][columns[letter]]),
        lambda pair: pair[0] in first.finals and pair[1] in second.finals,
        first.classes,
        budget,
    )


def _minimal(classes: list[Ranges], moves: list[list[int]], finals: set[int]) -> Dfa:
    """Hopcroft's algorithm."""
    sources: list[list[tuple[int, int]]] = [[] for _ in moves]
    for state, row in enumerate(moves):
        for column, target in enumerate(row):
            sources[target].append((column, state))
    blocks = [set(range(len(moves))) - finals, set(finals)]
    block_of = [int(state in finals) for state in range(len(moves))]
    pending = [1]
    while pending:
        entering: defaultdict[int, list[int]] = defaultdict(list)  # by class
        for target in blocks[pending.pop()]:
            for column, state in sources[target]:
                entering[column].append(state)
        for states in entering.values():
            touched: defaultdict[int, set[int]] = defaultdict(set)
            for state in states:
                touched[block_of[state]].add(state)
            for number, part in touched.items():
                if len(part) < len(blocks[number]):
                    blocks[number] -= part
                    part, blocks[number] = sorted((part, blocks[number]), key=len)
                    for state in part:
                        block_of[state] = len(blocks)
                    pending.append(len(blocks))
                    blocks.append(part)
    kept = sorted(min(block) for block in blocks if block)
    numbers = {block_of[state]: number for number, state in enumerate(kept)}
    rows = [[numbers[block_of[target]] for target in moves[state]] for state in kept]
    return Dfa(classes, rows, frozenset(numbers[block_of[state]] for state in finals))


def to_expr(dfa: Dfa, budget: WorkBudget) -> Expr:
    """A plain expression for the same texts. Each node costs one unit."""

    @cache
    def label(columns: tuple[int, ...]) -> Expr:
        return chars(charsets.union(*(dfa.classes[column] for column in columns)))

    live = leading_to(dfa.finals, dfa.moves)
    edges: list[Edge] = []
    for state in sorted(live):
        leading: defaultdict[int, list[int]] = defaultdict(list)
        for column, target in enumerate(dfa.moves[state]):
            leading[target].append(column)
        edges += ((state, label(tuple(by)), target) for target, by in leading.items() if target in live)
        if state in dfa.finals:
            edges.append((state, EMPTY, "end"))
    return paths(edges, None, budget).get("end", NOTHING)
