"""The work for a token doesn't grow with the answer, and the shortcuts that see to it change no mask."""

import json
import random
from itertools import cycle, islice, product

import jsonschema
import pytest
from grammar_helpers import BYTES, accepts, allowed, build, texts

from text_generation_server.grammar import Matcher, Vocabulary
from text_generation_server.grammar._ebnf import lowering
from text_generation_server.grammar._engines import llguidance, llguidance_shuffle
from text_generation_server.grammar._json import arrays
from text_generation_server.grammar._runtime import begun_strings, json_scanner, uniqueness_guard
from text_generation_server.grammar._runtime.text_index import TextIndex
from text_generation_server.grammar.internal import Closer, allowed_tokens

WORDS = ["".join(letters) for length in (1, 2, 3) for letters in product("abc", repeat=length)]
SPELT = Vocabulary(
    [*(bytes([byte]) for byte in range(256)), b"<eos>", *(word.encode() for word in WORDS[3:]), b'",', b'a"'],
    eos_token_ids=[256],
)
WORD = {"type": "string", "pattern": "^[abc]{1,3}$"}
INTEGERS = {"type": "array", "items": {"type": "integer"}}


def unique(items):
    return {"type": "array", "items": items, "uniqueItems": True}


def members(count):
    return json.dumps({"b": 1} | {f"k{n}": 1 for n in range(count)})[:-1]


def test_the_index_of_texts_equals_a_dict_in_every_version():
    rng, versions = random.Random(0), [(TextIndex(), {})]
    word = lambda most: bytes(rng.choices(b"abcd", k=rng.randint(0, most)))  # noqa: E731
    for _ in range(500):
        index, plain = rng.choice(versions[-2:])
        text, bit = word(5) + b'"', 1 << len(plain) // 30
        versions.append((index.adding(text, bit), plain | {text: plain.get(text, 0) | bit}))
    assert len(versions[-1][1]) > 128
    for index, plain in versions[::3]:
        prefix, among = word(2), rng.choice([-1, 1, 2, 12])
        assert all(index.owners(text) == bits for text, bits in plain.items()) and not index.owners(prefix)
        starting = sorted(text for text, bits in plain.items() if text.startswith(prefix) and bits & among)
        assert list(index.starting(prefix, among)) == starting
        rests = sorted({word(3) + b'"' for _ in range(20)})
        assert list(index.completing(prefix, rests)) == [rest for rest in rests if prefix + rest in plain]


@pytest.mark.parametrize(
    "schema",
    [
        unique(WORD),
        unique({"enum": WORDS}),
        unique(unique(WORD) | {"maxItems": 1}),
        {"type": "object", "propertyNames": WORD, "additionalProperties": {"const": 1}},
    ],
    ids=["pattern", "enum", "nested", "keys"],
)
def test_remembered_verdicts_equal_trying_every_token(schema, monkeypatch):
    monkeypatch.setattr(begun_strings, "_FEW", 1)
    matcher, rng = build("json", schema, SPELT, whitespace="compact").matcher(), random.Random(0)
    candidates = [*b'abc"[]{}:,1', *range(257, SPELT.size)]
    for step in range(130):
        mask = allowed(matcher, SPELT)
        assert mask == sorted(token for token in candidates if matcher.validate_tokens([token]))
        if step % 40 == 39:
            matcher.rollback(7)
        else:
            going_on = [token for token in mask if matcher.validate_tokens([token, 256]) < 2]
            assert matcher.accept_tokens([rng.choice(going_on)])


@pytest.mark.parametrize("item", [str, lambda word: {"name": word}], ids=["strings", "objects"])
def test_the_guard_tries_no_more_tokens_late_than_early(item, monkeypatch):
    closed = {"properties": {"name": {"type": "string"}}, "required": ["name"], "additionalProperties": False}
    schema = unique({"type": "string"} if item is str else closed | {"type": "object"})
    matcher, feed, fed = build("json", schema, SPELT).matcher(), uniqueness_guard.feed, []
    monkeypatch.setattr(uniqueness_guard, "feed", lambda *given: fed.append(1) or feed(*given))
    words = random.Random(0).sample(WORDS[12:], 27)
    counts = []
    for number, word in enumerate(words):
        fed.clear()
        for byte in (", " if number else "[").encode() + json.dumps(item(word)).encode():
            assert byte in allowed(matcher, SPELT) and matcher.accept_tokens([byte])
        counts.append(len(fed))
    assert sum(counts[-5:]) < 1.3 * sum(counts[10:15])


