"""The formats of templates that were written by hand, with the flaws that those have."""

import pytest
from replies import read, request_for, tool

from text_generation_proto.formats.chat_format import read_chat_format
from text_generation_proto.formats.template import TemplateSet

TOOLS = [tool("find", {"type": "object"})]


def format_of(call="", lesson="", header="<bot>"):
    """`call` writes `f`, a past call's function."""
    source = (
        lesson + "{{ tools | tojson }}{% for m in messages %}<{{ m.role | replace('assistant', 'bot') }}>"
        "{{ m.content }}{% for c in m.tool_calls %}{% set f = c.function %}" + call + "{% endfor %}</s>"
        "{% endfor %}{% if add_generation_prompt %}" + header + "{% endif %}"
    )
    return read_chat_format(TemplateSet({"default": source}, {}), ["</s>"])


def members(each):
    return "{% for k, v in f.arguments.items() %}" + each + "{% endfor %}"


def test_a_header_that_is_spaced_otherwise_in_a_prompt_is_no_frame():
    form = format_of("<call>{{ f.name }}{{ f.arguments | tojson }}</call>", header="{{ '\\n' }}<bot> ")
    assert (form.frame.openings, form.tools.starts) == ((), ("",))


@pytest.mark.parametrize(
    "call",
    [
        "<call>{{ f.name }}{ " + members('"{{ k }}": "{{ v }}"{{ "" if loop.last else " " }}') + " }</call>",
        "<call>{{ f.name }}:" + members("<k>{{ k }}<v>{{ v }}|end|") + "</call>",
    ],
    ids=["broken JSON", "a closing that overlaps itself"],
)
def test_a_syntax_that_can_t_be_read_back_gets_the_generic_format(call):
    assert format_of(call).tools.name == "generic"


def test_a_marker_may_have_a_space():
    call = "<x call>{{ f.name }}:" + members("<x key>{{ k }}={{ v }}</x key>") + "</x call>"
    form = format_of(call).tools
    assert (form.triggers, form.tags.quotes[0].closing) == (("<x call>",), "</x key>")


@pytest.mark.parametrize(
    ("lesson", "call", "answer"),
    [
        ("Write [func_name1(param1=value1)].", "[find(n=2)]", "[findings]"),
        (
            'Write functools[{"name": ...}].',
            'functools[{"name": "find", "arguments": {"n": 2}}]',
            "functools",
        ),
    ],
)
def test_a_lesson_outranks_past_calls_without_a_marker(lesson, call, answer):
    form = format_of("[{{ f.name }}(" + members('{{ k }}="{{ v }}", ') + ")]", lesson)
    asked = request_for(form.tools, tools=TOOLS)
    assert read(asked, call) == ("", "", [("find", '{"n": 2}', True)])
    assert read(asked, answer) == ("", answer, [])


def test_a_template_that_would_refuse_calls_as_text_writes_them_itself():
    strict = (
        "{% if messages | rejectattr('tool_calls') | selectattr('role', 'eq', 'assistant') "
        "| list | length > 1 %}{{ raise_exception('Roles must alternate') }}{% endif %}"
    )
    lesson = "Write [func_name1(param1=value1)]."
    assert format_of("[{{ f.name }}()]", lesson).past_calls is None
    assert format_of("[{{ f.name }}()]", strict + lesson).past_calls
