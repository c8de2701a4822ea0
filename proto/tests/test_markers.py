import random
import re

import pytest

from text_generation_proto.markers import find_marker, partial_matches


@pytest.mark.parametrize("form", [str, str.encode])
def test_a_stream_finds_what_a_search_of_the_whole_text_finds(form):
    rng, outcomes = random.Random(0), set()
    for _ in range(500):
        marker, *pieces = (form("".join(rng.choices("abé", k=rng.randint(1, 4)))) for _ in range(6))
        passed, held, found = 0, form(""), False
        for piece in pieces:
            start, found = find_marker(held + piece, marker)
            passed, held = passed + start, (held + piece)[start:]
            if found:
                break
            open_ends = [at for at in range(len(held)) if marker.startswith(held[at:])]
            assert list(partial_matches(held, marker)) == open_ends
            assert not held or open_ends[0] == 0
        match = re.search(re.escape(marker), form("").join(pieces))
        assert (passed if found else None) == (match and match.start())
        outcomes.add(found)
    assert outcomes == {True, False}
