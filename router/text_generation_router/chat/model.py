"""What a model's chat templates say about it, and the prompts that they make."""

import json
import secrets
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from text_generation_proto.formats import (
    GENERIC_FORMAT,
    THINKING_FORMATS,
    TOOL_FORMATS,
    ThinkingFormat,
    ToolFormat,
)
from text_generation_router.chat import content_parts, generic_tools, history
from text_generation_router.chat.hints import Hint
from text_generation_router.chat.history import Message, Tool
from text_generation_router.chat.roles import Roles
from text_generation_router.chat.template import DEFAULT_LIMITS, ChatTemplate, RenderLimits, RenderTimeout
from text_generation_router.errors import TemplateError
from text_generation_router.images.image import Image
from text_generation_router.text.tokenizer import Tokenizer

# A usual conversation takes a tenth of this, which is less than the trip to a thread costs.
_INLINE_SECONDS = 0.003
_INLINE_BYTES = 2**16


@dataclass(frozen=True)
class Conversation:
    """Everything in it is a client's text."""

    messages: list[Message]
    tools: list[Tool] = field(default_factory=list)
    hint: Hint = field(default_factory=Hint)
    variables: Mapping[str, Any] = field(default_factory=dict)


class Prompt(NamedTuple):
    text: str
    begun: str = ""  # the start of the reply, with which the text ends
    images: Sequence[Image] = ()  # whose texts it holds, in this order
    lead_in: str = ""  # a hint's. It is `begun`, unless the model may think first

    def thinking_opened(self, markers: ThinkingFormat | None) -> bool | None:
        """Whether it ends inside a thinking block; None if there can be none, or no longer."""
        if markers is None:
            return None
        before = self.text.removesuffix(self.begun).rstrip()
        if markers.closing in self.begun or before.endswith(markers.closing):
            return None
        if before.endswith(markers.opening) or self.begun.lstrip().startswith(markers.opening):
            return True
        return None if self.begun else False


