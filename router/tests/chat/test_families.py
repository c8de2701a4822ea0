"""The formats that are read from real chat templates, with the templates themselves as the oracle."""

import asyncio
import json
import random
import re
from functools import cache, partial

import pytest
import tokenizers
from grammar_helpers import BYTES, EOS
from real_templates import real_templates
from replies import guide_for, read, request_for, tool
from schema_helpers import parse, record, validator
from transformers import PreTrainedTokenizerFast

from text_generation_proto import generate_pb2 as pb
from text_generation_proto.formats.template import ChatTemplate
from text_generation_router.chat.model import ChatModel, Conversation
from text_generation_router.frontend.tools import ToolFunction
from text_generation_router.text.tokenizer import Tokenizer
from text_generation_server.grammar import GrammarError
from text_generation_server.grammar.internal import tokens_in

# By the format that each has.
FAMILIES = {
    "hermes": """Bielik-11B-v3.0-Instruct MiMo-VL NousResearch-Hermes-2-Pro-Llama-3-8B-tool_use
        NousResearch-Hermes-3-Llama-3.1-8B-tool_use Qwen-QwQ-32B Qwen-Qwen2.5-7B-Instruct Qwen-Qwen3-0.6B
        Reka-Edge ibm-granite-granite-4.0 ibm-granite-granite-4.1""",
    "llama3": """meta-llama-Llama-3.1-8B-Instruct meta-llama-Llama-3.2-3B-Instruct
        meta-llama-Llama-3.3-70B-Instruct""",
    "mistral": "mistralai-Mistral-Nemo-Instruct-2407",
    "mistral-args": """Mistral-Small-3.2-24B-Instruct-2506 mistralai-Ministral-3-14B-Reasoning-2512
        unsloth-mistral-Devstral-Small-2507""",
    "harmony": "llm-jp-llm-jp-4.1-8b-thinking openai-gpt-oss-120b",
    "json": """Apertus-8B-Instruct Apriel-1.6-15b-Thinker-fixed Cohere2MoE
        CohereForAI-c4ai-command-r-plus-tool_use CohereForAI-c4ai-command-r7b-12-2024-tool_use
        GigaChat3-10B-A1.8B GigaChat3.1-10B-A1.8B Kimi-K2-Instruct Kimi-K2-Thinking MiniMax-M1
        NVIDIA-Nemotron-Nano-v2 deepseek-ai-DeepSeek-R1-Distill-Llama-8B
        deepseek-ai-DeepSeek-R1-Distill-Qwen-32B deepseek-ai-DeepSeek-V3.1 ibm-granite-granite-3.3-2B-Instruct
        llama-cpp-deepseek-r1 meetkai-functionary-medium-v3.1 meetkai-functionary-medium-v3.2
        moonshotai-Kimi-K2 thinkingmachines-Inkling thinkingmachines-Inkling-2-Small unsloth-Apriel-1.5
        upstage-Solar-Open-100B""",
    "tagged": """ByteDance-Seed-OSS GLM-4.6 GLM-4.7-Flash IFM-K2-Horizon Kimi-K3 LFM3 MiniMax-M2
        NVIDIA-Nemotron-3-Nano-30B-A3B-BF16 Qwen3-Coder Qwen3.5-4B Spark2.5 StepFun3.5-Flash
        deepseek-ai-DeepSeek-V3.2 deepseek-ai-DeepSeek-V4 deepseek-ai-DeepSeek-V4-Flash-0731
        google-gemma-4-31B-it inclusionai-ling-3.0-flash muse-glimmer muse-spark openbmb-MiniCPM5-1B
        poolside-Laguna-S-2.1 poolside-Laguna-XS-2.1 poolside-Laguna-XS.2 tencent-Hy3""",
    "python": "LFM2-8B-A1B LFM2.5-8B-A1B LFM2.5-Instruct LFM2.5-VL",
}
FORMAT_OF = {name: form for form, names in FAMILIES.items() for name in names.split()}
TEACHING = [
    "LFM2-8B-A1B",
    "LFM2.5-Instruct",
    "ibm-granite-granite-3.3-2B-Instruct",
]  # they write no past call
WRITING = [name for name in FORMAT_OF if name not in TEACHING]
# One for each way to write a value.
SYNTAXES = """ByteDance-Seed-OSS GLM-4.7-Flash Kimi-K3 LFM2-8B-A1B LFM2.5-8B-A1B Qwen3-Coder
    deepseek-ai-DeepSeek-V4 google-gemma-4-31B-it openbmb-MiniCPM5-1B thinkingmachines-Inkling""".split()  # noqa: SIM905
