"""Reads GBNF, the grammar language of llama.cpp."""

from lark import Token, Tree

from . import _charsets as charsets
from ._dialect import WRITTEN_CHARACTER, Dialect, Node, code_point
from ._errors import GrammarError, brief
from ._expr import Expr, chars, text

_CONTROLS = {r"\n": "\n", r"\r": "\r", r"\t": "\t"}


class GbnfDialect(Dialect):
    syntax = "gbnf"
    start = "root"

    def _statement(self, node: Node) -> None:
        assert isinstance(node, Tree)
        head, body = node.children
        assert isinstance(head, Token)
        self._define(head, body)

    def _literal(self, token: Token) -> Expr:
        match token.type:
            case "STRING":
                return text("".join(map(_character, WRITTEN_CHARACTER.findall(token[1:-1]))))
            case "CLASS":
                negated = token.startswith("[^")
                ranges = _ranges(WRITTEN_CHARACTER.findall(token[1 + negated : -1]))
                return chars(charsets.complement(ranges) if negated else ranges)
            case "DOT":
                return chars(charsets.ANY)
        raise GrammarError(f"the token reference {brief(str(token))} is not supported; write text in quotes")


def _ranges(written: list[str]) -> charsets.Ranges:
    spans = []
    at = 0
    while at < len(written):
        width = 3 if at + 2 < len(written) and written[at + 1] == "-" else 1
        low, high = _character(written[at]), _character(written[at + width - 1])
        if low > high:
            raise GrammarError(rf"the range {low!r} to {high!r} runs backwards; write \- for a hyphen")
        spans.append((ord(low), ord(high)))
        at += width
    return charsets.union(spans)


def _character(written: str) -> str:
    if found := code_point(written) or _CONTROLS.get(written):
        return found
    if len(written) > 1 and written[1].isalnum():
        raise GrammarError(rf"unknown escape {written}; GBNF has \n, \r, \t, \x, \u and \U")
    return written[-1]
