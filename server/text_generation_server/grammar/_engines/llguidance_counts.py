"""Keeps llguidance from searching through a large count that stands in an intersection.

It asks of each new state of its lexer whether some text finishes it, and searches depth first, always into
the smallest expression. That is often a loop such as `.*`, and beside a `maxLength` of 10,000 no state
repeats. So the search goes 10,000 deep for each state of the pattern, which is past the work limit.

A large count therefore gets a second option that adds no text: whole blocks, then one of only some of the
characters, then less than a block. The narrower class makes that a branch of its own to the search, which
takes it as the smaller one, and has then met the same states in each earlier block.
"""

import math

from .._ir import charsets as charsets
from .._ir.expr import (
    Alt,
    Chars,
    Expr,
    Intersection,
    Ref,
    Repeat,
    Rules,
    alt,
    chars,
    children,
    nodes,
    rebuild,
    repeat,
    seq,
    shortest,
)

_BLOCK = 64  # characters
_LARGE = 3 * _BLOCK
_EVERY_OTHER = tuple((code, code) for code in range(0x21, 0x7F, 2))


def with_shortcuts(expr: Intersection, terminals: Rules) -> Intersection:
    """The same texts."""
    if len(expr.keep) == 1 and not any(
        isinstance(node, Repeat) for part in expr.drop for node in nodes(part)
    ):
        return expr  # a string less some names, which llguidance has a quick way for

    needed = max((length for part in expr.keep if (length := shortest(part, {})) < math.inf), default=0)

    def visit(part: Expr) -> Expr:
        if isinstance(part, Intersection) or not any(map(_is_large, nodes(part))):
            return part
        if isinstance(part, Repeat) and _is_large(part) and (own := _class_in(part.item, terminals)):
            return alt([part, _in_blocks(part, own, int(needed))])
        return rebuild(part, map(visit, children(part)))

    return Intersection(tuple(map(visit, expr.keep)), expr.drop)


def _in_blocks(count: Repeat, own: Chars, needed: int) -> Expr:
    """A way out before `needed` characters would only be searched in vain."""
    item, most = count.item, count.most or 0
    first = max(count.least, min(needed, most - _BLOCK))
    block = seq([item] * _BLOCK)  # spelt out, so that it outweighs any difference in the other parts
    blocks = repeat(block, 0, (most - first) // _BLOCK - 1)
    narrower = chars(charsets.intersection(own.ranges, _EVERY_OTHER))
    return seq([repeat(item, first, first), blocks, narrower, repeat(item, 0, _BLOCK - 1)])


def _is_large(expr: Expr) -> bool:
    return isinstance(expr, Repeat) and expr.most is not None and expr.most - expr.least > _LARGE


def _class_in(item: Expr, terminals: Rules) -> Chars | None:
    """A class whose characters `item` matches. In JSON, the other options are their escapes."""
    if isinstance(item, Ref):
        return _class_in(terminals[item.name], terminals)
    return next(
        (each for each in (item.items if isinstance(item, Alt) else [item]) if isinstance(each, Chars)), None
    )
