"""What pydantic and zod emit."""

import datetime
import enum
import ipaddress
import uuid
from decimal import Decimal
from typing import Annotated, Literal

import pytest
from grammar_helpers import accepts, build, walks
from pydantic import BaseModel, ConfigDict, Field
from schema_helpers import parse, record, spell, validator

# What some versions of pydantic give a Decimal.
DECIMAL = r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"


class Model(BaseModel):
    model_config = ConfigDict(extra="forbid")


class Colour(enum.Enum):
    RED = "red"
    GREEN = "green"


class Cat(Model):
    kind: Literal["cat"]
    lives: int = Field(ge=1, le=9)


class Dog(Model):
    kind: Literal["dog"]
    friend: "Annotated[Cat | Dog, Field(discriminator='kind')] | None" = None


class Collections(Model):
    colours: set[Colour] = Field(min_length=1)
    pair: tuple[bool, int]
    scores: dict[Colour, Annotated[float, Field(gt=0, lt=1)]]


class Scalars(Model):
    price: Decimal = Field(json_schema_extra={"pattern": DECIMAL})
    day: datetime.date
    key: uuid.UUID
    host: ipaddress.IPv4Address


@pytest.mark.parametrize(
    "example",
    [
        Dog(kind="dog", friend=Dog(kind="dog", friend=Cat(kind="cat", lives=9))),
        Collections(colours=set(Colour), pair=(True, -3), scores={Colour.GREEN: 0.5}),
        Scalars(price="84.50", day="2024-02-29", key=uuid.UUID(int=7), host="10.0.0.1"),
    ],
    ids=lambda example: type(example).__name__,
)
def test_pydantic_models(example):
    grammar = build("json", example.model_json_schema())
    assert accepts(grammar, spell(example.model_dump(mode="json")))
    for text in walks(grammar, count=15, steps=300):
        example.model_validate_json(text)


SAFE = {"type": "integer", "minimum": -9007199254740991, "maximum": 9007199254740991}
EMAIL = r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"
STRING = {"type": "string"}


@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        (SAFE, 2**53 - 1, 2**53),
        ({**STRING, "format": "email", "pattern": EMAIL}, "a.b@c.de", "a..b@c.de"),
        ({"anyOf": [{"not": {}}, STRING]}, "a", None),
        ({"allOf": [record(a=SAFE), {"properties": {"a": {"minimum": 1}}}]}, {"a": 1}, {"a": 0}),
        (
            {"type": "object", "propertyNames": {**STRING, "enum": ["x", "y"]}, "additionalProperties": SAFE},
            {"y": 1, "x": 2},
            {"z": 1},
        ),
        (record(a=STRING, b={"$ref": "#/properties/a"}), {"a": "", "b": ""}, {"a": "", "b": 1}),
        ({"type": "array", "items": [STRING], "additionalItems": SAFE, "minItems": 1}, ["a", 1], ["a", "b"]),
        ({"type": "array", "uniqueItems": True, "items": SAFE}, [1, 2], [1, 1]),
    ],
    ids=lambda value: str(value)[:30],
)
def test_zod_schemas(schema, valid, invalid):
    schema = {"$schema": "http://json-schema.org/draft-07/schema#", **schema}
    grammar = build("json", schema)
    assert accepts(grammar, spell(valid))
    assert not accepts(grammar, spell(invalid))
    for text in walks(grammar, count=10, steps=300):
        validator(schema).validate(parse(text))
