"""Splits a model's text, as it grows, into thinking, the answer, and calls of tools.

The guides in the shard have made sure of the text's form, so nothing is checked here. However the text
is cut into pieces, the parts join to the same result, in linear time.
"""

from collections.abc import Callable
from enum import Enum
from typing import NamedTuple

from text_generation_proto.formats import ToolFormat
from text_generation_proto.generate_pb2 import Structure
from text_generation_proto.markers import ObjectScanner, find_marker


class PartKind(Enum):
    THOUGHT = 0
    TEXT = 1
    CALL = 2  # the name of a tool
    ARGUMENTS = 3  # of the last call
    CALLED = 4  # those are complete


class ReplyPart(NamedTuple):
    kind: PartKind
    text: str


class ReplyReader:
    def __init__(self, structure: Structure, tool_format: ToolFormat | None) -> None:
        self._thinking = structure.thinking
        self._openers, self._trigger = tuple(structure.calls.openers), structure.calls.trigger
        self._format = tool_format
        self._parts: list[ReplyPart] = []
        self._unread = ""
        self._held: PartKind | None = PartKind.TEXT  # what `_unread` is if the text ends here
        self._space = ""  # held too: it is dropped if a marker follows
        self._scanner = ObjectScanner()
        # Reads what it can of `_unread`, and says whether another state has taken over.
        self._state: Callable[[], bool] = self._reply
        if structure.HasField("thinking"):
            self._state = self._first_thought if self._thinking.opened else self._opening

    @property
    def thinking(self) -> bool:
        """Whether the text so far ends inside the thinking block."""
        return self._held is PartKind.THOUGHT

    def push(self, text: str) -> list[ReplyPart]:
        self._parts = []
        self._unread += text
        while self._state():
            pass
        return self._parts

    def finish(self) -> list[ReplyPart]:
        rest = self._space + self._unread
        return [ReplyPart(self._held, rest)] if rest and self._held else []

    def _go(self, state: Callable[[], bool], held: PartKind | None, skip: int = 0) -> bool:
        self._state, self._held, self._unread, self._space = state, held, self._unread[skip:], ""
        return True

    def _emit(self, kind: PartKind, end: int) -> None:
        if end:
            self._parts.append(ReplyPart(kind, self._unread[:end]))
            self._unread = self._unread[end:]

    def _emit_until(self, kind: PartKind, marker: str) -> bool:
        """Passes on all that comes before `marker`, except white space just before it. True at the marker."""
        end, found = find_marker(self._unread, marker)
        text, self._unread = self._unread[:end], self._unread[end:]
        if solid := text.rstrip():
            self._parts.append(ReplyPart(kind, self._space + solid))
            self._space = ""
        self._space += text[len(solid) :]
        return found

    def _opening(self) -> bool:
        opening = self._thinking.opening
        if self._unread.startswith(opening):
            return self._go(self._first_thought, PartKind.THOUGHT, len(opening))
        return not opening.startswith(self._unread) and self._go(self._reply, PartKind.TEXT)

    def _first_thought(self) -> bool:
        self._unread = self._unread.lstrip()
        return bool(self._unread) and self._go(self._thought, PartKind.THOUGHT)

    def _thought(self) -> bool:
        closing = self._thinking.closing
        return self._emit_until(PartKind.THOUGHT, closing) and self._go(self._gap, None, len(closing))

    def _gap(self) -> bool:
        gap = self._thinking.gap
        if gap.startswith(self._unread) and gap != self._unread:
            return False
        shared = max(size for size in range(len(gap) + 1) if self._unread.startswith(gap[:size]))
        return self._go(self._reply, PartKind.TEXT, shared)

    def _reply(self) -> bool:
        if self._format is None:
            return self._go(self._text, PartKind.TEXT)
        if not (self._openers or self._trigger) or self._unread.startswith(self._openers):
            return self._go(self._head, None)
        undecided = any(opener.startswith(self._unread) for opener in self._openers)
        return not undecided and self._go(self._preamble if self._trigger else self._text, PartKind.TEXT)

    def _preamble(self) -> bool:
        return self._emit_until(PartKind.TEXT, self._trigger) and self._go(self._head, None)

    def _text(self) -> bool:
        self._emit(PartKind.TEXT, len(self._unread))
        return False

    def _head(self) -> bool:
        assert self._format
        _, _, rest = self._unread.partition(self._format.before)
        name, found, rest = rest.partition(self._format.middle)
        if found:
            self._parts.append(ReplyPart(PartKind.CALL, name))
            self._go(self._arguments, None, len(self._unread) - len(rest))
        return bool(found)

    def _arguments(self) -> bool:
        end = self._scanner.find_end(self._unread)
        self._emit(PartKind.ARGUMENTS, end or len(self._unread))
        if end is None:
            return False
        self._parts.append(ReplyPart(PartKind.CALLED, ""))
        return self._go(self._head, None)
