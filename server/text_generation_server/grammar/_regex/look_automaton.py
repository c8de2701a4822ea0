"""Runs any look-around as an automaton, where it can't be rewritten in place. Counts are spelt out.

A state is a set of threads, one for each way to have matched the text so far. A thread that passes a
look-ahead takes along a state of its own for that look, as a condition on the text to come. Each
look-behind is followed from the start of the text, and a thread that passes it takes on the conditions
under which it ends there.
"""

from typing import NamedTuple

from .._errors import WorkBudget
from .._ir import charsets as charsets
from .._ir.dfa import Dfa, classes_of, explore
from .._ir.expr import Alt, Chars, Expr, Repeat, Seq, Text, seq
from .looks import ANYTHING, Look, nodes_and_bodies


class _Todo(NamedTuple):
    """What a thread has yet to match."""

    expr: Expr
    done: int  # of its characters, items or turns
    then: "_Todo | None"


class _Thread(NamedTuple):
    todo: _Todo | None
    conditions: frozenset[tuple[bool, "_State"]] = frozenset()  # each with whether it must match


_State = frozenset[_Thread]
_States = tuple[_State, ...]  # that of the expression, then that of each look-behind

_ANY_TEXT = _Todo(ANYTHING, 0, None)
_SETTLED = frozenset([_Thread(_ANY_TEXT)])


def automaton_of(expr: Expr, budget: WorkBudget) -> Dfa:
    """For the texts that `expr` matches whole. The budget is in units of about 2 µs."""
    found = list(nodes_and_bodies(expr))
    behind = list(dict.fromkeys(node for node in found if isinstance(node, Look) and not node.ahead))
    start = tuple(
        frozenset([_Thread(_Todo(part, 0, None))])
        for part in (expr, *(seq([ANYTHING, look.body]) for look in behind))
    )
    place = _Place(start, behind, budget)

    def at(states: _States) -> _Place:
        nonlocal place
        if place.states is not states:
            place = _Place(states, behind, budget)
        return place

    def step(states: _States, char: str) -> _States:
        following = tuple(at(states).after(state, char) for state in states)
        return following if following[0] else (following[0],) * len(states)

    return explore(start, step, lambda states: at(states).accepts(states[0]), classes_of(found), budget)


class _Place:
    """Between two characters of a text."""

    def __init__(self, states: _States, behind: list[Look], budget: WorkBudget) -> None:
        self.states = states
        self._behind = dict(zip(behind, states[1:], strict=True))
        self._budget = budget
        self._ready: dict[_State, list[_Thread]] = {}

    def accepts(self, state: _State) -> bool:
        return any(
            todo is None and all(self.accepts(other) == wanted for wanted, other in conditions)
            for todo, conditions in self._threads(state)
        )

    def after(self, state: _State, char: str) -> _State:
        threads = []
        for todo, conditions in self._threads(state):
            self._budget.spend(1)
            if todo is None:
                continue
            expr, done, then = todo
            if isinstance(expr, Text) and expr.text[done] == char:
                then = _Todo(expr, done + 1, then) if done + 1 < len(expr.text) else then
            elif not (isinstance(expr, Chars) and charsets.holds(expr.ranges, ord(char))):
                continue
            left = {(wanted, self.after(other, char)) for wanted, other in conditions}
            if (True, frozenset()) not in left and (False, _SETTLED) not in left:
                threads.append(_Thread(then, frozenset(left - {(False, frozenset()), (True, _SETTLED)})))
        return _SETTLED if _Thread(_ANY_TEXT) in threads else frozenset(threads)

    def _threads(self, state: _State) -> list[_Thread]:
        """Each is moved on until it needs a character or has ended."""
        if state not in self._ready:
            ready, pending, seen = [], list(state), set()
            while pending:
                self._budget.spend(2)
                if (thread := pending.pop()) in seen:
                    continue
                seen.add(thread)
                if thread.todo is None or isinstance(thread.todo.expr, Text | Chars):
                    ready.append(thread)
                elif isinstance(look := thread.todo.expr, Look):
                    condition = not look.negative, self._condition(look)
                    pending.append(_Thread(thread.todo.then, thread.conditions | {condition}))
                else:
                    pending += (_Thread(todo, thread.conditions) for todo in _ways_on(thread.todo))
            self._ready[state] = ready
        return self._ready[state]

    def _condition(self, look: Look) -> _State:
        if look.ahead:
            return frozenset([_Thread(_Todo(look.body, 0, _ANY_TEXT))])
        ended = (thread for thread in self._threads(self._behind[look]) if thread.todo is None)
        return frozenset(_Thread(_ANY_TEXT, thread.conditions) for thread in ended)


def _ways_on(todo: _Todo) -> list[_Todo | None]:
    expr, done, then = todo
    if isinstance(expr, Alt):
        return [_Todo(item, 0, then) for item in expr.items]
    if isinstance(expr, Seq):
        later = _Todo(expr, done + 1, then) if done + 1 < len(expr.items) else then
        return [_Todo(expr.items[done], 0, later) if expr.items else then]
    assert isinstance(expr, Repeat)
    ways = [then] if done >= expr.least else []
    if expr.most is None:
        ways.append(_Todo(expr.item, 0, _Todo(expr, min(done + 1, expr.least), then)))
    elif done < expr.most:
        ways.append(_Todo(expr.item, 0, _Todo(expr, done + 1, then)))
    return ways
