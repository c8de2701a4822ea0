import json
import random

import pytest

from text_generation_proto import json_writer
from text_generation_proto.json_writer import JsonWriter, LazyArray, dumps


def random_value(rng, depth=0):
    kind, size = rng.randrange(6 if depth < 3 else 3), rng.choice([0, 1, 2, 9])
    if kind < 3:
        return ['é"\\🦔\n' * size * 30, 10 ** (size * 30), rng.choice([None, True, 0.5])][kind]
    items = [random_value(rng, depth + 1) for _ in range(size)]
    return [items, tuple(items), {f"é{rng.random()}": item for item in items}][kind - 3]


@pytest.mark.parametrize(
    "options", [{}, {"ensure_ascii": False, "separators": (",", ":")}, {"sort_keys": True}, {"indent": 1}]
)
def test_the_pieces_join_to_what_json_writes(monkeypatch, options):
    monkeypatch.setattr(json_writer, "_PIECE_VALUES", 32)
    rng = random.Random(0)
    for value in [random_value(rng) for _ in range(60)]:
        assert dumps(value, **options) == json.dumps(value, **options)


def test_no_piece_is_large_and_a_lazy_array_is_made_as_it_is_written():
    made = []
    lazy = LazyArray(lambda item: made.append(item) or [item], range(20_000), 2)
    pieces = JsonWriter().pieces({"lazy": lazy, "text": "a" * 10**6, "numbers": [10**1000] * 500})
    first = [next(pieces) for _ in range(4)]
    assert 0 < len(made) < 2000
    assert max(map(len, rest := list(pieces))) <= 2**17
    assert json.loads("".join(first + rest))["lazy"] == [[item] for item in range(20_000)]


def test_a_deep_value_is_not_measured_at_every_level(monkeypatch):
    measured, is_small = [], json_writer.is_small
    monkeypatch.setattr(json_writer, "is_small", lambda value: measured.append(1) or is_small(value))
    value = [0] * 5000
    for _ in range(190):
        value = [value]
    assert dumps(value) == json.dumps(value) and len(measured) < 40