@pytest.mark.parametrize("item", [WORD, unique(WORD) | {"maxItems": 1}, {"enum": [1, 10, 12]}])
@pytest.mark.parametrize("most", [0, 2])
def test_setting_the_head_of_a_part_aside_changes_no_mask(item, most, monkeypatch):
    record = {"type": "object", "properties": {"k": item}, "required": ["k"], "additionalProperties": False}

    def masks():
        matcher = build("json", unique(record), SPELT, whitespace="compact").matcher()
        rng, found = random.Random(0), []
        while len(found) < 70 and not matcher.is_complete():
            found.append(mask := allowed(matcher, SPELT))
            going_on = [token for token in mask if matcher.validate_tokens([token, 256]) < 2]
            assert matcher.accept_tokens([rng.choice(going_on or mask)])
        return found

    plain = masks()
    monkeypatch.setattr(json_scanner, "_MOST_UNHASHED", most)
    assert masks() == plain and len(plain) > 20


def test_a_long_item_is_not_copied_for_each_token():
    matcher, text = build("json", unique({"type": "string"})).matcher(), b'"' + b"a" * 1000
    assert matcher.accept_tokens(b"[" + text)
    assert len(matcher._cursor._scans[0].part) <= json_scanner._MOST_UNHASHED
    assert matcher.accept_tokens(b'", ' + text)
    assert not matcher.validate_tokens(b'"') and matcher.accept_tokens(b'a"]')


@pytest.mark.parametrize(
    ("kind", "value", "text"),
    [
        ("ebnf", 'root ::= term ("+" root)?\nterm ::= "x" | "(" root ")"', "x+" * 400 + "x"),
        ("ebnf", 'root ::= "x" rest | "(" root ")"\nrest ::= "+" root | ""', "x+" * 400 + "x"),
        ("ebnf", 'root ::= "(" root ")" root | ""', "()" * 400),
        (
            "json",
            {"properties": {"a": {}, "b": {}}, "required": ["b"], "minProperties": 3},
            members(400),
        ),
        ("json", {"properties": {"a": {}, "b": {}}, "minProperties": 390}, members(400)),
        ("json", INTEGERS | {"contains": {"const": 1}}, "[1" + ", 1" * 400),
        ("json", INTEGERS | {"contains": {"const": 1}, "minContains": 390}, "[1" + ", 1" * 400),
        ("json", INTEGERS | {"prefixItems": [{"const": 1}] * 500}, "[1" + ", 1" * 400),
    ],
    ids=["optional", "mutual", "inner", "keys", "minProperties", "contains", "minContains", "prefixItems"],
)
def test_right_recursion_leaves_the_engine_few_items(kind, value, text, monkeypatch):
    monkeypatch.setattr(llguidance, "_LIMITS", llguidance._LIMITS._replace(items=300, retries=()))
    matcher = build(kind, value, Vocabulary(BYTES.token_bytes[:257], eos_token_ids=[256])).matcher()
    assert matcher.accept_tokens(text.encode())
    assert len(allowed_tokens(matcher)) > 1


@pytest.mark.parametrize("seed", range(15))
def test_turning_a_recursion_round_keeps_the_language(seed, monkeypatch):
    rng = random.Random(seed)
    starts, ends = ['"x"', '"y"', '"x" p "y"', '"y" q'], ["root", "p", "q", "p?", '("x" root)?', '(q | "y")']
    rules = "\n".join(
        f"{name} ::= " + " | ".join([*(f"{rng.choice(starts)} {rng.choice(ends)}" for _ in "ab"), last])
        for name, last in (("root", '"y" "y"'), ("p", '"x"'), ("q", '""'))
    )
    turned = build("ebnf", rules)
    monkeypatch.setattr(lowering, "left_recursive", lambda ir: ir)
    plain = build("ebnf", rules + "\n")
    assert all(accepts(turned, text) == accepts(plain, text) for text in texts("xy", 6))


