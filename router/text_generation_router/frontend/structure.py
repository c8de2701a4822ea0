"""From a request's grammar, response format, tools and thinking budget to the structure of its output."""

import json
from dataclasses import dataclass, field
from typing import Any

from text_generation_proto.formats import ToolFormat
from text_generation_proto.generate_pb2 import Structure
from text_generation_router.chat.history import Tool
from text_generation_router.chat.model import Prompt
from text_generation_router.errors import InvalidRequest, ToolError
from text_generation_router.frontend.context import AppContext
from text_generation_router.frontend.fields import (
    CommonOptions,
    NamedChoice,
    ToolFunction,
    ToolOptions,
    check_limit,
)

_JSON_TYPES = ("json", "json_object", "json_schema")
_GRAMMAR_OPTIONS = ("on_length", "whitespace", "extra_keys", "key_order", "check_keywords")


@dataclass(frozen=True)
class OutputSpec:
    """What a request asks of its output, whatever the prompt."""

    grammar: dict[str, Any] | None = None  # of the answer
    tools: list[Tool] = field(default_factory=list)  # those that may be called
    must_call: bool = False
    one_call: bool = False
    close_calls: bool = False
    check_keywords: bool = True  # of the tools' schemas
    key_order: str | None = None  # of their arguments
    thinking_budget: int | None = None

    @property
    def schema(self) -> Any:
        """That of the answer; None if it has none, or there can be no answer."""
        if self.must_call or not self.grammar or self.grammar.get("type") not in _JSON_TYPES:
            return None
        value = self.grammar.get("value")
        return (
            value.get("schema")
            if self.grammar["type"] == "json_schema" and isinstance(value, dict)
            else value
        )


def read_output_spec(options: CommonOptions, context: AppContext, default_choice: str = "auto") -> OutputSpec:
    grammar = _grammar(options, options.on_length or context.settings.on_length)
    if grammar is not None:
        default_choice = "auto"  # with an answer's format beside the tools, either may be given
    tools, choice = (
        _tools(options, default_choice, context) if isinstance(options, ToolOptions) else ([], "none")
    )
    if (grammar is not None or tools) and context.settings.disable_grammar_support:
        name = "tools" if tools else "response_format" if options.grammar is None else "grammar"
        raise InvalidRequest(f"`{name}` is turned off on this server (--disable-grammar-support)", name)
    if options.thinking_budget and not context.chat.thinking:
        raise InvalidRequest(
            "`thinking_budget` needs a model whose chat template has a thinking block; leave it out",
            "thinking_budget",
        )
    return OutputSpec(
        grammar,
        tools,
        must_call=choice in ("required", "named"),
        one_call=choice == "named" or getattr(options, "parallel_tool_calls", None) is False,
        close_calls=options.on_length == "close",
        check_keywords=options.check_keywords is not False,
        key_order=options.key_order,
        thinking_budget=options.thinking_budget,
    )


def to_structure(spec: OutputSpec, prompt: Prompt, context: AppContext, is_chat: bool) -> Structure | None:
    """Of the prompt, only `thinking_opened` and `lead_in` matter."""
    structure = Structure()
    if spec.grammar is not None and not spec.must_call:
        structure.grammar = json.dumps(spec.grammar)
        structure.close = spec.grammar.get("on_length") == "close"
        structure.quoted = bool(prompt.lead_in)
    if spec.tools:
        structure.calls.CopyFrom(_calls(spec, context.chat.tool_format))
    if (markers := context.chat.thinking) and (opened := prompt.thinking_opened(markers)) is not None:
        # A raw prompt's output stays as the model wrote it, unless something has to wait for the block.
        budgeted = spec.thinking_budget is not None
        if is_chat or budgeted or (opened and structure.ListFields()):
            thinking = Structure.Thinking(**markers._asdict(), opened=opened, budget=spec.thinking_budget)
            thinking.gap += prompt.lead_in  # so the shard writes it, and the reply leaves it out
            structure.thinking.CopyFrom(thinking)
    return structure if structure.ListFields() else None


