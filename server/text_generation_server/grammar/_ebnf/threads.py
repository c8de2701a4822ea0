"""Runs a regex a character at a time, with the preferences of `re` and with looks past its own ends.

All ways to match run side by side, as threads in the order in which `re` would try them (Pike). What a
thread has assumed about text that is still to come stays with it, as conditions.
"""

from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from typing import NamedTuple

from .._errors import WorkBudget
from .._ir import charsets as charsets
from .._ir.charsets import Ranges
from .._ir.derivatives import DEAD, DONE, Derivatives, State, StateKind
from .._ir.dfa import classes_of
from .._ir.expr import Alt, Chars, Expr, Repeat, Rules, Seq, Text, children, is_plain
from .._regex.looks import Look
from .._regex.reader import LazyRepeat


class _Loop(NamedTuple):
    """A repeat, and the turns that it has left."""

    repeat: Repeat
    least: int
    most: int | None


# A state is matched as a whole, and prefers to go on.
Item = Expr | State | _Loop


class Thread(NamedTuple):
    rest: tuple[Item, ...]  # empty once it has matched
    conditions: frozenset["Condition"] = frozenset()
    past: bool = False  # whether it had matched before the last character


class Condition(NamedTuple):
    """That one of the threads will match, or that none will."""

    matches: bool
    threads: frozenset[Thread]


# For the body of each look-behind, the threads that have started at any earlier place.
Behind = Mapping[Item, frozenset[Thread]]


