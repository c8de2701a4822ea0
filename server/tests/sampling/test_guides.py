"""Random walks through the guides' masks, read by the router's parser."""

import random
from collections import Counter
from functools import cache
from itertools import product

import numpy as np
import pytest
from replies import FORMATS, guide_for, read, request_for, tool
from schema_helpers import parse, record, validator

from text_generation_proto.formats.tools import NAME
from text_generation_proto.formats.turns import THINKING_FORMATS, AnswerFrame
from text_generation_server.grammar import GrammarError, Vocabulary

EOS, PAD = 256, 257
THINK = THINKING_FORMATS[0]
MARKERS = [
    *("<tool_call>", "</tool_call>", "[TOOL_CALLS]", "[ARGS]", "<|python_tag|>"),
    *("<think>", "</think>", "[THINK]", "[/THINK]"),
]
PIECES = [
    *(
        "<tool",
        "_call>",
        "_call>\n",
        "_call>x",
        ">\n",
        ">\n\n",
        ">\n\n{",
        ">x",
        ".<",
        "</",
        "think",
        "think>\n",
    ),
    *(
        "x</think>",
        "</think>\n",
        "</think>x",
        "a<tool_call>\n{",
        "<tool_call>!",
        "<think>\n",
        "\n\n",
        "tag|>{",
    ),
    *(
        "[TOOL",
        "_CALLS]",
        "S][",
        "S] [{",
        "S]tr",
        "S]?",
        "]{",
        "THINK]",
        "K]{",
        "K]x",
        '{"',
        ' {"',
        '":',
        '": "',
    ),
    *(
        ' "',
        ' "t',
        '"tree',
        '"x',
        '",',
        '"}',
        "}}",
        "}\n",
        "}]",
        ", ",
        "name",
        "tool",
        "arguments",
        "parameters",
    ),
]
NODE = record(next={"anyOf": [{"type": "null"}, {"$ref": "#/$defs/Item"}]})
SCHEMAS = {
    "tags": record(
        tags={"type": "array", "items": {"enum": ["a", "b", 1]}, "uniqueItems": True, "minItems": 2}
    ),
    "tree": record(root={"$ref": "#/$defs/Item"}) | {"$defs": {"Item": NODE}},
    "tree size": record(root={"$ref": "#/$defs/Item"}) | {"$defs": {"Item": {"enum": [3, 12]}}},
    "say": {"properties": {"text": {"type": "string", "maxLength": 14}}, "required": ["text"]},
    "now": {"type": "object", "properties": {}},
}
TOOLS = [tool(*each) for each in SCHEMAS.items()]
# These start as calls do.
ANSWERS = {
    key: record(**{key: {"type": "string", "maxLength": 8}, "n": {"enum": [1, 2]}})
    for key in ("name", "tool")
}


@cache
def vocabulary(whole_markers):
    """The shard counts a special token that is a marker as text, so such a one is just a whole token."""
    texts = ["<eos>", "<pad>", *PIECES, *(MARKERS if whole_markers else ())]
    token_bytes = [*(bytes([byte]) for byte in range(256)), *map(str.encode, texts)]
    return Vocabulary(token_bytes, eos_token_ids=EOS, special_token_ids=[PAD], size=len(token_bytes) + 2)


def mask(guide, words):
    if not guide.fill(row := np.zeros(words._tokens.words, np.int32)):
        row[:] = -1
    return np.flatnonzero(np.unpackbits(row.view(np.uint8), bitorder="little")[: words.size]).tolist()


def walk(request, words, rng, budget, aims):
    """Plays a model that keeps trying to write `aims`, steered as the chooser does."""
    guide, tokens, aim = guide_for(request, words, budget), [], b""
    aims = list(aims)
    while len(tokens) < budget and EOS not in tokens[-1:]:
        options = mask(guide, words)
        assert options, f"dead end after {shown(words, tokens)!r}"
        if rng.random() < 0.04:
            assert options == list(filter(guide.allows, range(words.size))), shown(words, tokens)
        if not aim and aims and rng.random() < (0.3 if tokens else 0.8):
            aim = aims.pop(0).encode()
        texts = words._tokens.text
        liked = [t for t in options if texts[t] and (aim.startswith(texts[t]) or texts[t].startswith(aim))]
        if not aim or not liked:
            ending = [t for t in options if t == EOS or texts[t] in (b'"', b"}", b"]", b"n")]
            liked = ending if rng.random() < 0.3 else [t for t in options if t > PAD or t in (PAD, 0xFF, 32)]
        if aim and rng.random() < 0.03:
            liked = [t for t in options if t in (PAD, 0xFF)] or liked
        token = rng.choice(liked if liked and (aim or rng.random() < 0.7) else options)
        if not guide.fits(token) and (way_out := guide.way_out()) is not None:
            token = way_out
            assert token in options
        aim = aim[len(texts[token]) :] if aim.startswith(texts[token]) else b""
        tokens.append(token)
        guide = guide.advance(token)
    return tokens, guide


