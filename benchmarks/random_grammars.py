"""Seeded grammars that are hard to run: counts, look-around, formats and ambiguity, mixed at random."""

import random
from typing import Any

_CLASSES = [".", r"\w", r"\d", r"\s", r"\S", r"\W", "[a-z]", "[A-Za-z0-9]", "[^,]", "[a-z .-]", r"\p{L}"]
_LITERALS = ["a", "e", " ", "-", r"\.", "@", "/", ", ", "the", "é", "://"]
_COUNTS = ["*", "*", "+", "+", "?", "{2}", "{1,3}", "{2,8}", "{12}", "{0,30}", "{1,63}", "{8,}", "{1,255}"]
_FORMATS = ["email", "uri", "uri-reference", "hostname", "ipv6", "date-time", "uuid", "duration", "iri"]
_LENGTHS = [8, 40, 100, 255, 1024, 5000, 65535]
_RULES = ["root", "x", "y"]


def random_grammar(seed: int) -> dict[str, Any]:
    rng, kind = random.Random(seed), ("regex", "json", "ebnf")[seed % 3]
    return {"type": kind, "value": {"regex": _pattern, "json": _schema, "ebnf": _ebnf}[kind](rng)}


def _pattern(rng: random.Random) -> str:
    looks = (f"(?{rng.choice('==!')}.*{_regex(rng, 0)})" for _ in range(rng.choice([0, 0, 0, 1, 3])))
    return "".join([*looks, *(_regex(rng, 2) for _ in range(rng.randint(1, 3)))])


def _regex(rng: random.Random, depth: int) -> str:
    if not depth or rng.random() < 0.4:
        return rng.choice(_LITERALS) if rng.random() < 0.4 else rng.choice(_CLASSES) + rng.choice(_COUNTS)
    parts = [_regex(rng, depth - 1) for _ in range(rng.randint(2, 3))]
    return f"(?:{rng.choice(['', '', '|']).join(parts)}){rng.choice(['', *_COUNTS])}"


def _string(rng: random.Random) -> dict[str, Any]:
    schema: dict[str, Any] = {"type": "string"}
    if rng.random() < 0.7:
        schema["pattern"] = rng.choice(["^", "^", ""]) + _pattern(rng) + rng.choice(["$", "$", ""])
    if rng.random() < 0.3:
        schema["format"] = rng.choice(_FORMATS)
    if rng.random() < 0.6:
        schema["maxLength"] = rng.choice(_LENGTHS)
    if rng.random() < 0.2:
        schema["minLength"] = rng.choice([1, 8, 40])
    return schema


def _schema(rng: random.Random, depth: int = 2) -> dict[str, Any]:
    def below() -> dict[str, Any]:
        return _schema(rng, depth - 1)

    def numbers() -> dict[str, Any]:
        step = rng.choice([0.01, 0.25, 3, 7, 360, 1024])
        return {"type": "number", "multipleOf": step, "minimum": -rng.choice(_LENGTHS), "maximum": 10**9}

    def keyed() -> dict[str, Any]:
        patterns = {f"^{_regex(rng, 1)}{rng.choice(['$', ''])}": below() for _ in range(rng.randint(1, 3))}
        return {"type": "object", "patternProperties": patterns, "minProperties": rng.randrange(3)}

    nested = [
        keyed,
        lambda: {"type": "object", "properties": {key: below() for key in "ab"}, "required": ["a"]},
        lambda: {"type": "object", "propertyNames": _string(rng), "additionalProperties": numbers()},
        lambda: {"type": "array", "items": below(), "minItems": 2, "uniqueItems": rng.random() < 0.5},
        lambda: {rng.choice(["anyOf", "oneOf", "allOf"]): [_string(rng), _string(rng)]},
        lambda: _string(rng) | {"not": _string(rng)},
    ]
    return rng.choice(nested)() if rng.random() < 0.3 * depth else _string(rng)


def _ebnf(rng: random.Random) -> str:
    def body(depth: int) -> str:
        if not depth or rng.random() < 0.3:
            return rng.choice([*_RULES, '"a"', '" "', '"("', '", "', "[a-z]", "[a-z ]+", "[0-9]+", "[^,]"])
        parts = [body(depth - 1) for _ in range(rng.randint(2, 3))]
        return f"({rng.choice([' ', ' ', ' | ']).join(parts)}){rng.choice(['', '', '', *_COUNTS[:9]])}"

    return "\n".join(f"{name} ::= {body(2)} | {body(1)}" for name in _RULES)
