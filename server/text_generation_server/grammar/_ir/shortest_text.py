"""Finds a short text that a regular expression matches, intersections and complements included."""

import heapq
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache
from itertools import chain, count, pairwise

from .._errors import GrammarError, WorkBudget
from .derivatives import DEAD, Derivatives, State, StateKind
from .expr import Expr

MAX_SEARCH_STEPS = 100_000  # about 20 µs each

# Where any character will do, these come first: they read well, and every vocabulary has them.
_PREFERRED = "aA01 " + "".join(map(chr, range(0x21, 0x7F))) + "\n\t"
_RANK = {char: rank for rank, char in reversed(list(enumerate(_PREFERRED)))}


def example_of(expr: Expr, terminals: Mapping[str, Expr] | None = None) -> str | None:
    """A match, or None if there is none. Raises GrammarError if that takes too long to tell."""
    derivatives = Derivatives(terminals or {})
    return some_match(derivatives, derivatives.terminal(expr), MAX_SEARCH_STEPS)


def matches(expr: Expr, text: str, terminals: Mapping[str, Expr] | None = None) -> bool:
    derivatives = Derivatives(terminals or {})
    state = derivatives.terminal(expr)
    for char in text:
        state = derivatives.step(state, char)
    return state.nullable


def shortest_match(derivatives: Derivatives, start: State, steps: int) -> str | None:
    return _search(derivatives, start, steps, lambda state: state.least)


def some_match(derivatives: Derivatives, start: State, steps: int) -> str | None:
    """Far quicker where each of many parts needs characters of its own, and then mostly as short."""
    return _search(derivatives, start, steps, _demands)


def short_match(derivatives: Derivatives, start: State, steps: int) -> str | None:
    """The shortest, if that is quick to find."""
    try:
        return shortest_match(derivatives, start, int(min(steps, steps // 4 + start.least)))
    except GrammarError:
        return some_match(derivatives, start, steps)


def _demands(state: State) -> float:
    """The characters that are still needed, if none serves two parts of an intersection."""
    if state.kind is StateKind.INTERSECTION:
        return max(state.least, sum(map(_demands, state.parts[0])))
    if state.kind is StateKind.THEN:
        return _demands(state.parts[0]) + state.parts[1].least  # type: ignore[no-any-return]
    return state.least


def _search(
    derivatives: Derivatives, start: State, steps: int, ahead: Callable[[State], float]
) -> str | None:
    """A* over states. Successors are made one at a time, as the first often leads to the end."""
    budget = WorkBudget(steps, "a combination of patterns and lengths is too complex; simplify one of them")
    order = count()
    guessing = ahead(start) > start.least  # then the last character is tried first, as it did best
    reached: dict[State, tuple[int, State, str]] = {start: (0, start, "")}  # length, from where, by what
    heap: list[tuple[float, int, int, State, Iterator[str] | None]] = [
        (ahead(start), 0, next(order), start, None)
    ]
    while heap:
        estimate, _, _, state, options = heapq.heappop(heap)
        if state.nullable:
            text = []
            while state is not start:
                _, state, char = reached[state]
                text.append(char)
            return "".join(reversed(text))
        length, before, last = reached[state]
        length += 1
        # A character may serve two parts, and is looked for as long as the last one did.
        hopeful = ahead(state) > state.least and (state is start or ahead(before) > ahead(state) + 1)
        options = options or chain(last * guessing, representatives(derivatives, state))
        for char in options:
            budget.spend(1)
            following = derivatives.step(state, char)
            if following is DEAD or (following in reached and reached[following][0] <= length):
                continue
            reached[following] = length, state, char
            heapq.heappush(heap, (total := length + ahead(following), -length, next(order), following, None))
            if total <= estimate - hopeful:
                heapq.heappush(heap, (estimate, 1 - length, next(order), state, options))
                break
    return None


def representatives(derivatives: Derivatives, state: State, low: int = 0, high: int = 0x10FFFF) -> list[str]:
    """One character for each group of code points in [low, high] that the state can't tell apart."""
    firsts = derivatives.firsts(state)
    letters = frozenset(first.parts[0][first.parts[1]] for first in firsts if first.kind is StateKind.TEXT)
    return _representatives(letters, frozenset(f for f in firsts if f.kind is StateKind.CHARS), low, high)


@lru_cache(256)
def _representatives(letters: frozenset[str], classes: frozenset[State], low: int, high: int) -> list[str]:
    sets = [*(((ord(char),) * 2,) for char in letters), *(state.parts[0] for state in classes)]
    flips: defaultdict[int, int] = defaultdict(int, {low: 0, high + 1: 0, 0xD800: 0, 0xE000: 0})
    for bit, ranges in enumerate(sets):
        for start, end in ranges:
            flips[start] ^= 1 << bit
            flips[end + 1] ^= 1 << bit
    groups: dict[int, str] = {}  # by the sets that hold them
    members = 0
    for start, end in pairwise(sorted(flips)):
        members ^= flips[start]
        if low <= start <= high and not 0xD800 <= start < 0xE000:
            char = preferred(start, end - 1)
            groups[members] = min(char, groups.get(members, char), key=rank)
    return sorted(groups.values(), key=rank)


def preferred(low: int, high: int) -> str:
    return min(map(chr, range(low, min(high, max(low, 0x80)) + 1)), key=rank)


def rank(char: str) -> int:
    """Control characters come last, as some vocabularies can't spell them."""
    return _RANK.get(char, 0x110000 + ord(char) if char < "\xa0" else ord(char))
