"""Reads from a template the format of its calls of tools."""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import accumulate
from typing import Any

from text_generation_proto.formats.calls_reader import CallsReader
from text_generation_proto.formats.find_tags import NUMBER, WORD, find_tags
from text_generation_proto.formats.probe import (
    CALL_IDS,
    KEYS,
    TEXT,
    TOOLS,
    Call,
    Probe,
    markers,
    pieces,
    shared_end,
    shared_start,
)
from text_generation_proto.formats.tools import (
    CALL_ID,
    HERMES,
    HOLE,
    INDEX,
    LLAMA3,
    MISTRAL,
    NAME,
    SPACE,
    TOOL_FORMATS,
    Quote,
    Tags,
    ToolFormat,
)
from text_generation_proto.formats.toolset import CallSyntax
from text_generation_proto.formats.turns import ThinkingFormat

_ARGUMENTS = {KEYS[0]: WORD}
_AS_JSON = re.compile(rf'\{{(\s*)"{KEYS[0]}":( ?)"{WORD}"\s*\}}')
_COUNTER = re.compile(r'(?<=[":])\d(?=["<])')
_ID_MEMBER = f', "id": "{CALL_ID}"'

_PYTHON_TAGS = Tags("()", "(", ", ", ")", "=", (Quote('"', '"', True), Quote("'", "'", True)))
_PYTHON = ToolFormat("python", (NAME,), ("",), (", ",), ("[",), ("]",), tags=_PYTHON_TAGS, notation="python")
# For templates that write past calls carelessly or not at all: what the prompt says, and the syntax it means.
_TAUGHT = {
    '<tool_call>\n{"name": ': HERMES,
    "<|tool_call|> followed by a JSON list": MISTRAL._replace(
        name="json", starts=("<|tool_call|>[",), triggers=("<|tool_call|>",)
    ),
    'functools[{"name": ': MISTRAL._replace(name="json", starts=("functools[",), triggers=("functools[{",)),
    "List of tools: ": _PYTHON._replace(
        starts=("<|tool_call_start|>[",), ends=("]<|tool_call_end|>",), triggers=("<|tool_call_start|>",)
    ),
    "[func_name1(param": _PYTHON,
}
# What models write as well, although their templates don't: a part of a text, and what may stand for it.
_VARIANTS = (
    (_ID_MEMBER, ""),
    (f"[CALL_ID]{CALL_ID}", ""),
    MISTRAL.starts,
    ("<|start|>assistant ", "<|start|>assistant"),
    (LLAMA3.heads[0], f'{{"type": "function", {LLAMA3.heads[0][1:]}'),
    *(
        (
            f"to=functions.{NAME}<|channel|>commentary json",
            f"<|channel|>commentary to=functions.{NAME} {kind}",
        )
        for kind in ("<|constrain|>json", "json")
    ),
    ("<|channel|>commentary json", "<|channel|>commentary <|constrain|>json"),
)


def taught_format(probe: Probe) -> ToolFormat | None:
    return next((form for words, form in _TAUGHT.items() if words in probe.whole_prompt), None)


def written_format(probe: Probe, thinking: ThinkingFormat | None) -> ToolFormat | None:
    """That of a past call; None if the template writes none, or none that a `ToolFormat` can describe."""
    form = _from_past_calls(probe, thinking)
    if form is None or not _reads_back(form, probe, thinking):
        return None
    heads, starts = _with_variants(form.heads), _with_variants(form.starts)
    if LLAMA3.heads[0] in heads and "" in starts:
        starts = _unique([*starts, *LLAMA3.starts])
    form = form._replace(heads=heads, starts=starts, afters=_with_variants(form.afters))
    return form._replace(name=_name(form), triggers=_triggers(form, probe, thinking))


