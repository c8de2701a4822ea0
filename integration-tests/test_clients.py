"""The clients that people use with TGI and with OpenAI, changed in nothing but their URL."""

import json
import re
from pathlib import Path
from typing import Literal

import huggingface_hub
import instructor
import openai
import pytest
import text_generation
from huggingface_hub.errors import BadRequestError, ValidationError
from openai_routes import user
from pydantic import BaseModel, Field
from serving import SMOLLM
from text_generation.types import Grammar

PROMPT = "The capital of France is"
TRIP = user("I go to Oslo for 3 days.")
BOTH_WAYS = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


class Trip(BaseModel):
    city: Literal["Oslo", "Rome"]
    days: int = Field(ge=1, le=9)


BOOK = {"type": "function", "function": {"name": "book", "parameters": Trip.model_json_schema()}}


@pytest.fixture(autouse=True)
def direct(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_TELEMETRY", True)


@pytest.fixture
def hub(server):
    return huggingface_hub.InferenceClient(base_url=server.url, api_key="unused")


@pytest.fixture
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0) as opened:
        yield opened


@pytest.fixture
def old(server):
    return text_generation.Client(server.url, timeout=120)


@pytest.fixture(scope="module")
def greedy(server):
    return server.generate(PROMPT, max_new_tokens=3)["generated_text"]


def test_hub_generates_text(hub, greedy):
    assert hub.text_generation(PROMPT, max_new_tokens=3, return_full_text=False) == greedy
    assert "".join(hub.text_generation(PROMPT, max_new_tokens=3, stream=True)) == greedy
    details = hub.text_generation(
        PROMPT, max_new_tokens=3, details=True, decoder_input_details=True, top_n_tokens=2
    ).details
    assert "".join(token.text for token in details.prefill) == PROMPT
    assert (details.finish_reason, [len(top) for top in details.top_tokens]) == ("length", [2, 2, 2])


@BOTH_WAYS
def test_hub_generates_under_a_grammar(hub, stream):
    def generate(kind, value):
        grammar = {"type": kind, "value": value}
        answer = hub.text_generation(
            PROMPT, grammar=grammar, max_new_tokens=24, details=True, stream=stream, return_full_text=False
        )
        last = list(answer)[-1] if stream else answer
        assert last.details.finish_reason == "eos_token"
        return last.generated_text

    assert Trip.model_validate_json(generate("json", Trip.model_json_schema()))
    assert re.fullmatch(" [A-Z][a-z]{4}", generate("regex", " [A-Z][a-z]{4}"))


@BOTH_WAYS
def test_hub_raises_its_typed_errors(hub, stream):
    with pytest.raises(ValidationError, match="top_p"):
        list(hub.text_generation(PROMPT, top_p=1.5, stream=stream))
    with pytest.raises(ValidationError, match="grammar"):
        list(hub.text_generation(PROMPT, grammar={"type": "regex", "value": "("}, stream=stream))
    with pytest.raises(BadRequestError, match="top_p"):
        list(hub.chat_completion(TRIP, top_p=1.5, stream=stream))


@BOTH_WAYS
def test_hub_calls_a_tool(hub, stream):
    answer = hub.chat_completion(
        TRIP, tools=[BOOK], tool_choice={"function": {"name": "book"}}, max_tokens=40, seed=1, stream=stream
    )
    choices = [chunk.choices[0] for chunk in answer] if stream else answer.choices
    calls = [call for each in choices for call in (each.delta if stream else each.message).tool_calls or ()]
    assert (calls[0].function.name, choices[-1].finish_reason) == ("book", "tool_calls")
    assert Trip.model_validate_json("".join(call.function.arguments for call in calls))


@BOTH_WAYS
def test_hub_answers_in_a_format(hub, stream):
    form = {"type": "json_schema", "json_schema": {"name": "trip", "schema": Trip.model_json_schema()}}
    answer = hub.chat_completion(TRIP, response_format=form, max_tokens=24, seed=1, stream=stream)
    if stream:
        text = "".join(chunk.choices[0].delta.content or "" for chunk in answer)
    else:
        text = answer.choices[0].message.content
    assert Trip.model_validate_json(text)


def test_openai_parses_into_a_model_whole_and_streamed(client):
    options = {"model": "gpt-4o", "messages": TRIP, "response_format": Trip, "temperature": 0}
    client.chat.completions.parse(**options)  # so that both find the prompt in the cache
    whole = client.chat.completions.parse(**options)
    with client.chat.completions.stream(**options, stream_options={"include_usage": True}) as stream:
        streamed = stream.get_final_completion()
    assert isinstance(whole.choices[0].message.parsed, Trip)
    assert streamed.choices[0].message.parsed == whole.choices[0].message.parsed
    assert (streamed.choices[0].message.role, streamed.usage) == ("assistant", whole.usage)


def test_the_example_in_the_docs_gives_what_it_says(server, capsys):
    page = (Path(__file__).parents[1] / "docs" / "openai.md").read_text()
    code = re.search(r"```python\n(.*?)```", page, re.S)[1]
    exec(code.replace("http://127.0.0.1:3000", server.url), {"__name__": "example"})
    assert capsys.readouterr().out.strip() == code.rpartition("# ")[2].strip()


def test_openai_accumulates_choices_and_their_logprobs(client):
    options = {"model": "m", "messages": TRIP, "n": 2, "seed": 4, "max_tokens": 4, "logprobs": True}
    whole = client.chat.completions.create(**options)
    with client.chat.completions.stream(**options) as stream:
        streamed = stream.until_done().current_completion_snapshot
    assert len(whole.choices) == 2
    for one, other in zip(whole.choices, streamed.choices, strict=True):
        assert one.message.content == other.message.content != ""
        assert "".join(entry.token for entry in other.logprobs.content) == one.message.content


