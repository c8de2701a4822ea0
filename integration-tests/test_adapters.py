"""LoRA adapters through the launcher and real clients, against peft."""

import json
import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import anthropic
import huggingface_hub
import openai
import peft
import pytest
import text_generation
import torch
from browsing import chromium
from manual import commands, curl
from openai_routes import user
from serving import Server
from text_generation.types import Grammar
from traffic import shards_of, wait_for_health
from transformers import AutoModelForCausalLM
from worker_helpers import eventually

CONFIGS = {
    "sql": {"r": 4, "target_modules": ["q_proj", "v_proj"]},
    "support": {"r": 16, "target_modules": "all-linear", "use_rslora": True},
}
NAMES = [None, *CONFIGS]
PROMPT = "The same start, which is longer than two blocks of the cache, is sent to every adapter. " * 3


@pytest.fixture(autouse=True)
def direct(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_TELEMETRY", True)


@pytest.fixture(scope="module")
def oracles(tiny_model):
    def load(name):
        base = AutoModelForCausalLM.from_pretrained(tiny_model, dtype=torch.float32)
        config = name and peft.LoraConfig(init_lora_weights=False, task_type="CAUSAL_LM", **CONFIGS[name])
        return (peft.get_peft_model(base, config) if config else base).eval()

    torch.manual_seed(0)
    return {name: load(name) for name in NAMES}


@pytest.fixture(scope="module")
def folders(oracles, tmp_path_factory):
    root = tmp_path_factory.mktemp("adapters")
    for name in CONFIGS:
        oracles[name].save_pretrained(root / name)
    return {name: root / name for name in CONFIGS}


@pytest.fixture(scope="module")
def flags(folders):
    return "--lora-adapters", ", ".join(f"{name}={folder}" for name, folder in folders.items())


@pytest.fixture(scope="module")
def served(tiny_model, flags):
    with Server(tiny_model, *flags, "--served-model-name", "base", "--max-total-tokens", 512) as running:
        yield running


@pytest.fixture
def client(served):
    return openai.OpenAI(base_url=f"{served.url}/v1", api_key="unused", max_retries=0)


@pytest.fixture
def check(oracles, tokenizer):
    """That tokens and their logprobs are those of this adapter, and of no other."""

    def logprobs(name, prompt, ids, allowed):
        start = tokenizer(prompt).input_ids
        with torch.no_grad():
            logits = oracles[name](torch.tensor([start + ids[:-1]])).logits[0, len(start) - 1 :]
        return (logits[range(len(ids)), ids] - logits[:, allowed].logsumexp(-1)).tolist()

    def check(name, tokens, prompt=PROMPT, allowed=slice(None)):
        ids, found = map(list, zip(*tokens, strict=True))
        near = [pytest.approx(logprobs(each, prompt, ids, allowed), abs=0.1) == found for each in NAMES]
        assert near == [each == name for each in NAMES]

    return check


def pairs(tokens):
    return [
        (each["id"], each["logprob"]) if isinstance(each, dict) else (each.id, each.logprob)
        for each in tokens
    ]


def test_a_mixed_batch_from_real_clients_has_pefts_logprobs(served, client, check, tokenizer):
    digits = tokenizer.convert_tokens_to_ids(list("0123456789"))
    hub = huggingface_hub.InferenceClient(base_url=served.url, api_key="unused")

    def with_hub(name):
        answer = hub.text_generation(PROMPT, adapter_id=name, max_new_tokens=12, details=True)
        return lambda: check(name, pairs(answer.details.tokens))

    def with_a_grammar(name):
        options = {"grammar": {"type": "regex", "value": "[0-9]{8}"}, "details": True, "max_new_tokens": 12}
        answer = hub.text_generation(PROMPT, adapter_id=name, **options)
        return lambda: check(name, pairs(answer.details.tokens[:8]), allowed=digits)

    def with_openai(name):
        options = {"max_tokens": 0, "echo": True, "logprobs": 0}
        answer = client.completions.create(model=name or "tgi", prompt=PROMPT, **options)
        ids, found = tokenizer(PROMPT).input_ids, answer.choices[0].logprobs.token_logprobs
        assert answer.model == (name or "base")
        return lambda: check(name, zip(ids[1:], found[1:], strict=True), tokenizer.decode(ids[:1]))

    def with_tgis_client(_):  # whose last release can name no adapter
        grammar = Grammar(type="regex", value="[0-9]{8}")
        answer = text_generation.Client(served.url).generate(PROMPT, grammar=grammar, max_new_tokens=12)
        return lambda: check(None, pairs(answer.details.tokens[:8]), allowed=digits)

    calls = [(call, name) for call in (with_hub, with_a_grammar, with_openai) for name in NAMES]
    with ThreadPoolExecutor(len(calls) + 1) as pool:
        for verify in list(pool.map(lambda each: each[0](each[1]), [*calls, (with_tgis_client, None)])):
            verify()


def test_every_candidate_has_the_adapter(served, check):
    details = served.generate(PROMPT, adapter_id="sql", do_sample=True, best_of=3, max_new_tokens=9)[
        "details"
    ]
    for each in (details, *details["best_of_sequences"]):
        check("sql", pairs(each["tokens"]))
    assert " adapter=sql" in served.log
    assert 'tgi_adapter_requests{adapter="sql"}' in served.http.get("/metrics").text


def test_each_has_its_own_prefixes(client):
    def cached(name):
        answer = client.completions.create(model=name, prompt=f"Anew. {PROMPT}", max_tokens=1)
        return answer.usage.prompt_tokens_details.cached_tokens > 0

    assert [cached(name) for name in ("base", "sql", "support") * 2] == [False] * 3 + [True] * 3


def test_every_route_picks_the_same(served, client):
    claude = anthropic.Anthropic(base_url=served.url, api_key="unused")
    chat = {"messages": user("Hi"), "max_tokens": 6}
    prompt = served.http.post("/chat_tokenize", json=chat).json()["templated_text"]
    texts = {
        name: served.generate(prompt, adapter_id=name, max_new_tokens=6)["generated_text"] for name in NAMES
    }
    assert len(set(texts.values())) == len(NAMES)
    for name, text in texts.items():
        for model, extra in ((name or "base", {}), ("tgi", {"adapter_id": name})):
            picks = {"model": model, "extra_body": extra | {"temperature": 0}}
            completion = client.chat.completions.create(**chat, **picks)
            message = claude.messages.create(**chat, **picks)
            response = client.responses.create(input="Hi", max_output_tokens=6, **picks)
            assert {completion.model, message.model, response.model} == {name or "base"}
            assert {completion.choices[0].message.content, message.content[0].text, response.output_text} == {
                text
            }
        follower = client.responses.create(
            input="And?", previous_response_id=response.id, max_output_tokens=1
        )
        assert follower.model == (name or "base")

        native = {"inputs": prompt, "parameters": {"max_new_tokens": 6, "return_full_text": False}}
        assert (
            served.http.post("/invocations", json=native | {"model": name}).json()[0]["generated_text"]
            == text
        )
        whole = {"instances": [native, chat | {"temperature": 0}], "model": name}
        assert served.http.post("/vertex", json=whole).json()["predictions"] == [text, text]
    unnamed = huggingface_hub.InferenceClient(base_url=served.url, api_key="unused")
    assert unnamed.chat_completion(**chat, temperature=0).choices[0].message.content == texts[None]


def test_an_unknown_one_is_refused_with_those_that_are_known(served, client):
    chat, native = {"messages": user("Hi"), "max_tokens": 1}, {"inputs": "Hi"}
    bodies = {
        **dict.fromkeys(("/v1/chat/completions", "/v1/messages", "/chat_tokenize", "/invocations"), chat),
        **{route: {"input": "Hi"} for route in ("/v1/responses", "/v1/responses/input_tokens")},
        **dict.fromkeys(("/", "/generate", "/generate_stream", "/tokenize"), native),
        "/v1/messages/count_tokens": {"messages": user("Hi")},
        "/v1/completions": {"prompt": "Hi"},
    }
    for route, body in bodies.items():
        for fields, statuses in (({"model": "sqll"}, [404]), ({"adapter_id": "sqll"}, [400, 422])):
            answer = served.http.post(
                route, json=body | ({"parameters": fields} if body is native else fields)
            )
            assert answer.status_code in statuses and "'sql', 'support'" in answer.text, route
    with pytest.raises(openai.NotFoundError) as refusal:
        client.models.retrieve("sqll")
    assert refusal.value.code == "model_not_found"


def test_they_are_listed(served, client):
    assert [model.id for model in client.models.list()] == ["base", *CONFIGS]
    assert client.models.retrieve("sql").parent == "base"
    assert served.http.get("/info").json()["lora_adapters"] == list(CONFIGS)


def test_the_manuals_requests(served):
    answers = [json.loads(curl(served.url, words)) for *_, words in commands("curl", page="lora.md")]
    assert answers[0]["generated_text"] and answers[1]["model"] == "support"


@pytest.mark.slow
def test_the_playground_has_a_picker(served):
    with chromium() as browser:
        page = browser.new_page()
        page.goto(f"{served.url}/playground")
        page.get_by_label("Adapter").select_option("support")
        assert '"adapter_id": "support"' in page.inner_text("#snippet")
        with page.expect_request("**/playground/chat") as sent:
            page.click("#run")
        assert sent.value.post_data_json["adapter_id"] == "support"


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["fused", "transformers"])
def test_they_outlast_preemption_and_a_shards_death(tiny_model, flags, check, backend):
    budgets = ["--max-batch-prefill-tokens", 24, "--max-batch-total-tokens", 400]
    with Server(tiny_model, *flags, *budgets, "--num-shard", 2, "--backend", backend) as server:
        streams = [
            server.stream(PROMPT, adapter_id=name, ignore_eos=True, max_new_tokens=300) for name in NAMES
        ]
        starts = list(map(next, streams))
        shards_of(server)[1].kill()
        wait_for_health(server, 503)
        for name, start, stream in zip(NAMES, starts, streams, strict=True):
            check(name, pairs(event["token"] for event in (start, *stream)))
        assert "preempted" in server.log and "Replaying" in server.log and "Replaying 0" not in server.log


