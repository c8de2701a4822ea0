"""Keeps a keyword from running into a name, as lark's faster lexers and llguidance's do.

Where `notx` may be two terminals, names must be parsed letter by letter. A large grammar can't afford that.
"""

from functools import cache, reduce

from .._ir import charsets as charsets
from .._ir.derivatives import Derivatives
from .._ir.expr import Expr, Ref, Rules, Text, chars, children, rebuild, references, seq
from .._ir.shortest_text import example_of
from .._regex.looks import Look
from .terminals import Match, Terminal, widths, without_looks
from .threads import first_characters

_LONGEST_KEYWORD = 64


def with_whole_keywords(rules: Rules, terminals: dict[str, Terminal]) -> tuple[Rules, dict[str, Terminal]]:
    """A keyword is a word that a terminal without a maximum length matches too."""
    derivatives, word = Derivatives(rules), charsets.python_class("w", ascii_only=False)
    names = [each.expr for each in terminals.values() if widths(each.expr)[1] > _LONGEST_KEYWORD]
    starts = [derivatives.terminal(without_looks(expr)) for expr in names]

    @cache
    def ending(text: str) -> Expr | None:
        states = (reduce(derivatives.step, text, start) for start in starts)
        further = charsets.union(
            *(first_characters(derivatives, state) for state in states if state.nullable)
        )
        if len(text) < 2 or not text.isidentifier() or not (barred := charsets.intersection(further, word)):
            return None
        return Look("", ahead=True, negative=True, body=chars(barred))

    found = dict(terminals)
    for name, (expr, match, _) in terminals.items():
        is_short = match is Match.LONGEST and widths(expr)[1] <= _LONGEST_KEYWORD
        if is_short and (look := ending(example_of(expr, rules) or "")):
            found[name] = Terminal(seq([expr, look]), Match.FIRST)
    keywords: Rules = {}

    def named(expr: Expr) -> Expr:
        if not (isinstance(expr, Text) and (look := ending(expr.text))):
            return rebuild(expr, map(named, children(expr)))
        keywords[name := f"%keyword {expr.text}"] = expr
        found.setdefault(name, Terminal(seq([expr, look]), Match.FIRST))
        return Ref(name)

    spaced = {name: named(body) for name, body in rules.items() if "%gap" in references(body)}
    return rules | spaced | keywords, found
