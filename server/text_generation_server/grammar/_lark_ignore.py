"""Writes Lark's `%ignore` into the rules, as text that may stand before any terminal and at the end."""

from functools import reduce
from typing import NamedTuple

from . import _charsets as charsets
from ._charsets import Ranges
from ._errors import GrammarError, brief
from ._expr import (
    Alt,
    Chars,
    Expr,
    Meet,
    Ref,
    Repeat,
    Rules,
    Seq,
    Text,
    alt,
    chars,
    children,
    rebuild,
    repeat,
    seq,
)

MAX_IGNORED = 32  # each is looked at for every use of a terminal


def is_terminal(name: str) -> bool:
    return not name.lstrip("_")[:1].islower()


class _Edges(NamedTuple):
    """The characters at the edges of what a terminal matches."""

    first: Ranges
    alone: Ranges  # that are a whole match
    tail: Ranges  # that a repeat at its end would go on to take
    nullable: bool


class Spacer:
    def __init__(self, rules: Rules, ignored: list[Expr]) -> None:
        if len(ignored) > MAX_IGNORED:
            raise GrammarError(f"a grammar may have at most {MAX_IGNORED} %ignore lines")
        self._rules = rules
        self._edges: dict[str, _Edges | None] = {}
        self._gaps: dict[tuple[Expr, ...], Ref] = {}
        self._closed: list[Expr] = []  # ignored text that anything may follow
        self._open: list[tuple[Expr, Ranges]] = []  # line comments, and the characters they run over
        blank = charsets.union(*(self._edges_of(item).alone for item in ignored))
        for item in ignored:
            if charsets.difference(tail := self._edges_of(item).tail, blank):
                self._open.append((item, tail))
                self._closed.append(seq([item, chars(charsets.difference(blank, tail))]))
            else:
                self._closed.append(item)

    def apply(self, start: str) -> str:
        """Change the rules in place, and return the name of the new first one."""
        for name, body in list(self._rules.items()):
            if not is_terminal(name):
                self._rules[name] = self._spaced(body)
        self._rules["%start"] = seq([Ref(start), self._gap(())])
        return "%start"

    def _spaced(self, expr: Expr) -> Expr:
        if isinstance(expr, Text | Chars) or (isinstance(expr, Ref) and is_terminal(expr.name)):
            return seq([self._gap(self._edges_of(expr).first), expr])
        return rebuild(expr, map(self._spaced, children(expr)))

    def _gap(self, following: Ranges) -> Expr:
        """Any ignored text that can stand before a character of `following`.

        A line comment runs as far as it can. What comes after it must be something that it can't hold,
        or the comment would swallow text that the grammar counts on.
        """
        last = tuple(item for item, tail in self._open if charsets.difference(following, tail) == following)
        if last not in self._gaps:
            gap = self._gaps[last] = Ref(f"%ignore {len(self._gaps)}")
            self._rules[gap.name] = seq([repeat(alt(self._closed), 0, None), repeat(alt(last), 0, 1)])
        return self._gaps[last]

    def _edges_of(self, expr: Expr) -> _Edges:
        match expr:
            case Text(value):
                first = charsets.of(value[0])
                return _Edges(first, first if len(value) == 1 else (), (), False)
            case Chars(ranges):
                return _Edges(ranges, ranges, (), False)
            case Ref(name):
                if name not in self._edges:
                    self._edges[name] = None
                    self._edges[name] = self._edges_of(self._rules[name])
                if (known := self._edges[name]) is None:
                    raise GrammarError(f"the terminal {brief(name)} is recursive; name it in lower case")
                return known
            case Repeat(item, least, most):
                first, alone, tail, nullable = self._edges_of(item)
                tail = charsets.union(tail, alone if least != most else ())
                return _Edges(first, alone if least <= 1 else (), tail, nullable or not least)
            case Alt(items):
                parts = [self._edges_of(item) for item in items]
                return _Edges(
                    charsets.union(*(part.first for part in parts)),
                    charsets.union(*(part.alone for part in parts)),
                    charsets.union(*(part.tail for part in parts)),
                    any(part.nullable for part in parts),
                )
            case Seq(items):
                whole = _Edges((), (), (), True)
                for part in map(self._edges_of, items):
                    whole = _Edges(
                        charsets.union(whole.first, part.first) if whole.nullable else whole.first,
                        charsets.union(whole.alone * part.nullable, part.alone * whole.nullable),
                        charsets.union(whole.tail * part.nullable, part.tail),
                        whole.nullable and part.nullable,
                    )
                return whole
            case Meet(keep, drop):
                kept, dropped = [*map(self._edges_of, keep)], [*map(self._edges_of, drop)]
                alone = reduce(charsets.intersection, (part.alone for part in kept))
                return _Edges(
                    reduce(charsets.intersection, (part.first for part in kept)),
                    charsets.difference(alone, charsets.union(*(part.alone for part in dropped))),
                    kept[0].tail,
                    all(part.nullable for part in kept) and not any(part.nullable for part in dropped),
                )
