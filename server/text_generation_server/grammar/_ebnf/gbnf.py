"""Reads GBNF, the grammar language of llama.cpp."""

from lark import Token

from .._errors import GrammarError, brief
from .._ir import charsets as charsets
from .._ir.expr import Expr, chars, text
from .dialect import WRITTEN_CHARACTER, Dialect, class_ranges, code_point

_CONTROLS = {r"\n": "\n", r"\r": "\r", r"\t": "\t"}


class GbnfDialect(Dialect):
    syntax = "gbnf"
    start = "root"

    def _literal(self, token: Token) -> Expr:
        match token.type:
            case "STRING":
                return text("".join(map(_character, WRITTEN_CHARACTER.findall(token[1:-1]))))
            case "CLASS":
                negated = token.startswith("[^")
                written = WRITTEN_CHARACTER.findall(token[1 + negated : -1])
                ranges = class_ranges(written, lambda char: ord(_character(char)), r"\-")
                return chars(charsets.complement(ranges) if negated else ranges)
            case "DOT":
                return chars(charsets.ANY)
        raise GrammarError(f"the token reference {brief(str(token))} is not supported; write text in quotes")


def _character(written: str) -> str:
    if found := code_point(written) or _CONTROLS.get(written):
        return found
    if len(written) > 1 and written[1].isalnum():
        raise GrammarError(rf"unknown escape {written}; GBNF has \n, \r, \t, \x, \u and \U")
    return written[-1]
