"""What the rules for an object or array need in order to write the values inside it."""

from typing import Protocol

from .._ir.expr import Expr
from .algebra import Algebra
from .builder import IRBuilder
from .formulas import Node
from .numbers import Numbers
from .shapes import Object, Shape, String


class ValueWriter(Protocol):
    algebra: Algebra
    builder: IRBuilder
    numbers: Numbers
    key_order: str
    steps_for_order: int  # left to spend on the orders of keys that conditions tie together
    tagged: bool  # whether to require the optional constants that tell a union's options apart
    guarded: bool  # whether a guard will keep keys from repeating
    left_out: str  # why some valid values will never be generated

    def value(self, node: Node) -> Expr: ...

    def shape(self, shape: Shape) -> Expr: ...

    def member(self, name: str, node: Node) -> Expr: ...

    def other_member(self, keys: String, node: Node) -> Expr: ...

    def keeps_to_listed_keys(self, shape: Object) -> bool: ...
