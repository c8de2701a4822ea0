"""The body of a request for a message."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, ValidationInfo, field_validator

from text_generation_router.api.openai.past_turns import is_reasoning, reasoning_in, result_content
from text_generation_router.api.translation.fields import (
    ONLY_IN_CHAT,
    ProtocolBody,
    ProtocolTool,
    TypedObject,
)
from text_generation_router.frontend.fields import CheckedModel, Count, CountOrZero, Items
from text_generation_router.frontend.unsupported import Unsupported


class BlockSource(TypedObject):
    needs: ClassVar = {
        "base64": ("media_type", "data"),
        "url": ("url",),
        "text": ("data",),
        "content": ("content",),
    }

    media_type: str | None = None
    data: str | None = None
    url: str | None = None
    content: "str | Items[ContentBlock] | None" = None


class MessagesTool(ProtocolTool):
    type: str | None = Field(
        default=None, description="Anthropic's own tools are refused, but for tool search"
    )
    input_schema: dict[str, Any] | None = None
    input_examples: Items[dict[str, Any]] | None = Field(default=None, description="They end the description")
    defer_loading: bool | None = Field(default=None, description="Hidden until a block refers to it")


class ToolChange(TypedObject):
    needs: ClassVar = {"tool_reference": ("name",), "tool_definition": ("definition",)}

    name: str | None = None
    definition: MessagesTool | None = None


class ContentBlock(TypedObject):
    needs: ClassVar = {
        "text": ("text",),
        "image": ("source",),
        "document": ("source",),
        "search_result": ("source", "content"),
        "thinking": ("thinking",),
        "redacted_thinking": (),
        "tool_use": ("id", "name"),
        "tool_result": ("tool_use_id",),
        "tool_reference": ("tool_name",),
        "tool_addition": ("tool",),
        "tool_removal": ("tool",),
    }

    text: str | None = None
    source: BlockSource | str | None = None
    title: str | None = None
    context: str | None = None
    thinking: str | None = None
    signature: str | None = None
    id: str | None = None
    name: str | None = None
    input: dict[str, Any] | str | None = None
    tool_use_id: str | None = None
    content: "str | Items[ContentBlock]" = ""
    is_error: bool | None = None
    status: str | None = None
    tool_name: str | None = None
    tool: ToolChange | None = None

    @field_validator("content", mode="before")
    @classmethod
    def _any_result(cls, given: Any, info: ValidationInfo) -> Any:
        is_result = info.data.get("type") == "tool_result"
        return result_content(given, _is_block) if is_result and given != [] else given


def _is_block(item: Any) -> bool:
    """One that only this protocol has. A tool's own data may have such a `type` too."""
    match item:
        case {"type": "document" | "search_result", "source": _} | {"type": "tool_reference", "tool_name": _}:
            return True
    return False


class MessagesToolChoice(TypedObject):
    needs: ClassVar = {"auto": (), "any": (), "tool": ("name",), "none": ()}

    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class ThinkingConfig(TypedObject):
    needs: ClassVar = dict.fromkeys(("enabled", "adaptive", "between_tools", "disabled"), ())

    budget_tokens: CountOrZero | None = None
    display: str | None = Field(default=None, description='With "omitted", only the signature holds it')


class TurnConfig(CheckedModel):
    refused: ClassVar = {
        "format": Unsupported("put it into the `output_config` beside `messages`"),
        "task_budget": Unsupported("use `max_tokens`"),
    }

    effort: str | None = None


class OutputConfig(TurnConfig):
    format: dict[str, Any] | None = Field(
        default=None, description='`{"type": "json_schema", "schema": ...}`, or any grammar'
    )


class InputMessage(CheckedModel):
    refused: ClassVar = {"tool_calls": Unsupported("make each a block of the type `tool_use`")}

    role: Literal["user", "assistant", "system"]
    content: str | Items[ContentBlock] | None = Field(default=None, description="Only `system` may lack it")
    clear_at: Literal["next_user_message", "never"] | None = None
    output_config: TurnConfig | None = Field(default=None, description="The last one replaces the body's")

    @field_validator("content", mode="before")
    @classmethod
    def _any_reasoning(cls, given: Any, info: ValidationInfo) -> Any:
        if info.data.get("role") != "assistant" or not isinstance(given, list):
            return given
        return [
            {"type": "thinking", "thinking": reasoning_in(part), "signature": part.get("signature")}
            if is_reasoning(part)
            else part
            for part in given
        ]


class CountTokensBody(ProtocolBody):
    """The chat route's further fields, such as `grammar` and `warpers`, work here too."""

    refused: ClassVar = {
        **ONLY_IN_CHAT,
        **dict.fromkeys(("mcp_servers", "container"), Unsupported("run the tools in your client")),
        **dict.fromkeys(("thread", "compaction", "resumption"), Unsupported("send all of the `messages`")),
        "top_logprobs": ONLY_IN_CHAT["logprobs"],
    }

    messages: Annotated[Items[InputMessage], Field(min_length=1)]
    system: str | Items[ContentBlock] | None = None
    tools: Items[MessagesTool] | None = None
    tool_choice: MessagesToolChoice | None = None
    thinking: ThinkingConfig | None = Field(default=None, description="Off by default")
    output_config: OutputConfig | None = None
    output_format: dict[str, Any] | None = Field(default=None, description="The old `output_config.format`")
    stop_sequences: Items[str] | None = None


class MessagesBody(CountTokensBody):
    """The chat route's further fields, such as `grammar` and `warpers`, work here too."""

    max_tokens: Count | Literal[-1]
