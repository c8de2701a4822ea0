"""Hosts beyond ASCII, judged by the `idna` package."""

import random

import idna
import pytest
from grammar_helpers import accepts, allowed, build, smollm2, smollm2_tokenizer
from schema_helpers import spell

FORMATS = pytest.mark.parametrize(("name", "user"), [("idn-hostname", ""), ("idn-email", "Jürgen.用户@")])
HOSTS = [
    "Example.com",
    "www.stadtwerke-münchen.de",
    "bäckerei-müller-straße.example",
    "правительство.рф",
    "παράδειγμα.δοκιμή",
    "tênmiền.vn",
    "例え.テスト",
    "실례.테스트",
]


def assert_masks_allow(schema, values):
    grammar = build("json", {"type": "string"} | schema, smollm2())
    for value in values:
        matcher = grammar.matcher()
        for token in smollm2_tokenizer().encode(spell(value)):
            assert token in allowed(matcher, smollm2()) and matcher.accept_tokens([token]), value
        assert matcher.is_complete()


@FORMATS
def test_usual_hosts_come_through_the_masks(name, user):
    assert_masks_allow({"format": name}, [user + host for host in HOSTS])


@FORMATS
def test_whatever_is_allowed_can_be_encoded(name, user):
    grammar, rng = build("json", {"type": "string", "format": name}), random.Random(0)

    def allows(host):
        return accepts(grammar, spell(user + host))

    codes = [*range(0x80, 0x3200), *range(0x3200, 0xD800, 97)]
    letters = [letter for letter in map(chr, codes) if allows(letter)]
    hosts = [*letters, "Ü.de", "München.de", "-ü.de", "ü-.de", "ab--ü.de", "u\u0308.de", ".".join("한" * 40)]
    for _ in range(3000):
        pool = letters[: rng.choice([150, 300, 400, len(letters)])]
        count, plain = rng.choice([(4, 36), (5, 35), (11, 0), (10, 1), (14, 0), (17, 0), (16, 1), (24, 0)])
        label = rng.sample(pool, count) + rng.choices("abc1-", k=plain)
        hosts.append("".join(rng.sample(label, len(label))))
    taken = [host for host in hosts if allows(host)]
    assert len(taken) > len(letters) + 500
    for host in taken:
        assert len(idna.encode(host)) <= 253


@pytest.mark.parametrize("name", ["hostname", "idn-hostname"])
def test_a_host_can_have_a_pattern_too(name):
    assert_masks_allow({"format": name, "pattern": r"\.de$", "maxLength": 255}, ["www.example.de"])