@BOTH_WAYS
def test_openai_runs_a_tool_loop(client, tokenizer, stream):
    tools, messages, ids = [openai.pydantic_function_tool(Trip, name="book")], list(TRIP), []

    def turn(**options):
        options |= {"model": "m", "messages": messages, "tools": tools, "temperature": 0, "max_tokens": 40}
        if not stream:
            return client.chat.completions.parse(**options).choices[0]
        with client.chat.completions.stream(**options) as events:
            return events.get_final_completion().choices[0]

    for result in ("sold out", "booked"):
        choice = turn(tool_choice="required", parallel_tool_calls=False)
        (call,) = choice.message.tool_calls
        assert (choice.finish_reason, call.type, call.function.name) == ("tool_calls", "function", "book")
        assert isinstance(call.function.parsed_arguments, Trip)
        ids.append(call.id)
        messages += [choice.message, {"role": "tool", "tool_call_id": call.id, "content": result}]
    assert [len(each) for each in set(ids)] == [9, 9]

    # Left to itself, a model this small repeats its calls.
    braces = [token for text, token in tokenizer.get_vocab().items() if text.startswith("{")]
    last = turn(stop=[" ", "\n"], logit_bias=dict.fromkeys(braces, -100))
    assert (last.finish_reason, last.message.tool_calls) == ("stop", None)
    assert last.message.content


@BOTH_WAYS
def test_openai_completes_text(client, greedy, stream):
    answer = client.completions.create(model="m", prompt=PROMPT, max_tokens=3, temperature=0, stream=stream)
    choices = [chunk.choices[0] for chunk in answer] if stream else answer.choices
    assert ("".join(choice.text for choice in choices), choices[-1].finish_reason) == (greedy, "length")


@BOTH_WAYS
def test_openai_raises_bad_request(client, stream):
    with pytest.raises(openai.BadRequestError, match="--max-total-tokens") as raised:
        client.chat.completions.create(model="m", messages=user("a " * 1500), max_tokens=900, stream=stream)
    assert (raised.value.param, raised.value.type) == ("max_tokens", "invalid_request_error")


@pytest.mark.parametrize(
    ("words", "fields"),
    [
        (3000, {}),
        (300_000, {}),
        (1500, {"max_tokens": 900}),
        (1500, {"extra_body": {"min_tokens": 900}}),
    ],
)
def test_a_prompt_that_is_too_long_is_known_by_its_code_and_its_words(client, words, fields):
    for create, text in (
        (client.chat.completions.create, {"messages": user("a " * words)}),
        (client.completions.create, {"prompt": "a " * words}),
    ):
        with pytest.raises(openai.BadRequestError, match="prompt is too long") as raised:  # for LangChain
            create(model="m", **text, **fields)
        assert raised.value.code == "context_length_exceeded"
        assert "This model's maximum context length is 204" in raised.value.body["message"]  # for LiteLLM


def test_openai_lists_models(client):
    assert [model.id for model in client.models.list()] == [SMOLLM]
    assert client.models.retrieve(SMOLLM).id == SMOLLM


@pytest.mark.parametrize("mode", [instructor.Mode.TOOLS, instructor.Mode.JSON_SCHEMA], ids=str)
def test_instructor_extracts_whole_and_in_parts(client, mode):
    extractor = instructor.from_openai(client, mode=mode)
    options = {"model": "m", "response_model": Trip, "temperature": 0, "max_tokens": 40, "max_retries": 1}
    assert isinstance(extractor.create(messages=user("Oslo, 3 days."), **options), Trip)
    parts = list(extractor.create_partial(messages=user("Oslo, 3 days."), **options))
    assert parts[0].days is None
    assert Trip.model_validate(parts[-1].model_dump())


def test_instructor_in_json_mode_gets_an_object(client, tokenizer):
    """That mode sends no schema, so only the model's own choice of keys could fit a stricter class."""

    class Anything(BaseModel, extra="allow"):
        pass

    _, raw = instructor.from_openai(client, mode=instructor.Mode.JSON).create_with_completion(
        model="m",
        messages=user("Oslo, 3 days."),
        response_model=Anything,
        temperature=0,
        max_retries=1,
        max_tokens=40,
        logit_bias={tokenizer.encode("}")[0]: 100},
    )
    assert isinstance(json.loads(raw.choices[0].message.content), dict)


def test_old_client_generates(old, greedy):
    answer = old.generate(PROMPT, max_new_tokens=3, decoder_input_details=True, top_n_tokens=2)
    assert (answer.generated_text, answer.details.finish_reason) == (greedy, "length")
    assert "".join(token.text for token in answer.details.prefill) == PROMPT
    events = list(old.generate_stream(PROMPT, max_new_tokens=3))
    assert "".join(event.token.text for event in events) == events[-1].generated_text == greedy
    best = old.generate(PROMPT, max_new_tokens=2, do_sample=True, best_of=2)
    assert len(best.details.best_of_sequences) == 1


def test_old_client_uses_grammars_and_raises_its_errors(old):
    grammar = Grammar(type="json", value=Trip.model_json_schema())
    assert Trip.model_validate_json(old.generate(PROMPT, grammar=grammar).generated_text)
    *_, last = old.generate_stream(PROMPT, grammar=Grammar(type="regex", value=" [0-9]{2}"))
    assert re.fullmatch(" [0-9]{2}", last.generated_text)
    for call in (old.generate, old.generate_stream):
        with pytest.raises(text_generation.errors.ValidationError, match="--max-top-n-tokens"):
            list(call(PROMPT, top_n_tokens=1000))
