import random
import re

import pytest

from text_generation_proto.markers import Markers


@pytest.mark.parametrize("form", [str, str.encode])
def test_a_stream_finds_what_a_search_of_the_whole_text_finds(form):
    rng, outcomes = random.Random(0), set()
    for _ in range(500):
        marker, *pieces = (form("".join(rng.choices("abé", k=rng.randint(1, 4)))) for _ in range(6))
        passed, held, found = 0, form(""), False
        for piece in pieces:
            start, end = Markers((marker,)).find(held + piece)
            found = end is not None
            passed, held = passed + start, (held + piece)[start:]
            if found:
                break
            open_ends = [at for at in range(len(held)) if marker.startswith(held[at:])]
            assert Markers((marker,)).rests(held) == [marker[len(held) - at :] for at in open_ends]
            assert not held or open_ends[0] == 0
        match = re.search(re.escape(marker), form("").join(pieces))
        assert (passed if found else None) == (match and match.start())
        outcomes.add(found)
    assert outcomes == {True, False}


def test_of_several_markers_the_first_is_found_however_the_text_is_cut():
    rng, markers, found = random.Random(0), Markers(("ab", "ccab", "bcb")), set()
    for _ in range(500):
        pieces = ["".join(rng.choices("abc", k=rng.randint(1, 3))) for _ in range(4)]
        passed, held, span = 0, "", None
        for piece in pieces:
            start, end = markers.find(held + piece)
            if end:
                span = passed + start, passed + end
                break
            passed, held = passed + start, (held + piece)[start:]
        match = re.search("ab|ccab|bcb", "".join(pieces))
        assert span == (match and match.span())
        found.add(match and match[0])
    assert found == {None, *markers.texts}
