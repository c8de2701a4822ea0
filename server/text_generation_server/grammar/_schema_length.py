"""Refuses a schema whose shortest value is endless or enormous. llguidance would run either."""

import json
import math
from collections import deque
from typing import Any

from ._errors import GrammarError
from ._expr import MAX_REQUIRED_LENGTH

Schema = dict[str, Any] | bool

DEFS = "#/$defs/"


def check_lengths(root: Schema, definitions: list[Schema], pointers: list[str]) -> None:
    """For rewritten schemas, where a reference names an index of `definitions`."""
    lengths = [math.inf] * len(definitions)
    users: list[set[int]] = [set() for _ in definitions]

    def shortest(schema: Schema, owner: int | None) -> float:
        """A lower bound, in characters. Optional parts are measured too, for their own sake."""
        if isinstance(schema, bool):
            return 1
        properties = {name: shortest(part, owner) for name, part in schema.get("properties", {}).items()}
        for part in schema.get("patternProperties", {}).values():
            shortest(part, owner)
        extra = shortest(schema.get("additionalProperties", True), owner)
        extra = 1 if "patternProperties" in schema else extra
        least = schema.get("minItems", 0)
        prefix = [shortest(part, owner) for part in schema.get("prefixItems", ())][:least]
        item = shortest(schema.get("items", True), owner)
        by_type = {
            "object": sum(
                len(name) + properties.get(name, extra) for name in set(schema.get("required", ()))
            ),
            "array": sum(prefix) + (item * (least - len(prefix)) if least > len(prefix) else 0),
            "string": schema.get("minLength", 0),
        }
        types = schema.get("type", "null")
        bounds = [1, min(by_type.get(name, 1) for name in ([types] if isinstance(types, str) else types))]
        for keyword, combine in (("allOf", max), ("anyOf", min), ("oneOf", min)):
            bounds.append(combine([shortest(part, owner) for part in schema.get(keyword, ())], default=1))
        if constants := [schema["const"]] if "const" in schema else schema.get("enum"):
            bounds.append(min(len(c if isinstance(c, str) else json.dumps(c)) for c in constants))
        if "$ref" in schema:
            target = int(schema["$ref"].removeprefix(DEFS))
            bounds.append(lengths[target])
            if owner is not None:
                users[target].add(owner)
        if any(MAX_REQUIRED_LENGTH < length < math.inf for length in (*bounds, *by_type.values())):
            raise GrammarError(
                f'one part of the schema demands more than {MAX_REQUIRED_LENGTH} characters; lower "minItems"'
            )
        return float(max(bounds))

    pending = deque(reversed(range(len(definitions))))
    queued = set(pending)
    while pending:
        queued.remove(index := pending.popleft())
        if (length := shortest(definitions[index], index)) < lengths[index]:
            lengths[index] = length
            pending += users[index] - queued
            queued |= users[index]
    if math.inf in lengths:
        raise GrammarError(
            f'the schema at {pointers[lengths.index(math.inf)]} is unsatisfiable: its "$ref" recursion '
            "never ends; make the recursive part optional"
        )
    shortest(root, None)
