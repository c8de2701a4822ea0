import random
from itertools import pairwise

import pytest

from text_generation_router.text.detokenize import StopFinder


def cut_at_random(data, rng):
    cuts = sorted(rng.choices(range(len(data) + 1), k=rng.randint(0, len(data))))
    return [data[a:b] for a, b in pairwise([0, *cuts, len(data)])]


@pytest.mark.parametrize("strip", [False, True])
def test_text_ends_at_the_first_stop_string_however_it_is_split(strip):
    rng = random.Random(0)
    for _ in range(1000):
        whole = "".join(rng.choices("abé🦔", k=30))
        stop = ["".join(rng.choices("abé🦔", k=rng.randint(1, 5))) for _ in range(rng.randint(1, 3))]
        expected = kept = next((whole[:end] for end in range(31) if whole[:end].endswith(tuple(stop))), None)
        if kept and strip:
            expected = kept.removesuffix(max(filter(kept.endswith, stop), key=len))

        finder, text = StopFinder(stop, strip), ""
        for piece in cut_at_random(whole, rng):
            text += finder.push(piece)
            if finder.stopped:
                break
        assert (text + finder.flush(), finder.stopped) == (expected if kept else whole, kept is not None)


@pytest.mark.parametrize(("strip", "expected"), [(False, "a."), (True, "a")])
def test_a_special_token_can_stop_the_text_without_being_part_of_it(strip, expected):
    finder = StopFinder([".<end>"], strip)
    assert finder.push("a.") + finder.push("<end>", hidden=True) + finder.flush() == expected
    assert finder.stopped
