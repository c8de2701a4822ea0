"""Writes Lark's `%ignore` into the rules, as text that may stand before any terminal and at the end."""

from functools import reduce
from typing import NamedTuple

from .._errors import GrammarError, brief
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
    Shuffle,
    Text,
    alt,
    chars,
    children,
    intersection_of,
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


class IgnoredText:
    def __init__(self, rules: Rules, ignored: list[Expr]) -> None:
        if len(ignored) > MAX_IGNORED:
            raise GrammarError(f"a grammar may have at most {MAX_IGNORED} %ignore lines")
        self._rules = rules
        self._edges: dict[str, _Edges | None] = {}
        self._gaps: dict[tuple[Expr, ...], Ref] = {}
        # Each piece of ignored text comes with the characters that it would run on over.
        self._closed: dict[Expr, Ranges] = {}  # any ignored text may follow these
        self._open: dict[Expr, Ranges] = {}  # line comments
        options = [self._options(item) for item in ignored]
        edges = {option: self._edges_of(option) for each in options for option in each}
        blank = charsets.union(*(each.alone for each in edges.values()))
        for each in options:
            comments = {option: None for option in each if charsets.difference(edges[option].tail, blank)}
            if (rest := alt(option for option in each if option not in comments)) is not NOTHING:
                self._closed[rest] = self._edges_of(rest).tail
            if comments:
                comment = alt(comments)
                self._open[comment] = self._edges_of(comment).tail
        for comment, tail in self._open.items():
            if ends := charsets.difference(blank, tail):
                after = (each.tail for each in edges.values() if charsets.intersection(each.alone, ends))
                self._closed[seq([comment, chars(ends)])] = charsets.union(*after)
        self._tails = dict.fromkeys([*self._closed.values(), *self._open.values()])

    def apply(self, start: str) -> str:
        """Change the rules in place, and return the name of the new first one."""
        for name, body in list(self._rules.items()):
            if not is_terminal(name):
                self._rules[name] = self._spaced(body)
        self._rules["%start"] = seq([Ref(start), self._gap(())])
        return "%start"

    def _options(self, expr: Expr) -> tuple[Expr, ...]:
        self._edges_of(expr)  # refuses a terminal that leads back to itself
        while isinstance(expr, Ref):
            expr = self._rules[expr.name]
        return expr.items if isinstance(expr, Alt) else (expr,)

    def _spaced(self, expr: Expr) -> Expr:
        if not (isinstance(expr, Text | Chars) or (isinstance(expr, Ref) and is_terminal(expr.name))):
            return rebuild(expr, map(self._spaced, children(expr)))
        edges = self._edges_of(expr)
        kinds = [edges.first]  # the first characters, grouped by the ignored text that would swallow them
        for tail in self._tails:
            splits = ((charsets.intersection(kind, tail), charsets.difference(kind, tail)) for kind in kinds)
            kinds = [kind for split in splits for kind in split if kind]
        if len(kinds) < 2:
            return seq([self._gap(edges.first), expr])
        options = [seq([self._gap(kind), self._starting(expr, kind)]) for kind in kinds]
        return alt([*options, EMPTY if edges.nullable else NOTHING])

    def _gap(self, following: Ranges) -> Expr:
        """Any ignored text that can stand before a character of `following`.

        Ignored text runs as far as it can. What comes after it must be something that it can't go on
        with, or it would swallow text that the grammar counts on.
        """
        closed, comments = (
            [item for item, tail in pieces.items() if not charsets.intersection(following, tail)]
            for pieces in (self._closed, self._open)
        )
        if (last := (*closed, *comments)) not in self._gaps:
            any_closed = repeat(alt(self._closed), 0, None)
            gap = self._gaps[last] = Ref(f"%ignore {len(self._gaps)}")
            if len(closed) == len(self._closed):
                self._rules[gap.name] = seq([any_closed, repeat(alt(comments), 0, 1)])
            else:
                self._rules[gap.name] = repeat(seq([any_closed, alt(last)]), 0, 1)
        return self._gaps[last]

    def _starting(self, expr: Expr, first: Ranges) -> Expr:
        """The texts of a terminal that start with a character of `first`."""
        match expr:
            case Text(value):
                return expr if charsets.intersection(charsets.of(value[0]), first) else NOTHING
            case Chars(ranges):
                return chars(charsets.intersection(ranges, first))
            case Ref(name):
                return self._starting(self._rules[name], first)
            case Repeat(item, least, most):
                return seq([self._starting(item, first), repeat(item, max(least - 1, 0), most and most - 1)])
            case Alt(items):
                return alt(self._starting(item, first) for item in items)
            case Seq(items):
                options = []
                for at, item in enumerate(items):
                    options.append(seq([self._starting(item, first), *items[at + 1 :]]))
                    if not self._edges_of(item).nullable:
                        break
                return alt(options)
            case Shuffle():
                raise AssertionError("only a schema has shuffles")
            case Intersection(keep, drop):
                return intersection_of([self._starting(keep[0], first), *keep[1:]], drop)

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
            case Shuffle():
                raise AssertionError("only a schema has shuffles")
            case Intersection(keep, drop):
                kept, dropped = [*map(self._edges_of, keep)], [*map(self._edges_of, drop)]
                alone = reduce(charsets.intersection, (part.alone for part in kept))
                return _Edges(
                    reduce(charsets.intersection, (part.first for part in kept)),
                    charsets.difference(alone, charsets.union(*(part.alone for part in dropped))),
                    kept[0].tail,
                    all(part.nullable for part in kept) and not any(part.nullable for part in dropped),
                )