def shown(words, tokens):
    return b"".join(words.token_bytes[t] for t in tokens if t not in (EOS, PAD)).decode(errors="replace")


def follow(request, text, budget=100, whole_markers=False):
    guide = guide_for(request, vocabulary(whole_markers), budget)
    for token in text:
        assert guide.allows(token)
        guide = guide.advance(token)
    return guide


def check_calls(calls):
    for name, arguments, complete in calls:
        if complete:
            validator(SCHEMAS[name]).validate(value := parse(arguments))
            assert value.keys() <= SCHEMAS[name]["properties"].keys()


def head(form, name):
    return form.heads[0].replace(NAME, name)


def answer_for(form):
    schema = ANSWERS["tool" if form.name == "generic" else "name"]
    return schema, {"type": "json", "value": schema, "on_length": "close"}


@pytest.mark.parametrize("whole_markers", [True, False])
@pytest.mark.parametrize("mode", ["auto", "required", "one", "answer"])
@pytest.mark.parametrize("form", FORMATS.values(), ids=FORMATS)
def test_finished_calls_and_answers_are_valid(form, mode, whole_markers):
    words, rng, seen = vocabulary(whole_markers), random.Random(0), Counter()
    schema, grammar = answer_for(form)
    wanted = {"must_call": mode in ("required", "one"), "one_call": mode == "one"}
    for thinking, opened, _ in product([None, *THINKING_FORMATS], [False, True], range(3)):
        opened &= bool(thinking)
        request = request_for(
            form, thinking, opened, tools=TOOLS, grammar=grammar if mode == "answer" else None, **wanted
        )
        aims = [thinking.opening, "Hm.", thinking.closing][opened:] if thinking else []
        aims += [rng.choice(form.starts) + head(form, rng.choice(list(SCHEMAS)))[: rng.choice([11, 99])]] * 3
        tokens, guide = walk(request, words, rng, 160, aims)
        thought, text, calls = read(request, shown(words, tokens))
        check_calls(calls)
        assert len(calls) <= 1 or (mode != "one" and form.betweens)
        if tokens[-1] == EOS:
            assert guide.is_complete()
            assert all(complete for *_, complete in calls)
            if wanted["must_call"]:
                assert calls and not text
            elif mode == "answer" and not calls:
                validator(schema).validate(parse(text))
            elif not calls:
                assert not any(trigger in text for trigger in form.triggers)
            seen.update(calls=bool(calls), thoughts=bool(thought))
    assert seen["calls"] and seen["thoughts"], seen


@pytest.mark.parametrize("form", FORMATS.values(), ids=FORMATS)
def test_unique_items_hold_within_each_call_and_not_across_calls(form):
    request = request_for(form, tools=TOOLS, must_call=True)
    text = form.write([("tags", {"tags": ["a", 1]})] * (2 if form.betweens else 1)).encode()
    assert follow(request, text, 1000).is_complete()
    guide = follow(request, text[: text.rindex(b"1")] + b'"', 1000)
    assert (guide.allows(ord("a")), guide.allows(ord("b"))) == (False, True)


@pytest.mark.parametrize("whole_markers", [True, False])
@pytest.mark.parametrize("opened", [True, False])
@pytest.mark.parametrize("thinking", THINKING_FORMATS, ids=lambda each: each.opening)
def test_an_answer_ends_validly_after_thinking_however_tight_the_budget(thinking, opened, whole_markers):
    words, rng = vocabulary(whole_markers), random.Random(1)
    request = request_for(
        None, thinking, opened, grammar={"type": "json", "value": SCHEMAS["tags"], "on_length": "close"}
    )
    shortest = len(words._tokens.fewest(b'{"tags": [1, "a"]}'))
    least = shortest + opened * sum(len(words._tokens.spell(text.encode())) for text in thinking[1:3])
    for budget in range(least, least + 30):
        aims = [thinking.opening, thinking.closing][opened : rng.randint(1, 2)]
        tokens, guide = walk(request, words, rng, budget, aims)
        assert guide.is_complete(), (budget, shown(words, tokens))
        validator(SCHEMAS["tags"]).validate(parse(read(request, shown(words, tokens))[1]))


