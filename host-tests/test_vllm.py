"""The integration in a real vLLM on the CPU. Run it in the environment of environments/vllm.sh.

The V2 runner's kernels go through Triton's interpreter, which is slow, above all when it draws at random.
No request has a seed: with one, a prompt that is read in chunks stops the V1 runner on a CPU.
What no CPU engine does, such as async scheduling, is acted out with vLLM's own classes at the end.
"""

import json
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pydantic
import pytest
import torch
from cases import CASES, MENU, REGEX, TREE
from fastapi import Body, FastAPI
from fastapi.middleware import Middleware
from fastapi.testclient import TestClient
from manual import commands, curl
from vllm import EngineArgs, SamplingParams
from vllm.config import ModelConfig, StructuredOutputsConfig
from vllm.exceptions import VLLMValidationError
from vllm.tokenizers import cached_tokenizer_from_config
from vllm.v1.engine.input_processor import InputProcessor
from vllm.v1.sample.logits_processor import BatchUpdate, MoveDirectionality
from vllm.v1.structured_output.backend_types import StructuredOutputOptions
from vllm_server import CONTEXT, ENVIRONMENT, MODEL, ROOT, serve

from text_generation_server.grammar import GrammarError, Matcher, _compile
from text_generation_server.integrations.vllm.backend import GrammarBackend
from text_generation_server.integrations.vllm.middleware import RefuseBeamSearch
from text_generation_server.integrations.vllm.v1 import GrammarLogitsProcessor

# Nearly a block of the cache, so that each request soon needs a second.
PROMPT = (
    "Here is a list of things that the children saw on their long walk through the old town, and the first:"
)
NOTICE = r"\[grammar error: .+\]"


def regex(pattern, **options):
    return {"type": "regex", "value": pattern, **options}


def body(grammar=None, **fields):
    extra = {} if grammar is None else {"vllm_xargs": {"grammar": json.dumps(grammar)}}
    return {"prompt": PROMPT, "temperature": 0, "max_tokens": 24, **extra, **fields}


def choices(client, request):
    response = client.post("/v1/completions", json=request)
    assert response.status_code == 200, response.text
    return response.json()["choices"]


def answer(client, grammar=None, **fields):
    return choices(client, body(grammar, **fields))[0]


def preemptions(client):
    return float(re.search(r"^vllm:num_preemptions_total\S* (\S+)", client.get("/metrics").text, re.M)[1])


@pytest.fixture(scope="module")
def config():
    return SimpleNamespace(
        model_config=ModelConfig(MODEL, max_model_len=CONTEXT),
        speculative_config=None,
        structured_outputs_config=StructuredOutputsConfig(),
    )


@pytest.fixture(scope="module")
def tokenizer(config):
    return cached_tokenizer_from_config(config.model_config)


@pytest.fixture(scope="module")
def token(tokenizer):
    return tokenizer.convert_tokens_to_ids


@pytest.fixture(scope="module")
def v1(tmp_path_factory):
    with serve("v1", tmp_path_factory.mktemp("v1")) as client:
        yield client


@pytest.fixture(scope="module")
def v2(tmp_path_factory):
    with serve("v2", tmp_path_factory.mktemp("v2")) as client:
        yield client


@pytest.fixture(scope="module", params=["v1", "v2"])
def client(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="module")
def crowd(client):
    """More requests at once than the engine has room for. One client leaves in the middle."""
    requests = {
        "plain": body(max_tokens=6),
        **{name: body(case, max_tokens=69 if name == "tools" else 24) for name, (case, _) in CASES.items()},
        "unspellable": body(regex("a\x04"), max_tokens=48),
        "late plain": body(max_tokens=6),
        "long prompt": body(regex(r" \d{3}"), prompt=PROMPT * 3),
    }

    def leave():
        with client.stream("POST", "/v1/completions", json=body(regex("[a-z ]{99}"), stream=True)) as stream:
            return next(stream.iter_lines())

    before = preemptions(client)
    with ThreadPoolExecutor(len(requests) + 1) as pool:
        leaving = pool.submit(leave)
        futures = {name: pool.submit(choices, client, request) for name, request in requests.items()}
    assert '"text"' in leaving.result()
    assert preemptions(client) > before
    return {name: future.result()[0] for name, future in futures.items()}


@pytest.mark.parametrize("name", CASES)
def test_answers_in_a_crowd_pass_their_oracles(crowd, name):
    CASES[name][1](crowd[name]["text"])


