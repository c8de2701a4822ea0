"""Anchors and look-around, as the reader leaves them in an expression."""

from collections.abc import Iterator
from dataclasses import dataclass

from .._ir import charsets as charsets
from .._ir.expr import Chars, Expr, Ref, Repeat, Text, children, repeat, seq

ANY_CHARACTER = Chars(charsets.ANY)
ANYTHING = Repeat(ANY_CHARACTER, 0, None)


@dataclass(frozen=True, slots=True, eq=False)
class Look(Ref):
    """Its name is what an error calls it."""

    ahead: bool
    negative: bool
    body: Expr


START = Look("an anchor (^)", False, True, ANY_CHARACTER)
END = Look("an anchor ($)", True, True, ANY_CHARACTER)
# Python's $ also holds before a final line break.
LOOSE_END = Look(END.name, True, False, seq([repeat(Text("\n"), 0, 1), END]))


def nodes_and_bodies(expr: Expr) -> Iterator[Expr]:
    """Each node comes before those inside it."""
    pending = [expr]
    while pending:
        yield (node := pending.pop())
        pending += (node.body,) if isinstance(node, Look) else children(node)
