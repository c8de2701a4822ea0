"""Decides which of its matches each terminal of a Lark grammar takes, and where ignored text may stand."""

from collections.abc import Iterable
from contextlib import suppress
from functools import cache

from .._errors import GrammarError, brief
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
    children,
    reached,
    rebuild,
    references,
    repeat,
    seq,
    shortest,
)
from .._regex.look_around import resolve
from .._regex.looks import ANY_CHARACTER, Look
from .._regex.lowering import range_budget
from .._regex.reader import LazyRepeat, Reading, RegexReader
from .terminals import Match, Terminal, is_always_empty, widths, with_children, without_looks

MAX_IGNORED = 32  # each is looked at for every use of a terminal
_MAX_SIZE = 200_000  # nodes of a terminal, with those that it uses written out
_AFTER_TEXT = Terminal(Look("", ahead=False, negative=False, body=ANY_CHARACTER), Match.FIRST, ignored=True)


def is_terminal(name: str) -> bool:
    return not name.lstrip("_")[:1].islower()


class LarkTerminals:
    """In `rules`, a regex that depends on the text around it has a stand-in, which matches more."""

    def __init__(self, rules: Rules) -> None:
        self._rules = rules
        self._ranges = range_budget()
        self._regexes: Rules = {}  # as they are written
        self._in_context: set[str] = set()
        self._inlined = cache(self._inline)
        self._size = cache(self._measure)

    def add_regex(self, pattern: str, flags: str) -> Ref:
        if (name := f"/{pattern}/{flags}") not in self._rules:
            self.add(name, RegexReader(pattern, Reading.TERMINAL, self._ranges, flags).read())
        return Ref(name)

    def add(self, name: str, regex: Expr) -> None:
        self._regexes[name], self._rules[name] = regex, without_looks(regex)
        shortest(self._rules[name], {})
        self._in_context.add(name)
        with suppress(GrammarError):  # a look that needs more than the regex itself
            if not _is_lazy(regex):
                self._rules[name] = resolve(regex, None, self._ranges)
                self._in_context.remove(name)
        if self._rules[name] is NOTHING:
            raise GrammarError("the regex matches no text")

    def as_regex(self, name: str) -> Expr:
        """With the terminals that it uses written out, as lark joins them."""
        return self._inlined(Ref(name), True)

    def terminal(self, name: str, match: Match | None, loose: set[str]) -> Terminal | None:
        """`match` is for a plain one, which None leaves a rule. With a `loose` rule, it may stop early."""
        used = reached(name, lambda each: references(self._rules[each]))
        if (ordered := not self._in_context.isdisjoint(used)) and match is not Match.SHORTEST:
            match = Match.FIRST
        elif match is Match.LONGEST and not loose.isdisjoint(used):
            match = Match.ANY
        elif match is None:
            return None
        try:
            expr = self._inlined(Ref(name), ordered)
        except RecursionError:
            raise GrammarError(f"the terminal {brief(name)} is recursive; name it in lower case") from None
        if self._size(expr) > _MAX_SIZE:
            raise GrammarError(f"the terminal {brief(name)} is too large; name it in lower case")
        if match is Match.FIRST and is_always_empty(expr):
            raise GrammarError(
                f"the lazy repeat in {brief(name)} always stops at once; "
                'put what ends it into the same terminal, as in /".*?"/'
            )
        return Terminal(expr, match, ignored=name.startswith("%ignore"))

    def _inline(self, expr: Expr, ordered: bool) -> Expr:
        if not isinstance(expr, Ref):
            parts = [
                self._inlined(each, ordered and not isinstance(expr, Intersection)) for each in children(expr)
            ]
            if ordered and isinstance(expr, Alt):  # lark tries the options that can be longest first
                parts.sort(key=lambda part: widths(part)[::-1], reverse=True)
            return with_children(expr, parts)
        if ordered and expr.name in self._regexes:
            return self._regexes[expr.name]
        if expr.name in self._in_context:
            raise GrammarError(f"& and ~ can't take {brief(expr.name)}, which is lazy or looks past its ends")
        return self._inlined(self._rules[expr.name], ordered)

    def _measure(self, expr: Expr) -> int:
        return 1 + sum(map(self._size, children(expr)))


def write_gaps(
    rules: Rules,
    terminals: dict[str, Terminal],
    spaced: Iterable[str],
    ignored: list[Ref],
    options: set[str] | None,
) -> str:
    """Puts ignored text before each terminal of the `spaced` rules, and returns the name of the new start.

    With `options`, the grammar is llguidance's, which ignores nothing at the text's ends or before JSON.
    """
    if len(ignored) > MAX_IGNORED:
        raise GrammarError(f"a grammar may have at most {MAX_IGNORED} %ignore lines")
    names, gap = set(spaced), Ref("%gap")

    def with_gaps(expr: Expr) -> Expr:
        if isinstance(expr, Ref) and (expr.name in names or expr.name.startswith("%json")):
            return expr
        if isinstance(expr, Text | Chars | Ref):
            return seq([gap, expr])
        return rebuild(expr, map(with_gaps, children(expr)))

    rules |= {name: with_gaps(rules[name]) for name in names}
    piece = alt(ignored)
    if options is not None and "allow_initial_skip" not in options:
        rules["%after text"], terminals["%after text"] = EMPTY, _AFTER_TEXT
        piece = seq([Ref("%after text"), piece])
    rules[gap.name] = repeat(piece, 0, 1 if "ignore_once" in (options or ()) else None)
    rules["%start"] = seq([Ref("start"), gap if options is None else EMPTY])
    return "%start"


def _is_lazy(expr: Expr) -> bool:
    return isinstance(expr, LazyRepeat) or any(map(_is_lazy, children(expr)))