def test_plain_requests_in_a_crowd_are_untouched(client, crowd):
    alone = answer(client, max_tokens=6)
    assert crowd["plain"]["text"] == crowd["late plain"]["text"] == alone["text"]
    assert alone["finish_reason"] == "length"


def test_a_prompt_that_is_read_in_chunks(crowd):
    assert re.fullmatch(r" \d{3}", crowd["long prompt"]["text"])


def test_a_grammar_that_the_model_cannot_spell_ends_with_the_reason(crowd):
    assert re.fullmatch(NOTICE, crowd["unspellable"]["text"])
    assert "U+0004" in crowd["unspellable"]["text"]


def test_max_tokens_cuts_an_answer_unless_told_to_close(client):
    closed = answer(client, regex("[a-z ]+ END", on_length="close"), max_tokens=5)
    cut = answer(client, regex("[a-z ]+ END"), max_tokens=5)
    assert re.fullmatch("[a-z ]+ END", closed["text"]) and re.fullmatch("[a-z ]+", cut["text"])
    assert closed["finish_reason"] == cut["finish_reason"] == "length"


def test_the_end_of_the_context_closes_an_answer(client, token):
    grammar = regex("[a-z ]+ END", on_length="close")
    text = answer(client, grammar, prompt=[token("Ġthe")] * (CONTEXT - 4), max_tokens=None)
    assert re.fullmatch("[a-z ]+ END", text["text"])


def test_each_of_n_answers_has_its_own_state(client):
    request = body(regex(r"\d\d!"), n=2, temperature=2, max_tokens=3)
    texts = [each["text"] for each in choices(client, request)]
    assert len(texts) == 2 and all(re.fullmatch(r"\d\d!", text) for text in texts)


def test_a_stop_token_comes_only_where_the_answer_may_end(client, token):
    seven = token("7")
    stopped = answer(client, regex(r"\d{3}"), stop_token_ids=[seven], logit_bias={seven: 100})
    assert re.fullmatch("[0-689]{3}", stopped["text"]) and stopped["stop_reason"] == seven


def test_a_failure_in_the_middle_ends_with_the_reason(client, token):
    failed = answer(client, regex("17"), stop_token_ids=[token("7")], max_tokens=32)
    assert failed["text"] == "1[grammar error: only stop_token_ids can continue the answer]"


def test_min_tokens_gives_way_to_the_grammar(client):
    assert answer(client, regex("yes"), min_tokens=10)["text"] == "yes"


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        (body(regex("(")), "invalid grammar"),
        (body({"type": "json", "value": {"$ref": "#/nowhere"}}), "nowhere"),
        (body({"type": "ebnf", "value": "root ::= missing"}), "missing"),
        (body([{"function": {}}]), "needs a name"),
        (body(vllm_xargs={"grammar": "yes|no"}), "must be JSON"),
        (body(vllm_xargs={"grammar": 7}), "invalid grammar"),
        (body(regex("a,b"), stop=[","]), "stop"),
        (body(regex("a"), structured_outputs={"regex": "b"}), "structured_outputs"),
        (body(regex("a"), use_beam_search=True, n=2), "use_beam_search"),
        (body(regex("a"), use_beam_search="yes", n=2), "use_beam_search"),
        (body(structured_outputs={"regex": "b"}, use_beam_search=True, n=2), "use_beam_search"),
    ],
)
def test_the_front_end_refuses(client, fields, reason):
    response = client.post("/v1/completions", json=fields)
    assert response.status_code == 400 and reason in response.json()["error"]["message"]


def test_beam_search_is_refused_only_beside_a_grammar(v1):
    assert len(choices(v1, body(use_beam_search=True, n=2, max_tokens=2, vllm_xargs={"other": 1}))) == 2
    assert answer(v1, regex("a"), use_beam_search="false")["text"] == "a"
    chat = body(regex("a"), use_beam_search=True, messages=[{"role": "user", "content": "Go on."}])
    del chat["prompt"]
    refused = v1.post("/v1/chat/completions", json=chat)
    assert refused.status_code == 400 and "use_beam_search" in refused.json()["error"]["message"]


def test_the_middleware_refuses_beam_search_by_itself():
    app = FastAPI(middleware=[Middleware(RefuseBeamSearch)])
    app.post("/")(lambda fields=Body(): "passed")  # noqa: B008
    with TestClient(app) as web:
        assert web.post("/", json=body(use_beam_search=True)).json() == "passed"
        refused = web.post("/", json=body(regex("a"), use_beam_search="yes", prompt="Go on. " * 50_000))
    assert refused.status_code == 400 and "use_beam_search" in refused.text


