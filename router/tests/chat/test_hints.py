import random
import re

import pytest

from text_generation_router.chat import hints, value_forms

DATE = {"type": "string", "format": "date"}


def record(required=None, **properties):
    return {"properties": properties, "required": list(properties) if required is None else required}


@pytest.mark.parametrize(
    ("schema", "before", "after"),
    [
        (record(name={"type": "string"}), "{name: string}", ""),
        (record(due=DATE), '{due: "YYYY-MM-DD"}', 'Write due as "YYYY-MM-DD".'),
        (
            record(days={"type": "array", "items": {"anyOf": [DATE, {"type": "null"}]}}),
            '{days: ["YYYY-MM-DD" | null, ...]}',
            'Write days as "YYYY-MM-DD".',
        ),
        (record([], a={}, b={}), "{a?: any, b?: any}", ""),
        (
            record(["b"], a={"description": "Rare"}, b=record(["c"], c={}, d={})),
            "{b: {c: any, d?: any}, ...}\nOptional keys: a: any (Rare)",
            "Include only the optional keys that I mentioned.",
        ),
    ],
)
def test_a_schema_comes_before_the_text_and_what_is_easily_missed_after(schema, before, after):
    assert hints.for_schema(schema, None, with_tools=False)[:3] == (f"Answer in JSON: {before}", after, "")


def test_little_follows_the_text_however_large_the_grammar():
    words = [f"option{number}" for number in range(200)]
    for hint in (
        hints.for_schema(record(desk={"enum": words}, **dict.fromkeys(words, DATE)), None, False),
        hints.for_choice(words, False),
        hints.for_regex("|".join(words), False),
    ):
        assert len(hint.after) < 50 and "option199" in hint.before


def test_few_patterns_are_examined_however_many_an_unchecked_schema_has(monkeypatch):
    examined = []
    monkeypatch.setattr(value_forms, "for_pattern", examined.append)
    hints.for_schema({"type": ["string"] * 5000, "pattern": "1"}, None, False)
    assert len(examined) == 7
    hints.for_schema({"anyOf": [{"pattern": "1"}] * 5000}, None, False)
    assert len(examined) < 500


def test_a_list_is_shown_whole_or_not_at_all():
    assert "option0" not in "".join(hints.for_choice([f"option{number}" for number in range(5000)], False))


@pytest.mark.parametrize(
    ("pattern", "form"),
    [
        (r"^\d{4}-\d{2}-\d{2}$", '"YYYY-MM-DD"'),
        (r"(19|20)[0-9]{2}\-(0[1-9]|1[0-2])\-(?:0[1-9]|[12]\d|3[01])", '"YYYY-MM-DD"'),
        (r"^\d{4}-\d{2}-\d{2}T\d{2}:\d{2}:\d{2}\.\d{3}Z$", '"YYYY-MM-DDThh:mm:ssZ" (24h)'),
        (r"^([01]?\d|2[0-3]):[0-5]\d$", '"hh:mm" (24h)'),
        (r"\d{4}-\d\d-\d\dT\d\d:\d\d", '"YYYY-MM-DDThh:mm" (24h)'),
        (r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d (INFO|WARN) \w+", None),
        (r"^[0-5]\d:[0-5]\d$", None),
        (r"\d{3}-\d{2}-\d{4}", None),
        (r"\d{4}-\d{2}-\d{2}-\d{2}", None),
        (r"\d{4}-\d{2}", None),
        (r"\d{2}/\d{2}/\d{4}", None),
    ],
)
def test_patterns_for_dates_and_times_are_recognised(pattern, form):
    assert value_forms.for_pattern(pattern) == form


def test_only_an_answer_that_holds_no_quote_is_opened_with_one():
    assert not hints.for_choice(['5"', "6"], False).lead_in
    assert hints.for_regex(r"\d\d-\w+\.[a-z. -]+", False).lead_in
    atoms = [*'."!#-~^a[][] ', *(f"\\{rest}" for rest in [*'.dwsSWD"t\\', "x22", "042", "u0022"])]
    rng, quoting = random.Random(0), 0
    for _ in range(20_000):
        pattern = "".join(rng.choices(atoms, k=rng.randint(1, 5)))
        if "[[" in pattern or "--" in pattern or "~~" in pattern:  # `re` warns of these
            continue
        try:
            matches = re.search(pattern, '"')
        except re.error:
            continue
        if matches and matches[0]:
            quoting += 1
            assert not hints.for_regex(pattern, False).lead_in, pattern
    assert quoting > 500
