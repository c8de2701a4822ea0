"""Each limit on a request is a flag, which its refusal names; and waiting has limits too."""

import json
import select
from contextlib import ExitStack

import pytest
from openai_routes import CHAT, COMPLETIONS, user
from serving import Server, token_ids
from wire import connect, refusal, request
from worker_helpers import eventually, freeze_when_busy, long_grammar, workers_below

# It loops for as long as it is told to, and otherwise writes the messages.
TEMPLATE = """{% for a in range(turns or 0) %}{% for b in range(turns) %}{{ "" }}{% endfor %}{% endfor %}
{% for message in messages %}{{ message.content }}{% endfor %}"""


def tools(*names):
    return [{"type": "function", "function": {"name": name}} for name in names]


def grammar(kind, value):
    return {"grammar": {"type": kind, "value": value}}


def nested(depth):
    return {"type": "array", "items": nested(depth - 1)} if depth > 1 else {"type": "integer", "minimum": 0}


def properties(count):
    return {"type": "object", "properties": {f"k{i}": {"type": "null"} for i in range(count)}}


def phrases(size):
    """Its parameters take this many bytes."""
    return {"name": "banned_phrases", "params": {"phrases": ["a" * (size - len('{"phrases":[""]}'))]}}


# For each flag, its value here and the fields of a chat request that is of a given size by that measure.
LIMITS = {
    "--max-stop-sequences": (3, lambda n: {"stop": ["zz"] * n}),
    "--max-stop-length": (5, lambda n: {"stop": "z" * n}),
    "--max-stop-token-ids": (3, lambda n: {"stop_token_ids": list(range(n))}),
    "--max-best-of": (3, lambda n: {"n": n}),
    "--max-top-n-tokens": (3, lambda n: {"logprobs": True, "top_logprobs": n}),
    "--max-messages": (3, lambda n: {"messages": user("a") * n}),
    "--max-tools": (3, lambda n: {"tools": tools(*"abcdefg"[:n])}),
    "--max-tool-name-length": (5, lambda n: {"tools": tools("f" * n)}),
    "--max-warpers": (2, lambda n: {"warpers": [{"name": "dry"}] * n}),
    "--max-warper-bytes": (40, lambda n: {"warpers": [phrases(n)]}),
    "--max-template-characters": (3000, lambda n: {"messages": user("a" * (n - 1))}),
    "--max-schema-bytes": (900, lambda n: grammar("json", '{"type": "null"}'.ljust(n))),
    "--max-schema-depth": (6, lambda n: grammar("json", nested(n))),
    "--max-schema-properties": (4, lambda n: grammar("json", properties(n))),
    "--max-enum-values": (4, lambda n: grammar("json", {"enum": list(range(n))})),
    "--max-regex-bytes": (20, lambda n: grammar("regex", "a" * n)),
    "--max-ebnf-bytes": (200_000, lambda n: grammar("ebnf", 'root ::= "a"'.ljust(n))),
    "--max-choice-bytes": (20, lambda n: grammar("choice", ["a" * (n - 4)])),
    "--max-body-values": (500, lambda n: {"padding": [',["{\\'] * (n - 7)}),
}


@pytest.fixture(scope="module")
def server(tiny_model, tmp_path_factory):
    template = tmp_path_factory.mktemp("template") / "chat.jinja"
    template.write_text(TEMPLATE.replace("\n", " "))
    flags = [each for flag, (limit, _) in LIMITS.items() for each in (flag, limit)]
    flags += ["--tokenizer-config-path", template, "--template-timeout", 1]
    flags += ["--max-batch-size", 1, "--queue-timeout", 6, "--grammar-workers", 1]
    with Server(tiny_model, *flags, "--grammar-compile-timeout", 600) as running:
        yield running


def chat(server, **fields):
    return server.http.post(CHAT, json={"messages": user("a"), "max_tokens": 1} | fields)


@pytest.mark.parametrize("flag", LIMITS)
def test_a_limit_is_exact_and_its_refusal_names_it(server, flag):
    limit, fields = LIMITS[flag]
    assert (allowed := chat(server, **fields(limit))).status_code == 200, allowed.text
    refused = chat(server, **fields(limit + 1))
    assert refused.status_code == (413 if flag == "--max-body-values" else 400)
    assert f"({flag})" in (message := refused.json()["error"]["message"])
    assert f" {limit} " in message