def test_ignore_eos_fills_up_a_whole_answer_with_eos(v1):
    filled = answer(v1, regex("yes"), ignore_eos=True, max_tokens=6)
    assert (filled["text"], filled["finish_reason"]) == ("yes", "length")


@pytest.mark.parametrize("name", CASES)
def test_sampled_chats_pass_their_oracles(v1, name):
    grammar, check = CASES[name]
    request = body(grammar, messages=[{"role": "user", "content": "Go on."}], n=3, temperature=1)
    del request["prompt"]
    replies = v1.post("/v1/chat/completions", json={**request, "max_tokens": 69}).json()["choices"]
    assert len(replies) == 3
    for reply in replies:
        check(reply["message"]["content"])


def test_the_backend_inside_the_engine(v1):
    """vLLM's own backend would write the constant without a space."""
    pair = {"type": "object", "properties": {"a": {"const": [1, 2]}}, "required": ["a"]}
    asked = [
        {"json": pair},
        {"regex": r"\d{3}-[a-c]"},
        {"choice": ["寿司", "🍕"]},
        {"grammar": 'start: "é" "!"'},
    ]
    with ThreadPoolExecutor(len(asked)) as pool:
        texts = [each["text"] for each in pool.map(lambda each: answer(v1, structured_outputs=each), asked)]
    assert texts[0] == '{"a": [1, 2]}' and re.fullmatch(r"\d{3}-[a-c]", texts[1])
    assert texts[2] in ("寿司", "🍕") and texts[3] == "é!"


def test_a_backend_that_fails_ends_one_request_with_an_error(v1, token):
    request = body(structured_outputs={"regex": "17"}, stop_token_ids=[token("7")])
    assert v1.post("/v1/completions", json=request).status_code == 500
    assert answer(v1, structured_outputs={"regex": "17"})["text"] == "17"


def test_the_manuals_request(v2):
    ((_, _, words),) = commands("curl", page="vllm.md")
    reply = json.loads(curl(str(v2.base_url).rstrip("/"), words))
    assert re.fullmatch(" [0-9]{4}", reply["choices"][0]["text"])


