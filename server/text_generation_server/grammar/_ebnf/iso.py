"""Reads ISO 14977's EBNF, and the looser forms of it and of BNF that share its brackets."""

import math

from lark import Token, Tree

from .._errors import GrammarError, brief
from .._ir.expr import Expr, count, repeat, seq, text
from .dialect import WRITTEN_CHARACTER, Dialect, Node, character_range, code_point, name_in

_ESCAPES = {r"\n": "\n", r"\r": "\r", r"\t": "\t", r"\"": '"', r"\'": "'", r"\\": "\\"}
_MAX_WORDS = 16  # in a name, as in the syntax file
_BEFORE_A_RULE = ("\n", ";", ".", "*)", "*/")
_HIDDEN = "\ud800"  # takes the place of a backslash while parsing; no client's text holds a surrogate


class IsoDialect(Dialect):
    syntax = "iso"

    def __init__(self) -> None:
        super().__init__()
        self._escapes = True
        self._names: set[str] = set()

    def _parse(self, text: str) -> Tree[Token]:
        tree = self._parse_either_way(text)
        for rule in tree.children:
            assert isinstance(rule, Tree)
            head = rule.children[0]
            assert isinstance(head, Token)
            self._names.add(name_in(head))
            at = head.start_pos or 0
            if (before := text[max(at - 200, 0) : at].rstrip(" \t")) and not before.endswith(_BEFORE_A_RULE):
                with self._at(head):
                    raise GrammarError("the rule before this '=' has no end; finish it with ';'")
        return tree

    def _parse_either_way(self, text: str) -> Tree[Token]:
        r"""The standard has no escapes. A grammar that follows it shows that by a string such as "\"."""
        try:
            return super()._parse(text)
        except GrammarError:
            if "\\" not in text:
                raise
            with_escapes, self.progress = self.progress, math.inf
            self._escapes = False
            try:
                return super()._parse(text.replace("\\", _HIDDEN))
            except GrammarError:
                if self.progress > with_escapes:
                    raise
            self.progress = with_escapes
            raise

    def _expression(self, node: Node, depth: int) -> Expr:
        if isinstance(node, Token):
            return self._words(node) if node.type == "WORDS" else super()._expression(node, depth)
        first = node.children[0] if node.children else node
        match node.data:
            case "many":
                return repeat(self._expression(first, depth + 1), 0, None)
            case "some":  # {x}-, which is {x} less the empty text
                assert isinstance(first, Tree)
                return repeat(self._expression(first.children[0], depth + 1), 1, None)
            case "times":
                assert isinstance(first, Token)
                item, times = self._expression(node.children[1], depth + 1), count(first[:-1].strip())
                with self._at(first):
                    return repeat(item, times, times)
            case "range":
                last = node.children[1]
                assert isinstance(first, Token) and isinstance(last, Token)
                with self._at(first):
                    return character_range(self._string(first), self._string(last))
        return super()._expression(node, depth)

    def _words(self, token: Token) -> Expr:
        """Words in a row are one name, or several with the commas left out: the longest name goes first."""
        words, parts, at = name_in(token).split(), [], 0
        while at < len(words):
            ends = range(min(at + _MAX_WORDS, len(words)), at, -1)
            end = next((end for end in ends if " ".join(words[at:end]) in self._names), len(words))
            end = len(words) if token.startswith("<") else end
            parts.append(self._reference(token.update(value=" ".join(words[at:end]))))
            at = end
        return seq(parts)

    def _literal(self, token: Token) -> Expr:
        if token.type == "SPECIAL":
            raise GrammarError(
                f"the special sequence {brief(str(token))} is prose; write a rule in its place"
            )
        return text(self._string(token))

    def _string(self, token: Token) -> str:
        if not self._escapes:
            return token[1:-1].replace(_HIDDEN, "\\")
        written = WRITTEN_CHARACTER.findall(token[1:-1])
        return "".join(code_point(char) or _ESCAPES.get(char, char) for char in written)
