"""All that is read from a model's chat templates. The router and rank 0 each work it out."""

from collections.abc import Collection
from typing import NamedTuple

from text_generation_proto.formats.find_tools import taught_format, written_format
from text_generation_proto.formats.find_turns import find_frame, find_thinking, find_thought_key
from text_generation_proto.formats.probe import PURPOSE, RESULT, THOUGHT_KEYS, TOOLS, PastCalls, Probe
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
    )
    written = written_format(probe, thinking)
    if (form := written or taught_format(probe)) is None:
        return plain
    return plain._replace(
        tools=form,
        shows_tools=PURPOSE in probe.whole_prompt,
        past_calls=probe.past_calls if written else None,
        shows_results=RESULT in probe.turn(calls=[(TOOLS[0], {})], result=True),
    )