def test_the_example():
    command = [sys.executable, ROOT / "examples/integrations/with_vllm.py", "--runner", "v1"]
    environment = {**ENVIRONMENT, "VLLM_CPU_KVCACHE_SPACE": "1", "VLLM_LOGGING_LEVEL": "ERROR"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    city, year, salty = json.loads(done.stdout.splitlines()[-1])
    assert set(json.loads(city)) == {"name", "continent"}
    assert re.fullmatch(r"\d{4}", year) and salty in ("Yes", "No")


# Without an engine.


@pytest.fixture(scope="module")
def shared_processor(config):
    return GrammarLogitsProcessor(config, torch.device("cpu"), False)


@pytest.fixture
def processor(shared_processor):
    shared_processor.update_state(BatchUpdate(0, range(8), [], []))
    return shared_processor


def added(row, grammar, output):
    extra_args = None if grammar is None else {"grammar": grammar}
    return row, SamplingParams(max_tokens=64, extra_args=extra_args), [1], output


def allowed(processor, tokenizer, rows, extra_width=0):
    """For each row, the texts of its tokens; or None if it is untouched."""
    logits = processor.apply(torch.zeros(rows, len(tokenizer) + extra_width))
    finite = [row.isfinite() for row in logits]
    return [None if row.all() else set(tokenizer.batch_decode(row.nonzero().tolist())) for row in finite]


def finish(processor, tokenizer, output):
    while tokenizer.eos_token_id not in output:
        output.append(int(processor.apply(torch.zeros(1, len(tokenizer))).argmax()))
    return tokenizer.decode(output[:-1])


def test_state_follows_rows_that_move(processor, tokenizer):
    rows = [added(0, regex("0"), []), added(1, None, []), added(2, regex("2"), []), added(3, regex("3"), [])]
    processor.update_state(BatchUpdate(4, [], rows, [(0, 1, MoveDirectionality.SWAP)]))
    assert allowed(processor, tokenizer, 4) == [None, {"0"}, {"2"}, {"3"}]
    processor.update_state(BatchUpdate(3, [1], [], [(3, 1, MoveDirectionality.UNIDIRECTIONAL)]))
    assert allowed(processor, tokenizer, 4) == [None, {"3"}, {"2"}, None]
    processor.update_state(
        BatchUpdate(2, [], [added(1, None, [])], [(0, 2, MoveDirectionality.UNIDIRECTIONAL)])
    )
    assert allowed(processor, tokenizer, 3) == [None, None, None]


def test_logits_past_the_tokenizer_are_masked(processor, tokenizer):
    processor.update_state(BatchUpdate(1, [], [added(0, regex("5"), [])], []))
    assert allowed(processor, tokenizer, 1, extra_width=100) == [{"5"}]


def test_a_placeholder_may_be_repaired_until_the_logits_come(processor, tokenizer, token):
    output = [token("1"), -1]
    processor.update_state(BatchUpdate(1, [], [added(0, regex("123"), output)], []))
    output[-1] = token("2")
    assert allowed(processor, tokenizer, 1) == [{"3"}]
    del output[-1]  # as after a failure to load the KV cache
    assert allowed(processor, tokenizer, 1) == [{"2"}]


@pytest.mark.parametrize(("last", "reason"), [(-1, "placeholder"), (100, "forbids")])
def test_a_token_that_the_grammar_cannot_take_ends_the_request(processor, tokenizer, last, reason):
    output = [last]
    processor.update_state(BatchUpdate(1, [], [added(0, regex("123"), output)], []))
    output.append(int(processor.apply(torch.zeros(1, len(tokenizer))).argmax()))
    output[0] = tokenizer.convert_tokens_to_ids("1")
    text = finish(processor, tokenizer, output)
    assert re.fullmatch(f"1{NOTICE}", text) and reason in text


def test_a_step_past_a_stop_token_is_no_failure(processor, tokenizer, token, caplog):
    params = SamplingParams(stop_token_ids=[token("7")], extra_args={"grammar": regex("1")})
    processor.update_state(BatchUpdate(1, [], [(0, params, [1], [token("1"), token("7")])], []))
    assert allowed(processor, tokenizer, 1) == [{tokenizer.eos_token}] and not caplog.records


def test_a_failed_request_stays_failed_after_preemption(processor, tokenizer, token):
    """This grammar would take the start of the notice for its own text."""
    output = [token("a")]
    entry = added(0, regex(".*"), output)
    processor.update_state(BatchUpdate(1, [], [entry], []))
    output.append(int(processor.apply(torch.full((1, len(tokenizer)), torch.nan)).argmax()))
    processor.update_state(BatchUpdate(0, [0], [], []))
    processor.update_state(BatchUpdate(1, [], [entry], []))
    assert finish(processor, tokenizer, output) == "a[grammar error: the logits hold NaN]"


def test_a_bug_ends_one_request(processor, tokenizer, monkeypatch, caplog):
    monkeypatch.setattr(Matcher, "fill_bitmask", lambda *_: 1 / 0)
    processor.update_state(BatchUpdate(1, [], [added(0, regex("1"), output := [])], []))
    assert finish(processor, tokenizer, output) == "[grammar error: ZeroDivisionError]"
    assert "Traceback" in caplog.text


def test_pydantic_models_travel_as_json():
    class Point(pydantic.BaseModel):
        x: int

    given = {"grammar": [{"function": {"name": "move", "parameters": Point}}], "other": 1}
    params = SamplingParams(extra_args=given)
    GrammarLogitsProcessor.validate_params(params)
    (tool,) = json.loads(params.extra_args["grammar"])
    assert tool["function"]["parameters"] == Point.model_json_schema() and params.extra_args["other"] == 1
    assert given["grammar"][0]["function"]["parameters"] is Point


@pytest.mark.parametrize("rival", [{"thinking_token_budget": 0}, {"trace_decode_token_ids": [1]}])
def test_parameters_that_overrule_the_mask_are_refused(rival):
    with pytest.raises(ValueError, match=next(iter(rival))):
        GrammarLogitsProcessor.validate_params(SamplingParams(extra_args={"grammar": regex("a")}, **rival))


def test_v1_does_not_start_without_the_plugin(config, monkeypatch):
    monkeypatch.setenv("VLLM_PLUGINS", "another")
    with pytest.raises(ValueError, match="add text_generation_server to VLLM_PLUGINS"):
        GrammarLogitsProcessor(config, torch.device("cpu"), False)


def front_end(*processors):
    """Returns what vLLM's own input processor makes of a grammar and a salt."""
    arguments = EngineArgs(MODEL, max_model_len=CONTEXT, logits_processors=list(processors))
    process = InputProcessor(arguments.create_engine_config()).process_inputs

    def admitted(grammar, salt=None):
        prompt = {"type": "token", "prompt_token_ids": [5, 6], "cache_salt": salt}
        return process("id", prompt, SamplingParams(extra_args={"grammar": grammar}), ("generate",))

    return admitted


def test_a_grammar_is_refused_where_no_processor_would_enforce_it():
    admitted = front_end()
    assert admitted(None).prompt_token_ids == [5, 6]
    with pytest.raises(VLLMValidationError, match="--logits-processors"):
        admitted(regex("a"))


def test_a_salt_keeps_compiled_grammars_apart(processor, tokenizer, monkeypatch):
    builds, build = [], _compile._build
    monkeypatch.setattr(_compile, "_build", lambda *given: builds.append(given) or build(*given))
    admitted, counts = front_end(GrammarLogitsProcessor), []
    for salt in ("mine", "mine", "yours", None):
        params = admitted(regex("a secret"), salt).sampling_params
        processor.update_state(BatchUpdate(1, [], [(0, params, [5, 6], [])], []))
        processor.apply(torch.zeros(1, len(tokenizer)))
        counts.append(len(builds))
    assert counts == [2, 2, 4, 6]  # in the front end and in the worker


def test_speculative_decoding_is_refused(config):
    drafting = SimpleNamespace(model_config=config.model_config, speculative_config=object())
    with pytest.raises(ValueError, match="speculative decoding"):
        GrammarLogitsProcessor(drafting, torch.device("cpu"), False)


@pytest.fixture(scope="module")
def backend(config, tokenizer):
    return GrammarBackend(config, tokenizer=tokenizer, vocab_size=len(tokenizer) + 40)


def masked(backend, grammar):
    bitmask = backend.allocate_token_bitmask(2)
    grammar.fill_bitmask(bitmask, 1)
    assert bitmask.shape == (2, (backend.vocab_size + 31) // 32) and (bitmask[0] == -1).all()
    return set((bitmask[1, :, None] >> torch.arange(32) & 1).flatten().nonzero().flatten().tolist())


def test_the_backend_s_grammar_moves_both_ways(backend, tokenizer, token):
    one, two, stop, eos = token("1"), token("2"), token("7"), tokenizer.eos_token_id
    grammar = backend.compile_grammar(StructuredOutputOptions.REGEX, "[17]2", {eos, stop})
    assert masked(backend, grammar) == {one}
    assert grammar.validate_tokens([one, two, two]) == [one, two] and grammar.validate_tokens([stop]) == []
    assert not grammar.accept_tokens("id", [one, one]) and masked(backend, grammar) == {one}
    assert grammar.accept_tokens("id", [one, two]) and masked(backend, grammar) == {eos, stop}
    assert not grammar.is_terminated() and grammar.accept_tokens("id", [stop]) and grammar.is_terminated()
    grammar.rollback(2)
    assert not grammar.is_terminated() and masked(backend, grammar) == {two}
    grammar.reset()
    assert masked(backend, grammar) == {one}


@pytest.mark.parametrize(
    ("kind", "spec", "good", "bad"),
    [
        ("JSON", json.dumps(TREE), '{"name": "a", "children": [{"name": "b", "children": []}]}', "{}"),
        ("JSON_OBJECT", "", '{"any": [1]}', "[1]"),
        ("REGEX", REGEX, "1999-12 It is so.", "1999-13 It is so."),
        ("CHOICE", '["a.b", "c"]', "a.b", "axb"),
        ("GRAMMAR", MENU, "Menü: «寿司» → 🍕。", "Menü: «寿司 → 🍕。"),
    ],
)
def test_the_backend_compiles(backend, tokenizer, kind, spec, good, bad):
    grammar = backend.compile_grammar(StructuredOutputOptions[kind], spec)
    assert not grammar.accept_tokens("id", [*tokenizer.encode(bad), tokenizer.eos_token_id])
    assert grammar.accept_tokens("id", [*tokenizer.encode(good), tokenizer.eos_token_id])


def test_the_backend_refuses_structural_tags(backend):
    with pytest.raises(GrammarError, match="structural_tag"):
        backend.compile_grammar(StructuredOutputOptions.STRUCTURAL_TAG, "{}")
