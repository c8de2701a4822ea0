"""How the benchmark of tool calls samples, reads and judges."""

import json

import pytest

from benchmarks.load import Reply
from benchmarks.tasks.calls import KINDS, Call, CallTask, calls_in_stream, calls_in_text, sample
from benchmarks.tool_calls import table

PARAMETERS = {"type": "object", "properties": {"port": {"type": "string"}}, "required": ["port"]}
TOOLS = [{"type": "function", "function": {"name": "moor", "parameters": PARAMETERS}}]
OSLO = Call("moor", {"port": "Oslo"})
WRITTEN = '{"name": "moor", "arguments": {"port": "Oslo"}}'


def task(*wanted, kind="simple"):
    return CallTask(kind, kind, [], TOOLS, [{"moor": each} for each in wanted])


@pytest.mark.parametrize(
    ("arguments", "accepted", "right"),
    [
        ({"port": "st-malo"}, {"port": ["Brest", "St. Malo"]}, True),
        ({"port": "Malo"}, {"port": ["St. Malo"]}, False),
        ({}, {"nights": [1, ""]}, True),
        ({}, {"nights": [1]}, False),
        ({"nights": 2}, {"nights": [1, ""]}, False),
        ({"nights": 1.0}, {"nights": [1]}, True),
        ({"nights": True}, {"nights": [1]}, False),
        ({"nights": "1"}, {"nights": [1]}, False),
        ({"nights": 1, "crew": 2}, {"nights": [1]}, False),
        ({"crew": [{"name": "ANN"}]}, {"crew": [[{"name": ["Ann"], "age": ["", 30]}]]}, True),
        ({"size": [3, 9]}, {"size": [[9, 3]]}, False),
        ({"size": [9]}, {"size": [[9, 3]]}, False),
        (None, {}, False),
    ],
)
def test_arguments_are_judged_by_their_accepted_values(arguments, accepted, right):
    assert task(accepted).is_right([Call("moor", arguments)]) == right


def test_each_wanted_call_comes_once_in_any_order():
    both, brest = task({"port": ["Oslo", "Brest"]}, {"port": ["Oslo"]}), Call("moor", {"port": "Brest"})
    assert both.is_right([OSLO, brest])
    assert both.is_right([brest, OSLO])
    for wrong in ([OSLO], [brest, brest], [OSLO, brest, brest], [OSLO, brest._replace(name="sail")]):
        assert not both.is_right(wrong)
    assert task().is_right([])
    assert not task().is_right([Call()])


@pytest.mark.parametrize(
    ("text", "calls"),
    [
        (f"<tool_call>\n{WRITTEN}\n</tool_call>" * 2, [OSLO, OSLO]),
        (f"Sure:\n```json\n{json.dumps([json.loads(WRITTEN)], indent=2)}\n```", [OSLO]),
        (json.dumps({"tool": "moor", "parameters": '{"port": "Oslo"}'}), [OSLO]),
        ('{"name": "moor", "arguments": {"name": Oslo}}\n' + WRITTEN, [Call(), OSLO]),
        ('No tool knows {"name": "Ann"} or {1, 2}. <tool_call>[]</tool_call>', []),
    ],
)
def test_calls_are_found_in_free_text(text, calls):
    assert calls_in_text(text) == calls


def test_calls_are_joined_from_a_stream():
    pieces = [(0, {"name": "moor"}), (0, {"arguments": '{"port": '}), (0, {"arguments": '"Oslo"}'})]
    pieces.append((1, {"name": "moor", "arguments": '{"po'}))
    events = ({"choices": [{"delta": {"tool_calls": [{"index": i, "function": f}]}}]} for i, f in pieces)
    reply = Reply({}, reads=[(0, f"data: {json.dumps(event)}\n\n".encode()) for event in events])
    assert calls_in_stream(reply) == [OSLO, Call("moor", None)]


def test_a_larger_sample_begins_with_a_smaller(tmp_path):
    path = tmp_path / "tasks.jsonl"
    tasks = (task(kind=kind)._replace(id=f"{kind}{number}") for kind in KINDS for number in range(9))
    path.write_text("\n".join(json.dumps(each._asdict()) for each in tasks))
    assert [each.kind for each in sample(path, 2, 0)] == [*KINDS, *KINDS]
    assert sample(path, 2, 0) == sample(path, 5, 0)[:8] != sample(path, 2, 1)
    assert len({each.id for each in sample(path, 50, 0)}) == 36


def test_the_table_counts_faults_and_missing_replies():
    tasks = [task({"port": ["Oslo"]}), task(kind="irrelevance")]
    faulty = [OSLO, Call("sail", {"port": "Oslo"}), Call("moor", {"port": 7}), Call(), Call()]
    replies = [
        ("simple", "ours", [OSLO]),
        ("irrelevance", "ours", [OSLO]),
        ("simple", "unconstrained", faulty),
    ]
    shared = {"finish_reason": "length", "seconds": 8, "clients": 4}
    text = table(tasks, [shared | {"task": name, "arm": arm, "calls": calls} for name, arm, calls in replies])
    assert "| all | ours | 1 of 2 (50%) | 2 | 0 | 0 | 0.500 |" in text
    assert "| all | unconstrained | 0 of 1 (0%) | 5 | 3 | 1 | 0.500 |" in text
    assert text.endswith("Missing replies: 1")
