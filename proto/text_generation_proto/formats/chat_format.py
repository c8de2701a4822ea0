"""All that is read from a model's chat templates. The router and rank 0 each work it out."""

from collections.abc import Collection
from typing import NamedTuple

from text_generation_proto.formats.find_tools import taught_format, written_format
from text_generation_proto.formats.find_turns import find_frame, find_thinking, find_thought_key
from text_generation_proto.formats.probe import (
    PURPOSE,
    RESULT,
    SYSTEM,
    THOUGHT_KEYS,
    TOOLS,
    PastCalls,
    Probe,
    markers,
)
from text_generation_proto.formats.template import TemplateSet
from text_generation_proto.formats.tools import GENERIC_FORMAT, ToolFormat
from text_generation_proto.formats.turns import AnswerFrame, ThinkingFormat


class ChatFormat(NamedTuple):
    tools: ToolFormat = GENERIC_FORMAT
    thinking: ThinkingFormat | None = None
    frame: AnswerFrame = AnswerFrame()
    # What the template writes of a conversation. The server puts the rest into the messages' text.
    shows_tools: bool = False
    past_calls: PastCalls | None = None
    shows_results: bool = False
    shows_system_after_result: bool = True
    takes_user_after_result: bool = True
    role_markers: tuple[str, ...] = ()  # those that stand between two turns
    thought_key: str = THOUGHT_KEYS[0]
    needs_thought: bool = False  # whether it refuses a past turn without one, however empty

    def texts(self) -> list[str]:
        """All that a reply's parts are marked with."""
        thinking = self.thinking[:2] if self.thinking else ()
        return [*self.tools.texts(), *thinking, *self.frame.openings, self.frame.closing]


def read_chat_format(templates: TemplateSet, eos: Collection[str]) -> ChatFormat:
    """`eos` has the texts of the tokens that end the served model's turn."""
    probe = Probe(templates, eos)
    thinking = find_thinking(probe)
    plain = ChatFormat(
        thinking=thinking,
        frame=find_frame(probe, thinking),
        thought_key=find_thought_key(probe),
        needs_thought=probe.needs_thought,
        role_markers=tuple(each for each in markers(probe.header) if each not in (thinking or ())),
    )
    written, taught = written_format(probe, thinking), taught_format(probe)
    if taught and not (written and written.triggers):  # without a marker, a past call says less than a lesson
        written = None
    if (form := written or taught) is None:
        return plain
    as_text = not written and (
        TOOLS[0] not in probe.turn(calls=[(TOOLS[0], {})]) or probe.takes_calls_as_text()
    )
    after_result = probe.in_a_loop(system=True)
    return plain._replace(
        tools=form,
        shows_tools=PURPOSE in probe.whole_prompt,
        past_calls=None if as_text else probe.past_calls,
        shows_results=RESULT in probe.turn(calls=[(TOOLS[0], {})], result=True),
        shows_system_after_result=SYSTEM in after_result or not after_result,
        takes_user_after_result=bool(probe.in_a_loop(user=True)) or not probe.in_a_loop(),
    )