@pytest.mark.slow
@pytest.mark.parametrize(("beside", "backend"), [(False, "fused"), (True, "fused"), (True, "transformers")])
def test_the_model_may_be_an_adapter(tiny_model, folders, check, tmp_path, beside, backend):
    for source in [tiny_model] * beside + [folders["support"]]:
        shutil.copytree(source, tmp_path, dirs_exist_ok=True)
    (tmp_path / "chat_template.jinja").write_text("Mine: {{ messages[0].content }}")
    (tmp_path / "generation_config.json").write_text('{"top_k": 1}')
    with Server(tmp_path, "--lora-adapters", f"sql={folders['sql']}", "--backend", backend) as server:
        for name, picked in (("support", None), ("sql", "sql")):
            answer = server.generate(PROMPT, adapter_id=picked, max_new_tokens=8)
            check(name, pairs(answer["details"]["tokens"]))
        drawn = server.generate(PROMPT, adapter_id="sql", do_sample=True, max_new_tokens=8)
        assert drawn["generated_text"] == answer["generated_text"]
        prompt = server.http.post("/chat_tokenize", json={"messages": user("Hi")}).json()["templated_text"]
        assert prompt == "Mine: Hi"
        assert [each["id"] for each in server.http.get("/v1/models").json()["data"]] == [str(tmp_path), "sql"]


@pytest.mark.slow
def test_an_adapters_links_outlast_a_cleaner_but_a_lost_model_ends_the_server(
    tiny_model, folders, check, tmp_path
):
    for source in (tiny_model, folders["support"]):
        shutil.copytree(source, tmp_path, dirs_exist_ok=True)
    sockets = Path(tempfile.mkdtemp())

    def clean_once():
        shutil.rmtree(eventually(lambda: list(sockets.glob("*/*/model/config.json")))[0].parents[2])

    with ThreadPoolExecutor(1) as pool:
        cleaned = pool.submit(clean_once)
        with Server(tmp_path, "--shard-uds-path", sockets / "s") as server:
            cleaned.result()
            shutil.rmtree(sockets)
            shards_of(server)[0].kill()
            wait_for_health(server, 503)
            check("support", pairs(server.generate(PROMPT, max_new_tokens=8)["details"]["tokens"]))
            (tmp_path / "model.safetensors").unlink()
            shards_of(server)[0].kill()
            assert server.process.wait(120) == 1 and "twice in a row" in server.log, server.log
