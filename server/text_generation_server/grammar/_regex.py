"""The texts that a regex accepts: matched whole, or searched as JSON Schema does."""

from . import _charsets as charsets
from ._errors import Budget, GrammarError, brief
from ._expr import (
    EMPTY,
    NOTHING,
    Alt,
    Chars,
    Expr,
    Ref,
    Repeat,
    Seq,
    Text,
    alt,
    chars,
    children,
    rebuild,
    references,
    repeat,
    seq,
    shortest,
    to_regex,
)
from ._regex_reader import END, START, Reading, RegexReader

# Ranges of characters in all the regexes of one grammar. A class is a few, and Unicode's \w about 750.
MAX_CHARACTER_RANGES = 500_000

_ANYTHING = repeat(Chars(charsets.ANY), 0, None)


def range_budget() -> Budget:
    return Budget(
        MAX_CHARACTER_RANGES,
        f"character classes may hold {MAX_CHARACTER_RANGES} ranges in all; "
        r"use a count, as in \w{20}, or ASCII classes",
    )


def whole_match(pattern: str, budget: Budget) -> Expr:
    expr = RegexReader(pattern, Reading.PLAIN, budget).read()
    for anchor in (START, END):
        if anchor.name in references(expr):
            expr = alt(_split(expr, anchor))
    return _checked(expr, pattern)


def terminal(pattern: str, flags: str, budget: Budget) -> Expr:
    """A regex inside a larger grammar."""
    expr = RegexReader(pattern, Reading.TERMINAL, budget, flags).read()
    if any(references(expr)):
        raise GrammarError(
            f"an anchor (^, $) is not supported in a terminal; remove it from {brief(pattern)}"
        )
    return expr


def search_expr(pattern: str, reading: Reading, budget: Budget) -> Expr:
    """The strings in which `pattern` finds a match. It holds no Ref, and may hold a Meet."""
    at_start, anywhere = _split(RegexReader(pattern, reading, budget).read(), START)
    at_end, anywhere = _split(alt([at_start, seq([_ANYTHING, anywhere])]), END)
    # Python's $ also matches before a final line break.
    slack = repeat(Text("\n"), 0, 1) if reading is Reading.PYTHON else EMPTY
    return _checked(alt([seq([at_end, slack]), seq([anywhere, _ANYTHING])]), pattern)


def search_pattern(pattern: str, reading: Reading, budget: Budget, without: charsets.Ranges) -> str:
    """An anchored pattern in the engines' syntax, for the strings in which `pattern` finds a match.

    None of them holds a character of `without`.
    """
    return f"^(?:{to_regex(_without(search_expr(pattern, reading, budget), without))})$"


def _without(expr: Expr, unwanted: charsets.Ranges) -> Expr:
    if isinstance(expr, Chars):
        return chars(charsets.difference(expr.ranges, unwanted))
    if isinstance(expr, Text):
        clean = all(not low <= ord(char) <= high for char in expr.text for low, high in unwanted)
        return expr if clean else NOTHING
    return rebuild(expr, [_without(child, unwanted) for child in children(expr)])


def _split(expr: Expr, anchor: Ref) -> tuple[Expr, Expr]:
    """The matches that have `anchor` at their edge, with it taken out, and the other matches."""
    match expr:
        case Ref() if expr is anchor:
            return EMPTY, NOTHING
        case Alt(items):
            parts = [_split(item, anchor) for item in items]
            return alt(anchored for anchored, _ in parts), alt(free for _, free in parts)
        case Repeat(item, 0, 1):
            anchored, free = _split(item, anchor)
            return anchored, repeat(free, 0, 1)
        case Seq((first, *rest)) if anchor is START:
            if first is START:  # which makes any anchor right behind it hold too
                return alt(_split(seq(rest), anchor)), NOTHING
            anchored, free = _split(first, anchor)
            return seq([anchored, *rest]), seq([free, *rest])
        case Seq((*rest, last)):
            if last is anchor:
                return alt(_split(seq(rest), anchor)), NOTHING
            anchored, free = _split(last, anchor)
            return seq([*rest, anchored]), seq([*rest, free])
    return NOTHING, expr


def _checked(expr: Expr, pattern: str) -> Expr:
    if any(references(expr)):
        raise GrammarError(
            f"an anchor (^, $) is supported only at the start or the end of {brief(pattern)}; "
            r"write \^ or \$ for the character"
        )
    shortest(expr, {})
    return expr
