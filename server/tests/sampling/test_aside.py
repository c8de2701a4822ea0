"""A model that wants words where it may only call a tool or answer in JSON."""

import numpy as np
import pytest
from grammar_helpers import BYTES, EOS
from replies import FORMATS, guide_for, read, request_for, tool
from schema_helpers import record

from text_generation_server.sampling.guides.guide import holds

HERMES = FORMATS["hermes"]
ANSWER, CALL = '{"n": 7}', HERMES.write([("f", {})])
ANSWERED, CALLED = ("", ANSWER, []), ("", "", [("f", "{}", True)])
ASKED = request_for(HERMES, tools=[tool("f", {})], grammar={"type": "json", "value": record(n={"const": 7})})


def written(wish, then="<{", budget=300):
    """By a greedy model that likes the next byte of `wish` best, and after that those of `then`."""
    guide, text, rest = guide_for(ASKED, BYTES, budget), b"", wish.encode()
    while True:
        ranking = [rest[0] if rest else EOS, *then.encode()]
        guide.fill(row := np.empty(BYTES._tokens.words, np.int32))
        if guide.heeds():
            guide.heed_ranking(ranking[: guide.ranks], row)
        token = next(each for each in [*ranking, *range(256), EOS] if holds(row, each))
        if token == EOS:
            return text.decode()
        guide, text, rest = guide.advance(token), text + bytes([token]), rest[token == ranking[0] :]


@pytest.mark.parametrize(
    ("wish", "expected"),
    [
        ("It is 7.", ANSWERED),
        ("Él dice 7.\n\nMore {", ANSWERED),
        ("x" * 500, ANSWERED),
        (f"Let me look.\n\n{CALL}", CALLED),
        (f"Let me look.{CALL}", CALLED),
        (CALL, CALLED),
        (ANSWER, ANSWERED),
    ],
)
def test_its_words_show_which_it_meant_and_are_left_out(wish, expected):
    text = written(wish)
    assert read(ASKED, text) == read(ASKED, [text]) == expected


def test_there_is_no_aside_where_the_mask_would_give_the_answer_or_tokens_are_few():
    assert written("It is 7.", then="{<") == ANSWER
    assert written("It is 7.", budget=100).startswith(CALL)
