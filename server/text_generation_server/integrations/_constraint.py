"""Reads a grammar in any form that the integrations take, and compiles it for a vocabulary."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from text_generation_proto.formats.tools import GENERIC_FORMAT, TOOL_FORMATS, TOOL_NAME
from text_generation_proto.formats.toolset import TOOL_SCHEMA_KEYS, CallSyntax
from text_generation_proto.schemas import standard_schema, with_standard_schema
from text_generation_server.grammar import Grammar, GrammarError, Vocabulary
from text_generation_server.grammar.internal import (
    CALLS,
    Source,
    brief,
    check_keys,
    compile_source,
    read_key_order,
    read_on_length,
    read_request,
    read_source,
    refusing_deep_nesting,
)
from text_generation_server.integrations._vocabularies import with_markers

_FORMATS = {each.name: each for each in (GENERIC_FORMAT, *TOOL_FORMATS)}
_FORMS = 'give {"type": ..., "value": ...}, a pydantic model or a list of tools'


@dataclass(frozen=True)
class Constraint:
    """What a user asks of an answer, whatever the model. It can be pickled."""

    source: Source
    closes: bool  # whether the answer is steered to an end within its budget
    markers: bool = False  # whether special tokens such as [TOOL_CALLS] stand for their own characters
    salt: str = ""  # only constraints with the same one share a compiled grammar
    calls: CallSyntax | None = None  # if the answer may hold several

    def compile(self, vocabulary: Vocabulary) -> Grammar:
        return compile_source(
            self.source, with_markers(vocabulary) if self.markers else vocabulary, self.salt
        )

    def salted(self, salt: str) -> "Constraint":
        return replace(self, salt=salt)

    def after_a_space(self) -> "Constraint":
        return replace(self, source=self.source._replace(lead=" "))


def read_constraint(grammar: object) -> Constraint:
    """Raises GrammarError for faults of form. Only compiling finds those in the grammar's own text."""
    with refusing_deep_nesting():
        if isinstance(grammar, str) and "::=" in grammar and not grammar.lstrip().startswith(("{", "[")):
            grammar = {"type": "ebnf", "value": grammar}
        elif isinstance(grammar, str):
            try:
                grammar = json.loads(grammar)
            except ValueError as error:
                raise GrammarError(
                    f"a grammar in a string must be JSON or GBNF ({error}); {_FORMS}"
                ) from None
        if _is_pydantic(grammar):
            grammar = {"type": "json", "value": grammar}
        elif isinstance(grammar, list | tuple):
            grammar = {"type": "tools", "value": grammar}
        if not isinstance(grammar, Mapping) or "value" not in grammar:
            raise GrammarError(f'{_FORMS}; a JSON Schema goes into {{"type": "json", "value": schema}}')
        return _read_tools(grammar) if grammar.get("type") == "tools" else _read_grammar(dict(grammar))


def _read_grammar(grammar: dict[str, Any]) -> Constraint:
    if grammar.get("type") in ("json", "json_object", "json_schema"):
        grammar = with_standard_schema(grammar | {"value": _as_schema(grammar["value"])})
        if grammar.get("extra_keys") is None:
            grammar["extra_keys"] = False  # as on the server
    return Constraint(read_source(grammar), closes=read_on_length(grammar) == "close")


def _read_tools(grammar: Mapping[str, Any]) -> Constraint:
    check_keys(
        grammar, "type", "value", "format", "parallel_tool_calls", "on_length", "check_keywords", "key_order"
    )
    name, parallel = grammar.get("format"), grammar.get("parallel_tool_calls")
    if name not in (None, *_FORMATS):
        raise GrammarError(f"unknown format {brief(name)}; use {', '.join(_FORMATS)}")
    for option in ("parallel_tool_calls", "check_keywords"):
        if not isinstance(grammar.get(option), bool | None):
            raise GrammarError(f"{option} must be true or false, not {brief(grammar[option])}")
    form, schemas = _FORMATS[name or GENERIC_FORMAT.name], _schemas(grammar["value"])
    checked, key_order = grammar.get("check_keywords") is not False, read_key_order(grammar)
    syntax = CallSyntax.of(form if parallel else form._replace(betweens=()), schemas)
    try:
        described = syntax.grammar(schemas, checked, key_order, padded=True)
    except (TypeError, ValueError) as error:
        raise GrammarError(f"the tools are not JSON: {error}") from None
    closes = read_on_length(grammar) == "close"
    calls = syntax if syntax.form.betweens else None
    return Constraint(
        read_request(CALLS + described), closes, markers=form is not GENERIC_FORMAT, calls=calls
    )


def _schemas(tools: object) -> dict[str, dict[str, Any]]:
    """The parameters of each tool, by its name."""
    if not isinstance(tools, Sequence) or isinstance(tools, str) or not tools:
        raise GrammarError("the tools must be a list with at least one tool")
    schemas: dict[str, dict[str, Any]] = {}
    for index, tool in enumerate(tools):
        function = tool.get("function") if isinstance(tool, Mapping) else None
        if not isinstance(function, Mapping) or tool.get("type", "function") != "function":
            raise GrammarError(f'tool {index} must be {{"type": "function", "function": {{"name": ...}}}}')
        # `return` is what transformers' `get_json_schema` adds.
        check_keys(function, "name", "description", *TOOL_SCHEMA_KEYS, "strict", "return")
        name = function.get("name")
        if not isinstance(name, str) or not re.fullmatch(TOOL_NAME, name):
            raise GrammarError(f"tool {index} needs a name of letters, digits, spaces and _.:/@#+-")
        if name in schemas:
            raise GrammarError(f"two tools are named {brief(name)}")
        if astray := [key for key in TOOL_SCHEMA_KEYS if tool.get(key)]:
            raise GrammarError(f'tool {index} has "{astray[0]}" beside "function"; move it inside')
        if not isinstance(schema := _as_schema(tool_schema(function)), dict | None):
            raise GrammarError(f"the `parameters` of the tool {brief(name)} must be a JSON Schema object")
        schemas[name] = standard_schema(schema, of_tool=True) or {"type": "object", "properties": {}}
    return schemas


def tool_schema(function: Mapping[str, Any]) -> Any:
    keys = [key for key in TOOL_SCHEMA_KEYS if function.get(key) not in (None, {})]
    if len(keys) > 1:
        raise GrammarError(
            f'the tool {brief(function["name"])} has both "{keys[0]}" and "{keys[1]}"; give one'
        )
    return function[keys[0]] if keys else None


def _is_pydantic(value: object) -> bool:
    return isinstance(value, type) and hasattr(value, "model_json_schema")


def _as_schema(value: Any) -> Any:
    return value.model_json_schema() if _is_pydantic(value) else value
