"""Made-up conversations, whose rendering shows how a template writes each part of a model's turn."""

import json
import re
from collections.abc import Collection, Iterable
from contextlib import suppress
from functools import cached_property
from itertools import product, takewhile
from typing import Any, NamedTuple

from text_generation_proto.errors import TemplateError
from text_generation_proto.formats.template import TemplateSet
from text_generation_proto.formats.turns import ThinkingFormat

# No template has these words itself. The keys are in alphabetical order.
QUESTION, TEXT, THOUGHT, RESULT, PURPOSE = "zqQuestion", "zqText", "zqThought", "zqResult", "zqPurpose"
TOOLS, KEYS, CALL_IDS = ("zqFirst", "zqSecond"), ("zqa", "zqb"), ("zqid0000a", "zqid0000b")
SYSTEM = "zqSystem"
THOUGHT_KEYS = ("reasoning_content", "thinking", "reasoning")

_QUESTION = {"role": "user", "content": QUESTION}
_RESULT = {"role": "tool", "content": RESULT, "tool_call_id": CALL_IDS[0]}

_MARKER = re.compile(r"<[^<>\s]+(?: \w+)?>|\[/?[A-Z][A-Z_ ]*\]")
_PIECE = re.compile(rf"{_MARKER.pattern}|\w+|.", re.DOTALL)
_MOST_ENDING_MARKERS = 3  # of one turn

Call = tuple[str, dict[str, Any]]


class PastCalls(NamedTuple):
    """What a template needs in order to write a past call."""

    no_content: str | None = ""
    arguments_as_text: bool = False
    hidden_by_content: bool = False  # whether it drops the calls of a message that has any