def _grammar(options: CommonOptions, on_length: str) -> dict[str, Any] | None:
    grammar = None if options.response_format is None else _from_response_format(options.response_format)
    if options.grammar is not None:
        if grammar is not None:
            raise InvalidRequest("give `grammar` or `response_format`, not both", "grammar")
        grammar = options.grammar
    if grammar is None:
        return None
    defaults: dict[str, Any] = {"on_length": on_length}
    if grammar.get("type") in _JSON_TYPES:
        defaults["extra_keys"] = False  # as in TGI, whose users never had to forbid them
        if options.check_keywords is False:
            defaults["check_keywords"] = False
        if options.key_order:
            defaults["key_order"] = options.key_order
    return grammar | {name: value for name, value in defaults.items() if grammar.get(name) is None}


def _from_response_format(given: dict[str, Any]) -> dict[str, Any] | None:
    """TGI's spelling has `value`, OpenAI's has `json_schema`, and LoRAX's has `schema`."""
    given = {key: value for key, value in given.items() if value is not None}
    if "value" in given:
        return given
    kind = given.get("type")
    holder = given.get("json_schema", given)
    if kind not in (*_JSON_TYPES, "text"):
        fault = '`type` must be "text", "json_object" or "json_schema", or come with a `value`'
    elif unknown := sorted(
        given.keys() - {"type", "json_schema", "schema", "name", "strict", *_GRAMMAR_OPTIONS}
    ):
        fault = f"{unknown[0][:50]!r} is no field of it; put the schema into `json_schema.schema`"
    elif not isinstance(holder, dict):
        fault = '`json_schema` must be an object such as {"name": ..., "schema": ...}'
    elif holder is not given and (
        astray := [
            key for key in (*_GRAMMAR_OPTIONS, "properties", "required") if holder.get(key) is not None
        ]
    ):
        place = "beside `type`" if astray[0] in _GRAMMAR_OPTIONS else "into `json_schema.schema`"
        fault = f"`json_schema.{astray[0]}` would have no effect; put it {place}"
    elif holder.get("schema") is not None:
        return {"type": "json", "value": holder["schema"]} | {
            k: given[k] for k in _GRAMMAR_OPTIONS if k in given
        }
    elif kind == "json_schema" or holder is not given:
        fault = "`json_schema.schema` is missing"
    else:
        return None if kind == "text" else _from_response_format(given | {"schema": {"type": "object"}})
    raise InvalidRequest(f"`response_format`: {fault}", "response_format")


def _tools(options: ToolOptions, default_choice: str, context: AppContext) -> tuple[list[Tool], str]:
    settings = context.settings
    longest = max((len(tool.function.name) for tool in options.tools or ()), default=0)
    check_limit(
        "tools", "the length of a name in ", longest, settings.max_tool_name_length, "--max-tool-name-length"
    )
    functions: dict[str, ToolFunction] = {}
    for tool in options.tools or ():
        if functions.setdefault(tool.function.name, tool.function) is not tool.function:
            raise ToolError(f"`tools` has two tools named {tool.function.name!r}", "tools")
    choice = options.tool_choice
    if choice is None:
        choice = default_choice if functions else "auto"
    if choice == "none":
        return [], "none"
    if choice in ("auto", "required"):
        if choice == "required" and not functions:
            raise ToolError('`tool_choice` is "required", but `tools` is empty', "tools")
        return list(map(_tool, functions.values())), str(choice)
    name = choice.function.name if isinstance(choice, NamedChoice) else choice
    if name not in functions:
        raise ToolError(f"`tool_choice` names {name[:256]!r}, which is not among the `tools`", "tool_choice")
    return [_tool(functions[name])], "named"


def _tool(function: ToolFunction) -> Tool:
    parameters = function.parameters or {"type": "object", "properties": {}}
    described = {"name": function.name, "description": function.description or "", "parameters": parameters}
    return {"type": "function", "function": described}


def _calls(spec: OutputSpec, form: ToolFormat) -> Structure.Calls:
    schemas = {tool["function"]["name"]: tool["function"]["parameters"] for tool in spec.tools}
    calls = Structure.Calls(
        grammar=form.grammar(schemas, spec.one_call, spec.check_keywords, spec.key_order),
        close=spec.close_calls,
    )
    if spec.must_call:
        return calls
    if spec.grammar is not None:  # an answer may look like a call, up to a tool's name and what follows it
        calls.openers.extend(start + form.head(name) for start in form.starts for name in schemas)
    else:
        calls.openers.extend(form.openers)
        calls.trigger = form.trigger or ""
    return calls
