import json
import random
from itertools import pairwise

import pytest
from grammar_helpers import BYTES, EOS
from replies import FORMATS, guide_for, read, request_for, summary, tool

from text_generation_proto.formats.turns import THINKING_FORMATS
from text_generation_router.generation.output import GenerationOutput

THINK = THINKING_FORMATS[0]
TOOLS = [tool(name, {"type": "object"}) for name in ("get", "get_all", "météo")]
CALLS = [
    (
        "get_all",
        {"a": '}{"\\', "b": [{"c": {}}], "\\": '</tool_call></think>[TOOL_CALLS]x[ARGS]{"name": "\n🙂'},
    ),
    ("get", {}),
    ("météo", {"tool": "get", "name": "get", "arguments": {}, "parameters": {}}),
]
MODES = {"auto": {}, "required": {"must_call": True}, "answer": {"grammar": {"type": "json", "value": {}}}}
THOUGHT = 'Or <tool_call>\n{"tool": "get"? [TOOL_CALLS] </thin [/THIN  no'
BLOCKS = {
    "no-thinking": (None, False, ""),
    "skipped": (THINK, False, ""),
    "written": (THINK, False, f"<think>\n{THOUGHT}\n</think>\n\n"),
    "opened": (THINK, True, f"{THOUGHT} </think>\n\n"),
    "no-gap": (THINKING_FORMATS[1], False, f"[THINK]{THOUGHT}[/THINK]"),
}
HERMES = FORMATS["hermes"]


def replies(form, mode):
    """Texts that the guides allow, each with its answer and its calls."""
    calls = CALLS[: None if form.betweens else 1]
    parsed = [(name, json.dumps(value, ensure_ascii=False), True) for name, value in calls]
    written = form.write(calls)
    for start in form.starts:
        yield start + written.removeprefix(form.starts[0]), "", parsed
    if mode == "answer":
        for answer in ('{"name": "get", "age": 3}', '{"tool": "gets", "arguments": {}}', "[]"):
            yield answer, answer, []
    elif mode == "auto":
        for answer in ("<thin ice {", ' a <tool_cal [TOOL {"tool": 1} \n', "<|python"):
            yield answer, answer, []
        if written.startswith(form.triggers):
            yield "Let me <see>. \n\n" + written, "Let me <see>.", parsed


def splits(text):
    yield list(text)
    yield from ([text[:cut], text[cut:]] for cut in range(len(text) + 1))
    rng = random.Random(0)
    for _ in range(10):
        cuts = sorted(rng.choices(range(len(text) + 1), k=rng.randint(2, 40)))
        yield [text[start:end] for start, end in pairwise([0, *cuts, len(text)])]


@pytest.fixture(params=[(f, m, b) for f in FORMATS for m in MODES for b in BLOCKS], ids="-".join)
def case(request):
    name, mode, block = request.param
    thinking, opened, lead = BLOCKS[block]
    request = request_for(FORMATS[name], thinking, opened, tools=TOOLS, **MODES[mode])
    thought = THOUGHT if lead else ""
    examples = [(lead + text, (thought, *parts)) for text, *parts in replies(FORMATS[name], mode)]
    return request, [examples[0], examples[-1]] if lead else examples


def test_every_split_gives_the_same_parts(case):
    request, examples = case
    for text, expected in examples:
        for pieces in splits(text):
            assert read(request, pieces) == expected, pieces


def test_a_text_cut_off_anywhere_reads_the_same_and_completes_no_call_early(case):
    request, examples = case
    text, (_, _, whole) = max(examples, key=lambda example: len(example[0]))
    for end in range(len(text) + 1):
        *_, calls = at_once = read(request, [text[:end]])
        assert read(request, [text[:end][:-3], *text[:end][-3:]]) == at_once
        for (name, arguments, complete), (full_name, full, _) in zip(calls, whole[: len(calls)], strict=True):
            assert (name, complete) == (full_name, arguments == full)
            assert full.startswith(arguments)
    assert calls == whole


def test_arguments_are_passed_on_as_they_come():
    output = GenerationOutput(request_for(HERMES, tools=TOOLS))
    output.push('Well.\n<tool_call>\n{"name": "get", "arguments": {"a": "b')
    assert summary(output) == ("", "Well.", [("get", '{"a": "b', False)])


def test_stop_strings_apply_only_to_the_answer():
    request = request_for(HERMES, THINK, stop=("END",), tools=TOOLS)
    call = HERMES.write([("get", {"a": "END"})])
    for pieces in splits(f"<think>END</think>\n\nEN{call}"):
        assert read(request, pieces) == ("END", "EN", [("get", '{"a": "END"}', True)])
    for pieces in splits(f"<think>END</think>\n\nyes END no{call}"):
        assert read(request, pieces) == ("END", "yes ", [])


def test_a_special_token_that_stops_the_output_loses_nothing_held_back():
    output = GenerationOutput(request_for(HERMES, stop=("<|end|>",), tools=TOOLS))
    output.push("1 <")
    output.push_special("<|end|>")
    output.finish()
    assert output.stopped
    assert summary(output) == ("", "1 <", [])


CALL = {"tool": "get", "arguments": {"a": [1]}}
PRETTY = json.dumps(CALL, indent=2)


@pytest.mark.parametrize(
    ("text", "said", "count"),
    [
        (PRETTY, "", 1),
        (json.dumps(CALL, indent=4) + "\n" + json.dumps(CALL, separators=(",", ":")), "", 2),
        (f"Like so:\n\n```json\n{PRETTY}\n```", "Like so:", 1),
        (f"```\n{json.dumps(CALL)}\n```\n\n```json\n{PRETTY}\n```", "", 2),
        (json.dumps({"name": "get", "arguments": CALL["arguments"]}), "", 1),
        ('{"name": "Ann", "tool": 1}', None, 0),
        ('```json\n{\n  "colour": "red"\n}\n```', None, 0),
    ],
)
def test_a_generic_call_may_be_pretty_or_fenced_and_other_json_stays_text(text, said, count):
    request = request_for(FORMATS["generic"], tools=[tool("get", {"properties": {"a": {}}})])
    guide = guide_for(request, BYTES, 999)
    for token in [*text.encode(), EOS]:
        assert guide.allows(token)
        guide = guide.advance(token)
    for pieces in splits(text):
        _, answer, calls = read(request, pieces)
        assert answer == (text if said is None else said)
        assert [(name, json.loads(each)) for name, each, _ in calls] == [tuple(CALL.values())] * count
