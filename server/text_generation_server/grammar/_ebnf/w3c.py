"""Reads EBNF as W3C's specifications write it: classes, #xN for a character, and no escapes."""

import re

from lark import Token

from .._ir import charsets as charsets
from .._ir.expr import Expr, chars, text
from .dialect import Dialect, character, class_ranges

_MEMBER = re.compile(r"#x[0-9a-fA-F]+|.")


class W3cDialect(Dialect):
    syntax = "w3c"

    def _literal(self, token: Token) -> Expr:
        if token.type == "STRING":
            return text(token[1:-1])
        if token.type == "CODE":
            return text(character(int(token[2:], 16), token))
        negated = token.startswith("[^") and token != "[^]"
        ranges = class_ranges(_MEMBER.findall(token[1 + negated : -1]), _code, "#x2D")
        return chars(charsets.complement(ranges) if negated else ranges)


def _code(written: str) -> int:
    """A range may start or end among the surrogates, and may run past the last character."""
    return ord(written) if len(written) == 1 else min(int(written[2:], 16), 0x110000)
