"""From a request's `grammar` field to a compiled grammar."""

import json
from collections.abc import Mapping
from typing import Any

from ._cache import Source
from ._ebnf import lower_ebnf
from ._errors import GrammarError, brief
from ._expr import NOTHING, to_regex
from ._matcher import Grammar
from ._regex import range_budget, whole_match
from ._schema import lower_schema
from ._table import compile_table
from ._vocabulary import Vocabulary

MAX_REGEX_BYTES = 256 * 2**10
MAX_EBNF_BYTES = 2**20
MAX_SCHEMA_BYTES = 4 * 2**20


def compile_grammar(grammar: Mapping[str, Any], vocabulary: Vocabulary) -> Grammar:
    """Compile `{"type": "regex" | "json" | "ebnf", "value": ...}`, or find it in the vocabulary's cache.

    Safe to call from many threads. Raises GrammarError for anything that can't be enforced exactly.
    """
    try:
        source = _source(grammar)
        return vocabulary._cache.get(source, lambda: _build(source, vocabulary))
    except RecursionError:
        raise GrammarError("the grammar is nested too deeply; flatten it") from None


def _source(grammar: object) -> Source:
    if not isinstance(grammar, Mapping) or "type" not in grammar or "value" not in grammar:
        raise GrammarError('a grammar must be an object with "type" and "value"')
    kind, value = grammar["type"], grammar["value"]
    match kind:
        case "regex":
            _check_keys(grammar, "type", "value")
            return Source("regex", _text(value, "regex", MAX_REGEX_BYTES))
        case "ebnf":
            _check_keys(grammar, "type", "value", "syntax")
            if (syntax := grammar.get("syntax")) not in (None, "gbnf", "lark"):
                raise GrammarError(f'unknown syntax {brief(syntax)}; use "gbnf" or "lark", or leave it out')
            return Source(syntax or "ebnf", _text(value, "grammar", MAX_EBNF_BYTES))
        case "json" | "json_object":
            _check_keys(grammar, "type", "value")
            return _schema_source(value)
        case "json_schema":
            _check_keys(grammar, "type", "value")
            if not isinstance(value, Mapping) or "schema" not in value:
                raise GrammarError(
                    'a json_schema value must be {"schema": ...}; use "json" for a bare schema'
                )
            _check_keys(value, "schema", "name", "description", "strict")
            return _schema_source(value["schema"])
    raise GrammarError(f'unknown grammar type {brief(kind)}; use "regex", "json" or "ebnf"')


def _check_keys(fields: Mapping[Any, Any], *known: str) -> None:
    for key in fields:
        if key not in known:
            raise GrammarError(f"unknown grammar option {brief(key)}; expected {', '.join(known)}")


def _schema_source(schema: object) -> Source:
    if isinstance(schema, dict | bool):
        try:
            schema = json.dumps(schema, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
        except (TypeError, ValueError) as error:
            raise GrammarError(f"the schema is not JSON: {error}") from None
    elif not isinstance(schema, str):
        raise GrammarError(f"a schema must be an object, a boolean or a string of JSON, not {brief(schema)}")
    return Source("json", _text(schema, "schema", MAX_SCHEMA_BYTES))


def _text(value: object, noun: str, limit: int) -> str:
    if not isinstance(value, str):
        raise GrammarError(f"the {noun} must be a string, not {brief(value)}")
    try:
        size = len(value.encode())
    except UnicodeEncodeError as error:
        raise GrammarError(
            f"the {noun} holds a lone surrogate at position {error.start}; remove it"
        ) from None
    if size > limit:
        raise GrammarError(f"the {noun} is {size} bytes long; the limit is {limit}")
    return value


def _build(source: Source, vocabulary: Vocabulary) -> Grammar:
    if source.syntax == "json":
        return vocabulary._earley.compile(lower_schema(source.text))
    if source.syntax != "regex":
        return vocabulary._earley.compile(lower_ebnf(source.text, source.syntax))
    expr = whole_match(source.text, range_budget())
    if expr is NOTHING:
        raise GrammarError(f"the regex {brief(source.text)} matches no text")
    return compile_table(expr, vocabulary._tokens) or vocabulary._earley.compile(f"start: /{to_regex(expr)}/")