class Threads:
    def __init__(self, rules: Rules, budget: WorkBudget) -> None:
        self.derivatives = Derivatives(rules)
        self._spend = budget.spend
        self.body = cache(self._body)
        self.looks_behind = cache(self._looks_behind)
        self._blank = cache(self._at_the_start)
        self._partition = cache(_partition)

    def start(self, item: Item, behind: Behind) -> list[Thread]:
        return self._expanded([Thread((item,))], behind)

    def step(self, threads: Iterable[Thread], char: str, behind: Behind) -> list[Thread]:
        """`behind` has taken `char` already."""
        moved = []
        for rest, conditions, _ in threads:
            self._spend(1)
            if rest:
                assert isinstance(rest[0], State)
                if (state := self.derivatives.step(rest[0], char)) is DEAD:
                    continue
            if (left := self.step_conditions(conditions, char, behind)) is not None:
                moved.append(Thread((state, *rest[1:]), left) if rest else Thread((), left, past=True))
        return self._expanded(moved, behind)

    def step_conditions(
        self, conditions: frozenset[Condition], char: str, behind: Behind
    ) -> frozenset[Condition] | None:
        if not conditions:
            return conditions
        return undecided(
            Condition(matches, frozenset(self.step(threads, char, behind))) for matches, threads in conditions
        )

    def step_behind(self, behind: Behind, char: str) -> Behind:
        following: dict[Item, frozenset[Thread]] = {}
        for body, threads in behind.items():
            going_on = (thread for thread in self.step(threads, char, following) if not thread.past)
            following[body] = frozenset([*going_on, *self.start(body, following)])
        return following

    def watching(self, bodies: Iterable[Item], known: Behind) -> Behind:
        """Those that are not known start as at the start of the text. Inner ones come first."""
        return {body: known.get(body, blank) for body, blank in self._blank(frozenset(bodies)).items()}

    def classes(self, threads: Iterable[Thread]) -> list[Ranges]:
        """The groups of characters that these threads can't tell apart."""
        heads = (thread.rest[0] for thread in with_inner(threads) if thread.rest)
        firsts = [each for head in heads if isinstance(head, State) for each in self.derivatives.firsts(head)]
        self._spend(3 * len(firsts))  # also for the steps that follow
        letters = frozenset(each.parts[0][each.parts[1]] for each in firsts if each.kind is StateKind.TEXT)
        return self._partition(letters, frozenset(each for each in firsts if each.kind is StateKind.CHARS))

    def _at_the_start(self, bodies: frozenset[Item]) -> Behind:
        behind: dict[Item, frozenset[Thread]] = {}
        for body in sorted(bodies, key=lambda body: len(self.looks_behind(body))):
            behind[body] = frozenset(self.start(body, behind))
        return behind

    def _body(self, look: Look) -> Item:
        return self.derivatives.terminal(look.body) if is_plain(look.body) else look.body

    def _looks_behind(self, item: Item) -> frozenset[Item]:
        """The bodies of all those in it."""
        match item:
            case State():
                return frozenset()
            case _Loop(repeat):
                return self.looks_behind(repeat)
            case Look():
                return self.looks_behind(item.body).union([] if item.ahead else [self.body(item)])
        return frozenset().union(*map(self.looks_behind, children(item)))

    def _expanded(self, threads: list[Thread], behind: Behind) -> list[Thread]:
        """The threads that these become without a character: each has matched, or waits at a state."""
        found: dict[Thread, None] = {}
        seen = set()
        # With each, the loops whose turn began at this very place. `re` leaves a loop after an empty turn.
        pending: list[tuple[Thread, frozenset[int]]] = [(thread, frozenset()) for thread in reversed(threads)]
        while pending:
            if (task := pending.pop()) in seen:
                continue
            self._spend(1)
            seen.add(task)
            thread, turning = task
            if not thread.rest:
                found[thread] = None
                continue
            item, after, conditions = thread.rest[0], thread.rest[1:], thread.conditions
            options = [(after, turning)]
            match item:
                case State():
                    if item is not DONE:
                        found[thread] = None
                    options *= item.nullable
                case Look():
                    if (assumed := undecided([self._condition(item, behind)])) is None:
                        continue
                    conditions |= assumed
                case Seq(items):
                    options = [((*items, *after), turning)]
                case Alt(items):
                    options = [((option, *after), turning) for option in items]
                case Repeat(_, least, most):
                    options = [((_Loop(item, least, most), *after), turning)]
                case _Loop(repeat, least, most):
                    turn = (repeat.item, _Loop(repeat, max(least - 1, 0), most and most - 1), *after)
                    options = [(after, turning - {len(after)})]
                    if least:
                        options = [(turn, turning)]
                    elif most != 0 and len(after) not in turning:
                        options.insert(isinstance(repeat, LazyRepeat), (turn, turning | {len(after)}))
                case _:
                    options = [((self.derivatives.terminal(item), *after), turning)]
            pending += ((Thread(rest, conditions), loops) for rest, loops in reversed(options))
        return list(found)

    def _condition(self, look: Look, behind: Behind) -> Condition:
        if look.ahead:
            return Condition(not look.negative, frozenset(self.start(self.body(look), behind)))
        return Condition(not look.negative, frozenset(t for t in behind[self.body(look)] if not t.rest))


def first_characters(derivatives: Derivatives, state: State) -> Ranges:
    """At least those that can come next."""
    return charsets.union(
        *(
            charsets.of(each.parts[0][each.parts[1]]) if each.kind is StateKind.TEXT else each.parts[0]
            for each in derivatives.firsts(state)
        )
    )


def has_matched(thread: Thread) -> bool:
    return not thread.rest and not thread.conditions


def undecided(conditions: Iterable[Condition]) -> frozenset[Condition] | None:
    """Without those that are sure to hold; None if one can't."""
    left = []
    for condition in conditions:
        if condition.threads and not any(map(has_matched, condition.threads)):
            left.append(condition)
        elif bool(condition.threads) != condition.matches:
            return None
    return frozenset(left)


def hold_at_the_end(conditions: Iterable[Condition]) -> bool:
    return all(
        matches == any(not thread.rest and hold_at_the_end(thread.conditions) for thread in threads)
        for matches, threads in conditions
    )


def with_inner(threads: Iterable[Thread]) -> Iterator[Thread]:
    """And the threads of their conditions."""
    for thread in threads:
        yield thread
        for condition in thread.conditions:
            yield from with_inner(condition.threads)


def _partition(letters: frozenset[str], classes: frozenset[State]) -> list[Ranges]:
    return classes_of([*map(Text, letters), *(Chars(each.parts[0]) for each in classes)])
