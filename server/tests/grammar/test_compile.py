import random
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from grammar_helpers import BYTES, accepts, build

from text_generation_server.grammar import GrammarError, Vocabulary, _cache, _compile, compile_grammar


def nested(depth: int) -> dict:
    schema: dict = {}
    for _ in range(depth):
        schema = {"items": schema}
    return schema


@pytest.mark.parametrize(
    ("grammar", "mentions"),
    [
        (None, "type"),
        ({"type": "regex"}, "value"),
        ({"type": "yaml", "value": ""}, "yaml"),
        ({"type": ["regex"], "value": ""}, "unknown grammar type"),
        ({"type": "regex", "value": "a", "syntax": "lark"}, "syntax"),
        ({"type": "ebnf", "value": "a", "syntax": "abnf"}, "abnf"),
        ({"type": "regex", "value": 5}, "must be a string"),
        ({"type": "regex", "value": "a\ud800"}, "surrogate"),
        ({"type": "regex", "value": "a" * 300_000}, "limit"),
        ({"type": "regex", "value": "(" * 5000 + ")" * 5000}, "nested"),
        ({"type": "ebnf", "value": "root ::= " + "(" * 2000 + ")" * 2000}, "nested"),
        ({"type": "ebnf", "value": " " * 2**21}, "limit"),
        ({"type": "json", "value": None}, "must be an object"),
        ({"type": "json", "value": "{"}, "not valid JSON"),
        ({"type": "json", "value": '{"minimum": NaN}'}, "NaN"),
        ({"type": "json", "value": '{"minimum": 1e999}'}, "minimum"),
        ({"type": "json", "value": "[" * 100_000}, "nested"),
        ({"type": "json", "value": r'{"const": "\ud800"}'}, "D800"),
        ({"type": "json", "value": r'{"pattern": "\ud800"}'}, "surrogate"),
        ({"type": "json", "value": {"const": {1}}}, "not JSON"),
        ({"type": "json", "value": nested(60)}, "nested"),
        ({"type": "json", "value": nested(5000)}, "nested"),
        ({"type": "json_schema", "value": {"type": "object"}}, "schema"),
        ({"type": "json_schema", "value": {"schema": {}, "lenient": True}}, "lenient"),
    ],
)
def test_bad_input_is_a_grammar_error(grammar, mentions):
    with pytest.raises(GrammarError, match=mentions) as refusal:
        compile_grammar(grammar, BYTES)
    assert len(str(refusal.value).encode()) < 500


@pytest.mark.parametrize(
    ("kind", "valid"),
    [
        ("regex", r"(?i)^(?P<n>[a-c\d]{1,3}|\x41\.)+?(?:é|[^\W_])*$"),
        ("ebnf", 'root ::= ("a\\n" | [^b-d\\]] x){1,3} # c\nx ::= "(" root? ")" | .'),
        ("ebnf", '?start: A~1..2 ["b"i start] -> c\nA.2: "a".."c" /x+/i\n%import common.WS\n%ignore WS'),
        ("json", '{"properties":{"a":{"$ref":"#"},"b":{"enum":[1,"x"]}},"items":[{}],"minimum":0.25}'),
    ],
)
def test_damaged_grammars_compile_or_are_refused(kind, valid):
    rng, outcomes = random.Random(0), set()
    for _ in range(300):
        at = rng.randrange(len(valid))
        try:
            build(kind, valid[:at] + rng.choice(["", *valid]) + valid[at + rng.randrange(3) :])
            outcomes.add("compiled")
        except GrammarError:
            outcomes.add("refused")
    assert outcomes == {"compiled", "refused"}


def test_every_spelling_of_a_schema_request():
    schema = {"type": "null"}
    for kind, value in [
        ("json", schema),
        ("json", '{"type": "null"}'),
        ("json_object", schema),
        ("json_schema", {"schema": schema, "name": "nothing", "strict": True}),
    ]:
        assert accepts(build(kind, value), "null") and not accepts(build(kind, value), "1")
    assert accepts(build("json", True), '[1, {"a": null}]')


def test_the_cache_is_per_vocabulary_and_minds_key_order():
    other = Vocabulary([b"", b"a"], eos_token_ids=0)
    assert build("regex", "a") is build("regex", "a") is not build("regex", "a", other)
    assert accepts(build("json", {"properties": {"a": {}, "b": {}}}), '{"a": 1, "b": 1}')
    assert not accepts(build("json", {"properties": {"b": {}, "a": {}}}), '{"a": 1, "b": 1}')


@pytest.mark.parametrize("bound", ["MAX_CACHED_GRAMMARS", "MAX_CACHED_CHARACTERS"])
def test_the_least_recently_used_grammar_goes(monkeypatch, bound):
    monkeypatch.setattr(_cache, bound, 2)
    vocabulary = Vocabulary([b"", b"a", b"b", b"c"], eos_token_ids=0)
    a, b = build("regex", "a", vocabulary), build("regex", "b", vocabulary)
    assert build("regex", "a", vocabulary) is a
    build("regex", "c", vocabulary)
    assert build("regex", "a", vocabulary) is a
    assert build("regex", "b", vocabulary) is not b


def test_identical_compiles_share_one_job_and_block_no_other(monkeypatch):
    started, release, jobs = threading.Event(), threading.Event(), []
    real = _compile._build

    def held(source, vocabulary):
        jobs.append(source.text)
        if source.text == "slow":
            started.set()
            release.wait()
        return real(source, vocabulary)

    monkeypatch.setattr(_compile, "_build", held)
    with ThreadPoolExecutor(4) as pool:
        results = [pool.submit(build, "regex", "slow") for _ in range(4)]
        started.wait()
        try:
            assert accepts(build("regex", "quick"), "quick")
        finally:
            release.set()
    assert len({result.result() for result in results}) == 1
    assert jobs == ["slow", "quick"]


def test_the_package_imports_nothing_heavy():
    code = "import sys, text_generation_server.grammar; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert {"torch", "transformers", "grpc", "text_generation_proto"}.isdisjoint(modules.split())