def test_all_tools_share_the_limit_on_a_schemas_size(server):
    many = [{"function": {"name": name, "parameters": {"title": "a" * 300}}} for name in "abc"]
    assert "900 (--max-schema-bytes)" in chat(server, tools=many).text


def test_each_choice_of_each_prompt_takes_a_place(server):
    body = {"prompt": ["a"] * 342, "n": 3, "max_tokens": 1}
    never = server.http.post(COMPLETIONS, json=body)
    assert never.status_code == 400 and "1024 (--max-concurrent-requests)" in never.text
    endless = {"prompt": "a", "n": 2, "ignore_eos": True, "stream": True}
    with server.http.stream("POST", COMPLETIONS, json=endless):
        not_now = server.http.post(COMPLETIONS, json=body | {"prompt": ["a"] * 341})
    assert not_now.status_code == 429 and "--max-concurrent-requests" in not_now.text


def test_a_caller_that_has_every_place_keeps_out_no_other(server):
    body = {"prompt": "a", "max_tokens": 1}
    backlog = {"prompt": ["a"] * 341, "n": 3, "max_tokens": 64, "ignore_eos": True, "stream": True}
    with ExitStack() as held:

        def open_stream(body):
            return held.enter_context(server.http.stream("POST", COMPLETIONS, json=body))

        eventually(lambda: open_stream(backlog).status_code != 429)
        salted = (({}, {name: "a user"}) for name in ("cache_salt", "extra_key"))
        for headers, fields in ({"x-api-key": "another"}, {}), *salted:
            newest = open_stream(body | {"stream": True})
            assert server.http.post(COMPLETIONS, json=body).status_code == 429
            assert server.http.post(COMPLETIONS, json=body | fields, headers=headers).status_code == 200
            assert b"this caller the most" in newest.read()


def test_a_slow_template_is_stopped(server):
    assert (
        "1 s for these messages (--template-timeout)"
        in chat(server, chat_template_kwargs={"turns": 100_000}).text
    )


def test_a_stop_token_ends_the_output_and_is_kept_as_a_stop_string_is(server):
    plain = server.generate("a", max_new_tokens=8)
    ids, texts = token_ids(plain), [token["text"] for token in plain["details"]["tokens"]]
    at = ids.index(ids[4])
    stopped = server.generate("a", stop_token_ids=[ids[at]], ignore_eos=True, max_new_tokens=8)
    assert (token_ids(stopped), stopped["details"]["finish_reason"]) == (ids[: at + 1], "stop_sequence")
    assert stopped["generated_text"] == "".join(texts[: at + 1])
    body = {"prompt": "a", "temperature": 0, "max_tokens": 8, "stop_token_ids": [ids[at]]}
    (choice,) = server.http.post(COMPLETIONS, json=body).json()["choices"]
    assert (choice["text"], choice["finish_reason"]) == ("".join(texts[:at]), "stop")
    assert "an id in `stop_token_ids` is 99999" in server.post("a", stop_token_ids=[99_999]).text
    assert "with `tools`" in chat(server, stop_token_ids=[5], tools=tools("f")).text


def test_a_request_waits_in_the_queue_only_so_long(server):
    endless = server.stream("a", ignore_eos=True)
    next(endless)
    with connect(server, request()) as whole, connect(server, request("/generate_stream")) as streamed:
        assert "6 s (--queue-timeout)" in refusal(whole, 429)
        text = b""
        while not text.endswith(b"0\r\n\r\n"):
            text += streamed.recv(2**16)
        assert json.loads(text.split(b"data:")[1].splitlines()[0])["error_type"] == "overloaded"
    assert "token" in next(endless)  # one that has begun may take any time
    endless.close()


def test_only_so_many_grammars_wait_to_be_compiled(server):
    (worker,) = eventually(lambda: workers_below(server.process.pid))
    slow = long_grammar("a", 2500)
    with ExitStack() as held:

        def send():
            return held.enter_context(connect(server, request(grammar=slow)))

        freeze_when_busy(worker, send)
        for _ in range(63):
            send()
        assert server.generate("a", max_new_tokens=1)
        probe = eventually(lambda: select.select([send()], [], [], 0.3)[0])[0]
        assert "64 requests are waiting for their grammars" in refusal(probe, 429)
    regex = grammar("regex", "again")
    eventually(lambda: server.post("a", max_new_tokens=9, **regex).status_code == 200)
