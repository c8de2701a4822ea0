"""The fields that every generating route takes. Null means the default, and unknown fields are ignored."""

import json
from typing import Annotated, Any, Literal, TypeVar

from pydantic import AfterValidator, AliasChoices, BaseModel, ConfigDict, Field, model_validator

from text_generation_proto.formats import TOOL_NAME
from text_generation_router.errors import InvalidRequest

_T = TypeVar("_T")

# To list the faults of millions of wrong items would take gigabytes and minutes.
Items = Annotated[list[_T], Field(fail_fast=True)]
Count = Annotated[int, Field(ge=1, lt=2**32)]
CountOrZero = Annotated[int, Field(ge=0, lt=2**32)]
StopString = Annotated[str, Field(min_length=1)]
_TokenKey = Annotated[str, Field(pattern="^[0-9]{1,9}$")]
Biases = Annotated[dict[_TokenKey, Annotated[float, Field(ge=-100, le=100)]], Field(fail_fast=True)]
_Factor = Annotated[float, Field(ge=1e-30, le=1e30)]  # well inside float32, in which it is applied
_Probability = Annotated[float, Field(gt=0, le=1)]
_Penalty = Annotated[float, Field(ge=-2, le=2)]

# What other servers take and this one doesn't. Ignoring one would give an answer that was not asked for.
_INSTEAD = {
    **dict.fromkeys(("adapter_id", "merged_adapters"), "merge the adapter into the model"),
    **dict.fromkeys(("guided_json", "guided_regex", "guided_choice", "guided_grammar"), "use `grammar`"),
    **dict.fromkeys(("structured_outputs", "json_schema"), "use `grammar` or `response_format`"),
    **dict.fromkeys(("functions", "function_call"), "use `tools` and `tool_choice`"),
    **dict.fromkeys(("suffix", "audio", "web_search_options"), "leave it out"),
    **dict.fromkeys(("apply_chat_template", "chat_template"), "chat routes use the model's own template"),
    "ignore_eos_token": "use `ignore_eos`",
    "return_k_alternatives": "use `top_n_tokens`",
}


def check_limit(name: str, what: str, value: int | None, limit: int, source: str) -> None:
    """`what` is the measure of the field `name` that `value` is, and `source` is usually a flag."""
    if value and value > limit:
        raise InvalidRequest(f"{what}`{name}` is {value}, and the limit is {limit} ({source})", name)


def _finite(value: dict[str, Any]) -> dict[str, Any]:
    try:
        json.dumps(value, allow_nan=False)
    except ValueError:
        raise ValueError("JSON has no NaN or Infinity") from None
    return value


_JsonObject = Annotated[dict[str, Any], AfterValidator(_finite)]


class StrictModel(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False)


class WarperSpec(StrictModel):
    model_config = ConfigDict(extra="forbid")

    name: Annotated[str, Field(max_length=256)]
    params: dict[str, Any] | None = None

    @model_validator(mode="before")
    @classmethod
    def _fail_fast(cls, given: Any) -> Any:
        if isinstance(given, dict) and len(given) > 100:
            raise ValueError("a warper has only `name` and `params`")
        return given


class ToolFunction(StrictModel):
    name: Annotated[str, Field(pattern=TOOL_NAME)]
    description: str | None = None
    parameters: _JsonObject | None = Field(
        default=None, validation_alias=AliasChoices("parameters", "arguments"), description="A JSON Schema"
    )


class ToolSpec(StrictModel):
    type: Literal["function"] = "function"
    function: ToolFunction


class ToolName(StrictModel):
    name: str


class NamedChoice(StrictModel):
    type: Literal["function"] = "function"
    function: ToolName


class CommonOptions(StrictModel):
    model_config = ConfigDict(extra="allow")

    best_of: Count | None = Field(default=None, description="Sample this many, and keep the likeliest")
    do_sample: bool | None = None
    frequency_penalty: _Penalty | None = None
    grammar: _JsonObject | None = Field(
        default=None, description='`{"type": "json" | "regex" | "choice" | "ebnf", "value": ...}`'
    )
    ignore_eos: bool | None = None
    max_new_tokens: Count | None = Field(default=None, description="By default, the rest of the context")
    min_new_tokens: CountOrZero | None = None
    min_p: Annotated[float, Field(ge=0, le=1)] | None = None
    on_length: Literal["close", "cut"] | None = Field(
        default=None,
        description="Whether to steer to a valid end. By default answers close, and calls are cut",
    )
    presence_penalty: _Penalty | None = None
    repetition_penalty: _Factor | None = None
    response_format: _JsonObject | None = Field(
        default=None, description="In OpenAI's, TGI's or LoRAX's spelling"
    )
    stop_token_ids: Items[CountOrZero] | None = Field(default=None, description="Each ends the output")
    temperature: Annotated[float, Field(ge=0)] | None = Field(default=None, description="0 is greedy")
    thinking_budget: CountOrZero | None = Field(default=None, description="Tokens that a model may think for")
    top_k: Count | None = None
    top_p: _Probability | None = None
    truncate: Count | None = Field(
        default=None, description="Keep this many tokens from the end of the prompt"
    )
    typical_p: _Probability | None = None
    warpers: Items[WarperSpec] | None = None
    watermark: bool | None = None

    @model_validator(mode="after")
    def _refuse_unsupported(self) -> "CommonOptions":
        for name, value in (self.model_extra or {}).items():
            if value and (instead := _INSTEAD.get(name)):
                raise InvalidRequest(f"`{name}` is not supported by this server; {instead}", name)
            if value and name == "tools":
                raise InvalidRequest("this route takes no `tools`; use /v1/chat/completions", name)
        return self


class ToolOptions(CommonOptions):
    tools: Items[ToolSpec] | None = None
    tool_choice: str | NamedChoice | None = Field(
        default=None, description="auto, none, required, or one tool"
    )
    parallel_tool_calls: bool | None = None
