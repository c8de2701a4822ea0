"""The bases of a protocol's body, and of the typed objects in it."""

from collections.abc import Mapping
from typing import Any, ClassVar

from pydantic import ConfigDict, Field, field_validator, model_validator

from text_generation_router.api.openai.messages import ChatBody
from text_generation_router.frontend.fields import CheckedModel, Items, ModelName, StrictModel
from text_generation_router.frontend.unsupported import OPTIONS, Unsupported

# The chat route takes these, but a reply here would not show what they ask for.
ONLY_IN_CHAT = {
    **dict.fromkeys(
        ("n", "n_cmpl", "num_return_sequences"), Unsupported("a reply holds one answer; use `best_of`", (1,))
    ),
    **dict.fromkeys(
        ("logprobs", "n_probs", "return_k_alternatives", "top_n_tokens"),
        Unsupported("use `top_logprobs` on /v1/responses"),
    ),
    "options": OPTIONS["options"],  # Ollama's, which may hold any of those
}


class ProtocolBody(CheckedModel):
    """Its extra fields go to the chat route, which acts on them or refuses them."""

    model_config = ConfigDict(extra="allow")
    other_names = (*ChatBody.model_fields, *ChatBody.other_names)

    model: ModelName = None
    stream: bool | None = None
    temperature: float | None = Field(default=None, description="0 is greedy")
    top_p: float | None = None


class ProtocolTool(StrictModel):
    """The chat route checks its extra fields."""

    model_config = ConfigDict(extra="allow")

    name: str | None = None
    description: str | None = None
    allowed_callers: Items[str] | None = None

    @field_validator("allowed_callers")
    @classmethod
    def _check_callers(cls, given: list[str] | None) -> list[str] | None:
        if given and "direct" not in given:
            raise ValueError('no code runs here that could call it; add "direct", or leave the tool out')
        return given


class TypedObject(StrictModel):
    """An object whose `type` decides which of its fields it needs."""

    needs: ClassVar[Mapping[str, tuple[str, ...]]]

    type: str

    @classmethod
    def type_of(cls, given: dict[str, Any]) -> Any:
        return given.get("type")

    @model_validator(mode="before")
    @classmethod
    def _check_type(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        if not isinstance(kind := cls.type_of(given), str) or kind not in cls.needs:
            fault = (
                "`type` is missing" if kind is None else f"the type {str(kind)[:50]!r} is not supported here"
            )
            raise ValueError(f"{fault}; use one of {', '.join(cls.needs)}")
        if missing := [name for name in cls.needs[kind] if given.get(name) is None]:
            raise ValueError(f"the type {kind!r} needs `{missing[0]}`")
        return given | {"type": kind}
