"""The forms in which the integrations take a grammar."""

import json

import numpy as np
import pydantic
import pytest
from cases import TOOLS

from text_generation_proto.formats.tools import GENERIC_FORMAT, TOOL_FORMATS
from text_generation_server.grammar import GrammarError, Vocabulary
from text_generation_server.integrations._answer_state import AnswerState
from text_generation_server.integrations._constraint import read_constraint

MARKERS = [b"[TOOL_CALLS]", b"[ARGS]"]
BYTES = Vocabulary(
    [bytes([byte]) for byte in range(256)] + [b"</s>", *MARKERS],
    eos_token_ids=256,
    special_token_ids=[257, 258],
)
CALLS = [("get_weather", {"city": "Zürich"}), ("get_time", {})]


class Point(pydantic.BaseModel):
    x: int


def matches(grammar, text):
    tokens = list(text.encode()) if isinstance(text, str) else text
    return read_constraint(grammar).compile(BYTES).matcher().accept_tokens([*tokens, 256])


@pytest.mark.parametrize(
    "grammar",
    [
        Point,
        {"type": "json", "value": Point},
        {"type": "json_schema", "value": {"schema": Point.model_json_schema()}},
        json.dumps({"type": "json", "value": Point.model_json_schema()}),
        {"type": "json", "value": {"type": "dict", "properties": {"x": {"type": "int", "required": True}}}},
        r'root ::= "{\"x\": 1}"',
    ],
)
def test_a_schema_allows_no_other_keys_as_on_the_server(grammar):
    assert matches(grammar, '{"x": 1}') and not matches(grammar, '{"x": 1, "y": 2}')
    assert not read_constraint(grammar).closes


@pytest.mark.parametrize("form", [GENERIC_FORMAT, *TOOL_FORMATS], ids=lambda form: form.name)
def test_tools_are_called_in_the_format_asked_for(form):
    grammar = {"type": "tools", "value": TOOLS, "format": form.name}
    assert matches(grammar, form.write(CALLS[:1]))
    assert not matches(grammar, form.write([("get_time", {"city": "Paris"})]))
    assert not matches(grammar, form.write(CALLS))
    assert matches(grammar | {"parallel_tool_calls": True}, form.write(CALLS)) == bool(form.betweens)


def follow(form, script):
    """What comes of a model that wants `script`, and would rather write anything else than end."""
    grammar = {"type": "tools", "value": TOOLS, "format": form.name, "parallel_tool_calls": True}
    state, text = AnswerState.start(read_constraint(grammar), BYTES), b""
    for wanted in script.encode().ljust(400, b"."):
        scores = np.zeros(259, np.float32)
        scores[[wanted, 256]] = 1, -1
        state.restrict(scores)
        state = state.after(token := int(scores.argmax()))
        if token == 256:
            assert state.complete
            return text.decode()
        text += bytes([token])
    pytest.fail(f"it never ends: {text}")


@pytest.mark.parametrize(
    "form",
    [form for form in (GENERIC_FORMAT, *TOOL_FORMATS) if form.betweens],
    ids=lambda f: f.name,
)
def test_a_further_call_begins_only_if_the_model_wants_it(form):
    for count in (1, 2):
        calls = form.write(CALLS[1:] * count)
        assert (
            follow(form, calls.removesuffix(form.ends[0]) + "\nDone.")
            == calls + "\n" * form.betweens[0].isspace()
        )
    if form.betweens[0].isspace():
        calls = form._replace(betweens=("\n\n",)).write(CALLS)
        assert follow(form, calls + "\n" * 9).rstrip() == calls


@pytest.mark.parametrize("on_length", ["cut", "close"])
@pytest.mark.parametrize(
    ("wanted", "eos_score", "chosen"), [(".", -1, 256), (",", -1, ord("9")), (".", -np.inf, ord("9"))]
)
def test_a_number_ends_where_the_model_ends_it(wanted, eos_score, chosen, on_length):
    constraint = read_constraint({"type": "json", "value": {"type": "integer"}, "on_length": on_length})
    state = AnswerState.start(constraint, BYTES, 50).after(ord("1")).after(ord("2"))
    scores = np.zeros(259, np.float32)
    scores[[ord(wanted), ord("9"), 256]] = 2, 1, eos_score
    state.restrict(scores)
    assert scores.argmax() == chosen


def test_a_call_is_cut_off_unless_closing_is_asked_for():
    assert not read_constraint(TOOLS).closes
    assert read_constraint({"type": "tools", "value": TOOLS, "on_length": "close"}).closes


def test_special_tokens_are_text_only_in_a_format_of_calls():
    grammar = {"type": "tools", "value": TOOLS, "format": "mistral-args"}
    assert matches(grammar, [257, *b"get_time", 258, *b"{}"])
    assert not matches({"type": "regex", "value": ".*"}, [257])


def test_a_tools_parameters_may_be_a_pydantic_model_or_missing():
    tools = [{"function": {"name": "plot", "parameters": Point}}, {"function": {"name": "clear"}}]
    assert matches(tools, GENERIC_FORMAT.write([("plot", {"x": 1})]))
    assert matches(tools, GENERIC_FORMAT.write([("clear", {})]))
    assert not matches(tools, GENERIC_FORMAT.write([("clear", {"x": 1})]))


@pytest.mark.parametrize(
    ("grammar", "reason"),
    [
        (r"\d+", "must be JSON or GBNF"),
        ("[" * 100_000, "nested too deeply"),
        ({"type": "object", "properties": {}}, "a JSON Schema goes into"),
        (Point(x=1), "a pydantic model"),
        ([], "at least one tool"),
        (["yes", "no"], "tool 0 must be"),
        ([{"function": {"name": 'a"'}}], "needs a name"),
        ([{"function": {"name": "a\n"}}], "needs a name"),
        ([{"function": {"name": "a", "params": {}}}], "'params'"),
        ([{"function": {"name": "a", "parameters": "{}"}}], "JSON Schema object"),
        ([{"function": {"name": "a", "parameters": {"enum": {1}}}}], "not JSON"),
        (TOOLS * 2, "two tools are named"),
        ({"type": "tools", "value": TOOLS, "format": "xml"}, "unknown format"),
        ({"type": "tools", "value": TOOLS, "tool_choice": "auto"}, "'tool_choice'"),
        ({"type": "tools", "value": TOOLS, "parallel_tool_calls": "no"}, "true or false"),
    ],
    ids=range(15),
)
def test_a_fault_of_form_is_named(grammar, reason):
    with pytest.raises(GrammarError, match=reason):
        read_constraint(grammar)


def test_a_tool_with_a_slip_is_taken_only_if_keywords_are_not_checked():
    schema = {"type": "object", "properties": {"n": {"type": "integer", "maximun": 3}}, "required": ["n"]}
    grammar = {"type": "tools", "value": [{"function": {"name": "count", "parameters": schema}}]}
    call = GENERIC_FORMAT.write([("count", {"n": 7})])
    with pytest.raises(GrammarError, match="maximum"):
        matches(grammar, call)
    assert matches(grammar | {"check_keywords": False}, call)
