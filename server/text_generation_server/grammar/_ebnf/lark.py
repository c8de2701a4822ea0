"""Reads Lark grammars, with llguidance's additions. Terminals become ordinary rules."""

import re
from functools import cache
from importlib import resources
from typing import Self

from lark import Token, Tree

from .._errors import GrammarError, brief
from .._ir.expr import EMPTY, Expr, Ref, Rules, alt, intersection_of, reached, references, seq, text
from .._regex.looks import ANYTHING
from .._size_limits import DEFAULT_SIZES, SizeLimits
from .._tokenizer.token_index import TokenIndex
from .dialect import WRITTEN_CHARACTER, Dialect, Node, character_range, code_point, name_in
from .lark_terminals import LarkTerminals, is_terminal, write_gaps
from .llguidance import json_rules, read_options, substrings
from .terminals import Match

_ESCAPES = {r"\n": "\n", r"\r": "\r", r"\t": "\t", r"\f": "\f", r"\"": '"', r"\\": "\\"}
_LIBRARIES = ("common", "unicode", "python", "lark")
_HEAD = re.compile(r"[?!]*[\w-]+(?:\{(?P<parameters>[^}]*)\})?(?:\.[+-]?[0-9]+)?(?:\[(?P<options>.*)\])?")
_OPTION = re.compile(r'(\w+)(?:\s*=\s*(?:("(?:[^"\\]|\\.)*"i?)|(/(?:[^/\\]|\\.)+/[a-z]*)|([\w.-]+)))?')
_MAX_TEMPLATE_USES = 2000  # with different arguments


