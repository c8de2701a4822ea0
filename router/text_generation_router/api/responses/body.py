"""The body of a request for a response."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import ConfigDict, Field, field_validator, model_validator

from text_generation_router.api.openai.past_turns import respell_message, result_content
from text_generation_router.api.translation.fields import (
    ONLY_IN_CHAT,
    ProtocolBody,
    ProtocolTool,
    TypedObject,
)
from text_generation_router.frontend.fields import CheckedModel, Items, StrictModel
from text_generation_router.frontend.unsupported import Unsupported


class ItemPart(TypedObject):
    needs: ClassVar = {
        **dict.fromkeys(("input_text", "output_text", "text", "reasoning_text", "summary_text"), ("text",)),
        "refusal": ("refusal",),
        "input_image": ("image_url",),
    }

    text: str | None = None
    refusal: str | None = None
    image_url: str | None = Field(default=None, description="A data URI, or a URL on one of --image-hosts")
    detail: Literal["auto", "low", "high", "original"] | None = None


class ResponsesTool(ProtocolTool):
    type: str = Field(description="function, custom or namespace. OpenAI's built-in tools are left out")
    parameters: dict[str, Any] | None = Field(default=None, description="A function's JSON Schema")
    format: dict[str, Any] | None = Field(default=None, description="A custom tool's grammar")
    tools: "Items[ResponsesTool] | None" = Field(default=None, description="Those of a namespace")


class InputItem(TypedObject):
    needs: ClassVar = {
        "message": ("role",),
        "reasoning": (),
        "function_call": ("call_id", "name"),
        "function_call_output": ("call_id",),
        "custom_tool_call": ("call_id", "name", "input"),
        "custom_tool_call_output": ("call_id",),
        "additional_tools": ("tools",),
        "item_reference": ("id",),
    }

    type: str = "message"
    id: str | None = None
    status: str | None = None
    role: Literal["user", "assistant", "system", "developer"] | None = None
    content: str | Items[ItemPart] | None = None
    reasoning_content: str | None = None
    summary: Items[ItemPart] | None = None
    encrypted_content: str | None = None
    call_id: str | None = None
    namespace: str | None = None
    name: str | None = None
    arguments: str | dict[str, Any] | None = None
    input: str | None = None
    output: str | Items[ItemPart] | None = None
    tools: Items[ResponsesTool] | None = None

    @classmethod
    def type_of(cls, given: dict[str, Any]) -> Any:
        return given.get("type") or ("item_reference" if "id" in given and "role" not in given else "message")

    @model_validator(mode="before")
    @classmethod
    def _as_replayed(cls, given: Any) -> Any:
        if not (isinstance(given, dict) and "role" in given):
            return given
        if given.get("tool_calls"):
            raise ValueError(
                "`tool_calls` is not supported here; make each an item of the type `function_call`"
            )
        return respell_message(given)

    @field_validator("output", mode="before")
    @classmethod
    def _any_result(cls, given: Any) -> Any:
        return result_content(given)


class ChosenTool(StrictModel):
    model_config = ConfigDict(extra="allow")

    type: str
    name: str | None = None
    namespace: str | None = None


class ResponsesToolChoice(ChosenTool):
    type: str = Field(description="function, custom or allowed_tools")
    mode: Literal["auto", "required"] | None = None
    tools: Items[ChosenTool] | None = None


class TextConfig(CheckedModel):
    format: dict[str, Any] | None = Field(
        default=None, description='`{"type": "json_schema", "schema": ...}`, json_object, text or any grammar'
    )
    verbosity: Literal["low", "medium", "high"] | None = Field(default=None, description="Has no effect")


class ReasoningConfig(CheckedModel):
    refused: ClassVar = {
        **dict.fromkeys(("max_tokens", "enabled"), Unsupported("use `thinking_budget`", ())),
        "exclude": Unsupported("skip the items of the type `reasoning`"),
    }

    effort: str | None = None


class CacheOptions(CheckedModel):
    refused: ClassVar = {"prewarm": Unsupported("set `max_output_tokens` to 1")}


class ResponsesBody(ProtocolBody):
    """The chat route's further fields, such as `grammar` and `warpers`, work here too."""

    refused: ClassVar = {
        **ONLY_IN_CHAT,
        "background": Unsupported("use `stream`"),
        "conversation": Unsupported("use `previous_response_id`"),
        **dict.fromkeys(("prompt", "messages"), Unsupported("use `instructions` and `input`")),
        **dict.fromkeys(("image", "moderation"), Unsupported("leave it out")),
        "logprobs": Unsupported('put "message.output_text.logprobs" into `include`'),
    }

    input: str | Items[InputItem] | None = None
    instructions: str | None = None
    previous_response_id: Annotated[str, Field(max_length=256)] | None = None
    store: bool | None = Field(default=None, description="True by default")
    max_output_tokens: int | None = Field(default=None, description="By default, the rest of the context")
    text: TextConfig | None = None
    tools: Items[ResponsesTool] | None = None
    tool_choice: Literal["auto", "required", "none"] | ResponsesToolChoice | None = None
    parallel_tool_calls: bool | None = None
    reasoning: ReasoningConfig | None = None
    prompt_cache_options: CacheOptions | None = Field(default=None, description="Has no effect")
    include: Items[str] | None = None
    top_logprobs: int | None = None
    metadata: Annotated[dict[str, str], Field(fail_fast=True)] | None = None

    @property
    def wants_logprobs(self) -> bool:
        return bool(self.top_logprobs) or "message.output_text.logprobs" in (self.include or ())
