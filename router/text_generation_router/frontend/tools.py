"""A request's tools, and which of them it lets the model call."""

from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field

from text_generation_proto.formats.tools import TOOL_NAME
from text_generation_proto.formats.toolset import CUSTOM_INPUT, TOOL_SCHEMA_KEYS
from text_generation_router.chat.history import Tool
from text_generation_router.errors import InvalidRequest, ToolError
from text_generation_router.frontend import unsupported
from text_generation_router.frontend.fields import (
    CheckedModel,
    CommonOptions,
    Items,
    StrictModel,
    ToolParameters,
    check_limit,
)
from text_generation_router.frontend.unsupported import is_empty

_RESULT_KEYS = ("return", "returns", "response", "output_schema", "outputSchema")
_MOST_SHOWN = 4000  # characters of a custom tool's grammar in the prompt


class ToolFunction(CheckedModel):
    refused = unsupported.FUNCTION
    other_names = TOOL_SCHEMA_KEYS

    name: Annotated[str, Field(pattern=TOOL_NAME)]
    description: str | None = None
    parameters: ToolParameters | None = Field(default=None, description="A JSON Schema")

    @classmethod
    def respell(cls, given: dict[str, Any]) -> tuple[dict[str, Any], dict[str, str]]:
        keys = [key for key in TOOL_SCHEMA_KEYS if key in given and not is_empty(given[key])]
        tool = str(given.get("name"))[:256]
        if any(given[key] != given[keys[0]] for key in keys[1:]):
            raise InvalidRequest(f"the tool {tool!r} has both `{keys[0]}` and `{keys[1]}`; give one", "tools")
        if keys:
            return given | {"parameters": given[keys[0]]}, {}
        for key, value in given.items():
            if isinstance(value, dict) and "properties" in value and key not in _RESULT_KEYS:
                raise InvalidRequest(
                    f"the tool {tool!r} has its schema under `{key[:50]}`; did you mean `parameters`?",
                    "tools",
                )
        return given, {}


class InputGrammar(StrictModel):
    syntax: Literal["regex", "lark"]
    definition: str


class InputFormat(CheckedModel):
    type: Literal["text", "grammar"]
    grammar: InputGrammar | None = None

    @classmethod
    def respell(cls, given: dict[str, Any]) -> tuple[dict[str, Any], dict[str, str]]:
        """The Responses API has no `grammar` round the definition."""
        if given.get("type") == "grammar":
            return {"type": "grammar", "grammar": given.get("grammar") or given}, {}
        if given.get("grammar") or given.get("definition"):
            raise InvalidRequest(
                'a custom tool\'s `format` has a grammar, so its `type` must be "grammar"', "tools"
            )
        return given, {}


class CustomTool(CheckedModel):
    """One that takes free-form text."""

    refused = unsupported.CUSTOM_TOOL

    name: Annotated[str, Field(pattern=TOOL_NAME)]
    description: str | None = None
    format: InputFormat | None = None

    @property
    def grammar(self) -> InputGrammar | None:
        return self.format.grammar if self.format else None


class ToolSpec(CheckedModel):
    refused = unsupported.TOOL

    type: Literal["function", "custom"] = "function"
    function: ToolFunction | None = None
    custom: CustomTool | None = None

    @classmethod
    def respell(cls, given: dict[str, Any]) -> tuple[dict[str, Any], dict[str, str]]:
        """Anthropic, MCP and OpenAI's Responses API have nothing round the name."""
        kind = given.get("type") or "function"
        if "name" not in given or "function" in given or "custom" in given or not isinstance(kind, str):
            return given, {}
        has_schema = any(key in given for key in TOOL_SCHEMA_KEYS)  # Anthropic calls a function `custom`
        kind = "function" if kind == "custom" and has_schema else kind
        return {"type": kind, kind: given}, {}


class ToolName(StrictModel):
    name: str


class NamedChoice(CheckedModel):
    type: Literal["function", "custom"] = "function"
    function: ToolName

    @classmethod
    def respell(cls, given: dict[str, Any]) -> tuple[dict[str, Any], dict[str, str]]:
        named = given.get("function") or given.get("custom") or given
        return {"type": given.get("type") or "function", "function": named}, {}


