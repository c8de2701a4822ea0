"""Regular expressions as states: what is left of one after a symbol is another (Brzozowski).

The symbols are the characters of a terminal, or the references in a rule. This runs in Python, so it
answers questions about a single text; masks are the engines' work.
"""

import math
from bisect import bisect_right
from collections.abc import Hashable, Iterable, Mapping, Sequence
from enum import IntEnum
from os.path import commonprefix
from typing import Any
from weakref import WeakValueDictionary

from .._allowance import check
from .charsets import ANY
from .expr import Alt, Chars, Expr, Intersection, Ref, Repeat, Rest, Seq, Shuffle, Text

# Transitions that one grammar remembers, about 500 bytes each with their states. Later ones are redone.
MAX_REMEMBERED = 10_000
# More texts than this in one choice become a trie, or each character would be tried on all of them.
_MOST_TEXTS, _MOST_FORKS = 1000, 24


class StateKind(IntEnum):
    DONE = 0
    TEXT = 1  # parts: the text, and how much of it is read
    CHARS = 2  # the ranges
    SYMBOL = 3  # a name
    THEN = 4  # two states
    EITHER = 5  # any number of states
    REPEAT = 6  # a state, least, most
    INTERSECTION = 7  # states to match, states not to match
    LAZY = 8  # a function from each of its `firsts` to what is left after it


class State:
    """Equal states of one `Derivatives` are the same object."""

    __slots__ = ("__weakref__", "after", "firsts", "fork", "found", "kind", "least", "nullable", "parts")

    def __init__(self, kind: StateKind, parts: tuple[Any, ...], nullable: bool, least: float) -> None:
        self.kind = kind
        self.parts = parts
        self.nullable = nullable
        self.least = least  # no match has fewer symbols
        self.fork = False  # of a trie of many texts
        self.after: dict[str, State] = {}
        self.firsts: tuple[State, ...] | None = None
        self.found: dict[Hashable, Any] = {}  # for searches to keep their results in


DONE = State(StateKind.DONE, (), True, 0)
DEAD = State(StateKind.EITHER, (), False, math.inf)
SETTLED = State(StateKind.REPEAT, (State(StateKind.CHARS, (ANY,), False, 1), 0, None), True, 0)  # a `Rest`