class ChatModel:
    def __init__(
        self,
        sources: Mapping[str, str],
        tokens: Mapping[str, str],
        tokenizer: Tokenizer,
        image_token: str = "",
        limits: RenderLimits = DEFAULT_LIMITS,
    ) -> None:
        """Raises TemplateError if a template doesn't compile. Each image becomes an `image_token`."""
        self._templates = {
            name: ChatTemplate(sources[name]) for name in ("default", "tool_use") if name in sources
        }
        self._tokens = dict(tokens)
        self._limits = limits
        self._tokenizer = tokenizer
        self._end = secrets.token_hex(12)
        self._image_token = image_token
        self._takes_parts = bool(image_token) and self._writes_images()
        self._roles = Roles(lambda messages: self._render(messages, [], {}, True, limits))
        self.tool_format = self._find_tool_format()
        self.thinking = next(
            (
                each
                for each in THINKING_FORMATS
                if any(each.closing in s or each.opening in s for s in sources.values())
            ),
            None,
        )

    async def prompt(self, conversation: Callable[[], Conversation], size: int) -> Prompt:
        """`size` is about the bytes in the conversation. A large one is built off the event loop."""
        if size <= _INLINE_BYTES:
            with suppress(RenderTimeout):
                return self._prompt(conversation(), self._limits._replace(seconds=_INLINE_SECONDS))
        return await self._tokenizer.in_thread(lambda: self._prompt(conversation(), self._limits))

    def adds_special(self, prompt: Prompt) -> bool:
        """Whether the tokenizer is to add BOS. Only the templates of vision-language models rely on that."""
        bos = self._tokens.get("bos_token")
        return bool(self._image_token) and not (bos and prompt.text.startswith(bos))

    def _prompt(self, conversation: Conversation, limits: RenderLimits) -> Prompt:
        messages = [self._as_text(each, each["role"] == "assistant") for each in conversation.messages]
        tools = self._as_text(conversation.tools)
        if (hint := conversation.hint).before:
            messages = history.with_note(messages, self._as_text(hint.before), last=True)
        if hint.after:
            messages = history.with_reminder(messages, self._as_text(hint.after))
        if self.tool_format is GENERIC_FORMAT:
            messages, tools = generic_tools.calls_as_text(generic_tools.with_tools(messages, tools)), []
        else:
            messages = history.with_short_ids(messages)
            if self.tool_format.between is None:
                messages = history.one_call_a_turn(messages)
        messages = self._roles.kept(messages)

        variables = self._as_text(dict(conversation.variables))
        last, given = messages[-1], conversation.messages[-1]
        if given["role"] == "assistant" and not given.get("tool_calls"):
            messages = messages[:-1]
            if begun := last["content"].rstrip():
                messages.append(last | {"content": begun + self._end})
                text, found, _ = self._render(messages, tools, variables, False, limits).partition(self._end)
                if not found:
                    raise TemplateError("the chat template drops the last message, so it can't be continued")
                return Prompt(text, begun)
        prompt = Prompt(self._render(messages, tools, variables, True, limits))
        if not hint.lead_in or conversation.tools:  # it would keep the model from calling one
            return prompt
        if prompt.thinking_opened(self.thinking) is not None:
            return prompt._replace(lead_in=hint.lead_in)
        space = " " * prompt.text.endswith(":")  # as after "Assistant:"
        return Prompt(prompt.text + space + hint.lead_in, hint.lead_in, lead_in=hint.lead_in)

    def _render(
        self,
        messages: list[Message],
        tools: list[Tool],
        variables: dict[str, Any],
        ask: bool,
        limits: RenderLimits,
    ) -> str:
        uses_tools = tools or any("tool_calls" in message for message in messages)
        template = self._templates.get("tool_use" if uses_tools else "default") or self._templates.get(
            "default"
        )
        if template is None:
            raise TemplateError(
                "this model has no chat template; use /generate or /v1/completions, "
                "or start the server with --tokenizer-config-path"
            )
        if self._takes_parts:
            messages = [content_parts.as_parts(message, self._tokenizer) for message in messages]
        elif self._image_token:
            messages = [content_parts.with_tokens(message, self._image_token) for message in messages]
        ours = {"messages": messages, "tools": tools or None, "documents": None, "add_generation_prompt": ask}
        if template is self._templates.get("tool_use"):  # such templates loop over the tools unasked
            ours["tools"] = tools
        return template.render(variables | self._tokens | ours, limits)

    def _as_text(self, value: Any, keep_markers: bool = False) -> Any:
        """No string in the result can be read as a special token."""
        if isinstance(value, str):
            return self._tokenizer.as_text(value, keep_markers)
        if isinstance(value, dict):
            return {self._as_text(key): self._as_text(item, keep_markers) for key, item in value.items()}
        return [self._as_text(item, keep_markers) for item in value] if isinstance(value, list) else value

    def _writes_images(self) -> bool:
        """Whether the template makes an image token of an image part."""
        message = content_parts.as_parts(
            {"role": "user", "content": f"{content_parts.IMAGE_MARK}Where?"}, self._tokenizer
        )
        with suppress(TemplateError, KeyError):
            text = self._templates["default"].render(self._tokens | {"messages": [message]})
            return self._image_token in text
        return False

    def _find_tool_format(self) -> ToolFormat:
        """The one in which the template writes a past call."""
        name, call_id, arguments = "find_harbour", "a1b2c3d4e", {"city": "Oslo"}
        parameters = {"type": "object", "properties": {"city": {"type": "string", "description": "Where"}}}
        tool = {
            "type": "function",
            "function": {"name": name, "description": "Finds", "parameters": parameters},
        }
        call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
        messages: list[Message] = [
            {"role": "user", "content": "Where can I moor?"},
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "content": "Pier 4", "tool_call_id": call_id, "name": name},
        ]
        with suppress(TemplateError):
            text = self._render(messages, [tool], {}, True, DEFAULT_LIMITS)
            text = text.replace(f"[CALL_ID]{call_id}", "")  # Mistral Small 3.2 has it in past calls
            for each in TOOL_FORMATS:
                written = each.head(name) + json.dumps(arguments)
                if "Finds" in text and any(start + written in text for start in each.starts):
                    return each
        return GENERIC_FORMAT
