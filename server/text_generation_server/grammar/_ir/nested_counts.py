r"""Rewrites repeats inside repeats so that a text has fewer ways through them.

A lexer's state holds every way at once. In `(.{0,80}\n?){0,100}` each pair of counts is one, so the work
for a character would grow with the text, to thousands of times the usual.
"""

import math
from itertools import islice

from .expr import MAX_REPEAT, Alt, Expr, Repeat, Seq, alt, children, nodes, rebuild, repeat, seq

_SMALL_COUNT = 8  # leaves too few ways to matter
_MAX_COPIED = 30  # nodes


def with_fewer_ways(expr: Expr, longest: float = math.inf) -> Expr:
    """The same texts, among those no longer than `longest`. `expr` itself if nothing is gained."""
    if not (before := children(expr)):
        return expr
    if (parts := tuple([with_fewer_ways(part, longest) for part in before])) != before:
        expr = rebuild(expr, parts)
    if type(expr) is not Repeat:
        return expr
    repeats = [node for node in nodes(expr) if isinstance(node, Repeat)]
    if len(repeats) < 2 or not any(map(_is_large, repeats)):
        return expr
    if expr.most is not None and expr.most >= longest:
        expr = Repeat(expr.item, expr.least, None)
    return _merged(expr) or _in_loop(expr) or _cut_late(expr) or expr


def nested_counts(expr: Expr) -> list[Repeat]:
    """The large counts that lie one inside the other and have the greatest product, from the outside in."""
    inner = max(map(nested_counts, children(expr)), key=turns, default=[])
    return [expr, *inner] if isinstance(expr, Repeat) and _is_large(expr) else inner


def turns(counts: list[Repeat]) -> int:
    return math.prod(each.most or each.least for each in counts)


def _merged(outer: Repeat) -> Expr | None:
    """`x{2,60}` for `(x{1,20}){2,3}`, unless that fills a gap between two numbers of turns."""
    if type(inner := outer.item) is not Repeat:
        return None
    reach = outer.least * (inner.most or MAX_REPEAT)  # of the fewest turns
    least, most = inner.least * outer.least, inner.most and outer.most and inner.most * outer.most
    if reach + 1 < least + inner.least or max(least, most or 0) > MAX_REPEAT:
        return None
    return repeat(inner.item, least, most)


def _in_loop(loop: Repeat) -> Expr | None:
    """`(x|y)*` for `(x{1,20}|y)*`."""
    if loop.most is not None or not isinstance(loop.item, Alt):
        return None
    options = tuple(
        repeat(each.item, each.least, 1)
        if type(each) is Repeat and each.least <= 1 and _is_large(each)
        else each
        for each in loop.item.items
    )
    return Repeat(alt(options), loop.least, None) if options != loop.item.items else None


def _cut_late(outer: Repeat) -> Expr | None:
    r"""`(\w+ ){0,49}\w+ ?` for `(\w+ ?){1,50}`: a turn ends at its separator, or when its run is full."""
    item = outer.item
    if outer.most is None or outer.most <= _SMALL_COUNT or outer.least > 1 or not isinstance(item, Seq):
        return None
    if len(item.items) != 2 or any(islice(nodes(item), _MAX_COPIED, None)):
        return None
    first, second = item.items
    if type(first) is not Repeat or type(second) is not Repeat or max(first.least, second.least) > 1:
        return None
    if not second.least and (first.most is None or _is_large(first)):
        full = [seq([repeat(first.item, first.most, first.most), second])] if first.most else []
        run = repeat(first.item, first.least, first.most and first.most - 1)
        parts = [repeat(alt([*full, seq([run, _once_at_least(second)])]), 0, outer.most - 1), item]
    elif not first.least and second.most is None:
        parts = [item, repeat(seq([_once_at_least(first), second]), 0, outer.most - 1)]
    else:
        return None
    return repeat(seq(parts), outer.least, 1)


def _once_at_least(expr: Repeat) -> Expr:
    return repeat(expr.item, 1, expr.most)


def _is_large(expr: Repeat) -> bool:
    return (expr.most or expr.least) > _SMALL_COUNT