class Derivatives:
    """Threads may share it. No result depends on what was asked before."""

    def __init__(self, terminals: Mapping[str, Expr], room: int = MAX_REMEMBERED) -> None:
        self._terminals = terminals
        self._states: WeakValueDictionary[tuple[Any, ...], State] = WeakValueDictionary()
        self._expanded: dict[Expr, State] = {}
        self._room = room

    def terminal(self, expr: Expr) -> State:
        """Over characters, with references to terminals expanded."""
        if expr not in self._expanded:
            self._expanded[expr] = self._convert(expr, expand=True)
        return self._expanded[expr]

    def rule(self, expr: Expr) -> State:
        """Over the names of references."""
        return self._convert(expr, expand=False)

    def sequences(self, options: Iterable[Sequence[Hashable]]) -> State:
        """Like `rule`, for alternatives that are one name after another."""
        states = []
        for names in options:
            states.append(DONE)
            for name in reversed(names):
                states[-1] = self._then(self._state(StateKind.SYMBOL, (name,), False, 1), states[-1])
        return self._either(states)

    def step(self, state: State, symbol: Any) -> State:
        following = state.after.get(symbol)
        if following is None:
            check()
            following = self._derive(state, symbol)
            if self._room > 0 and state not in (DONE, DEAD, SETTLED):
                self._room -= 1
                state.after[symbol] = following
        return following

    def firsts(self, state: State) -> tuple[State, ...]:
        """The texts, classes and symbols that are matched against the next symbol."""
        if state.firsts is None:
            found, pending, seen = [], [state], set()
            while pending:
                if (node := pending.pop()) in seen:
                    continue
                seen.add(node)
                if node.kind in (StateKind.TEXT, StateKind.CHARS, StateKind.SYMBOL):
                    found.append(node)
                elif node.kind is StateKind.EITHER:
                    pending += reversed(node.parts)
                elif node.kind is StateKind.INTERSECTION:
                    pending += (*node.parts[0], *node.parts[1])
                elif node.kind is StateKind.THEN and node.parts[0].nullable:
                    pending += reversed(node.parts)
                elif node.parts:
                    pending.append(node.parts[0])
            state.firsts = tuple(found)
        return state.firsts

    def _derive(self, state: State, symbol: str) -> State:
        kind, parts = state.kind, state.parts
        if kind is StateKind.TEXT:
            return self._text(parts[0], parts[1] + 1) if parts[0][parts[1]] == symbol else DEAD
        if kind is StateKind.CHARS:
            at = bisect_right(parts[0], (code := ord(symbol), math.inf))
            return DONE if at and code <= parts[0][at - 1][1] else DEAD
        if kind is StateKind.SYMBOL:
            return DONE if parts[0] == symbol else DEAD
        if kind is StateKind.LAZY:
            return parts[0](symbol)  # type: ignore[no-any-return]
        if kind is StateKind.THEN:
            options = []
            while state.kind is StateKind.THEN:
                head, state = state.parts
                options.append(self._then(self.step(head, symbol), state))
                if not head.nullable:
                    return self._either(options)
            return self._either([*options, self.step(state, symbol)])
        if state is SETTLED:
            return state
        if kind is StateKind.REPEAT:
            item, least, most = parts
            if (begun := self.step(item, symbol)) is DEAD:
                return DEAD
            return self._then(begun, self._repeat(item, max(least - 1, 0), most and most - 1))
        if kind is StateKind.INTERSECTION:
            keep, drop = ([self.step(part, symbol) for part in side] for side in parts)
            return self._intersection(keep, drop)
        return self._either([self.step(option, symbol) for option in parts])

    def _convert(self, expr: Expr, expand: bool) -> State:
        convert = self.terminal if expand else self.rule
        match expr:
            case Text(value):
                return self._text(value, 0)
            case Chars(ranges):
                return self._state(StateKind.CHARS, (ranges,), False, 1)
            case Ref(name):
                return (
                    convert(self._terminals[name])
                    if expand
                    else self._state(StateKind.SYMBOL, (name,), False, 1)
                )
            case Seq(items):
                state = DONE
                for item in reversed(items):
                    state = self._then(convert(item), state)
                return state
            case Alt(items):
                texts = [item.text for item in items if isinstance(item, Text)]
                if len(texts) <= _MOST_TEXTS:
                    return self._either(map(convert, items))
                others = (convert(item) for item in items if not isinstance(item, Text))
                return self._either([self._trie(texts, 0, _MOST_FORKS), *others])
            case Rest():
                return SETTLED
            case Repeat(item, least, most):
                return self._repeat(convert(item), least, most)
            case Intersection(keep, drop):
                return self._intersection(list(map(convert, keep)), list(map(convert, drop)))
            case Shuffle():
                raise AssertionError("a shuffle has too many states to list")

    def _trie(self, texts: list[str], read: int, forks: int) -> State:
        """What is left of texts whose first `read` characters are the same."""
        if len(texts) <= _MOST_TEXTS or not forks:
            return self._either(self._text(text, read) for text in texts)
        shared = commonprefix(texts)  # noqa: RUF071 (these are no paths)
        branches: dict[str, list[str]] = {}
        for text in texts:
            branches.setdefault(text[len(shared) : len(shared) + 1], []).append(text)
        options = [DONE] if branches.pop("", None) else []
        for char, branch in branches.items():
            options.append(self._then(self._text(char, 0), self._trie(branch, len(shared) + 1, forks - 1)))
        if (fork := self._either(options)).kind is StateKind.EITHER:
            fork.fork = True
        return self._then(self._text(shared, read), fork)

    def _state(self, kind: StateKind, parts: tuple[Any, ...], nullable: bool, least: float) -> State:
        return self._states.get(key := (kind, parts)) or self._states.setdefault(
            key, State(kind, parts, nullable, least)
        )

    def _text(self, text: str, read: int) -> State:
        return (
            DONE if read == len(text) else self._state(StateKind.TEXT, (text, read), False, len(text) - read)
        )

    def _then(self, head: State, tail: State) -> State:
        if head is DEAD or tail is DEAD:
            return DEAD
        if head is DONE or tail is DONE:
            return tail if head is DONE else head
        return self._state(
            StateKind.THEN, (head, tail), head.nullable and tail.nullable, head.least + tail.least
        )

    def _either(self, options: Iterable[State]) -> State:
        flat = tuple({each: None for option in options for each in _options(option)})
        if len(flat) < 2:
            return flat[0] if flat else DEAD
        if SETTLED in flat:
            return SETTLED
        return self._state(StateKind.EITHER, flat, any(o.nullable for o in flat), min(o.least for o in flat))

    def _repeat(self, item: State, least: int, most: int | None) -> State:
        if most == 0 or item is DONE or item is DEAD:
            return DEAD if item is DEAD and least else DONE
        least = 0 if item.nullable else least
        return self._state(StateKind.REPEAT, (item, least, most), not least, item.least * least)

    def _intersection(self, keep: list[State], drop: list[State]) -> State:
        kept = tuple(dict.fromkeys(part for part in keep if part is not SETTLED)) or (SETTLED,)
        dropped = tuple(dict.fromkeys(part for part in drop if part is not DEAD))
        if DEAD in kept or SETTLED in dropped or any(part in dropped for part in kept):
            return DEAD
        if len(kept) == 1 and not dropped:
            return kept[0]
        nullable = all(part.nullable for part in kept) and not any(part.nullable for part in dropped)
        return self._state(
            StateKind.INTERSECTION, (kept, dropped), nullable, max(not nullable, *(p.least for p in kept))
        )


def _options(state: State) -> tuple[State, ...]:
    return state.parts if state.kind is StateKind.EITHER else (state,)
