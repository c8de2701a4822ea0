"""Many templates skip a role that they don't know, or a system message that is not the first."""

from collections.abc import Callable
from functools import lru_cache

from text_generation_router.chat.history import Message
from text_generation_router.errors import TemplateError

_MARK = "The harbour is closed."
_USER, _ASSISTANT = ({"role": role, "content": "Hello"} for role in ("user", "assistant"))
_WRITTEN = ("user", "assistant", "tool")  # finding the tool format has tried results
_MOST_ROLES = 64  # in one conversation, since each may cost a rendering


class Roles:
    def __init__(self, render: Callable[[list[Message]], str]) -> None:
        self._render = render
        self._drops = lru_cache(4 * _MOST_ROLES)(self._probe)

    def kept(self, messages: list[Message]) -> list[Message]:
        """Instructions that the template would drop become the user's. Other such messages are refused."""
        if len({message["role"] for message in messages}) > _MOST_ROLES:
            raise TemplateError(f"the messages have more than {_MOST_ROLES} different roles; use `name`")
        return [self._kept(message, index == 0) for index, message in enumerate(messages)]

    def _kept(self, message: Message, is_first: bool) -> Message:
        role = message["role"]
        if role in _WRITTEN or not self._drops(role, is_first):
            return message
        if role != "system":
            raise TemplateError(
                f"the chat template would drop a message with the role {role!r}; "
                "use system, user, assistant or tool"
            )
        return message | {"role": "user"}

    def _probe(self, role: str, is_first: bool) -> bool:
        before = [] if is_first else [_USER, _ASSISTANT]
        try:
            return _MARK not in self._render([*before, {"role": role, "content": _MARK}, _USER])
        except TemplateError:  # it will give its reason for the real messages, if it has one
            return False
