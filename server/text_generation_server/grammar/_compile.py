"""From a request's `grammar` field to a compiled grammar, in two halves that may run in two processes."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

from ._engines.cursor import Cursor
from ._engines.llguidance_syntax import write
from ._engines.outlines import TablePlan, build_table, plan_table
from ._errors import GrammarError
from ._ir.alphabet import writable
from ._ir.expr import is_plain, shortest_of_each
from ._ir.grammar_ir import Layout, Uniqueness
from ._runtime.cache import Account
from ._runtime.ending_costs import Outline, outline_of
from ._runtime.matcher import Grammar
from ._size_limits import DEFAULT_SIZES, Sizes
from ._source import Source, lower, read_source
from ._tokenizer.token_index import Tokens
from ._vocabulary import Vocabulary

# Estimates for the cache, in bytes.
_LAYOUT_PER_CHARACTER = 40  # of the text written for llguidance
_OUTLINE_IN_USE = 5 * 2**20  # what the parser that reads an outline may remember


class Recipe(NamedTuple):
    """What native code builds an engine from. It can be pickled."""

    engine: TablePlan | str  # a string is in llguidance's syntax
    uniqueness: Uniqueness | None
    lists_forced: bool  # whether the engine may be asked for forced text


def compile_grammar(grammar: Mapping[str, Any], vocabulary: Vocabulary) -> Grammar:
    """Compile `{"type": "json" | "regex" | "choice" | "ebnf", "value": ...}`, or find it in the cache.

    Safe to call from many threads. Raises GrammarError for anything that can't be enforced exactly.
    """
    with refusing_deep_nesting():
        return compile_source(read_source(grammar), vocabulary)


def compile_source(source: Source, vocabulary: Vocabulary) -> Grammar:
    with refusing_deep_nesting():
        return vocabulary._cache.get(repr(source), lambda job: _build(source, vocabulary, job.account))


@contextmanager
def refusing_deep_nesting() -> Iterator[None]:
    try:
        yield
    except RecursionError:
        raise GrammarError("the grammar is nested too deeply; flatten it") from None


def draft(source: Source, tokens: Tokens, sizes: Sizes = DEFAULT_SIZES) -> tuple[Recipe, Layout]:
    """The first half, which holds the GIL throughout."""
    layout = writable(lower(source, sizes), tokens)
    table = None
    if source.syntax in ("regex", "choice") and is_plain(expr := layout.terminals[layout.start]):
        table = plan_table(expr, tokens)
    return Recipe(table or write(layout), layout.uniqueness, bool(table) or _demands_little(layout)), layout


def _demands_little(layout: Layout) -> bool:
    """A short schema can force gigabytes of text, which llguidance would list whole, with the GIL."""
    try:
        shortest_of_each(layout.terminals | layout.rules, lambda _, why: GrammarError(why))
    except GrammarError:
        return False
    return True


def assemble(
    recipe: Recipe, outline: Callable[[], Outline], vocabulary: Vocabulary, account: Account
) -> Grammar:
    """The second half, which hardly holds the GIL."""
    start: Callable[[], Cursor]
    if isinstance(recipe.engine, TablePlan):
        account.charge(recipe.engine.size)
        start = build_table(recipe.engine, vocabulary._tokens)
    else:
        start = vocabulary._earley.compile(recipe.engine, account.charge)

    def outline_in_use() -> Outline:
        account.charge(_OUTLINE_IN_USE)
        return outline()

    return Grammar(vocabulary._tokens, start, recipe.uniqueness, outline_in_use, recipe.lists_forced)


def _build(source: Source, vocabulary: Vocabulary, account: Account) -> Grammar:
    tokens = vocabulary._tokens
    recipe, layout = draft(source, tokens)
    if isinstance(recipe.engine, str):
        account.charge(len(recipe.engine) * _LAYOUT_PER_CHARACTER)
    return assemble(recipe, lambda: outline_of(layout, tokens), vocabulary, account)