THINKING = {
    "ByteDance-Seed-OSS": "<seed:think>",
    "Cohere2MoE": "<|START_THINKING|>",
    "GLM-4.6": "\n<think>",
    "MiniMax-M3": "<mm:think>",
    "Qwen-Qwen3-0.6B": "<think>",
    "Qwen-Qwen2.5-7B-Instruct": None,
    "google-gemma-4-31B-it": "<|channel>thought",
    "mistralai-Ministral-3-14B-Reasoning-2512": "[THINK]",
    "openai-gpt-oss-120b": "<|channel|>analysis<|message|>",
    "upstage-Solar-Open-100B": "<|think|>",
}

TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}
STOP = record(at={"type": "string"}, open={"type": "boolean"}, depth={"type": "number"})
PLACE = {
    "city": {"type": "string"},
    "days": {"type": "integer"},
    "exact": {"type": "boolean"},
    "route": {"type": "array", "items": STOP},
    "zip": {"type": "string"},
}
PLACE = {key: schema | {"description": "Which"} for key, schema in PLACE.items()}
TOOLS = [
    tool("weather", {"type": "object", "properties": PLACE, "required": ["city"]}, "Tells the <weather>"),
    tool("weather.now", {"type": "object", "properties": {}}, "Tells the time"),
]
ROUTE = [{"at": 'O\'Hare "B"\n', "open": False, "depth": -1.5}, {"at": "{[", "open": True, "depth": 2}]
CALLS = [
    ("weather", {"city": 'Oslo "}" <&>\n', "days": 2, "exact": True, "route": ROUTE, "zip": "42"}),
    ("weather.now", {}),
]
ASKING = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Rain?"}]
EMPTY = tokenizers.Tokenizer(tokenizers.models.BPE())


@pytest.fixture(scope="module")
def sources(pytestconfig):
    return real_templates(pytestconfig.cache)


@pytest.fixture
def chat(sources, name):
    return load(sources[name], "tool_use" if name.endswith("tool_use") else "default")


@cache
def load(source, kind):
    described = pb.Tokenizer(json=EMPTY.to_str(), token_bytes=[b"</s>"], eos_ids=[0])
    return ChatModel({kind: source}, TOKENS, Tokenizer(described, workers=1))


def ours(chat, messages, tools, **variables):
    return asyncio.run(chat.prompt(lambda: Conversation(messages, tools, variables=variables)))


