"""Lowers a context-free grammar, in any dialect, to the IR."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from .._errors import GrammarError, brief
from .._ir.expr import (
    EMPTY,
    NOTHING,
    Alt,
    Expr,
    Ref,
    Repeat,
    Rules,
    Seq,
    alt,
    reached,
    references,
    repeat,
    seq,
    shortest_of_each,
)
from .._ir.grammar_ir import GrammarIR
from .._ir.nested_counts import with_fewer_ways
from .._size_limits import DEFAULT_SIZES, SizeLimits
from .._tokenizer.token_index import TokenIndex
from .contexts import LEXEME, WHOLE_TEXT, in_context
from .detect import read
from .dialect import Dialect
from .intersections import intersections_in, simplified
from .keywords import with_whole_keywords
from .lexemes import choose_lexemes, regular_rules, single_characters
from .right_recursion import left_recursive
from .terminals import Terminal

_NO_TEXT = (
    "the grammar matches no text: a look-around or a token that ends the text rules out what stands beside "
    "it, or, with %ignore, a terminal would run on over what must follow it"
)


def lower_ebnf(
    text: str,
    syntax: str,
    sizes: SizeLimits = DEFAULT_SIZES,
    tokens: TokenIndex | None = None,
    embed: Callable[[Rules, str], tuple[Rules, str]] = lambda rules, start: (rules, start),
) -> GrammarIR:
    """`syntax` names a dialect, or is "ebnf" to have it detected. Without `tokens`, their ids are refused.

    `embed` may rewrite the rules over characters, keeping their names, and give another first one.
    """
    text = text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    dialect = read(text, syntax, sizes, tokens)
    rules = _checked(dialect.rules, dialect.start, dialect)
    rules = {name: _as_loop(name, body) for name, body in rules.items()}
    terminals = {name: each for name, each in dialect.terminals.items() if name in rules}
    single_tokens = dialect.token_references.single_tokens(rules, dialect.start)
    plain, start = embed(*_plain(rules, terminals, dialect))
    if ir := choose_lexemes(plain, start):
        return left_recursive(replace(ir, terminals=ir.terminals | single_tokens))
    if any(terminal.ignored for terminal in terminals.values()):
        with suppress(GrammarError):
            narrower, first = embed(*_plain(*with_whole_keywords(rules, terminals), dialect))
            whole = [
                name
                for name, body in narrower.items()
                if name.startswith(LEXEME) or any(intersections_in(body))
            ]
            if ir := choose_lexemes(narrower, first, whole):
                return left_recursive(ir)
    return left_recursive(single_characters(plain, start))


def _plain(rules: Rules, terminals: dict[str, Terminal], dialect: Dialect) -> tuple[Rules, str]:
    """Rules whose terminals may take any match, and the name of the first."""
    start = dialect.start
    if terminals:
        rules, start = in_context(rules, terminals, start), WHOLE_TEXT
        if rules[start] is NOTHING:
            raise dialect.error_in(dialect.start, _NO_TEXT)
    if any(any(intersections_in(body)) for body in rules.values()):
        rules = _checked(_with_simple_intersections(rules, dialect), start, dialect)
    return {name: with_fewer_ways(body) for name, body in rules.items()}, start


def _checked(rules: Rules, start: str, dialect: Dialect) -> Rules:
    """The rules that the text can reach."""
    found = {name: rules[name] for name in reached(start, lambda name: references(rules[name]))}
    _check_rules_end(found, dialect)
    return found


def _with_simple_intersections(rules: Rules, dialect: Dialect) -> Rules:
    regular, found = regular_rules(rules), {}
    for name, body in rules.items():
        try:
            for used in (used for part in intersections_in(body) for used in references(part)):
                if used not in regular:
                    raise GrammarError(
                        f"a difference can't use {brief(used)}, which is recursive or too large"
                    )
            found[name] = simplified(body, regular)
        except GrammarError as error:
            raise dialect.error_in(name, str(error)) from None
    return found


def _check_rules_end(rules: Rules, dialect: Dialect) -> None:
    """Refuse a rule that matches no text: a model that entered it could never finish."""
    lengths = shortest_of_each(dict(reversed(rules.items())), dialect.error_in)
    for name in reversed(rules):  # the last one reached is the nearest to the cause
        if name not in lengths:
            raise dialect.error_in(name, "the rule matches no text; give it an alternative that ends")


def _as_loop(name: str, body: Expr) -> Expr:
    """Turn `x ::= x a | b x | c` into `b* c a*`, which a lexer can run."""
    if name not in references(body):
        return body
    if isinstance(body, Repeat) and (body.least, body.most) == (0, 1):
        body = Alt((*_options(body.item), EMPTY))
    before, middle, after = [], [], []
    for option in _options(body):
        match option.items if isinstance(option, Seq) else (option,):
            case (Ref(first), *rest) if first == name:
                after.append(seq(rest))
            case (*rest, Ref(last)) if last == name:
                before.append(seq(rest))
            case (*rest, Repeat(Ref(last), 0, 1)) if last == name:
                before.append(seq(rest))
                middle.append(seq(rest))
            case _:
                middle.append(option)
    loop = seq([repeat(alt(before), 0, None), alt(middle), repeat(alt(after), 0, None)])
    return body if name in references(loop) else loop


def _options(expr: Expr) -> tuple[Expr, ...]:
    return expr.items if isinstance(expr, Alt) else (expr,)
