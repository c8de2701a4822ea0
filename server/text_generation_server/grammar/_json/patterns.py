"""What a `pattern` matches, given that Python and JavaScript read some differently."""

from collections.abc import Callable
from functools import cached_property

from .._errors import WorkBudget
from .._ir import charsets as charsets
from .._ir.expr import Chars, Expr, Intersection, chars, children, intersection_of, rebuild
from .._regex.lowering import search_expr
from .._regex.reader import Reading

# The characters over which \d, \s, \w and their negations differ between the two.
_DISPUTED = charsets.union([(0x1C, 0x1F), (0x80, 0x10FFFF)])
# Python's \s, the simplest of its classes, has this many ranges outside ASCII.
_UNICODE_CLASS = 8


class Pattern:
    """Every validator finds a match in the strings of `sure`, and none does outside `possible`.

    `bounded` is the part of `sure` that is generated, unless the schema leaves none of it.
    """

    def __init__(
        self, sure: Expr, possible: Callable[[], Expr], is_format: bool = False, bounded: Expr | None = None
    ) -> None:
        self.is_format = is_format  # and so shared by all schemas
        self.sure = sure
        self.bounded = bounded or sure
        self._possible = possible

    @cached_property
    def possible(self) -> Expr:
        return self._possible()


def read_pattern(source: str, budget: WorkBudget) -> Pattern:
    return Pattern(
        search_expr(source, Reading.PORTABLE, budget),
        lambda: _rounded(search_expr(source, Reading.PYTHON, budget), up=True),
    )


def _rounded(expr: Expr, up: bool) -> Expr:
    """With all the disputed characters in each Unicode class, or none. That is also far smaller."""
    if isinstance(expr, Chars):
        if sum(high >= 0x80 for _, high in expr.ranges) < _UNICODE_CLASS:
            return expr
        return chars((charsets.union if up else charsets.difference)(expr.ranges, _DISPUTED))
    if isinstance(expr, Intersection):
        return intersection_of(
            [_rounded(part, up) for part in expr.keep], [_rounded(part, not up) for part in expr.drop]
        )
    return rebuild(expr, [_rounded(part, up) for part in children(expr)])
