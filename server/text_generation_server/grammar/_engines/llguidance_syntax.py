"""Writes the IR in llguidance's syntax."""

from dataclasses import replace
from json.encoder import encode_basestring

from .._ir.charsets import Ranges
from .._ir.expr import (
    EMPTY,
    NOTHING,
    Alt,
    Chars,
    Expr,
    Intersection,
    Ref,
    Repeat,
    Rest,
    Seq,
    Shuffle,
    Text,
    nodes,
    quantifier,
    to_regex,
)
from .._ir.grammar_ir import GrammarIR, Uniqueness
from .llguidance_counts import with_shortcuts
from .llguidance_shuffle import Layout, ShuffleWriter

_INLINE_DEPTH = 4  # groups inside groups; deeper ones get a symbol of their own
_INLINE_RANGES = 100  # so does a larger class, which is then read once however often it is used

# Many grammars hold the very same expression, such as that of a JSON number or of a date.
_REGEXES: dict[Expr, str] = {}
_MAX_REGEXES = 256
_MAX_KEPT_LENGTH = 8192  # characters; with its expression, such an entry takes about 100 kB
_QUANTIFIERS = {(0, 1): "?", (0, None): "*", (1, None): "+"}


def write(ir: GrammarIR) -> str:
    return _Writer(ir).write()


def left_to_guard(ir: GrammarIR) -> Uniqueness | None:
    """What the written grammar doesn't enforce."""
    layouts = (Layout(rule.plan) for rule in ir.rules.values() if isinstance(rule, Shuffle))
    sets = {keys: None for layout in layouts for keys in layout.left_to_guard()}
    key_sets = tuple(tuple(sorted(key[1:].encode() for key in keys)) for keys in sets)
    if not key_sets:
        return ir.uniqueness
    texts = (terminal.text for terminal in ir.terminals.values() if isinstance(terminal, Text))
    declared = tuple(sorted(text[1:].encode() for text in texts if text.startswith('"')))
    return replace(ir.uniqueness or Uniqueness(), key_sets=key_sets, declared_keys=declared)


class _Writer:
    """Symbols are numbered and all text is escaped, so nothing of a client's is syntax."""

    def __init__(self, ir: GrammarIR) -> None:
        self._ir = ir
        self._named: dict[str, str] = {}
        self._symbols: dict[tuple[Expr, bool], str] = {}
        self._classes: dict[Ranges, Chars] = {}
        self._pending: list[tuple[str, Expr, bool]] = []

    def write(self) -> str:
        lines = [f"start: {self._reference(self._ir.start)}"]
        while self._pending:
            symbol, expr, lexical = self._pending.pop()
            if isinstance(expr, Shuffle):
                lines += ShuffleWriter(symbol, expr.plan).write([self._rule(item, 0) for item in expr.items])
            else:
                lines.append(f"{symbol}: {self._terminal(expr) if lexical else self._rule(expr, 0)}")
        return "\n".join(lines)

    def _reference(self, name: str) -> str:
        if (symbol := self._named.get(name)) is None:
            lexical = name in self._ir.terminals
            expr = (self._ir.terminals if lexical else self._ir.rules)[name]
            # A longer text, such as a key, is seldom used twice, and a symbol costs more than a literal.
            inline = isinstance(expr, Text) and 2 < len(expr.text) < 64
            symbol = self._named[name] = self._part(expr) if inline else self._symbol(expr, lexical)
        return symbol

    def _symbol(self, expr: Expr, lexical: bool) -> str:
        if (symbol := self._symbols.get((expr, lexical))) is None:
            symbol = self._symbols[expr, lexical] = f"{'T' if lexical else 'r'}{len(self._symbols)}"
            self._pending.append((symbol, expr, lexical))
        return symbol

    def _rule(self, expr: Expr, depth: int) -> str:
        if isinstance(expr, Ref):
            return self._reference(expr.name)
        if expr is EMPTY or expr is NOTHING:
            return self._terminal(expr)
        if depth >= _INLINE_DEPTH:
            return self._symbol(expr, False)
        if isinstance(expr, Repeat):
            item = self._rule(expr.item, depth + 1)
            return (item if isinstance(expr.item, Ref | Alt) else f"({item})") + _quantifier(expr)
        assert isinstance(expr, Seq | Alt), "a rule holds only references"
        named = self._named
        parts = [
            named.get(item.name) or self._reference(item.name)
            if type(item) is Ref
            else self._rule(item, depth + 1)
            for item in expr.items
        ]
        if isinstance(expr, Seq):
            return " ".join(parts)
        return f"({' | '.join(parts)})" if depth else " | ".join(parts)

    def _terminal(self, expr: Expr) -> str:
        if expr is EMPTY:
            return '""'
        if isinstance(expr, Rest):  # any bytes, which is the only "anything" that llguidance knows as such
            return f"~{self._part(NOTHING)}"
        if isinstance(expr, Ref | Text):
            return self._part(expr)
        if isinstance(expr, Intersection):
            expr = with_shortcuts(expr, self._ir.terminals)
            return " & ".join([*map(self._part, expr.keep), *(f"~{self._part(part)}" for part in expr.drop)])
        if isinstance(expr, Alt) and expr.items and all(isinstance(item, Text) for item in expr.items):
            return " | ".join(map(self._part, expr.items))
        if regex := _REGEXES.get(expr):
            return regex
        if isinstance(expr, Chars) or not any(map(_needs_symbol, nodes(expr))):
            return _regex(expr)
        if isinstance(expr, Repeat):
            return self._part(expr.item) + _quantifier(expr)
        parts = [
            self._terminal(item)
            if isinstance(item, Repeat) and isinstance(item.item, Ref)
            else self._part(item)
            for item in expr.items
        ]
        return (" | " if isinstance(expr, Alt) else " ").join(parts)

    def _part(self, expr: Expr) -> str:
        if isinstance(expr, Text):  # a literal is much quicker to read than a regex
            return encode_basestring(expr.text).replace("\x7f", "\\u007f")
        if isinstance(expr, Chars):
            expr = self._classes.setdefault(expr.ranges, expr)
        return self._reference(expr.name) if isinstance(expr, Ref) else self._symbol(expr, True)


def _needs_symbol(expr: Expr) -> bool:
    if isinstance(expr, Chars):
        return len(expr.ranges) > _INLINE_RANGES
    return isinstance(expr, Ref | Intersection | Rest)


def _regex(expr: Expr) -> str:
    regex = f"/{to_regex(expr)}/"
    if len(regex) <= _MAX_KEPT_LENGTH:
        if len(_REGEXES) >= _MAX_REGEXES:
            _REGEXES.clear()
        _REGEXES[expr] = regex
    return regex


def _quantifier(expr: Repeat) -> str:
    return _QUANTIFIERS.get((expr.least, expr.most)) or quantifier(expr)
