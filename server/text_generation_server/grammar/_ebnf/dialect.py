"""What the readers of all EBNF dialects share: parsing, rules and their positions, and errors."""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from importlib import resources
from typing import ClassVar, Self

from lark import Lark, Token, Tree, UnexpectedInput, UnexpectedToken

from .._errors import GrammarError, brief
from .._ir import charsets as charsets
from .._ir import expr as expr
from .._ir.expr import MAX_NESTING, Expr, Ref, Rules, reached
from .._tokenizer.token_index import TokenIndex
from .terminals import Terminal
from .tokens import TokenReferences

Node = Tree[Token] | Token

_NAME = re.compile(r"(?:\[\w+\])?[^\w-]*([\w\s-]*)")
_CODE_POINT = re.compile(r"\\(?:x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8})")
# One character of a literal, as it is written.
WRITTEN_CHARACTER = re.compile(rf"{_CODE_POINT.pattern}|\\.|.", re.DOTALL)


class Dialect(ABC):
    """Reads one grammar. `rules` then holds every rule by name, and `start` names the first."""

    syntax: ClassVar[str]
    start = ""  # found in the text, if the dialect has no name for it

    def __init__(self, tokens: TokenIndex | None = None) -> None:
        self.rules: Rules = {}
        # Those that depend on the text around them. Their rules match more than they do.
        self.terminals: dict[str, Terminal] = {}
        self.heads: dict[str, Token] = {}
        self.progress = math.inf  # how many characters could be parsed
        self._uses: list[tuple[Token, str]] = []
        self._rule = ""
        self.token_references = TokenReferences(tokens, self.rules, self.terminals)

    def read(self, text: str) -> Self:
        for statement in self._parse(text).children:
            self._statement(statement)
        self._finish()
        for name, rule in self._uses:
            if name == "ε":
                self.rules.setdefault(name, expr.EMPTY)
            if name not in self.rules:
                raise _error(name, rule, f"{brief(str(name))} is not defined; add a rule for it")
        self.start = self.start or self._topmost()
        if self.start not in self.rules:
            raise GrammarError(f"the grammar has no rule named '{self.start}', where the text starts")
        return self

    def error_in(self, rule: str, message: str) -> GrammarError:
        return _error(self.heads[rule], rule, message) if rule in self.heads else GrammarError(message)

    def _topmost(self) -> str:
        """`root` or `start`; else the first rule, unless it is only a part of one that nothing uses."""
        if named := [name for name in ("root", "start") if name in self.rules or not self.rules]:
            return named[0]
        first = next(iter(self.rules))
        users: dict[str, set[str]] = {name: set() for name in self.rules}
        for name, rule in self._uses:
            users[name].add(rule)
        above = reached(first, users.__getitem__)
        if set(above) <= set(reached(first, lambda name: expr.references(self.rules[name]))):
            return first
        unused = [name for name in above if users[name] <= {name}]
        if len(unused) != 1:
            raise self.error_in(first, "the text could start here or further up; name its first rule 'root'")
        return unused[0]

    def _statement(self, node: Node) -> None:
        assert isinstance(node, Tree)
        head, body = node.children
        assert isinstance(head, Token)
        self._define(head, body)

    def _finish(self) -> None:  # noqa: B027
        """Once all statements are read."""

    @abstractmethod
    def _literal(self, token: Token) -> Expr: ...

    def _define(self, head: Token, body: Node) -> None:
        self._rule = name_in(head)
        if self._rule in self.rules:
            raise _error(head, self._rule, "it is defined twice; join the definitions with |")
        self.heads[self._rule] = head
        self.rules[self._rule] = self._expression(body, 0)
        self._rule = ""

    def _expression(self, node: Node, depth: int) -> Expr:
        if isinstance(node, Token):
            if node.type == "NAME":
                return self._reference(node.update(value=name_in(node)))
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
        if node.data == "difference":
            return expr.intersection_of(parts[:1], parts[1:])
        return expr.alt(parts) if node.data == "choice" else expr.seq(parts)

    def _reference(self, name: Token) -> Expr:
        self._uses.append((name, self._rule))
        return Ref(str(name))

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
                if last.type in ("HEAD", "IGNORE", "IMPORT", "DECLARE", "OPTIONS"):
                    rule = name_in(last) if last.type == "HEAD" else ""
                elif last.type == "UNSUPPORTED":
                    raise _error(last, "", f"the directive {brief(str(last))} is not supported; remove it")
            tree: Tree[Token] = parser.feed_eof(last)  # type: ignore[no-untyped-call]
        except UnexpectedInput as error:
            if isinstance(error, UnexpectedToken) and error.token.type == "$END":
                self.progress = len(text)
                problem = "the grammar ends too early; close every bracket"
            else:
                self.progress = error.pos_in_stream or 0
                rest = text[error.pos_in_stream :].partition("\n")[0]
                problem = f"can't read {brief(rest, 30)} as {self.syntax.upper()}{self._hint(rest)}"
            raise _error(error, rule, problem) from None
        return tree

    def _hint(self, unread: str) -> str:
        return (
            "; a string must close on its line"
            if unread.startswith(('"', "'")) and unread.count(unread[0]) == 1
            else ""
        )


def code_point(written: str) -> str | None:
    r"""The character that a \x, \u or \U escape stands for; None for anything else."""
    if not _CODE_POINT.fullmatch(written):
        if written in (r"\x", r"\u", r"\U"):
            raise GrammarError(rf"incomplete escape {written}; write \xXX, \uXXXX or \UXXXXXXXX")
        return None
    return character(int(written[2:], 16), written)


def character(code: int, written: str) -> str:
    if code > 0x10FFFF or 0xD800 <= code <= 0xDFFF:
        raise GrammarError(f"{written[:20]} is not a Unicode character")
    return chr(code)


def character_range(low: str, high: str) -> Expr:
    if len(low) != 1 or len(high) != 1 or low > high:
        raise GrammarError('a range goes from one character up to another, as in "a".."z"')
    return expr.chars(charsets.union([(ord(low), ord(high))]))


def class_ranges(written: list[str], code_of: Callable[[str], int], hyphen: str) -> charsets.Ranges:
    """The members of a class in brackets, given each character as it is written."""
    spans = []
    at = 0
    while at < len(written):
        width = 3 if at + 2 < len(written) and written[at + 1] == "-" else 1
        spans.append((code_of(written[at]), code_of(written[at + width - 1])))
        if spans[-1][0] > spans[-1][1]:
            span = brief("".join(written[at : at + width]))
            raise GrammarError(f"the range {span} runs backwards; write {hyphen} for a hyphen")
        at += width
    return charsets.union(spans)


@cache
def _parser(syntax: str) -> Lark:
    source = resources.files(__package__).joinpath(f"{syntax}_syntax.lark").read_text("utf-8")
    return Lark(source, parser="lalr")


def name_in(head: str) -> str:
    """A name without its brackets, production number, priority or "::=", and with single spaces."""
    return " ".join(_NAME.findall(head)[0].split())


def _counts(quantifier: str) -> tuple[int, int | None]:
    if quantifier in "*+?":
        return int(quantifier == "+"), 1 if quantifier == "?" else None
    counts = [part.strip("{~} \t") for part in re.split(r",|\.\.", quantifier)]
    return expr.count(counts[0]), expr.count(counts[-1]) if counts[-1] else None


def _error(where: Token | UnexpectedInput, rule: str, message: str) -> GrammarError:
    inside = f", in rule {brief(rule)}" if rule else ""
    return GrammarError(f"line {where.line}, column {where.column}{inside}: {message}")