def _from_past_calls(probe: Probe, thinking: ThinkingFormat | None) -> ToolFormat | None:
    def turn(*calls: Call, text: str = "", result: bool = False) -> str:
        written = _COUNTER.sub(INDEX, probe.turn(text, calls, result=result))
        return re.sub("|".join(CALL_IDS), CALL_ID, written)

    def after_name(arguments: dict[str, Any]) -> str:
        return turn((TOOLS[0], arguments)).partition(TOOLS[0])[2]

    entry, _, rest = turn((TOOLS[0], _ARGUMENTS)).partition(TOOLS[0])
    entry, tags = probe.reply(entry, thinking), None
    if as_json := _AS_JSON.search(rest):
        middle, tail = rest[: as_json.start()] + SPACE * bool(as_json[1]), rest[as_json.end() :]
        notation = "spaced" if as_json[2] else "compact"
    elif tagged := find_tags(after_name):
        middle, tags, notation = tagged
        tail = tags.closing
    else:
        return None

    # From one call's arguments to the next one's name, the text starts as the tail and ends as the entry.
    second, found, _ = turn((TOOLS[0], _ARGUMENTS), (TOOLS[1], _ARGUMENTS)).partition(TOOLS[1])
    link = second.partition(TOOLS[0])[2][len(rest) - len(tail) :]
    ends = _ends(tail, probe)
    if found and not any(text in link for text in probe.eos):
        before = shared_end(entry, link).lstrip()
        after = shared_start(link.removesuffix(before), ends[0]).rstrip()
        betweens = (link.removesuffix(before).removeprefix(after),)
    else:
        before, after, betweens = entry.lstrip(), ends[0], ()  # type: ignore[assignment]
    ends = tuple(end.removeprefix(after) for end in ends)
    if tags:
        empty = tags.empty.removesuffix(tail.removeprefix(after))
        tags, after = tags._replace(closing=after, empty=empty), ""

    # After an answer, something else may lead to the calls.
    entries = [entry, turn((TOOLS[0], {}), text=TEXT).partition(TOOLS[0])[0].partition(TEXT)[2]]
    entries = [
        each for each in entries[: 1 + bool(entries[1])] if not any(text in each for text in probe.eos)
    ]
    starts = [each.removesuffix(before) for each in entries if each.endswith(before)]
    if not starts or (tags and not tags.closing):
        return None
    # Some templates add a call's id once it has a result.
    with_id = _ID_MEMBER + after
    afters = (after, with_id) if with_id in turn((TOOLS[0], {}), result=True) else (after,)
    backwards = turn((TOOLS[0], dict.fromkeys(KEYS[::-1], WORD)))
    return ToolFormat(
        "",
        (before + NAME + middle.replace(TOOLS[0], NAME),),
        afters,
        betweens,
        _unique(text for start in starts for text in (start, start.lstrip())),
        ends,
        tags=tags,
        notation=notation,
        sorts_keys=backwards.rfind(KEYS[0]) < backwards.rfind(KEYS[1]),
    )


def _ends(tail: str, probe: Probe) -> tuple[str, ...]:
    """What must follow the last arguments, and then each longer part of `tail`, short of an EOS token."""
    ender, whole = probe.end_of_turn, tail
    if ender and ender in tail:
        needed = tail.partition(ender)[0]
        whole = needed + ender
        needed = needed.removesuffix(shared_end(needed, probe.text_tail.partition(ender)[0]))
    elif (last := "".join(markers(tail)[-1:])) and (ender or "eos" in last):
        needed = tail.rpartition(last)[0]  # calls end the turn their own way
    else:
        needed = tail
    for text in probe.eos:
        whole = whole.partition(text)[0]
    needed = needed[: len(whole)].rstrip()
    return tuple(accumulate(pieces(whole.removeprefix(needed)), initial=needed))


def _reads_back(form: ToolFormat, probe: Probe, thinking: ThinkingFormat | None) -> bool:
    arguments = {KEYS[0]: f"{WORD} <&>", KEYS[1]: {KEYS[0]: [NUMBER, True, WORD]}}
    entry, name, rest = probe.turn(calls=[(TOOLS[0], arguments)]).partition(TOOLS[0])
    with suppress(ValueError):  # no grammar has checked this text
        events = CallsReader(CallSyntax(form, {})).push(probe.reply(entry, thinking) + name + rest)
        read = "".join(text for kind, text in events if kind == "arguments")
        return ("name", name) in events and ("end", "") in events and json.loads(read) == arguments
    return False


def _triggers(form: ToolFormat, probe: Probe, thinking: ThinkingFormat | None) -> tuple[str, ...]:
    """Each way into the calls up to its first marker that no other part of a turn has; or else whole."""
    elsewhere = probe.answered + (thinking.opening + thinking.closing if thinking else "")

    def found() -> Iterator[str]:
        for entry in (HOLE.split(start + head)[0].lstrip() for start in form.starts for head in form.heads):
            if own := next((marker for marker in markers(entry) if marker not in elsewhere), None):
                yield entry.partition(own)[0] + own
            elif re.search("[<>`]", entry):  # plain JSON or words could be an answer's
                yield entry

    triggers = _unique(found())
    return tuple(each for each in triggers if not any(each != t and each.startswith(t) for t in triggers))


def _name(form: ToolFormat) -> str:
    for named in TOOL_FORMATS:
        if named.heads[0] in form.heads and set(named.starts) & set(form.starts) and not form.tags:
            return named.name
    if form.tags:
        return "python" if form.tags.key_end == "=" else "tagged"
    return "harmony" if "<|channel|>" in form.heads[0] else "json"


def _with_variants(texts: tuple[str, ...]) -> tuple[str, ...]:
    return _unique([*texts, *(text.replace(old, new) for text in texts for old, new in _VARIANTS)])


def _unique(texts: Iterable[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(texts))
