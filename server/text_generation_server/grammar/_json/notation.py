"""How words, strings and keys are written where that is not as in JSON. Brackets and numbers always are."""

from collections.abc import Iterable
from typing import Protocol

from .._ir.expr import Expr
from .shapes import String
from .strings import Strings


class Notation(Protocol):
    """Each method gives what one terminal is to match, or NOTHING."""

    def words(self, words: Iterable[str]) -> Expr: ...

    def string(self, shape: String, strings: Strings) -> Expr: ...

    def key(self, shape: String, strings: Strings) -> Expr: ...