@pytest.mark.parametrize("form", FORMATS.values(), ids=FORMATS)
def test_calls_are_closed_on_request(form):
    words, rng = vocabulary(True), random.Random(2)
    request = request_for(form, THINK, tools=TOOLS, must_call=True, close_calls=True)
    for budget in range(30, 70, 2):
        tokens, guide = walk(request, words, rng, budget, ["<think>"][: budget % 4])
        *_, calls = read(request, shown(words, tokens))
        assert guide.is_complete() and calls and calls[-1][2], (budget, shown(words, tokens))
        check_calls(calls)


@pytest.mark.parametrize("at", [0, 3])
def test_special_tokens_before_a_call_count_against_its_budget(at):
    form, budget = FORMATS["llama3"], 70
    request = request_for(form, tools=[tool("say", record(text={"type": "string"}))], close_calls=True)
    begun = f'<|python_tag|>{head(form, "say")}{{"text": "'.encode()
    tokens = [*begun[:at], PAD, PAD, *begun[at:]]
    guide = follow(request, tokens, budget)
    for _ in range(budget - len(tokens)):
        guide = guide.advance(
            ord("x") if guide.allows(ord("x")) and guide.fits(ord("x")) else guide.way_out()
        )
    assert guide.is_complete()


def test_an_answer_that_starts_like_a_call_still_ends_in_time():
    form, words = FORMATS["llama3"], vocabulary(True)
    request = request_for(form, tools=TOOLS, grammar=answer_for(form)[1])
    least = len(words._tokens.fewest(b'{"name": "", "n": 1}'))
    for spare in (0, 1):
        guide = guide_for(request, words, least + spare)
        for token in words._tokens.fewest(b'{"name": "'):
            guide = guide.advance(token)
        assert guide.allows(ord("t")) and guide.fits(ord("t")) == bool(spare)


@pytest.mark.parametrize("whole_markers", [True, False])
@pytest.mark.parametrize("opened", [True, False])
@pytest.mark.parametrize("budget", [0, 1, 2, 17])
def test_thinking_gets_exactly_its_budget_and_no_eos(budget, opened, whole_markers):
    words = vocabulary(whole_markers)
    request = request_for(None, THINK, opened, thinking_budget=budget)
    guide = follow(request, b"" if opened else b"<think>", whole_markers=whole_markers)
    for _ in range(budget):
        assert ord("a") in (options := mask(guide, words))
        assert EOS not in options and not guide.allows(EOS) and not guide.is_complete()
        guide = guide.advance(ord("a"))
    forced = []
    while len(options := mask(guide, words)) == 1:
        forced += options
        guide = guide.advance(options[0])
    assert shown(words, forced) == "</think>\n\n"
    assert EOS in options


def test_a_token_may_cross_a_marker_only_into_what_may_follow():
    ids = {text: token for token, text in enumerate(vocabulary(False).token_bytes)}
    thinking = follow(request_for(None, THINK, True), b"</think")
    assert [thinking.allows(ids[text]) for text in (b">\n", b">\n\n", b">\n\n{", b">x")] == [
        True,
        True,
        True,
        False,
    ]
    framed = request_for(frame=AnswerFrame(("<a>",)), grammar={"type": "regex", "value": "x+"})
    assert [follow(framed, b"<a").allows(ids[text]) for text in (b">x", b">\n")] == [True, False]
    calling = follow(request_for(FORMATS["hermes"], tools=TOOLS), b"So <tool")
    assert [calling.allows(ids[text]) for text in (b"_call>\n", b"_call>x", b"<tool_call>!")] == [
        True,
        False,
        False,
    ]


@pytest.mark.parametrize(("token", "ends"), [(PAD, True), (0xFF, False)])
def test_a_marker_is_broken_by_just_those_tokens_that_the_router_shows(token, ends):
    assert follow(request_for(None, THINK, True), [*b"</th", token, *b"ink>"]).allows(ord("a")) != ends
    assert follow(request_for(None, THINK), [token, *b"<think>"]).allows(EOS) != ends
    assert (
        follow(request_for(FORMATS["hermes"], tools=TOOLS), [*b"<to", token, *b"ol_call>"]).allows(EOS)
        != ends
    )


def test_a_tool_whose_parameters_allow_no_object_is_named():
    request = request_for(FORMATS["hermes"], tools=[*TOOLS, tool("odd", {"type": "string", "maxLength": 1})])
    with pytest.raises(GrammarError, match="odd"):
        guide_for(request, vocabulary(True), 10)