class LarkDialect(Dialect):
    syntax = "lark"
    start = "start"

    def __init__(self, tokens: TokenIndex | None = None, sizes: SizeLimits = DEFAULT_SIZES) -> None:
        super().__init__(tokens)
        self.patterns = LarkTerminals(self.rules)
        self._sizes = sizes
        self._text = ""
        self._ignored: list[Ref] = []
        self._imported: dict[str, tuple[str, str]] = {}
        self._declared: list[Token] = []
        self._lazy: set[str] = set()
        self._json: Rules = {}
        self._options: set[str] | None = None  # those of %llguidance; None while lark could read the grammar
        self._templates: dict[str, tuple[Token, list[str], Node]] = {}
        self._instances: dict[tuple[str, ...], Ref] = {}
        self._unwritten: list[tuple[Token, Ref, list[Expr]]] = []
        self._arguments: dict[str, Expr] = {}  # of the template that is being written out

    def read(self, text: str) -> Self:
        self._text = text
        super().read(text)
        for name, rule in self._uses:
            if self._is_lexical(rule) and not is_terminal(name):
                raise self.error_in(rule, f"a terminal or %ignore can't use the rule {brief(str(name))}")
        loose = self.token_references.bound_free_text()
        spaced = [name for name in self.heads if not self._is_lexical(name)]
        self.rules |= self._json
        if self._ignored:
            self.start = write_gaps(self.rules, self.terminals, spaced, self._ignored, self._options)
        self._check_declared()
        self._choose_matches({*spaced, "%start", "%gap"}, loose)
        return self

    def _is_lexical(self, rule: str) -> bool:
        return is_terminal(rule) or rule in self._lazy

    def _choose_matches(self, above: set[str], loose: set[str]) -> None:
        """For the terminals that the rules `above` them use."""
        usual = Match.LONGEST if self._ignored else Match.ANY if self._lazy else None
        others = above.union(self._json, self.terminals, self.token_references.negated)
        for name in reached(self.start, lambda name: references(self.rules[name]) if name in above else ()):
            match = Match.SHORTEST if name in self._lazy else usual
            try:
                if name not in others and (terminal := self.patterns.terminal(name, match, loose)):
                    self.terminals[name] = terminal
            except GrammarError as error:
                raise self.error_in(name, str(error)) from None

    def _check_declared(self) -> None:
        used = set(reached(self.start, lambda name: references(self.rules[name])))
        for name in filter(used.__contains__, self._declared):
            with self._at(name):
                raise GrammarError(f"{brief(str(name))} is only declared, for a post-lexer; define it")

    def _statement(self, node: Node) -> None:
        assert isinstance(node, Tree)
        keyword, *rest = node.children
        assert isinstance(keyword, Token)
        if node.data == "rule":
            self._rule_or_template(keyword, rest[0])
        elif node.data == "redefinition":
            assert isinstance(rest[0], Token)
            if (old := self.rules.pop(name := name_in(rest[0]), None)) is None:
                with self._at(keyword):
                    raise GrammarError(f"{brief(name)} is not defined before this line")
            if keyword == "%extend" and name in self._imported:
                old = Ref(f"%import {name}")
            self._rule_or_template(rest[0], rest[1])
            if keyword == "%extend":
                self.rules[name] = alt([self.rules[name], old])
        elif node.data == "ignore":
            self._ignored.append(ignored := Ref(f"%ignore {len(self._ignored)}"))
            self.rules[ignored.name] = self._expression(rest[0], 0)
        elif node.data == "declare":
            self._declared += (name for name in rest if isinstance(name, Token))
            self.rules |= dict.fromkeys(map(str, rest), EMPTY)
        elif node.data == "options":
            with self._at(keyword):
                self._options = read_options(self._braced(node)).union(self._options or ())
        else:
            path, *names = map(str, rest)
            with self._at(keyword):
                if node.data == "import_many":
                    for name in names:
                        self._import(path, name, name)
                else:
                    library, _, name = path.rpartition(".")
                    self._import(library, name, names[0] if names else name)

    def _rule_or_template(self, head: Token, body: Node) -> None:
        name, parts = name_in(head), _HEAD.match(head)
        assert parts
        if parts["parameters"]:
            self._templates[name] = head, [each.strip() for each in parts["parameters"].split(",")], body
            return
        self._rule = name
        suffix: Expr = EMPTY
        for option, string, regex, word in _OPTION.findall(parts["options"] or ""):
            self._options = self._options or set()
            if option == "suffix" and (value := string or regex or word):
                kind = "STRING" if string else "REGEXP" if regex else "NAME"
                suffix = self._expression(head.update(kind, value), 0)
            elif option not in ("lazy", "capture", "stop_capture"):
                advice = "write suffix= in its place" if option == "stop" else "remove it"
                with self._at(head):
                    raise GrammarError(f"the option {brief(option)} is not supported; {advice}")
            if option == "lazy" or suffix is not EMPTY:
                self._lazy.add(name)
        self._define(head, body)
        self.rules[name] = seq([self.rules[name], suffix])

    def _finish(self) -> None:
        while self._unwritten:
            use, instance, arguments = self._unwritten.pop()
            with self._at(use):
                if use not in self._templates or len(arguments) != len(self._templates[use][1]):
                    raise GrammarError(
                        f"no template {brief(str(use))} with {len(arguments)} parameters is defined"
                    )
                if len(self._instances) > _MAX_TEMPLATE_USES:
                    raise GrammarError(f"templates may be used in at most {_MAX_TEMPLATE_USES} ways")
            head, parameters, body = self._templates[use]
            self._arguments = dict(zip(parameters, arguments, strict=True))
            self._define(head.update(value=instance.name), body)

    def _import(self, library: str, name: str, alias: str) -> None:
        if not library and name in _LIBRARIES:
            raise GrammarError("name the terminals to import, as in %import common (WS, INT)")
        if library not in _LIBRARIES:
            raise GrammarError(
                f"only lark's own {', '.join(_LIBRARIES)} can be imported from, "
                f"not {brief(library or name)}; paste its rules"
            )
        if not name.isupper() or name not in _library(library).heads:
            raise GrammarError(f"{library} has no terminal {brief(name)}")
        if alias not in self.rules:
            self.patterns.add(f"%import {alias}", _library(library).patterns.as_regex(name))
            self.rules[alias], self._imported[alias] = Ref(f"%import {alias}"), (library, name)
        elif self._imported.get(alias) != (library, name):
            raise GrammarError(f"{brief(alias)} is defined twice; import it under another name with ->")

    def _expression(self, node: Node, depth: int) -> Expr:
        if not isinstance(node, Tree):
            is_argument = node.type == "NAME" and node in self._arguments
            return self._arguments[node] if is_argument else super()._expression(node, depth)
        if node.data not in ("range", "template", "both", "other", "directive"):
            return super()._expression(node, depth)
        if node.data in ("both", "other"):
            if not self._is_lexical(self._rule):
                raise self.error_in(self._rule, "& and ~ belong in a terminal; name it in upper case")
            self._options = self._options or set()
            parts = [self._expression(child, depth + 1) for child in node.children]
            return intersection_of(parts) if node.data == "both" else intersection_of([ANYTHING], parts)
        first, *rest = node.children
        assert isinstance(first, Token)
        if node.data == "template":
            return self._instance(first, [self._expression(child, depth + 1) for child in rest[1:-1]])
        with self._at(first):
            if node.data == "directive":
                return self._directive(first, self._braced(node))
            if first.endswith("i") or str(rest[0]).endswith("i"):
                raise GrammarError("a range takes no flag; write a regex such as /[a-z]/i")
            return character_range(_string(first), _string(str(rest[0])))

    def _instance(self, template: Token, arguments: list[Expr]) -> Expr:
        if (key := (template, *map(repr, arguments))) not in self._instances:
            self._instances[key] = Ref(f"{template} {len(self._instances) + 1}")
            self._unwritten.append((template, self._instances[key], arguments))
        return self._reference(template.update(value=self._instances[key].name))

    def _directive(self, keyword: str, written: str) -> Expr:
        self._options = self._options or set()
        name = f"{keyword} {len(self.rules) + len(self._json)}"
        if keyword == "%regex":
            self.rules[name] = substrings(written)
        elif self._is_lexical(self._rule):
            raise GrammarError("%json belongs in a rule; name it in lower case")
        else:
            self.rules[name] = EMPTY
            self._json |= json_rules(name, written, self._sizes)
        return Ref(name)

    def _braced(self, node: Tree[Token]) -> str:
        opening, closing = node.children[1], node.children[-1]
        assert isinstance(opening, Token) and isinstance(closing, Token)
        return self._text[opening.start_pos : closing.end_pos]

    def _literal(self, token: Token) -> Expr:
        if token.type == "MODEL_TOKEN":
            if self._is_lexical(self._rule):
                raise GrammarError("a token belongs in a rule; name it in lower case")
            self._options = self._options or set()
            return self.token_references.read(str(token))
        if token.type == "REGEXP":
            pattern, _, flags = token[1:].rpartition("/")
        elif token.endswith("i"):
            pattern, flags = re.escape(_string(token)), "i"
        else:
            return text(_string(token))
        if "l" in flags:
            raise GrammarError("the locale flag l is not supported; remove it")
        return self.patterns.add_regex(pattern, flags)  # as a named terminal, nothing is ignored inside it

    def _hint(self, unread: str) -> str:
        if unread.startswith(("@", ":")):
            return "; llguidance's subgrammars and parametric rules are not supported"
        return super()._hint(unread)


def _string(token: str) -> str:
    written = WRITTEN_CHARACTER.findall(token.removesuffix("i")[1:-1])
    return "".join(code_point(char) or _ESCAPES.get(char, char) for char in written)


@cache
def _library(name: str) -> LarkDialect:
    source = resources.files("lark").joinpath(f"grammars/{name}.lark").read_text("utf-8")
    return LarkDialect().read(source if name == "lark" else f"{source}\nstart:")
