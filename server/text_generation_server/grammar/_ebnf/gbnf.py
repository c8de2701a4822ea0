"""Reads GBNF, the grammar language of llama.cpp."""

from itertools import groupby

from lark import Token

from .._errors import GrammarError, brief
from .._ir import charsets as charsets
from .._ir.charsets import Ranges
from .._ir.expr import Expr, chars, text
from .._tokenizer.token_index import TokenIndex
from .dialect import WRITTEN_CHARACTER, Dialect, class_ranges, code_point

_CONTROLS = {r"\n": "\n", r"\r": "\r", r"\t": "\t"}
_SHORTHANDS = frozenset(rf"\{letter}" for letter in "dswDSW")


class GbnfDialect(Dialect):
    syntax = "gbnf"
    start = "root"

    def __init__(self, tokens: TokenIndex | None = None) -> None:
        super().__init__(tokens)
        self._named_tokens: list[Token] = []

    def _finish(self) -> None:
        if self.rules.keys() >= set(used := [name for name, _ in self._uses]):
            self.token_references.bound_free_text()
        for token in self._named_tokens:
            if (name := token[1:-1]) in self.heads and name not in (*used, self.start):
                with self._at(token):
                    raise GrammarError(f"{brief(str(token))} is a token; write {name} for the rule")

    def _literal(self, token: Token) -> Expr:
        match token.type:
            case "STRING":
                return text("".join(map(_character, WRITTEN_CHARACTER.findall(token[1:-1]))))
            case "CLASS":
                negated = token.startswith("[^")
                written = WRITTEN_CHARACTER.findall(token[1 + negated : -1])
                ranges = _class(written)
                return chars(charsets.complement(ranges) if negated else ranges)
            case "DOT":
                return chars(charsets.ANY)
            case "SHORTHAND":
                return chars(_class([token]))
        self._named_tokens.append(token)
        return self.token_references.read(str(token))


def _class(written: list[str]) -> Ranges:
    """A shorthand has its ASCII meaning, and is no end of a range."""
    sets = []
    for is_shorthand, run in groupby(written, _SHORTHANDS.__contains__):
        if not is_shorthand:
            sets.append(class_ranges(list(run), lambda char: ord(_character(char)), r"\-"))
        for letter in (each[1] for each in run):
            ranges = charsets.python_class(letter.lower(), ascii_only=True)
            sets.append(ranges if letter.islower() else charsets.complement(ranges))
    return charsets.union(*sets)


def _character(written: str) -> str:
    if found := code_point(written) or _CONTROLS.get(written):
        return found
    if len(written) > 1 and written[1].isalnum():
        known = r"GBNF has \n, \r, \t, \x, \u and \U, and outside quotes \d, \s and \w"
        raise GrammarError(f"unknown escape {written}; {known}")
    return written[-1]
