"""What the readers of all EBNF dialects share: parsing, rules and their positions, and errors."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib import resources
from typing import ClassVar

from lark import Lark, Token, Tree, UnexpectedInput, UnexpectedToken

from . import _expr as expr
from ._errors import GrammarError, brief
from ._expr import MAX_NESTING, Expr, Ref, Rules

Node = Tree[Token] | Token

_NAME = re.compile(r"[\w-]+")
_CODE_POINT = re.compile(r"\\(?:x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8})")
# One character of a literal, as it is written.
WRITTEN_CHARACTER = re.compile(rf"{_CODE_POINT.pattern}|\\.|.", re.DOTALL)


class Dialect(ABC):
    """Reads one grammar. `rules` then holds every rule by name, and `start` names the first."""

    syntax: ClassVar[str]
    start: str

    def __init__(self) -> None:
        self.rules: Rules = {}
        self._heads: dict[str, Token] = {}
        self._uses: list[tuple[Token, str]] = []
        self._rule = ""

    def read(self, text: str) -> None:
        for statement in self._parse(text).children:
            self._statement(statement)
        for name, rule in self._uses:
            if name not in self.rules:
                raise _error(name, rule, f"{brief(str(name))} is not defined; add a rule for it")
        if self.start not in self.rules:
            raise GrammarError(f"the grammar has no rule named '{self.start}', where the text starts")

    def error_in(self, rule: str, message: str) -> GrammarError:
        return _error(self._heads[rule], rule, message) if rule in self._heads else GrammarError(message)

    @abstractmethod
    def _statement(self, node: Node) -> None: ...

    @abstractmethod
    def _literal(self, token: Token) -> Expr: ...

    def _define(self, head: Token, body: Node) -> None:
        self._rule = _name_in(head)
        if self._rule in self.rules:
            raise _error(head, self._rule, "it is defined twice; join the definitions with |")
        self._heads[self._rule] = head
        self.rules[self._rule] = self._expression(body, 0)
        self._rule = ""

    def _expression(self, node: Node, depth: int) -> Expr:
        if isinstance(node, Token):
            if node.type == "NAME":
                self._uses.append((node, self._rule))
                return Ref(str(node))
            with self._at(node):
                return self._literal(node)
        if depth > 3 * MAX_NESTING:  # a group is a choice of sequences, and may be repeated
            raise self.error_in(self._rule, "its groups are nested too deeply; move some into other rules")
        if node.data == "repeat":
            item, quantifier = node.children
            assert isinstance(quantifier, Token)
            inner = self._expression(item, depth + 1)
            with self._at(quantifier):
                return expr.repeat(inner, *_counts(quantifier))
        parts = [self._expression(child, depth + 1) for child in node.children]
        if node.data == "optional":
            return expr.repeat(parts[0], 0, 1)
        return expr.alt(parts) if node.data == "choice" else expr.seq(parts)

    @contextmanager
    def _at(self, token: Token) -> Iterator[None]:
        try:
            yield
        except GrammarError as error:
            raise _error(token, self._rule, str(error)) from None

    def _parse(self, text: str) -> Tree[Token]:
        parser = _parser(self.syntax).parse_interactive(text)
        rule, last = "", None
        try:
            for last in parser.iter_parse():
                if last.type in ("HEAD", "IGNORE", "IMPORT"):
                    rule = _name_in(last) if last.type == "HEAD" else ""
                elif last.type == "UNSUPPORTED":
                    raise _error(last, "", f"the directive {brief(str(last))} is not supported; remove it")
            tree: Tree[Token] = parser.feed_eof(last)  # type: ignore[no-untyped-call]
        except UnexpectedInput as error:
            if isinstance(error, UnexpectedToken) and error.token.type == "$END":
                problem = "the grammar ends too early; close every bracket"
            else:
                rest = text[error.pos_in_stream :].partition("\n")[0]
                problem = f"can't read {brief(rest, 30)} as {self.syntax.upper()}{self._hint(rest)}"
            raise _error(error, rule, problem) from None
        return tree

    def _hint(self, unread: str) -> str:
        return "; a string must close on its line" if unread.startswith('"') else ""


def code_point(written: str) -> str | None:
    r"""The character that a \x, \u or \U escape stands for; None for anything else."""
    if not _CODE_POINT.fullmatch(written):
        if written in (r"\x", r"\u", r"\U"):
            raise GrammarError(rf"incomplete escape {written}; write \xXX, \uXXXX or \UXXXXXXXX")
        return None
    code = int(written[2:], 16)
    if code > 0x10FFFF or 0xD800 <= code <= 0xDFFF:
        raise GrammarError(f"{written} is not a Unicode character")
    return chr(code)


@cache
def _parser(syntax: str) -> Lark:
    source = resources.files(__package__).joinpath(f"{syntax}_syntax.lark").read_text("utf-8")
    return Lark(source, parser="lalr")


def _name_in(head: str) -> str:
    return str(_NAME.findall(head)[0])


def _counts(quantifier: str) -> tuple[int, int | None]:
    if quantifier in "*+?":
        return int(quantifier == "+"), 1 if quantifier == "?" else None
    counts = [part.strip("{~} \t") for part in re.split(r",|\.\.", quantifier)]
    return expr.count(counts[0]), expr.count(counts[-1]) if counts[-1] else None


def _error(where: Token | UnexpectedInput, rule: str, message: str) -> GrammarError:
    inside = f", in rule {brief(rule)}" if rule else ""
    return GrammarError(f"line {where.line}, column {where.column}{inside}: {message}")
