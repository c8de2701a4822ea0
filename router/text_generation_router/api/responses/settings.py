"""The settings of a request that its response repeats."""

from typing import Any

from text_generation_proto.dialects import to_json
from text_generation_router.api.responses.body import ResponsesBody, ResponsesTool
from text_generation_router.errors import BodyTooLarge

_MOST_BYTES = 2**23  # a stream writes them four times
_REPEATED = (
    "instructions",
    "previous_response_id",
    "max_output_tokens",
    "temperature",
    "top_p",
    "top_logprobs",
)


def repeated_settings(body: ResponsesBody, tools: list[ResponsesTool]) -> dict[str, Any]:
    """As they are applied, so `tools` lacks those that can't run here."""
    choice = body.tool_choice or "auto"
    settings = {
        **{name: getattr(body, name) for name in _REPEATED},
        "tools": [tool.model_dump(exclude_unset=True) for tool in tools],
        "tool_choice": choice if isinstance(choice, str) else choice.model_dump(exclude_unset=True),
        "parallel_tool_calls": body.parallel_tool_calls is not False,
        "text": {"format": _shown_format(body.text.format if body.text else None), "verbosity": "medium"},
        "reasoning": {"effort": body.reasoning and body.reasoning.effort, "summary": None},
        "truncation": "disabled",
        "background": False,
        "metadata": body.metadata or {},
    }
    sizes = {name: len(to_json(value)) for name, value in settings.items()}
    if (size := sum(sizes.values())) > _MOST_BYTES:
        largest = max(sizes, key=sizes.__getitem__)
        raise BodyTooLarge(
            f"the settings that a response repeats have {size} bytes as JSON, "
            f"and the limit is {_MOST_BYTES}; shorten `{largest}`",
            largest,
        )
    return settings


def _shown_format(given: dict[str, Any] | None) -> dict[str, Any]:
    """OpenAI's types have no place for our other grammars, whose answers are text to a client."""
    if given and given.get("type") == "json_schema" and isinstance(given.get("schema"), dict):
        return {"name": "answer"} | given
    return {"type": "json_object" if given and given.get("type") == "json_object" else "text"}
