"""Builds a chat's messages from a protocol's items or blocks."""

import base64
from collections.abc import Sequence
from operator import itemgetter
from typing import Any, NamedTuple

_PACKED = "text:"
_LONGEST_NAME = 1024  # that a result repeats, so that many results can't multiply a long one


class ImagePart(NamedTuple):
    url: str
    path: str
    detail: str | None = None


Part = str | ImagePart


def pack_thought(text: str) -> str:
    """For the opaque field in which some clients bring thinking back. Nothing is secret about it."""
    return _PACKED + base64.b64encode(text.encode()).decode()


def unpack_thought(packed: str | None) -> str:
    """Another server's, or a damaged one, holds nothing that we can read."""
    if not (packed and packed.startswith(_PACKED)):
        return ""
    try:
        return base64.b64decode(packed.removeprefix(_PACKED)).decode()
    except ValueError:
        return ""


class History:
    """Writes the one order that every template takes: a system message, and then turns that alternate.

    Each `path` is a place in the caller's body.
    """

    def __init__(self) -> None:
        self.paths: dict[str, str] = {}  # for a place in the messages, where it came from
        self._messages: list[dict[str, Any]] = []
        self._called: dict[str, tuple[int, str]] = {}  # by a call's id: its place in its turn, and its tool
        self._result_images: list[tuple[int, ImagePart]] = []  # each with that place

    def add(self, role: str, parts: Sequence[Part], path: str, continues: bool = False) -> None:
        """A message that `continues` the one before it gets no blank line between them."""
        if role == "system" and not any(parts):
            return
        if role == "system" and self._messages and self._messages[-1]["role"] != "system":
            role = "user"
        content = self._turn(role, path)["content"]
        if content and parts and not continues:
            content.append(_text("\n\n"))
        self._write(parts, "" if role == "assistant" else "\n")

    def add_thought(self, text: str, path: str) -> None:
        if text:
            self._turn("assistant", path).setdefault("reasoning_content", []).append(text)

    def add_call(self, call_id: str, name: str, given: Any, path: str, custom: bool = False) -> None:
        kind, key = ("custom", "input") if custom else ("function", "arguments")
        calls = self._turn("assistant", path).setdefault("tool_calls", [])
        calls.append({"id": call_id, "type": kind, kind: {"name": name, key: given}})
        self._called[call_id] = len(calls), name[:_LONGEST_NAME]

    def add_result(self, call_id: str, parts: Sequence[Part], path: str) -> None:
        """Few templates write an image in a result, so those follow the results, as the user's."""
        place, name = self._called.get(call_id, (0, None))
        self._open("tool", path).update(tool_call_id=call_id, name=name)
        self._write([part for part in parts if isinstance(part, str)], "\n")
        self._result_images += [(place, part) for part in parts if isinstance(part, ImagePart)]

    def end_turn(self, path: str) -> None:
        """Has a last message of the assistant answered, where the chat route would continue it."""
        self._open("assistant", path)

    def finish(self) -> list[dict[str, Any]]:
        self._show_result_images()
        for message in self._messages:
            message["content"] = message["content"] or ""
            if thoughts := message.get("reasoning_content"):
                message["reasoning_content"] = "\n\n".join(thoughts)
        return self._messages

    def _turn(self, role: str, path: str) -> dict[str, Any]:
        self._show_result_images()
        is_open = self._messages and self._messages[-1]["role"] == role
        return self._messages[-1] if is_open else self._open(role, path)

    def _open(self, role: str, path: str) -> dict[str, Any]:
        self.paths[f"messages.{len(self._messages)}"] = path
        self._messages.append({"role": role, "content": []})
        return self._messages[-1]

    def _show_result_images(self) -> None:
        if images := [image for _, image in sorted(self._result_images, key=itemgetter(0))]:
            self._result_images = []
            self.add("user", images, images[0].path)

    def _write(self, parts: Sequence[Part], between_texts: str) -> None:
        content, place = self._messages[-1]["content"], f"messages.{len(self._messages) - 1}.content"
        for number, part in enumerate(parts):
            if isinstance(part, str):
                after_text = number and isinstance(parts[number - 1], str)
                content.append(_text(between_texts + part if after_text else part))
            else:
                self.paths[f"{place}.{len(content)}"] = part.path
                self.paths.setdefault(place, part.path.rpartition(".")[0])
                content.append({"type": "image_url", "image_url": {"url": part.url, "detail": part.detail}})


def _text(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}
