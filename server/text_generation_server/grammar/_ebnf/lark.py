"""Reads Lark grammars. Terminals become ordinary rules, and `%ignore` becomes text between them."""

import re
from functools import cache
from importlib import resources
from typing import Self

from lark import Token, Tree

from .._errors import GrammarError, brief
from .._ir.expr import Expr, Ref, Rules, children, rebuild, text
from .._regex.lowering import range_budget, terminal
from .dialect import WRITTEN_CHARACTER, Dialect, Node, character_range, code_point
from .lark_ignore import IgnoredText, is_terminal

_ESCAPES = {r"\n": "\n", r"\r": "\r", r"\t": "\t", r"\f": "\f", r"\"": '"', r"\\": "\\"}

# Lark's own forms of these rely on lazy repeats and look-behind.
_COMMON_REWRITES = r"""
ESCAPED_STRING: /"([^"\\\n]|\\.)*"/
C_COMMENT: /\/\*([^*]|\*+[^*\/])*\*+\//
"""
_REWRITTEN = re.compile(r"^(_STRING\w+|ESCAPED_STRING|C_COMMENT) *:.*", re.MULTILINE)


class LarkDialect(Dialect):
    syntax = "lark"
    start = "start"

    def __init__(self) -> None:
        super().__init__()
        self._ranges = range_budget()
        self._ignored: list[Expr] = []

    def read(self, text: str) -> Self:
        super().read(text)
        for name, rule in self._uses:
            if (not rule or is_terminal(rule)) and not is_terminal(name):
                raise self.error_in(rule, f"a terminal or %ignore can't use the rule {brief(str(name))}")
        if self._ignored:
            self.start = IgnoredText(self.rules, self._ignored).apply(self.start)
        return self

    def _statement(self, node: Node) -> None:
        assert isinstance(node, Tree)
        keyword, *rest = node.children
        assert isinstance(keyword, Token)
        if node.data == "rule":
            self._define(keyword, rest[0])
        elif node.data == "ignore":
            self._ignored.append(self._expression(rest[0], 0))
        else:
            path, *names = map(str, rest)
            with self._at(keyword):
                if node.data == "import_many":
                    for name in names:
                        self._import(path, name, name)
                else:
                    library, _, name = path.rpartition(".")
                    self._import(library, name, names[0] if names else name)

    def _import(self, library: str, name: str, alias: str) -> None:
        if not library and name == "common":
            raise GrammarError("name the terminals to import, as in %import common (WS, INT)")
        if library != "common":
            raise GrammarError(f"only common can be imported, not {brief(library or name)}; paste its rules")
        if name not in _common():
            raise GrammarError(f"common has no terminal {brief(name)}")
        if self.rules.setdefault(alias, _common()[name]) is not _common()[name]:
            raise GrammarError(f"{brief(alias)} is defined twice; import it under another name with ->")

    def _expression(self, node: Node, depth: int) -> Expr:
        if not isinstance(node, Tree) or node.data != "range":
            return super()._expression(node, depth)
        first, last = node.children
        assert isinstance(first, Token) and isinstance(last, Token)
        with self._at(first):
            if first.endswith("i") or last.endswith("i"):
                raise GrammarError("a range takes no flag; write a regex such as /[a-z]/i")
            return character_range(_string(first), _string(last))

    def _literal(self, token: Token) -> Expr:
        if token.type == "REGEXP":
            pattern, _, flags = token[1:].rpartition("/")
        elif token.endswith("i"):
            pattern, flags = re.escape(_string(token)), "i"
        else:
            return text(_string(token))
        if "l" in flags:
            raise GrammarError("the locale flag l is not supported; remove it")
        # As a named terminal it stays whole: nothing is ignored inside it.
        name = f"/{pattern}/{flags}"
        if name not in self.rules:
            self.rules[name] = terminal(pattern, flags, self._ranges)
        return Ref(name)

    def _hint(self, unread: str) -> str:
        if unread.startswith("{"):
            return "; templates are not supported, and a count is written x ~ 2..5"
        return super()._hint(unread)


def _string(token: str) -> str:
    written = WRITTEN_CHARACTER.findall(token.removesuffix("i")[1:-1])
    return "".join(code_point(char) or _ESCAPES.get(char, char) for char in written)


@cache
def _common() -> Rules:
    """The terminals of lark's `common` library, each with no reference left in it."""
    source = resources.files("lark").joinpath("grammars/common.lark").read_text("utf-8")
    library = LarkDialect()
    library.read(_REWRITTEN.sub("", source) + _COMMON_REWRITES + "start:")

    def inlined(expr: Expr) -> Expr:
        if isinstance(expr, Ref):
            return inlined(library.rules[expr.name])
        return rebuild(expr, map(inlined, children(expr)))

    return {name: inlined(body) for name, body in library.rules.items() if name.isupper()}
