"""The limits on a body's JSON are exact, in every encoding that JSON has."""

import json
import random
import re

import pytest

from text_generation_router.errors import BodyTooLarge, MalformedBody
from text_generation_router.http import json_body
from text_generation_router.http.json_body import load_json
from text_generation_router.throttling import open_account

ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
every_encoding = pytest.mark.parametrize("encoding", ENCODINGS)


def refusal(body):
    with pytest.raises(MalformedBody) as raised:
        load_json(body, 10**6)
    return raised.value


def count_values(value):
    inside = list(value.values()) if isinstance(value, dict) else value if isinstance(value, list) else None
    return 1 if inside is None else 1 + max(sum(map(count_values, inside)), 1)


@every_encoding
@pytest.mark.parametrize("size", [1, 2, 3, 7, 1000])
def test_values_are_counted_outside_strings_wherever_the_slices_end(monkeypatch, size, encoding):
    monkeypatch.setattr(json_body, "_SLICE_CHARACTERS", size)
    rng = random.Random(size)

    def text():  # in UTF-16, the last three hold the bytes of a quote, a comma and a backslash
        return "".join(rng.choices('\\\\",[{\n\u2022\u4e2c\u5c71', k=rng.randrange(6)))

    for _ in range(100):
        value = {text(): [text(), {text(): 1}, [], *(text() for _ in range(rng.randrange(4)))]}
        body, count = json.dumps(value, ensure_ascii=False).encode(encoding), count_values(value)
        assert load_json(body, count) == value
        with pytest.raises(BodyTooLarge):
            load_json(body, count - 1)


@pytest.mark.parametrize(("opening", "closing"), [(b"[", b"]"), (b'{"a":', b"}")])
def test_a_value_may_lie_200_levels_deep(opening, closing):
    deepest = opening * 200 + b"1" + closing * 200
    assert load_json(deepest, 1000) == json.loads(deepest)
    for depth in (201, 100_000):
        assert "200 levels" in str(refusal(opening * depth + b"1" + closing * depth))


def test_an_integer_may_have_4300_digits():
    assert load_json(b"-" + b"9" * 4300, 1) == 1 - 10**4300
    assert str(refusal(b'{"a": [0, %s]}' % (b"9" * 4301))) == "`a.1` is a number of more than 4300 digits"


@every_encoding
@pytest.mark.parametrize("escaped", [True, False])
def test_a_lone_surrogate_is_replaced_and_a_pair_is_text(encoding, escaped):
    def body(value):
        return json.dumps(value, ensure_ascii=escaped).encode(encoding, "surrogatepass")

    assert load_json(body({"🦔": ["é🦔"]}), 10) == {"🦔": ["é🦔"]}
    for value, read in [
        ("\udc00", "\ufffd"),
        ({"a": ["é", "🦔\ud83d", 1]}, {"a": ["é", "🦔\ufffd", 1]}),
        ({"a": {"\ud800": "\udc00\ud800"}}, {"a": {"\ufffd": "\ufffd\ufffd"}}),
        (["a" * 2**18 + "\udfff"], ["a" * 2**18 + "\ufffd"]),
    ]:
        assert load_json(body(value), 10) == read


@pytest.mark.parametrize("kept", [2, 3])
def test_an_emoji_that_was_cut_between_its_bytes_is_replaced(kept):
    half = "🦔".encode()[:kept]
    assert load_json(b'["%s", "%s"]' % (half, half + "🦔".encode()), 10) == ["\ufffd", "\ufffd🦔"]


def test_a_body_that_cannot_be_read_is_told_why():
    assert "can't decode byte 0xe9 in position 4" in str(refusal('"Café"'.encode("latin-1")))
    assert "Expecting value: line 2 column 6" in str(refusal(b'{\n"a": }'))


def test_the_interruptible_parser_reads_what_the_native_one_reads(monkeypatch):
    def outcome(body, others_run):
        with open_account(0, lambda: others_run):
            try:
                return load_json(body, 1000)
            except MalformedBody as error:
                return f"refused: {error}"

    monkeypatch.setattr(json_body, "_NATIVE_CHARACTERS", 0)
    monkeypatch.setattr(json_body, "_PIECE", re.compile(json_body._PIECE.pattern.replace("1024", "2")))
    rng, refused = random.Random(0), 0
    atoms = ["a", "é🦔", r"\n", r"\\", r"\"", r"\u00e9", r"\ud83e", r"\udd94", r"\ud83e\udd94"]
    for _ in range(500):
        text = "".join(rng.choices([*atoms * 9, r"\x", r"\u12", r"\uzzzz", "\n", '"'], k=rng.randrange(12)))
        number = rng.choice(
            ["-1.5e3", "1e999", "-Infinity", "9" * 50] * 9 + ["1٢", "1.٢", "1e٢", "01", "9" * 4301]
        )
        body = f'{{"k": 0, "a": ["{text}", {number}, {{}}, null], "k": "{text}"}}'.encode()
        expected = outcome(body, False)
        assert outcome(body, True) == expected
        refused += isinstance(expected, str)
    assert 50 < refused < 250
