"""References to a model's tokens, as GBNF and llguidance write them. Each stands for its token's text."""

import re
from contextlib import suppress

from .._errors import GrammarError, brief
from .._ir import charsets as charsets
from .._ir.expr import (
    EMPTY,
    Alt,
    Expr,
    Ref,
    Repeat,
    Rules,
    Text,
    alt,
    children,
    count,
    intersection_of,
    rebuild,
    repeat,
    seq,
)
from .._regex.looks import ANY_CHARACTER, ANYTHING, END
from .._tokenizer.token_index import TokenIndex
from .intersections import as_class
from .lexemes import regular_rules
from .terminals import Match, Terminal, spelled_out

END_OF_TEXT = "%end"

_IDS = re.compile(r"<\[(\^?)(\*|[0-9]+(?:-[0-9]+)?(?:,[0-9]+(?:-[0-9]+)?)*)\]>")
_MARKER = re.compile(r"<.+>|\[.+\]")
_MAX_BARRED = 32  # texts that free text may not hold


class TokenReferences:
    """Adds the rules for them to `rules`, and to `terminals` if a token ends the text."""

    def __init__(self, tokens: TokenIndex | None, rules: Rules, terminals: dict[str, Terminal]) -> None:
        self._tokens = tokens
        self._rules = rules
        self._terminals = terminals
        self._markers: dict[str, None] = {}  # the texts of those that look like <think>
        self.negated: dict[str, dict[str, None]] = {}  # texts, by the rule that stands for any other token

    def read(self, written: str) -> Expr:
        negated, name = written.startswith("!"), written.removeprefix("!")
        if ids := _IDS.fullmatch(name):
            negated ^= bool(ids[1]) or ids[2] == "*"
            texts, ends = ([], False) if ids[2] == "*" else self._by_ids(ids[2])
        elif name.startswith("<["):
            raise GrammarError(f"can't read {brief(name)}; write ids as in <[7]> or <[7,10-20]>")
        elif self._tokens and (special := self._tokens.special.get(name.encode())) is not None:
            texts, ends = [], special in self._tokens.eos
        else:
            texts, ends = [name], False
        if negated:
            self.negated[written], self._rules[written] = dict.fromkeys(texts), ANY_CHARACTER
            return Ref(written)
        if not texts and not ends:
            raise GrammarError(
                f"the token {brief(name)} is special or not a whole character, so it can't be in an answer; "
                "write text in quotes"
            )
        self._markers |= dict.fromkeys(filter(_MARKER.fullmatch, texts if len(texts) == 1 else ()))
        if ends:
            self._rules[END_OF_TEXT], self._terminals[END_OF_TEXT] = EMPTY, Terminal(END, Match.FIRST)
        return alt([*map(Text, texts), *[Ref(END_OF_TEXT)] * ends])

    def bound_free_text(self) -> set[str]:
        """Keeps negated tokens, and markers that the grammar names, out of the repeats that could hold them.

        Returns the names of the rules that it has changed.
        """
        if not self.negated and not self._markers:
            return set()
        before = dict(self._rules)
        regular = {name: body for name, body in regular_rules(before).items() if name not in self.negated}

        def bounded(expr: Expr) -> Expr:
            if isinstance(expr, Repeat) and (free := self._free_text(expr, regular)):
                return free
            parts = tuple(map(bounded, children(expr)))
            return expr if parts == children(expr) else rebuild(expr, parts)

        self._rules |= {name: bounded(body) for name, body in before.items()}
        return {name for name, body in before.items() if self._rules[name] is not body}

    def single_tokens(self, rules: Rules, start: str) -> Rules:
        """The texts of each negated token that is left in `rules`, where it stands for one token.

        That is most of the vocabulary. A lexer can hold it once, but not from many places or beside a parser.
        """
        if not (names := [name for name in rules if name in self.negated]):
            return {}
        known = dict.fromkeys(names, (1, True))

        def measure(expr: Expr) -> tuple[int, bool]:
            """How many of them may be under way at once, and whether its length varies widely."""
            if isinstance(expr, Ref):
                return known[expr.name]
            most, varies = 0, False
            for own, own_varies in map(measure, children(expr)):
                most = max(most, own * 2 if varies and not isinstance(expr, Alt) else own)
                varies |= own_varies
            return (most * 2, True) if isinstance(expr, Repeat) and expr.most != 1 else (most, varies)

        for name, body in regular_rules(rules).items():
            known.setdefault(name, measure(body))
        if start not in known or known[start][0] > 1 or not self._terminals.keys().isdisjoint(rules):
            raise GrammarError(
                f"tokens can't be counted, so {brief(names[0])} needs * or + right after it, unless it "
                "comes once, before any repeat, in a grammar without recursion; use a class of characters"
            )
        texts, _ = self._by_ids(f"0-{len(self._model().text) - 1}")
        return {name: alt(Text(text) for text in texts if text not in self.negated[name]) for name in names}

    def _free_text(self, expr: Repeat, regular: Rules) -> Expr | None:
        item = expr.item
        while isinstance(item, Ref) and item.name in regular:
            item = regular[item.name]
        if isinstance(item, Ref) and item.name in self.negated:
            if expr.most is not None or expr.least > 1:
                return None
            barred, item = list(self.negated[item.name]), ANY_CHARACTER
        elif ranges := as_class(item, regular):
            fitting = (marker for marker in self._markers if len(marker) <= (expr.most or len(marker)))
            if not (
                barred := [text for text in fitting if not charsets.difference(charsets.of(text), ranges)]
            ):
                return None
        else:
            return None
        if len(barred) > _MAX_BARRED:
            raise GrammarError(f"at most {_MAX_BARRED} tokens can be kept out of free text; use a class")
        holding = seq([ANYTHING, alt(map(Text, barred)), ANYTHING])
        free = spelled_out(intersection_of([repeat(item, min(expr.least, 1), None)], [holding]), self._rules)
        return free if expr.most is None and expr.least <= 1 else intersection_of([free, expr])

    def _by_ids(self, listed: str) -> tuple[list[str], bool]:
        """The texts of those that have one, and whether one ends the text."""
        tokens = self._model()
        ids: set[int] = set()
        size = len(tokens.text)
        for low, _, high in (span.partition("-") for span in listed.split(",")):
            if not count(low) <= count(high or low) < size:
                span = brief(f"{low}-{high}" if high else low)
                raise GrammarError(f"this model has no token {span}; its ids go from 0 up to {size - 1}")
            ids.update(range(count(low), count(high or low) + 1))
        texts: dict[str, None] = {}
        for token in sorted(ids):
            with suppress(UnicodeDecodeError):
                texts[tokens.text[token].decode()] = None
        return [text for text in texts if text], not ids.isdisjoint(tokens.eos)

    def _model(self) -> TokenIndex:
        if not self._tokens or not self._tokens.text:
            raise GrammarError(
                "this token means nothing without a model's tokenizer; write its text in quotes"
            )
        return self._tokens
