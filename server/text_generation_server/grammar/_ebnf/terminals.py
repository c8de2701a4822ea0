"""What a terminal matches where the text around it has a say, and what it then demands of that text."""

import math
from collections.abc import Hashable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from enum import Enum, auto
from functools import cache
from typing import NamedTuple

from .._errors import WorkBudget
from .._ir import charsets as charsets
from .._ir.charsets import Ranges
from .._ir.expr import (
    EMPTY,
    NOTHING,
    Alt,
    Chars,
    Expr,
    Intersection,
    Ref,
    Repeat,
    Rules,
    Seq,
    Text,
    alt,
    chars,
    children,
    intersection_of,
    rebuild,
    repeat,
    seq,
)
from .._ir.shortest_text import example_of
from .._ir.state_elimination import Edge, paths
from .._regex.looks import ANY_CHARACTER, Look
from .threads import (
    Behind,
    Condition,
    Item,
    Thread,
    Threads,
    first_characters,
    has_matched,
    hold_at_the_end,
    undecided,
    with_inner,
)

MAX_STEPS = 1_000_000  # about 5 µs each
_TOO_COMPLEX = (
    "it is too much work to tell where the terminals end; lower the counts in them and around them, "
    "or make a long list of texts a rule"
)
_STEPS_FOR_A_RULE = 100  # what the later stages spend on it
# A terminal with more states than this is searched without its wide counts, which are applied afterwards.
_FEW_STATES = 100
_WIDE_COUNT = 8


class Match(Enum):
    """Which of its matches at one place a terminal takes."""

    ANY = auto()
    LONGEST = auto()
    SHORTEST = auto()
    FIRST = auto()  # the one that `re.match` finds


class Terminal(NamedTuple):
    expr: Expr  # without references; with looks only if it takes the first or the shortest match
    match: Match = Match.ANY
    ignored: bool = False  # whether it may stand between any two others


class Context(NamedTuple):
    """All that matters of the text so far."""

    behind: frozenset[tuple[Item, frozenset[Thread]]] = frozenset()
    conditions: frozenset[Condition] = frozenset()  # on the text to come


class Next(NamedTuple):
    """What may come after some place."""

    characters: Ranges
    looks_behind: frozenset[Item]  # the bodies of those that can see the place
    end: bool


class _Place(NamedTuple):
    """A state of the search through a terminal."""

    threads: tuple[Thread, ...]
    context: Context


class _TooManyStates(Exception):
    pass


