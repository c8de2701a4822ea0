"""From a request's structure to the guide for its first token."""

import json
from collections.abc import Callable

from text_generation_proto.generate_pb2 import Structure
from text_generation_server.grammar import Grammar, Vocabulary
from text_generation_server.grammar.internal import CALLS, token_index
from text_generation_server.sampling.guides.calls import CallsGuide
from text_generation_server.sampling.guides.fork import Fork
from text_generation_server.sampling.guides.free_text import FixedText, TextUntilTrigger, ThinkingGuide
from text_generation_server.sampling.guides.guide import GrammarGuide, Guide, GuideFactory


def build_guide(
    structure: Structure, max_new_tokens: int, vocabulary: Vocabulary, compile: Callable[[str], Grammar]
) -> Guide:
    reply: GuideFactory = _free
    if structure.grammar:
        reply = _constrained(compile(structure.grammar), structure.close, structure.quoted)
    if structure.HasField("calls"):
        reply = _with_calls(reply, structure.calls, compile(CALLS + structure.calls.grammar), vocabulary)
    if structure.HasField("thinking"):
        return _after_thinking(reply, structure.thinking, vocabulary, max_new_tokens)
    return reply(max_new_tokens)


def _free(left: int) -> Guide:
    return Guide()


def _constrained(grammar: Grammar, close: bool, quoted: bool = False) -> GuideFactory:
    return lambda left: GrammarGuide(grammar.matcher(), left if close else None, quoted)


def _calls(grammar: Grammar, asked: Structure.Calls) -> GuideFactory:
    form = json.loads(asked.grammar)
    if form["between"] is None:
        return _constrained(grammar, asked.close)
    texts = [form[name] for name in ("before", "middle", "after", "between")]
    return lambda left: CallsGuide(grammar.matcher(), left, asked.close, *texts)


def _with_calls(
    answer: GuideFactory, asked: Structure.Calls, grammar: Grammar, vocabulary: Vocabulary
) -> GuideFactory:
    calls = _calls(grammar, asked)
    openers = [opener.encode() for opener in asked.openers]

    def preamble(left: int) -> Guide:
        return TextUntilTrigger(vocabulary, asked.trigger.encode(), grammar, calls, left)

    if not openers:
        return preamble if asked.trigger else calls
    plain = preamble if asked.trigger else answer
    return lambda left: Fork(vocabulary, openers, calls, plain(left), left)


def _after_thinking(
    reply: GuideFactory, asked: Structure.Thinking, vocabulary: Vocabulary, left: int
) -> Guide:
    tokens = token_index(vocabulary)
    opening, closing, gap = asked.opening.encode(), asked.closing.encode(), asked.gap.encode()
    budget = asked.budget if asked.HasField("budget") else None
    at_once = reply(left)
    reserve = at_once.reserve()

    def think(left: int) -> Guide:
        return ThinkingGuide(vocabulary, closing, gap, reply, left, budget, reserve).unless_over()

    def open_block(left: int) -> Guide:
        return FixedText(tokens, opening, think, left, canonical=False)

    if asked.opened:
        return think(left)
    # The opening may come a byte at a time. With no room for that and an answer, the model can't think.
    if reserve is not None and left < reserve + len(opening) + len(tokens.spell(closing) + tokens.spell(gap)):
        return at_once
    return Fork(vocabulary, [opening], open_block, at_once, left)