class Probe:
    def __init__(self, templates: TemplateSet, eos: Collection[str]) -> None:
        """`eos` has the texts of the tokens that end the served model's turn."""
        self._templates = templates
        self.eos = [text for text in eos if text]
        self.past_calls = PastCalls()
        self._as_parts = False
        self._as_parts = QUESTION not in self._render([_QUESTION], True)  # as with vision-language models
        self._boilerplate = ""
        # Some templates end every conversation with the next header, or with instructions.
        unasked = self._render([_QUESTION], False).rpartition(QUESTION)[2]
        if len(found := markers(unasked)) > _MOST_ENDING_MARKERS or (found and unasked == self.header):
            self._boilerplate = unasked.partition(found[0])[2]
        self.needs_thought = False
        self.needs_thought = TEXT not in self.turn(TEXT)
        # Where "" is written as an answer of its own, None gives the shorter text.
        lengths = {}
        for self.past_calls in (PastCalls(*each) for each in product(("", None), (False, True))):
            if TOOLS[0] in (turn := self.turn(calls=[(TOOLS[0], {})])):
                lengths[self.past_calls] = self.past_calls.arguments_as_text, len(turn)
        self.past_calls = min(lengths, key=lengths.__getitem__, default=PastCalls())
        if lengths and TOOLS[0] not in self.turn(TEXT, [(TOOLS[0], {})]):
            self.past_calls = self.past_calls._replace(hidden_by_content=True)

    @cached_property
    def whole_prompt(self) -> str:
        return self._render([_QUESTION], True)

    @cached_property
    def header(self) -> str:
        """What follows the question in a prompt."""
        return self.whole_prompt.rpartition(QUESTION)[2]

    @cached_property
    def header_without_thinking(self) -> str:
        return self._render([_QUESTION], True, thinking=False).rpartition(QUESTION)[2]

    @cached_property
    def answered(self) -> str:
        return self.turn(TEXT)

    @cached_property
    def text_tail(self) -> str:
        return self.answered.partition(TEXT)[2]

    @cached_property
    def end_of_turn(self) -> str:
        """The marker that ends an answer; empty where the next turn's header does that."""
        tail = self.text_tail
        named = min((text for text in self.eos if text in tail), key=tail.index, default=None)
        return named or (markers(tail) or [tail.strip()])[-1]

    def mentions(self, text: str) -> bool:
        return any(text in source for source in self._templates.sources)

    def turn(
        self,
        text: str = "",
        calls: Iterable[Call] = (),
        thought_keys: Iterable[str] = (),
        result: bool = False,
    ) -> str:
        """What follows the question where the model has replied. Empty if the template refuses that."""
        messages = [_QUESTION, self._message(text, calls) | dict.fromkeys(thought_keys, THOUGHT), _RESULT]
        whole = self._render(messages[: 2 + result], result)
        return whole.rpartition(QUESTION)[2].removesuffix(self._boilerplate)

    def in_a_loop(self, system: bool = False, user: bool = False) -> str:
        """The prompt after a result, with a system message first or a user's last. Empty if it is refused."""
        loop = [_QUESTION, self._message("", [(TOOLS[0], {})]), _RESULT]
        return self._render(
            [{"role": "system", "content": SYSTEM}] * system + loop + [_QUESTION] * user, True
        )

    def takes_calls_as_text(self) -> bool:
        """Some count each turn without `tool_calls` as an answer, after which the user must speak."""
        return bool(self._render([_QUESTION, *[self._message(TEXT, ()), _RESULT] * 2], True))

    def _message(self, text: str, calls: Iterable[Call]) -> dict[str, Any]:
        message: dict[str, Any] = {"role": "assistant", "content": text or self.past_calls.no_content}
        write = json.dumps if self.past_calls.arguments_as_text else dict
        made = [
            {"id": call_id, "type": "function", "function": {"name": name, "arguments": write(arguments)}}
            for call_id, (name, arguments) in zip(CALL_IDS, calls, strict=False)
        ]
        if self.needs_thought:
            message[THOUGHT_KEYS[0]] = ""
        return message | ({"tool_calls": made} if made else {})

    def reply(self, turn: str, thinking: ThinkingFormat | None) -> str:
        """The start of a turn without its header, and without a block of thinking that is empty."""
        headers = (self.header, self.header_without_thinking)
        if found := [rest for header in headers if (rest := _after(header, turn)) is not None]:
            rest = min(found, key=len)
        else:  # the prompt has more before its last marker
            rest = turn.removeprefix(shared_start(turn, self.header))
            rest = rest.removeprefix("".join(markers(self.header)[-1:]))
        if thinking:
            block, closed, after = rest.partition(thinking.closing)
            if closed and block.strip() in ("", thinking.opening.strip()):
                return after.removeprefix(shared_start(after, thinking.gap))
        return rest

    def _render(self, messages: list[dict[str, Any]], ask: bool, thinking: bool = True) -> str:
        messages = list(map(dict, messages))  # a template may change them
        if self._as_parts:
            messages = [each | {"content": [{"type": "text", "text": each["content"]}]} for each in messages]
        properties = {key: {"type": "string", "description": "Anything"} for key in KEYS}
        described = {"description": PURPOSE, "parameters": {"type": "object", "properties": properties}}
        tools = [{"type": "function", "function": {"name": name} | described} for name in TOOLS]
        with suppress(TemplateError):
            variables = {"enable_thinking": thinking, "thinking": thinking}
            return self._templates.render(messages, tools, variables, ask)
        return ""


def _after(header: str, turn: str) -> str | None:
    """Templates that were written by hand often space the header of a past turn otherwise than a prompt's."""
    if turn.startswith(header):
        return turn.removeprefix(header)
    found = re.match(r"\s*".join(["", *map(re.escape, "".join(header.split())), ""]), turn)
    return turn[found.end() :] if found else None


def markers(text: str) -> list[str]:
    return _MARKER.findall(text)


def pieces(text: str) -> list[str]:
    """Markers, words and single characters. Texts are only ever cut between these."""
    return _PIECE.findall(text)


def shared_start(a: str, b: str) -> str:
    return "".join(_shared(pieces(a), pieces(b)))


def shared_end(a: str, b: str) -> str:
    return "".join(_shared(pieces(a)[::-1], pieces(b)[::-1])[::-1])


def _shared(a: list[str], b: list[str]) -> list[str]:
    return [piece for piece, _ in takewhile(lambda pair: pair[0] == pair[1], zip(a, b, strict=False))]
