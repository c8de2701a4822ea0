"""Reads from a template what stands round thinking and round an answer."""

from text_generation_proto.formats.probe import (
    TEXT,
    THOUGHT,
    THOUGHT_KEYS,
    TOOLS,
    Probe,
    markers,
    pieces,
    shared_start,
)
from text_generation_proto.formats.turns import THINKING_FORMATS, AnswerFrame, ThinkingFormat

# What models write as well, although their templates don't.
_OTHER_OPENINGS = {
    "<|channel|>final<|message|>": (
        "<|channel|>final <|constrain|>json<|message|>",
        "<|channel|>commentary<|message|>",
    )
}


def find_thinking(probe: Probe) -> ThinkingFormat | None:
    # Many templates keep a thought only before a call, and some only before an answer.
    answered, called = probe.turn(TEXT, (), THOUGHT_KEYS), probe.turn("", [(TOOLS[0], {})], THOUGHT_KEYS)
    before, found, _ = (answered if THOUGHT in answered else called).partition(THOUGHT)
    to_text = answered.partition(THOUGHT)[2].partition(TEXT)[0]
    to_call = called.partition(THOUGHT)[2].partition(TOOLS[0])[0]
    link = _link(probe, to_text, to_call if TOOLS[0] in called else "")
    if found and (closing := link.strip()) and (opening := _opening(probe, before, closing)):
        ends_header = probe.header.rstrip().endswith(closing) and before.startswith(probe.header)
        return ThinkingFormat(opening, closing, link.partition(closing)[2], ends_header)
    known = next((each for each in THINKING_FORMATS if any(map(probe.mentions, each[:2]))), None)
    if known and known.closing in (plain := probe.answered.partition(TEXT)[0]):
        return known._replace(gap=plain.rpartition(known.closing)[2])
    return known


def find_thought_key(probe: Probe) -> str:
    """Under which a past message has its thinking."""
    for key in THOUGHT_KEYS:
        if THOUGHT in probe.turn(TEXT, (), [key]) + probe.turn("", [(TOOLS[0], {})], [key]):
            return key
    return THOUGHT_KEYS[0]


def find_frame(probe: Probe, thinking: ThinkingFormat | None) -> AnswerFrame:
    if TEXT not in probe.answered:
        return AnswerFrame()
    before_calls = probe.turn(TEXT, [(TOOLS[0], {})]).partition(TOOLS[0])[0]
    turns = [probe.answered, *([before_calls] if TEXT in before_calls else [])]
    found = [probe.reply(turn.partition(TEXT)[0], thinking) for turn in turns]
    found += _OTHER_OPENINGS.get(found[0], ())
    openings = (text for text in found if text.strip() and not (thinking and thinking.opening in text))
    closing = probe.text_tail.partition(probe.end_of_turn)[0] if probe.end_of_turn else ""
    return AnswerFrame(tuple(dict.fromkeys(openings)) if found[0].strip() else (), closing.strip())


def _link(probe: Probe, to_text: str, to_call: str) -> str:
    """The closing with the white space round it, given what follows a thought up to an answer or a name."""
    plain = probe.answered.partition(TEXT)[0]
    frame = plain.removeprefix(probe.header)
    if frame != plain and frame.strip() not in ("", to_text.strip()) and to_text.endswith(frame):
        return to_text.removesuffix(frame)
    if to_text and to_call:
        return shared_start(to_text, to_call)
    return to_text or "".join(markers(to_call)[:1])


def _opening(probe: Probe, before: str, closing: str) -> str:
    """`before` is what follows the question up to a thought."""
    header = probe.header
    if before.startswith(header) and (written := before.removeprefix(header).rstrip()):
        return written
    if header.startswith(before) and closing not in (rest := header.removeprefix(before).strip()) and rest:
        return rest  # only the prompt has it
    if not markers(opening := (parts := pieces(before.rstrip()) or [""]).pop()):
        return ""
    # A prompt that turns thinking off may end in the same marker.
    off = probe.header_without_thinking.rstrip()
    while parts and off != header.rstrip() and off.endswith(opening):
        opening = parts.pop() + opening
    return opening
