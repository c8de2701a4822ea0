"""The texts that a regex accepts: matched whole, or searched as JSON Schema does."""

from .._errors import GrammarError, WorkBudget, brief
from .._ir.expr import EMPTY, NOTHING, Expr, is_plain, shortest
from .._ir.shortest_text import example_of
from .look_around import ANYTHING, resolve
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
    expr = _read(pattern, Reading.PLAIN, budget, EMPTY)
    return expr if is_plain(expr) or example_of(expr) is not None else NOTHING


def search_expr(pattern: str, reading: Reading, budget: WorkBudget) -> Expr:
    """The strings in which `pattern` finds a match. It holds no Ref, and may hold an Intersection."""
    return _read(pattern, reading, budget, ANYTHING)


def _read(pattern: str, reading: Reading, budget: WorkBudget, around: Expr | None, flags: str = "") -> Expr:
    expr = RegexReader(pattern, reading, budget, flags).read()
    try:
        expr = resolve(expr, around, budget)
    except GrammarError as error:
        raise GrammarError(f"{error} (in {brief(pattern)})") from None
    shortest(expr, {})
    return expr