class Terminals:
    def __init__(self, rules: Rules, prefix: str) -> None:
        """It adds to `rules`, under names that start with `prefix`."""
        self._rules = rules
        self._prefix = prefix
        self.budget = WorkBudget(MAX_STEPS, _TOO_COMPLEX)
        self._threads = Threads(rules, self.budget)
        self._chars = cache(chars)
        self.narrowed = cache(self._narrowed)

    def named(self, expr: Expr) -> Expr:
        if not children(expr):
            return expr
        self.budget.spend(_STEPS_FOR_A_RULE)
        self._rules[name := f"{self._prefix} {len(self._rules)}"] = expr
        return Ref(name)

    def start_of(self, terminal: Terminal) -> Next:
        """Its `end` says whether the terminal may be empty."""
        derivatives = self._threads.derivatives
        state = derivatives.terminal(without_looks(terminal.expr))
        return Next(first_characters(derivatives, state), self._looks_past(terminal.expr, 1), state.nullable)

    def far_sighted(self, terminal: Terminal) -> frozenset[Item]:
        """Its looks behind that may see through a whole terminal."""
        return self._looks_past(terminal.expr, 2)

    def matches(self, terminal: Terminal, context: Context, after: Next) -> tuple[dict[Context, Expr], bool]:
        """Its texts, by the context that they leave; and whether those are all the texts of its `expr`."""
        expr, match, _ = terminal
        if (
            match is Match.ANY
            and context == Context()
            and not after.looks_behind
            and not isinstance(expr, Intersection)
        ):
            return {context: expr}, True
        loose = _loosened(expr, match is Match.FIRST)
        with suppress(_TooManyStates):
            return self.search(terminal, context, after, math.inf if loose is expr else _FEW_STATES)
        found, whole = self.search(terminal._replace(expr=loose), context, after, math.inf)
        if whole and len(found) == 1 and not isinstance(expr, Intersection):
            return dict.fromkeys(found, expr), True
        found = {left: intersection_of([texts, without_looks(expr)]) for left, texts in found.items()}
        return {left: texts for left, texts in found.items() if self._has_text(texts)}, whole

    def yielding(self, terminal: Terminal, rivals: list[Terminal]) -> Terminal:
        """Without the texts that start with a match of a lazy rival, at which llguidance's lexer stops."""
        if not rivals or terminal.match is Match.FIRST or without_looks(terminal.expr) is not terminal.expr:
            return terminal
        is_lazy = terminal.match is Match.SHORTEST
        further = repeat(ANY_CHARACTER, int(is_lazy), None)
        taken = seq([alt(without_looks(rival.expr) for rival in rivals), further])
        if not self._has_text(intersection_of([terminal.expr, taken])):
            return terminal
        return terminal._replace(expr=intersection_of([terminal.expr], [taken]))

    def _has_text(self, expr: Expr) -> bool:
        return example_of(expr, self._rules) is not None

    def _narrowed(self, context: Context, after: Next) -> Context | None:
        """`context` without what makes no difference to `after`; None if it rules all of that out."""
        if context == Context():
            return context
        threads = self._threads
        behind = threads.watching(self._watched(context), dict(context.behind))
        barred: list[Ranges] = []
        lasting: set[Condition] = set()  # those that one character may leave open
        for ranges in self._classes((), context.conditions, behind) if context.conditions else ():
            if possible := charsets.intersection(ranges, after.characters):
                following = threads.step_behind(behind, char := chr(possible[0][0]))
                left = {
                    c: threads.step_conditions(frozenset([c]), char, following) for c in context.conditions
                }
                if None in left.values():
                    barred.append(possible)
                else:
                    lasting.update(condition for condition, rest in left.items() if rest)
        ends = hold_at_the_end(context.conditions)
        if (all_barred := charsets.union(*barred)) == after.characters and not (ends and after.end):
            return None
        if barred:
            lasting.add(self._next_character(all_barred, False))
        if after.end and not ends:
            lasting.add(self._next_character(charsets.ANY, True))
        needed = self._watched(Context(conditions=frozenset(lasting))) | after.looks_behind
        blank = threads.watching(behind, {})
        kept = (each for each in context.behind if each[0] in needed and each[1] != blank[each[0]])
        return Context(frozenset(kept), frozenset(lasting))

    def _next_character(self, ranges: Ranges, matches: bool) -> Condition:
        return Condition(
            matches, frozenset([Thread((self._threads.derivatives.terminal(self._chars(ranges)),))])
        )

    def _watched(self, context: Context) -> frozenset[Item]:
        """The bodies of the looks behind that it knows of, or that its conditions will ask about."""
        bodies = [body for body, _ in context.behind]
        items = (item for thread in with_inner([Thread((), context.conditions)]) for item in thread.rest)
        return frozenset(bodies).union(*map(self._threads.looks_behind, [*bodies, *items]))

    def _classes(
        self, own: Iterable[Thread], conditions: frozenset[Condition], behind: Behind
    ) -> list[Ranges]:
        watching = (thread for threads in behind.values() for thread in threads)
        return self._threads.classes([*own, Thread((), conditions), *watching])

    def search(
        self, terminal: Terminal, context: Context, after: Next, most_states: float
    ) -> tuple[dict[Context, Expr], bool]:
        threads, (expr, match) = self._threads, terminal[:2]
        ordered = match is Match.FIRST or without_looks(expr) is not expr
        watched = self._watched(context) | after.looks_behind | threads.looks_behind(expr)
        behind = threads.watching(watched, dict(context.behind))
        first = threads.start(expr if ordered else threads.derivatives.terminal(expr), behind)
        places = [_Place(_contenders(first, match), Context(frozenset(behind.items()), context.conditions))]
        numbers = {places[0]: 0}
        edges: list[Edge] = []
        whole = match in (Match.ANY, Match.LONGEST)
        for number, place in enumerate(places):
            if number > most_states:
                raise _TooManyStates
            for ending in _endings(place, match):
                if (left := self.narrowed(ending, after)) is None:
                    whole = False
                else:
                    edges.append((number, EMPTY, left))
            ways: dict[int, list[Ranges]] = {}
            for ranges, following in self._moves(place, match, watched):
                if following is None:
                    whole = False
                    continue
                if following not in numbers:
                    numbers[following] = len(places)
                    places.append(following)
                ways.setdefault(numbers[following], []).append(ranges)
            for target, sets in ways.items():
                self.budget.spend(sum(map(len, sets)) // 16)
                edges.append(
                    (number, self._chars(sets[0] if len(sets) == 1 else charsets.union(*sets)), target)
                )
        ends = {end for _, _, end in edges if isinstance(end, Context)}
        if whole and len(ends) == 1 and not isinstance(expr, Intersection):
            return {ends.pop(): expr}, True
        return by_context(paths(edges, self.named, self.budget)), whole

    def _moves(
        self, place: _Place, match: Match, watched: frozenset[Item]
    ) -> Iterator[tuple[Ranges, _Place | None]]:
        """The characters with which a match can go on, and where to. None if the context forbids it."""
        if not any(thread.rest for thread in place.threads):
            return
        threads, conditions = self._threads, place.context.conditions
        behind = threads.watching(watched, dict(place.context.behind))
        for ranges in self._classes(place.threads, conditions, behind):
            following = threads.step_behind(behind, char := chr(ranges[0][0]))
            if own := _contenders(threads.step(place.threads, char, following), match):
                left = threads.step_conditions(conditions, char, following)
                yield (
                    ranges,
                    None if left is None else _Place(own, Context(frozenset(following.items()), left)),
                )

    def _looks_past(self, expr: Expr, distance: float) -> frozenset[Item]:
        """The bodies of its looks behind that may see the character this far before its start."""
        found: frozenset[Item] = frozenset()
        if not (bodies := self._threads.looks_behind(expr)):
            return found
        if isinstance(expr, Look):
            if expr.ahead:
                return self._looks_past(expr.body, distance)
            return bodies if len(bodies) > 1 or widths(expr.body)[1] >= distance else found
        for child in children(expr):
            found |= self._looks_past(child, distance)
            distance += widths(child)[0] if isinstance(expr, Seq) else 0
        return found


def spelled_out(expr: Expr, rules: Rules) -> Expr:
    """The same texts without an intersection, so that `lexemes` sees where they end. Adds to `rules`."""
    found, _ = Terminals(rules, "%free").search(
        Terminal(expr), Context(), Next((), frozenset(), end=True), math.inf
    )
    return found.get(Context(), NOTHING)


def is_always_empty(expr: Expr) -> bool:
    """Whether `re` prefers its empty match to all others, whatever the text."""
    if without_looks(expr) is not expr:
        return False
    return any(map(has_matched, Threads({}, WorkBudget(MAX_STEPS, _TOO_COMPLEX)).start(expr, {})[:1]))


def by_context(found: dict[Hashable, Expr]) -> dict[Context, Expr]:
    """The paths that end in a context, and not in a dead end."""
    return {end: expr for end, expr in found.items() if isinstance(end, Context)}


def _contenders(threads: list[Thread], match: Match) -> tuple[Thread, ...]:
    """Those that may yet be the match, or beat it. Empty if none can end from here on."""
    if match is Match.ANY:
        return tuple(thread for thread in threads if not thread.past)
    if match is Match.SHORTEST:
        threads = sorted(threads, key=lambda thread: (not thread.past, bool(thread.rest)))
    for at, thread in enumerate(threads):
        if has_matched(thread):
            threads = threads[: at + 1]
            break
    while threads and threads[-1].past:
        threads = threads[:-1]
    return tuple(threads)


def _endings(place: _Place, match: Match) -> Iterator[Context]:
    """A thread's match stands if its own conditions hold, and no thread before it matches."""
    for at, thread in enumerate(place.threads):
        if not thread.rest and not thread.past:
            rivals = frozenset(place.threads[:at] if match is not Match.ANY else ())
            conditions = undecided([*place.context.conditions, *thread.conditions, Condition(False, rivals)])
            if conditions is not None:
                yield place.context._replace(conditions=conditions)


def without_looks(expr: Expr) -> Expr:
    """It matches all that `expr` can match somewhere, and is `expr` if that has none."""
    if isinstance(expr, Look):
        return EMPTY
    parts = tuple(map(without_looks, children(expr)))
    return expr if parts == children(expr) else rebuild(expr, parts)


def with_children(expr: Expr, parts: Iterable[Expr]) -> Expr:
    """Like `rebuild`, but a lazy repeat stays one."""
    if (parts := tuple(parts)) == children(expr):
        return expr
    return replace(expr, item=parts[0]) if isinstance(expr, Repeat) else rebuild(expr, parts)


def _loosened(expr: Expr, ordered: bool) -> Expr:
    """Without the maximum of wide counts. Not in one option of several, where it would change their order."""
    if ordered and isinstance(expr, Alt):
        return expr
    if isinstance(expr, Intersection):
        return with_children(expr, [*(_loosened(part, ordered) for part in expr.keep), *expr.drop])
    expr = with_children(expr, (_loosened(child, ordered) for child in children(expr)))
    is_wide = isinstance(expr, Repeat) and expr.most is not None and expr.most - expr.least > _WIDE_COUNT
    return replace(expr, most=None) if isinstance(expr, Repeat) and is_wide else expr


def widths(expr: Expr) -> tuple[float, float]:
    """Bounds on the length of a match."""
    parts = [widths(child) for child in children(expr)]
    match expr:
        case Text(value):
            return len(value), len(value)
        case Chars():
            return 1, 1
        case Repeat(_, least, most):
            return parts[0][0] * least, parts[0][1] and parts[0][1] * (most or math.inf)
        case Alt() if parts:
            return min(least for least, _ in parts), max(most for _, most in parts)
        case Intersection():
            return parts[0]
    return sum(least for least, _ in parts), sum(most for _, most in parts)