class AllowedTools(StrictModel):
    mode: Literal["auto", "required"] = "auto"
    tools: Items[NamedChoice]


class AllowedChoice(CheckedModel):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools

    @classmethod
    def respell(cls, given: dict[str, Any]) -> tuple[dict[str, Any], dict[str, str]]:
        return {"type": given.get("type"), "allowed_tools": given.get("allowed_tools") or given}, {}


class ToolOptions(CommonOptions):
    tools: Items[ToolSpec] | None = None
    tool_choice: str | NamedChoice | AllowedChoice | None = Field(
        default=None, description="auto, none, required, one tool, or `allowed_tools`"
    )
    parallel_tool_calls: bool | None = None


class ChosenTools(NamedTuple):
    """Those that may be called. The model sees no others, or it might be forced from one into another."""

    tools: list[Tool]
    custom: dict[str, dict[str, str] | None]  # by name, the grammar of each custom one
    must_call: bool = False
    one_call: bool = False


def choose_tools(options: ToolOptions, default_choice: str, max_name_length: int) -> ChosenTools:
    listed = _by_name(options.tools or [])
    longest = max(map(len, listed), default=0)
    check_limit("tools", "the length of a name in ", longest, max_name_length, "--max-tool-name-length")
    names, choice = list(listed), options.tool_choice
    if choice is None:
        choice = default_choice if listed else "auto"
    if isinstance(choice, AllowedChoice):
        names, mode = (
            [each.function.name for each in choice.allowed_tools.tools],
            str(choice.allowed_tools.mode),
        )
    elif isinstance(choice, NamedChoice) or choice not in ("none", "auto", "required"):
        names, mode = [choice.function.name if isinstance(choice, NamedChoice) else choice], "named"
    else:
        names, mode = [] if choice == "none" else names, choice
    if unknown := [name for name in names if name not in listed]:
        raise ToolError(
            f"`tool_choice` names {unknown[0][:256]!r}, which is not among the `tools`", "tool_choice"
        )
    if mode == "required" and not names:
        raise ToolError('`tool_choice` is "required", but `tools` is empty', "tools")
    chosen = [listed[name] for name in dict.fromkeys(names)]
    return ChosenTools(
        [_tool(each) if isinstance(each, ToolFunction) else _as_function(each) for each in chosen],
        {
            each.name: each.grammar.model_dump() if each.grammar else None
            for each in chosen
            if isinstance(each, CustomTool)
        },
        must_call=mode in ("required", "named"),
        one_call=mode == "named" or options.parallel_tool_calls is False,
    )


def _by_name(specs: list[ToolSpec]) -> dict[str, ToolFunction | CustomTool]:
    """Clients that gather tools from several sources list some twice."""
    found: dict[str, ToolFunction | CustomTool] = {}
    for number, spec in enumerate(specs):
        if (tool := spec.custom if spec.type == "custom" else spec.function) is None:
            raise InvalidRequest(f"`tools.{number}.{spec.type}` is missing", f"tools.{number}.{spec.type}")
        if (first := found.setdefault(tool.name, tool)) is not tool and _takes(first) != _takes(tool):
            raise ToolError(f"`tools` has two tools named {tool.name!r} that take different input", "tools")
    return found


def _takes(tool: ToolFunction | CustomTool) -> Any:
    return tool.grammar if isinstance(tool, CustomTool) else _tool(tool)["function"]["parameters"]


def _tool(function: ToolFunction) -> Tool:
    parameters = function.parameters or {"type": "object", "properties": {}}
    return _described(function, parameters)


def _as_function(tool: CustomTool) -> Tool:
    about = "Free-form text"
    if (grammar := tool.grammar) and len(grammar.definition) <= _MOST_SHOWN:
        kind = "regex" if grammar.syntax == "regex" else "Lark grammar"
        about = f"Text that matches this {kind}: {grammar.definition}"
    properties = {CUSTOM_INPUT: {"type": "string", "description": about}}
    return _described(tool, {"type": "object", "properties": properties, "required": [CUSTOM_INPUT]})


def _described(tool: ToolFunction | CustomTool, parameters: dict[str, Any]) -> Tool:
    described = {"name": tool.name, "description": tool.description or "", "parameters": parameters}
    return {"type": "function", "function": described}
