"""Collects the rules and terminals of the IR, and removes those that turn out to match nothing."""

from collections import defaultdict
from copy import copy

from .._ir.expr import (
    NOTHING,
    Alt,
    Chars,
    Expr,
    Ref,
    Repeat,
    Rules,
    Seq,
    Shuffle,
    Text,
    alt,
    children,
    rebuild,
    references,
    seq,
    shuffle,
)
from .._ir.shuffle_plan import ShufflePlan
from .notation import Notation

# Spaces and line breaks in a row, with "whitespace": "flexible".
MAX_WHITESPACE = 64

_SPACE = Repeat(Chars(((9, 10), (13, 13), (32, 32))), 0, MAX_WHITESPACE)


class IRBuilder:
    """Each terminal is one whole JSON token, so that a greedy lexer cuts every alternative alike."""

    def __init__(self, whitespace: str, terminals: Rules | None = None) -> None:
        """It adds to `terminals`, which other builders may share."""
        self.rules: Rules = {}
        self.terminals: Rules = {} if terminals is None else terminals
        self.notation: Notation | None = None  # None for JSON
        self._prefix = "r"
        self._flexible = whitespace == "flexible"
        self._texts: dict[str, Ref] = {}
        self._members: dict[tuple[Expr, ...], Expr] = {}
        self.space = space = " " if whitespace == "spaced" else ""
        self.comma, self.colon = (
            self.terminal(Seq((_SPACE, Text(mark), _SPACE))) if self._flexible else self.text(mark + space)
            for mark in ",:"
        )
        self.openings = {mark: self.opening(mark) for mark in "[{"}
        self._closings = {
            mark: self.terminal(Seq((_SPACE, Text(mark)))) if self._flexible else self.text(mark)
            for mark in "]}"
        }
        self._empty_object: Ref | None = None

    def sibling(self, prefix: str, notation: Notation | None = None) -> "IRBuilder":
        """One that adds to the same terminals, and has rules of its own whose names start with `prefix`."""
        other = copy(self)
        other.rules, other._members, other._prefix, other.notation = {}, {}, prefix, notation
        return other

    def with_marks(self, opening: str, separator: str, closing: str, empty: str) -> "IRBuilder":
        """One that adds to the same rules, and writes objects with these in place of braces and commas."""
        other = copy(self)
        other.openings, other._closings = {"{": self.text(opening)}, {"}": self.text(closing)}
        other.comma, other._empty_object = self.text(separator), self.text(empty)
        return other

    def terminal(self, expr: Expr) -> Ref:
        name = f"t{len(self.terminals)}"
        self.terminals[name] = expr
        return Ref(name)

    def text(self, text: str) -> Ref:
        if text not in self._texts:
            self._texts[text] = self.terminal(Text(text))
        return self._texts[text]

    def opening(self, mark: str) -> Ref:
        """A new terminal each time."""
        return self.terminal(Seq((Text(mark), _SPACE)) if self._flexible else Text(mark))

    def bracketed(self, opening: Ref, content: Expr, closing: str, may_be_empty: bool) -> Expr:
        """`content` is never the empty text."""
        empty = (self._empty_object or Seq((opening, self.text(closing)))) if may_be_empty else NOTHING
        return alt([seq([opening, content, self._closings[closing]]), empty])

    def clear(self) -> None:
        """Forgets the rules."""
        self.rules.clear()
        self._members.clear()

    def member(self, member: Expr) -> Expr:
        """Like `rule`, with one name for a key and value, however many options of a union have them."""
        if (parts := children(member)) not in self._members:
            self._members[parts] = self.rule(member)
        return self._members[parts]

    def shuffled(self, plan: ShufflePlan, members: list[Expr]) -> Expr:
        """An object with one member or more."""
        rest = shuffle(plan, [*map(self.rule, members), self.comma, self._closings["}"]])
        return seq([self.openings["{"], self.rule(rest)])

    def rule(self, expr: Expr) -> Expr:
        """A name for `expr`, so that it can be used many times."""
        if expr is NOTHING or isinstance(expr, Ref):
            return expr
        name = f"{self._prefix}{len(self.rules)}"
        self.rules[name] = expr
        return Ref(name)

    def reserve(self) -> Ref:
        """A rule that is defined later."""
        name = f"{self._prefix}{len(self.rules)}"
        self.rules[name] = NOTHING
        return Ref(name)

    def prune(self) -> None:
        """Only rules that lead to a reserved one can be empty, as NOTHING is never named."""
        alive = set(self.terminals)
        waiting: dict[str, list[str]] = defaultdict(list)
        pending = list(reversed(self.rules))
        while pending:
            if (name := pending.pop()) in alive:
                continue
            if _can_end(self.rules[name], alive):
                alive.add(name)
                pending += waiting.pop(name, ())
            else:
                for needed in set(references(self.rules[name])) - alive:
                    waiting[needed].append(name)
        if len(alive) < len(self.terminals) + len(self.rules):
            self.rules = {
                name: _without_dead(expr, alive) for name, expr in self.rules.items() if name in alive
            }


def _can_end(expr: Expr, alive: set[str]) -> bool:
    if isinstance(expr, Ref):
        return expr.name in alive
    if isinstance(expr, Repeat):
        return not expr.least or _can_end(expr.item, alive)
    if isinstance(expr, Shuffle):
        return _without_dead(expr, alive) is not NOTHING
    is_choice = isinstance(expr, Alt)
    for part in children(expr):
        if _can_end(part, alive) == is_choice:
            return is_choice
    return not is_choice


def _without_dead(expr: Expr, alive: set[str]) -> Expr:
    if isinstance(expr, Ref):
        return expr if expr.name in alive else NOTHING
    return rebuild(expr, [_without_dead(part, alive) for part in children(expr)])