@pytest.mark.parametrize(
    ("schema", "opening"), [({}, b"["), ({}, b'{"a": ['), (unique({"$ref": "#"}), b"[[], ")]
)
def test_closing_a_deep_text_checks_only_its_inner_part(schema, opening, monkeypatch):
    matcher, budget = build("json", schema).matcher(), 160 * (len(opening) + 1)
    closer, text, checked, validate = Closer(matcher, budget), b"", [], Matcher.validate_tokens
    monkeypatch.setattr(
        Matcher, "validate_tokens", lambda *given: checked.append(given[1]) or validate(*given)
    )
    for token in islice(cycle(opening), budget):
        if not validate(matcher, [token]) or not closer.fits(token):
            token = closer.way_out()
        closer.advance(token)
        assert matcher.accept_tokens([token])
        if matcher.is_terminated():
            break
        text += BYTES.token_bytes[token]
    assert json.loads(text) and text.startswith(opening * 135)
    assert len(checked) > 30 and sum(len(tokens) > 80 for tokens in checked) <= 2  # one for each measure


@pytest.mark.parametrize(
    "limits",
    [
        {"maxProperties": 16},
        {"maxProperties": 21, "minProperties": 5},
        {"minProperties": 3},
        {"minProperties": 31},
        {"minProperties": 5, "additionalProperties": False},
        {"required": [f"a{n}" for n in range(17)], "maxProperties": 21},
    ],
    ids=lambda limits: " ".join(limits),
)
def test_keys_are_counted_exactly_in_blocks(limits, monkeypatch):
    for name, value in {"_BITS": 16, "_BLOCK_BITS": 2, "_BLOCK": 4, "_MANY": 4}.items():
        monkeypatch.setattr(llguidance_shuffle, name, value)
    declared, others = [f"a{n}" for n in range(20)], [f"k{n}" for n in range(33)]
    schema = {"properties": {key: {} for key in declared}, "required": ["a0"]} | limits
    grammar, validator = build("json", schema, key_order="any"), jsonschema.Draft202012Validator(schema)
    mixed = declared[:5] + others[:9] + declared[5:] + others[9:]
    for keys, count in product((declared + others, declared[:1] + others, mixed), range(34)):
        value = dict.fromkeys(keys[:count], 1)
        assert accepts(grammar, json.dumps(value)) == validator.is_valid(value)


@pytest.mark.parametrize("seed", range(12))
def test_arrays_keep_their_language_across_groups(seed, monkeypatch):
    monkeypatch.setattr(arrays, "_STRETCH", 2 + seed % 2)
    monkeypatch.setattr(arrays, "_FEW_MATCHES", 1)
    rng = random.Random(seed)
    some = lambda: {"enum": rng.sample(range(3), 2)}  # noqa: E731
    limits = {"minItems": 4, "maxItems": 5, "minContains": rng.randint(0, 3), "maxContains": 4}
    schema = {"type": "array", "prefixItems": [some() for _ in range(rng.randint(1, 5))]}
    schema |= dict(rng.sample([*limits.items(), ("allOf", [{"contains": some()}])], 3))
    schema |= {"contains": some()} if seed % 4 else {}
    grammar, validator = build("json", schema), jsonschema.Draft202012Validator(schema)
    for _ in range(60):
        value = rng.choices(range(3), k=rng.randint(0, 7))
        assert accepts(grammar, json.dumps(value)) == validator.is_valid(value)


def written(matcher, closer, tokens):
    for token in tokens:
        assert closer.fits(token)
        closer.advance(token)
        assert matcher.accept_tokens([token])


def ending(matcher, closer):
    text = b""
    while (token := closer.way_out()) not in BYTES.eos_token_ids:
        written(matcher, closer, [token])
        text += BYTES.token_bytes[token]
    return text


def test_a_deep_ending_is_not_taken_from_another_beam():
    start = build("json", {"type": "object", "minProperties": 2}).matcher()
    first = Closer(start, 260)
    for key in ("k", ""):
        text = f'{{"{key}": '.encode() + b"[" * 100
        closer = first.fork(matcher := start.copy())
        written(matcher, closer, text)
        assert len(json.loads(text + ending(matcher, closer))) == 2
