"""Random schemas and values over a small world, in which keywords collide often; and the oracle."""

import json
import random
from itertools import permutations, product

import jsonschema

KEYS = ["a", "b", "c", "ab"]
SCALARS = [None, True, False, 0, 1, 2, 3, -1, 6, 0.5, 2.5, "", "a", "b", "ab", "ba", "abc", 'é"']
PATTERNS = ["^a", "b$", "^[ab]$", "b", "^.{2}$", "^(?!a)"]
TYPES = ["null", "boolean", "integer", "number", "string", "array", "object"]


def record(**properties):
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


def validator(schema):
    kind = jsonschema.validators.validator_for(schema)
    return kind(schema, format_checker=kind.FORMAT_CHECKER)


def parse(text):
    """Fails on a repeated key."""

    def build(pairs):
        assert len(dict(pairs)) == len(pairs), text
        return dict(pairs)

    return json.loads(text, object_pairs_hook=build)


def spell(value):
    return json.dumps(value, ensure_ascii=False)


def orderings(value):
    """The value with its keys in every order."""
    if isinstance(value, list):
        yield from map(list, product(*map(orderings, value)))
    elif isinstance(value, dict):
        for keys in permutations(value):
            for values in product(*(orderings(value[key]) for key in keys)):
                yield dict(zip(keys, values, strict=True))
    else:
        yield value


def random_value(rng: random.Random, depth: int = 2):
    kind = rng.random() if depth else 0
    if kind < (0.3 if depth == 2 else 0.75):
        return rng.choice(SCALARS)
    if rng.random() < 0.4:
        return [random_value(rng, depth - 1) for _ in range(rng.randrange(4))]
    return {key: random_value(rng, depth - 1) for key in rng.sample(KEYS, rng.randrange(depth + 2))}


def random_schema(rng: random.Random, depth: int = 3, inside: bool = False):
    """`inside` a property or an item, where a reference to the root is safe."""
    if rng.random() < 0.06:
        return rng.random() < 0.6

    def here():
        return random_schema(rng, depth - 1, inside)

    def below():
        return random_schema(rng, depth - 1, True)

    def keys():
        return rng.sample(KEYS, rng.randint(1, 2))

    def options():
        return [here() for _ in range(rng.randint(2, 3))]

    simple = [
        lambda: {"type": rng.choice(TYPES)},
        lambda: {"type": rng.sample(TYPES, 3)},
        lambda: {"enum": [random_value(rng, 1) for _ in range(rng.randint(1, 4))]},
        lambda: {"const": random_value(rng, 1)},
        lambda: {
            rng.choice(["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"]): rng.randint(0, 5) / 2
        },
        lambda: {"multipleOf": rng.choice([0.5, 2, 3])},
        lambda: {
            rng.choice(["min", "max"]) + rng.choice(["Length", "Items", "Properties"]): rng.randrange(4)
        },
        lambda: {"pattern": rng.choice(PATTERNS)},
        lambda: {"required": keys()},
        lambda: {"dependentRequired": {rng.choice(KEYS): keys()}},
        lambda: {"$ref": "#"} if inside else {},
    ]
    nested = [
        lambda: {"properties": {key: below() for key in keys()}},
        lambda: {"properties": {key: below() for key in keys()}, "additionalProperties": below()},
        lambda: {"patternProperties": {pattern: below() for pattern in rng.sample(PATTERNS, 2)}},
        lambda: {rng.choice(["propertyNames", "additionalProperties", "items", "contains"]): below()},
        lambda: {"prefixItems": [below(), below()]},
        lambda: {"contains": below(), rng.choice(["minContains", "maxContains"]): rng.randrange(3)},
        lambda: {rng.choice(["unevaluatedProperties", "unevaluatedItems"]): rng.choice([False, below()])},
        lambda: {"dependentSchemas": {rng.choice(KEYS): here()}},
        lambda: {"allOf": options()},
        lambda: {"anyOf": options()},
        lambda: {"oneOf": options()},
        lambda: {"not": here()},
        lambda: {"if": here(), "then": here(), "else": here()},
    ]
    schema = {}
    for _ in range(rng.randint(1, 3)):
        schema |= rng.choice(nested if depth and rng.random() < 0.2 * (depth + 1) else simple)()
    return schema