def loop(calls, ids=("call00001", "call00002")):
    made = [
        {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
        for call_id, (name, arguments) in zip(ids, calls, strict=False)
    ]
    results = [
        {"role": "tool", "content": f"result {n}", "tool_call_id": c["id"]} for n, c in enumerate(made)
    ]
    return [*ASKING, {"role": "assistant", "content": "", "tool_calls": made}, *results]


def in_a_turn(chat, calls=CALLS):
    return calls[: None if chat.format.tools.betweens else 1]


def request(chat, opened=False, **wanted):
    form = chat.format
    return request_for(form.tools, form.thinking, opened, frame=form.frame, **{"tools": TOOLS} | wanted)


def rendered(source, chat, message, ask=False):
    """What follows the question, by the template alone."""
    past = chat.format.past_calls
    message = message | {"content": message["content"] or past.no_content}
    for call in message.get("tool_calls", ()) if past.arguments_as_text else ():
        call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
    if chat.format.needs_thought:
        message.setdefault("reasoning_content", "")
    given = {"tools": TOOLS, "enable_thinking": True, "add_generation_prompt": ask, **TOKENS}
    return compiled(source).render(given | {"messages": [*ASKING, message]}).rpartition("Rain?")[2]


compiled = cache(ChatTemplate)


def taken(asked, text):
    """The longest start of `text` after which the guides let the reply end; None if there is none."""
    guide, data, ends = guide_for(asked, BYTES, 2000), text.encode(), []
    for at, token in enumerate([*data, None]):
        if guide.allows(EOS) and guide.is_complete():
            ends.append(at)
        if token is None or not guide.allows(token):
            break
        guide = guide.advance(token)
    return data[: ends[-1]].decode(errors="ignore") if ends else None


def parsed(asked, text):
    """Whole, and a character at a time."""
    thought, answer, calls = read(asked, [text])
    assert read(asked, text) == (thought, answer, calls)
    assert all(complete for *_, complete in calls)
    return thought, answer, [(name, parse(arguments)) for name, arguments, _ in calls]


def test_nine_in_ten_of_the_templates_that_mention_calls_get_their_own_format(sources):
    mentioning = {name for name, source in sources.items() if "tool_calls" in source}
    assert len(mentioning - FORMAT_OF.keys()) <= len(mentioning) / 20


@pytest.mark.parametrize("name", FORMAT_OF)
def test_the_format_is_found_and_a_whole_loop_reaches_the_prompt(chat, name):
    assert chat.format.tools.name == FORMAT_OF[name]
    text = ours(chat, loop(CALLS, ids=("call_abc-123", "0")), TOOLS).text
    assert "Tells the time" in text
    assert text.index("Oslo") < text.index("result 0") < text.index("result 1")
    awkward = {"type": "object", "properties": {"days": {"type": ["integer", "null"]}, "any": True}}
    assert "Osl" in ours(chat, loop([("f", '{"city": "Osl')]), [tool("f", awkward, "Does")]).text


@pytest.mark.parametrize("name", FORMAT_OF)
def test_the_system_message_and_a_user_who_cuts_in_reach_the_prompt(chat, name):
    assert ours(chat, loop(CALLS), TOOLS).text.count("Be brief.") == 1
    text = ours(chat, [*loop(CALLS), {"role": "user", "content": "In Bergen!"}], TOOLS).text
    assert text.count("Be brief.") == 1 and text.index("result 1") < text.index("In Bergen!")


@pytest.mark.parametrize("name", [name for name in FORMAT_OF if name.endswith("tool_use")])
def test_a_template_for_tools_may_be_the_only_one(sources, name):
    assert "Rain?" in ours(load(sources[name], "default"), ASKING, []).text


@pytest.mark.parametrize("name", THINKING)
def test_thinking_is_found(chat, name):
    assert (chat.format.thinking and chat.format.thinking.opening) == THINKING[name]


@pytest.mark.parametrize("name", ["MiniMax-M3", "google-gemma-2-2b-it", "microsoft-Phi-3.5-mini-instruct"])
def test_other_families_get_the_generic_format(chat, name):
    assert chat.format.tools.name == "generic"
    text = ours(chat, loop(CALLS)[1:], TOOLS).text
    for part in ("Tells the time", chat.format.tools.write(CALLS), "result 0", "result 1"):
        assert part in text


@pytest.mark.parametrize(
    "name", [*FAMILIES["llama3"].split(), *FAMILIES["mistral-args"].split(), *SYNTAXES[:2]]
)
def test_prompts_equal_those_of_transformers(sources, chat, name):
    called = loop(in_a_turn(chat))
    later = [{"role": "assistant", "content": "No."}, {"role": "user", "content": "Sure?"}]
    theirs = PreTrainedTokenizerFast(tokenizer_object=EMPTY, chat_template=sources[name]).apply_chat_template
    for messages, tools in [(ASKING, TOOLS), (called, TOOLS), (called + later, TOOLS), (ASKING + later, [])]:
        for variables in ({}, {"enable_thinking": False}):
            options = {"add_generation_prompt": True, "tokenize": False, **TOKENS, **variables}
            expected = partial(theirs, messages, tools or None, **options)
            before, made, after = expected(), ours(chat, messages, tools, **variables).text, expected()
            assert made in (before, after)  # some templates write the date, and midnight may come between


@pytest.mark.parametrize("name", WRITING)
def test_the_calls_that_a_template_writes_are_accepted_and_read_back(sources, chat, name):
    calls = in_a_turn(chat)
    turn = rendered(sources[name], chat, loop(calls)[len(ASKING)])
    for wanted in ({"must_call": True}, {}, {"grammar": {"type": "json", "value": STOP}}):
        asked = request_for(chat.format.tools, frame=chat.format.frame, tools=TOOLS, **wanted)
        # The turn's header comes first, and the end of the turn last.
        openers = tuple(chat.format.tools.openers(["weather"], by_name=True))
        starts = (at for at in range(len(turn)) if turn.startswith(openers, at))
        texts = (text for at in starts if (text := taken(asked, turn[at:])) and "weather" in text)
        assert any(parsed(asked, text) == ("", "", calls) for text in texts), (wanted, turn)


@pytest.mark.parametrize("name", sorted(THINKING.keys() - {"Qwen-Qwen2.5-7B-Instruct", "MiniMax-M3"}))
@pytest.mark.parametrize("calls", [[], CALLS[:1]], ids=["answer", "call"])
def test_thinking_and_the_frame_of_an_answer_stay_out_of_the_text(sources, chat, name, calls):
    message = loop(calls)[len(ASKING)] if calls else {"role": "assistant", "content": "Yes <3"}
    turn = rendered(sources[name], chat, message | {chat.format.thought_key: "Ask."})
    prompt = ours(chat, ASKING, TOOLS, enable_thinking=True)
    header = prompt.text.rpartition("Rain?")[2]
    assert turn.startswith(header)
    text = re.split(r"</s>|<seed:eos>|<.END_OF|<.im_end|<turn|<.return|<.end.>$", turn.removeprefix(header))[
        0
    ]
    asked = request(chat, prompt.thinking_opened(chat.format.thinking))
    assert parsed(asked, taken(asked, text)) == ("Ask." * ("Ask." in turn), message["content"], calls)


@pytest.mark.parametrize("name", ["openai-gpt-oss-120b"])
def test_harmony_as_the_model_itself_writes_it(chat, name):
    thought = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
    call = '<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{"city": "Rome"}'
    aside = "<|channel|>commentary<|message|>Looking.<|end|><|start|>assistant"
    for lead, said in ((thought, ""), (thought + aside, "Looking.")):
        assert taken(request(chat), lead + call) == lead + call
        assert parsed(request(chat), lead + call) == ("Hm.", said, [("weather", {"city": "Rome"})])
    asked = request(chat, tools=[], grammar={"type": "regex", "value": "yes|no"})
    assert taken(asked, thought + "yes") is None
    assert parsed(asked, taken(asked, thought + "<|channel|>final<|message|>yes")) == ("Hm.", "yes", [])


@pytest.mark.parametrize("name", ["openai-gpt-oss-120b"])
@pytest.mark.parametrize("tools", [[], TOOLS])
def test_no_header_leaks_from_a_reply_that_has_several_or_is_cut_off(chat, name, tools):
    parts = {"analysis": "Hm.", "commentary": "So:", "final": "Yes"}
    text = "<|end|><|start|>assistant".join(f"<|channel|>{k}<|message|>{v}" for k, v in parts.items())
    asked, tokens = request(chat, tools=tools), re.findall(r"<\|\w+\|>|[^<]+", text)
    assert parsed(asked, text) == ("Hm.", "So:\n\nYes", [])
    for end in range(len(tokens)):
        thought, answer, _ = read(asked, tokens[:end])
        assert "Hm.".startswith(thought) and "So:\n\nYes".startswith(answer)


@pytest.mark.parametrize("name", [*SYNTAXES, "Qwen-Qwen3-0.6B"])
def test_a_name_may_have_the_marks_of_any_script(chat, name):
    calls, form = [("मौसम", {})], chat.format.tools
    asked = request_for(form, tools=[tool(ToolFunction(name="मौसम").name, {})], must_call=True)
    assert parsed(asked, taken(asked, form.write(calls)))[2] == calls


WORD = {"type": "string", "maxLength": 6}
SCHEMAS = {
    "plain": record(text={"type": "string"}, short=WORD, code={"pattern": "^[a-c]{2}\\d$", "type": "string"}),
    "mixed": record(
        a={"anyOf": [WORD, {"type": "null"}]},
        b={"type": ["string", "integer"], "maximum": 5, "minLength": 1},
        c={},
        d={"enum": ["1", 1, "null", "[x", True]},
    ),
    "nested": {
        "properties": {"stops": {"type": "array", "items": {"$ref": "#/$defs/Stop"}, "maxItems": 2}},
        "additionalProperties": {"type": "object", "additionalProperties": {"type": ["null", "string"]}},
        "$defs": {"Stop": record(**{"a:b": WORD, "it's": {"type": "boolean"}})},
    },
    "unique": record(
        note={"type": "string"},
        tags={"type": "array", "items": {"enum": ["a", "[", 1]}, "uniqueItems": True, "minItems": 2},
    ),
}
ROUNDS = 6
BAITS = ["null", "None", "7", "True", "[", "{", "'", '"', "\\", "\n", "é", ",", "a", "]", "}", ")"]


def babble(asked, rng, baits, budget=400):
    """Plays a model that keeps trying to write `baits`, and then to end."""
    guide, data, aim, row = guide_for(asked, BYTES, budget), bytearray(), b"", BYTES._tokens.eos_mask.copy()
    for _ in range(budget):
        guide.fill(row)
        options = tokens_in(row).tolist()
        assert options, f"dead end after {data!r}"
        if EOS in options and rng.random() < 0.7:
            return data.decode()
        if not (aim and aim[0] in options):
            aim = rng.choice([bait for bait in baits if bait[0] in options] or [b""])
        token = aim[0] if aim else rng.choice([each for each in options if each != EOS] or options)
        if token == EOS:
            return data.decode()
        aim = aim[1:]
        data += BYTES.token_bytes[token]
        guide = guide.advance(token)
    return None


def baits_for(form):
    tags = form.tags
    marks = (
        [tags.closing, tags.separator, *(text for quote in tags.quotes for text in quote[:2])] if tags else []
    )
    return [text.encode() for text in [*BAITS, *marks, *(mark.strip() for mark in marks)] if text]


@pytest.mark.parametrize("name", SYNTAXES)
def test_whatever_the_grammar_allows_comes_back_as_valid_json(chat, name):
    form, rng, seen = chat.format.tools, random.Random(0), set()
    for schema_name, schema in SCHEMAS.items():
        asked = request_for(form, tools=[tool(schema_name, schema)], must_call=True)
        for text in filter(None, (babble(asked, rng, baits_for(form)) for _ in range(ROUNDS))):
            for called, arguments in parsed(asked, text)[2]:
                assert validator(schema).is_valid(arguments), text
                seen.add(called)
    assert seen == SCHEMAS.keys()


@pytest.mark.parametrize("name", SYNTAXES)
def test_a_value_with_the_syntax_s_own_markers_survives_or_is_barred(chat, name):
    form = chat.format.tools
    asked = request_for(form, tools=TOOLS, must_call=True)
    survived = 0
    for mark in {text.strip() for text in form.texts()}:
        calls = [("weather", {"city": f"a{mark}b", "zip": "1"})]
        if taken(asked, text := form.write(calls)) == text:
            assert parsed(asked, text)[2] == calls
            survived += 1
    assert survived > 2


@pytest.mark.parametrize("name", ["Qwen3-Coder"])
def test_a_text_is_a_literal_only_where_the_schema_allows_that_kind(chat, name):
    schema = {"properties": {"zip": {"anyOf": [{"type": "string"}, {"type": "null"}]}, "any": {}}}
    asked = request_for(chat.format.tools, tools=[tool("f", schema)], must_call=True)
    for key, text, value in [
        ("zip", "02134\n", "02134"),
        ("zip", "7\n", "7"),
        ("zip", "[a]", "[a]"),
        ("zip", "None\n", None),
        ("any", "7", 7),
        ("any", "7 up\n", "7 up"),
        ("any", '{"a": 1, "b": {"c": 2, "c": [3]}, "a": 4}\n', {"a": 1, "b": {"c": 2}}),
    ]:
        call = f"<tool_call>\n<function=f>\n<parameter={key}>\n{text}</parameter>\n</function>\n</tool_call>"
        assert taken(asked, call) == call
        assert parsed(asked, call)[2] == [("f", {key: value})]


@pytest.mark.parametrize("name", ["Qwen3-Coder", "GLM-4.7-Flash"])
@pytest.mark.parametrize(
    "others",
    [
        {"additionalProperties": {"type": "string"}},
        {"patternProperties": {"^[A-Z]": {"type": "string"}}, "additionalProperties": False},
    ],
)
def test_an_undeclared_key_s_string_may_look_like_a_literal(chat, name, others):
    form, calls = chat.format.tools, [("env", {"PORT": "8080", "DEBUG": "true", "ARGS": "[a]"})]
    asked = request_for(form, tools=[tool("env", others)], must_call=True)
    assert parsed(asked, taken(asked, form.write(calls)))[2] == calls


@pytest.mark.parametrize("name", ["Qwen3-Coder"])
@pytest.mark.parametrize(
    ("schema", "reason"),
    [({"properties": {"a>\nb": {}}}, "can't write the key"), ({"minProperties": 2}, "can't be counted")],
)
def test_what_a_syntax_can_t_say_is_refused(chat, name, schema, reason):
    with pytest.raises(GrammarError, match=reason):
        guide_for(request_for(chat.format.tools, tools=[tool("f", schema)]), BYTES, 10)


INPUTS = {
    "regex": (r"""[a-c"'\\\n<]{2,9}""", r"""[a-c"'\\\n<]{2,9}"""),
    "lark": ('start: line+ "End" LF?\nline: "+" /(.+)/ LF\nLF: "\\n"', r"(\+.+\n)+End\n?"),
}


@pytest.mark.parametrize("syntax", INPUTS)
@pytest.mark.parametrize("name", [*SYNTAXES, "Qwen-Qwen3-0.6B"])
def test_a_custom_tool_gets_text_that_fits_its_grammar(chat, name, syntax):
    (definition, regex), form, rng = INPUTS[syntax], chat.format.tools, random.Random(1)
    custom = {"edit": {"syntax": syntax, "definition": definition}}
    tools = [tool("edit", record(input={"type": "string"}))]
    asked = request_for(form, tools=tools, custom=custom, must_call=True, one_call=True)
    texts = list(
        filter(None, (babble(asked, rng, [*baits_for(form), b"\\n", b"End"]) for _ in range(ROUNDS)))
    )
    for text in texts:
        [(_, given, complete)] = read(asked, text)[2]
        assert complete and re.fullmatch(regex, given), text
        assert read(asked, [text]) == read(asked, text)
    assert texts
