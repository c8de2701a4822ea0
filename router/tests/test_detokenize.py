import random
from itertools import pairwise

import pytest

from text_generation_router.detokenize import Detokenizer


def cut_at_random(data, rng):
    cuts = sorted(rng.choices(range(len(data) + 1), k=rng.randint(0, len(data))))
    return [data[a:b] for a, b in pairwise([0, *cuts, len(data)])]


def test_a_split_character_comes_with_the_token_that_completes_it():
    detokenizer = Detokenizer()
    assert [detokenizer.push(piece) for piece in (b"a\xf0\x9f", b"\xa6", b"\x94b")] == ["a", "", "🦔b"]


@pytest.mark.parametrize("seed", range(50))
def test_any_split_of_any_bytes_gives_the_text_of_the_whole(seed):
    rng = random.Random(seed)
    parts = [*(c.encode() for c in "a é鱻🦔\ufffd"), b"\xf0\x9f", b"\x80", b"\xff"]
    data = b"".join(rng.choices(parts, k=20))
    *pieces, final = cut_at_random(data, rng)
    detokenizer = Detokenizer()
    text = "".join(map(detokenizer.push, pieces)) + detokenizer.push(final, last=True)
    assert text == data.decode(errors="replace")


@pytest.mark.parametrize("seed", range(100))
def test_text_ends_with_the_first_stop_string_however_it_is_split(seed):
    rng = random.Random(seed)
    whole = "".join(rng.choices("abé🦔", k=30))
    stop = ["".join(rng.choices("abé🦔", k=rng.randint(1, 5))) for _ in range(rng.randint(1, 3))]
    expected = next((whole[:end] for end in range(31) if whole[:end].endswith(tuple(stop))), None)

    detokenizer, text = Detokenizer(stop), ""
    for piece in cut_at_random(whole.encode(), rng):
        text += detokenizer.push(piece)
        if detokenizer.stopped:
            break
    assert (text, detokenizer.stopped) == (expected or whole, expected is not None)
