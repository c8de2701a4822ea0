"""The texts that a regex accepts: matched whole, or searched as JSON Schema does."""

from dataclasses import replace

from .._errors import GrammarError, WorkBudget, brief
from .._ir import charsets as charsets
from .._ir.dead_ends import without_dead_ends
from .._ir.expr import (
    EMPTY,
    NOTHING,
    Chars,
    Expr,
    Repeat,
    Seq,
    chars,
    children,
    is_plain,
    rebuild,
    seq,
    shortest,
)
from .._ir.nested_counts import with_fewer_ways
from .._ir.shortest_text import example_of
from .look_around import resolve
from .looks import ANYTHING, Look
from .reader import Reading, RegexReader

# Ranges of characters in all the regexes of one grammar. A class is a few, and Unicode's \w about 750.
MAX_CHARACTER_RANGES = 500_000


def range_budget() -> WorkBudget:
    return WorkBudget(
        MAX_CHARACTER_RANGES,
        f"character classes may hold {MAX_CHARACTER_RANGES} ranges in all; "
        r"use a count, as in \w{20}, or ASCII classes",
    )


def whole_match(pattern: str, budget: WorkBudget) -> Expr:
    """NOTHING if no text matches."""
    expr = without_dead_ends(_read(pattern, Reading.PLAIN, budget, EMPTY))
    return expr if is_plain(expr) or example_of(expr) is not None else NOTHING


def search_expr(pattern: str, reading: Reading, budget: WorkBudget) -> Expr:
    """The strings in which `pattern` finds a match. It holds no Ref, and may hold an Intersection."""
    return _read(pattern, reading, budget, ANYTHING)


def _read(pattern: str, reading: Reading, budget: WorkBudget, around: Expr) -> Expr:
    expr = RegexReader(pattern, reading, budget).read(whole=around is EMPTY)
    try:
        expr = resolve(expr if reading is Reading.PYTHON else _with_ascii_signs(expr), around, budget)
    except GrammarError as error:
        raise GrammarError(f"{error} (in {brief(pattern)})") from None
    shortest(expr, {})
    return with_fewer_ways(expr)


def _with_ascii_signs(expr: Expr) -> Expr:
    r"""Among look-aheads that count, as `(?=(.*\d){2})` does, only ASCII meets the `\W` that one looks for.

    A lexer would otherwise need the hundreds of states of that class for each tally at each length.
    """
    items = expr.items if isinstance(expr, Seq) else ()
    looks = [item for item in items if isinstance(item, Look) and item.ahead and not item.negative]
    if not any(isinstance(look.body, Repeat) and look.body.least > 1 for look in looks):
        return expr

    def narrowed(part: Expr) -> Expr:
        if isinstance(part, Chars) and len(part.ranges) > 100 and charsets.holds(part.ranges, ord("!")):
            return chars(charsets.intersection(part.ranges, ((0, 0x7F),)))
        if isinstance(part, Seq | Repeat) and (parts := children(part)):
            return rebuild(part, [*parts[:-1], narrowed(parts[-1])])
        return part

    changed: dict[Expr, Expr] = {look: replace(look, body=narrowed(look.body)) for look in looks}
    return seq(changed.get(item, item) for item in items)
