"""From a request's `grammar` field to a compiled grammar."""

from collections.abc import Mapping
from typing import Any

from ._errors import GrammarError
from ._expr import is_plain
from ._matcher import Grammar
from ._outline import outline_of
from ._source import Source, lower, read_source
from ._table import compile_table
from ._vocabulary import Vocabulary
from ._writer import write


def compile_grammar(grammar: Mapping[str, Any], vocabulary: Vocabulary) -> Grammar:
    """Compile `{"type": "regex" | "json" | "ebnf", "value": ...}`, or find it in the vocabulary's cache.

    Safe to call from many threads. Raises GrammarError for anything that can't be enforced exactly.
    """
    try:
        source = read_source(grammar)
        return vocabulary._cache.get(source, lambda: _build(source, vocabulary))
    except RecursionError:
        raise GrammarError("the grammar is nested too deeply; flatten it") from None


def _build(source: Source, vocabulary: Vocabulary) -> Grammar:
    layout = lower(source)
    if isinstance(layout, str):
        return Grammar(vocabulary._tokens, vocabulary._earley.compile(layout), None, None)
    start = None
    if source.syntax in ("regex", "choice") and is_plain(expr := layout.terminals[layout.start]):
        start = compile_table(expr, vocabulary._tokens)
    start = start or vocabulary._earley.compile(write(layout))
    return Grammar(
        vocabulary._tokens, start, layout.uniqueness, lambda: outline_of(layout, vocabulary._tokens)
    )
