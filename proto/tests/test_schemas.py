"""Schemas as tools export them become the standard ones that their authors meant."""

import copy
import json
import random

import jsonschema
import pytest

from text_generation_proto.schemas import TypeNames, references, standard_schema, with_standard_schema
from text_generation_server.grammar import internal

TEXT, WHOLE, LOST = {"type": "string"}, {"type": "integer"}, {"$ref": "#/$defs/Gone"}


def record(*required, **properties):
    return {"type": "object", "properties": properties} | ({"required": list(required)} if required else {})


def array(items):
    return {"type": "array", "items": items}


PLACES = [
    lambda schema: schema,
    lambda schema: record("a", a=array(schema)),
    lambda schema: {"anyOf": [TEXT, {"prefixItems": [schema]}]},
    lambda schema: {"$ref": "#/$defs/A", "$defs": {"A": schema}},
    lambda schema: {"$ref": "#/components/schemas/A", "components": {"schemas": {"A": schema}}},
    lambda schema: {"additionalProperties": schema, "default": {"type": "str", "enum": None}},
]


def check(given, meant):
    for place in PLACES:
        before = copy.deepcopy(whole := place(given))
        assert standard_schema(whole) == standard_schema(place(meant)) == place(meant)
        assert whole == before
        jsonschema.Draft202012Validator.check_schema(place(meant))


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        (record(a=TEXT | {"required": True}, b=TEXT | {"required": False}), record("a", a=TEXT, b=TEXT)),
        (record("b", a={"required": "true"}, b={"required": False}), record("b", "a", a={}, b={})),
        (
            record(a=record(b={"required": True}) | {"required": True}) | {"required": True},
            record("a", a=record("b", b={})),
        ),
        (TEXT | dict.fromkeys(["enum", "items", "$ref", "description", "maxLength", "required"]), TEXT),
        (TEXT | {"anyOf": [], "allOf": [], "oneOf": []}, TEXT),
        ({"type": "object", "properties": [], "required": {}}, record()),
        (TEXT | {"const": None, "enum": [], "items": None, "default": None}, TEXT | {"default": None}),
        ({"const": None, "items": None}, {"const": None}),
        (TEXT | {"const": None, "maxLength": None}, TEXT),
        (
            {"type": ["string", "null"], "const": None, "title": None},
            {"type": ["string", "null"], "const": None},
        ),
        ({"type": None, "anyOf": [TEXT, {"type": None}]}, {"anyOf": [TEXT, {"type": "null"}]}),
        ({"type": "date", "enum": ["today"]}, TEXT | {"enum": ["today"]}),
        ({"type": "varchar(9)", "maxLength": 3}, TEXT | {"maxLength": 3}),
        ({"type": "list[dict]", "items": {"type": "INT"}}, array(WHOLE)),
    ],
)
def test_keywords_as_exporters_write_them(given, meant):
    check(given, meant)


@pytest.mark.parametrize(
    ("names", "meant"),
    [
        (
            ["str", "STRING", "Text", "java.lang.String", "<class 'str'>", "str, optional", "varchar(max)"],
            TEXT,
        ),
        (["VARCHAR(16)", "character varying(16)"], TEXT | {"maxLength": 16}),
        (["int", "BIGINT", "int(11)", "int64", "Long", ["int", "integer"]], WHOLE),
        (["uint8", "INT(11) UNSIGNED"], WHOLE | {"minimum": 0}),
        (["float", "DECIMAL(10, 2)", "double precision", "NUMBER"], {"type": "number"}),
        (["datetime.datetime", "TIMESTAMP(3) WITH TIME ZONE"], TEXT | {"format": "date-time"}),
        (["List[str]", "typing.List[str]", "string[]", "Array<String>", "Tuple[str, ...]"], array(TEXT)),
        (["List<List<int>>", "int[][]"], array(array(WHOLE))),
        (["Dict[str, int]", "HashMap<String, Integer>"], {"type": "object", "additionalProperties": WHOLE}),
        (
            ["Optional[int]", "int | None", ["INTEGER", None], ["int", "NoneType"]],
            {"type": ["integer", "null"]},
        ),
        (["Optional[list[str]]"], {"type": ["array", "null"], "items": TEXT}),
        (["Union[list[int], list[str]]"], {"anyOf": [array(WHOLE), array(TEXT)]}),
        (["Literal['a', 'b']", "ENUM('a','b')"], TEXT | {"enum": ["a", "b"]}),
        (["tuple[int, str]"], {"type": "array", "prefixItems": [WHOLE, TEXT], "minItems": 2, "maxItems": 2}),
        (["INTEGER NOT NULL", "SMALLSERIAL", "TYPE_INT32"], WHOLE),
        (["list of strings", "Array of str", "Collection[str]"], array(TEXT)),
        (["int?", "integer, null"], {"type": ["integer", "null"]}),
        (["timedelta", "INTERVAL"], TEXT | {"format": "duration"}),
        (["any", "Optional[Any]", "TYPE_UNSPECIFIED"], {}),
    ],
    ids=lambda value: value[0] if isinstance(value, list) else "",
)
def test_other_languages_types(names, meant):
    for name in names:
        check({"type": name}, meant)


@pytest.mark.parametrize(
    "schema",
    [
        {"const": None, "default": None, "enum": []},
        TEXT | {"const": None},
        record(required={"type": "boolean"}, type=TEXT, enum=True, anyOf=False),
        {"properties": {"required": True}},
        {"const": {"type": "str", "required": True, "a": None}, "enum": [{"anyOf": []}], "examples": [LOST]},
        *(
            {"type": name}
            for name in ("strng", "List[Shelf]", "Literal[b'a']", r"Literal['\ud83d']", "f(", 7)
        ),
        record(a="string", b=None, c={"$ref": "https://example.com/a.json"}),
        record("a", a=array(LOST)),
        record("a", a={"anyOf": [LOST, {"type": "null"}]}),
        {"not": record(a=LOST)},
        record(a={"$ref": "#A"}, b={"$ref": "B"}, c={"$ref": "c.json"})
        | {"x": [{"$anchor": "A"}, {"$id": "https://example.com/B#"}]},
        record(a={"$id": "a.json", "$ref": "#/$defs/B", "$defs": {"B": TEXT}}),
    ],
)
def test_what_is_standard_or_beyond_guessing_stays(schema):
    assert json.dumps(standard_schema(schema)) == json.dumps(schema)


@pytest.mark.parametrize(
    "lost",
    [
        *(LOST, array(LOST), {"anyOf": [LOST, {"type": "null"}]}, record("c", c=LOST)),
        *({"$ref": name} for name in ("#/$defs/Box", "Box", "Gone", "#Gone")),
    ],
)
def test_the_nearest_optional_property_over_a_lost_reference_is_left_out(lost):
    def whole(**more):
        return record(outer=record("a", a=TEXT, **more)) | {"$defs": {"Box": record("c", c=LOST)}}

    assert standard_schema(whole(b=lost)) == whole(b=False)
    assert standard_schema(whole(b=lost), of_tool=True) == whole()


def test_a_tools_enum_has_no_null_default():
    assert standard_schema(record(a={"enum": ["a"], "default": None}), of_tool=True) == record(
        a={"enum": ["a"]}
    )


def test_a_lost_property_that_is_required_elsewhere_does_not_become_free():
    schema = {"allOf": [record(a=LOST), {"required": ["a"]}]}
    assert not jsonschema.Draft202012Validator(standard_schema(schema, of_tool=True)).is_valid({"a": 1})


@pytest.mark.parametrize("reference", ["#/$defs/B", "#/definitions/B", "B", "#B"])
def test_definitions_are_found_where_nesting_has_put_them(reference):
    inner = record(b={"$ref": reference}) | {"$defs": {"B": {"type": "int"}}}
    validator = jsonschema.Draft202012Validator(standard_schema(record(**{"a/ %": inner})))
    assert [validator.is_valid({"a/ %": {"b": value}}) for value in (1, "1")] == [True, False]


def test_draft_3_means_what_it_did():
    schema = record(a={"$ref": "#/definitions/A"}, b={"type": "any", "required": False}) | {
        "$schema": "http://json-schema.org/draft-03/schema#",
        "definitions": {"A": TEXT | {"required": True}},
    }
    mended = standard_schema(schema)
    assert "draft-04" in mended["$schema"]
    for value in ({}, {"a": ""}, {"a": 1}, {"b": 1}, {"a": "", "b": None}):
        assert jsonschema.Draft4Validator(mended).is_valid(value) == (value.get("a") == "")
    assert "draft-03" in standard_schema(schema | {"extends": {}})["$schema"]


def test_the_schema_is_found_in_every_spelling_of_a_grammar():
    for field in (
        lambda schema: {"type": "json", "value": schema},
        lambda schema: {"type": "json", "value": json.dumps(schema)},
        lambda schema: {"type": "json_object", "schema": schema},
        lambda schema: {"type": "json_schema", "value": {"schema": schema}},
        lambda schema: {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}},
    ):
        assert with_standard_schema(field({"type": "int"})) == field(WHOLE)


def test_a_request_may_hold_only_so_many_compound_names():
    names = TypeNames()
    assert sum(names.read("list[" * 30 + "int" + "]" * 30) is not None for _ in range(600)) == 543
    assert names.read("int") == WHOLE


def test_it_knows_the_subschemas_that_the_grammar_does():
    assert references.SCHEMA_KEYWORDS == internal.SCHEMA_KEYWORDS
    assert references.MAP_KEYWORDS == internal.MAP_KEYWORDS


def test_any_json_gives_json():
    rng = random.Random(0)
    keys = ["type", "required", "properties", "anyOf", "$ref", "$defs", "items", "const", "not", "$id", "a"]
    words = [
        "int",
        "list",
        "Union",
        "Literal",
        "tuple",
        "date",
        "any",
        "None",
        *"[]()|,.1",
        "'a'",
        "...",
        "[]",
    ]
    leaves = [None, True, False, 1, "a", "#/$defs/a", "#/properties", "#/properties/a", "#/anyOf/0", "#/a"]

    def value(depth):
        kind = rng.randrange(6 if depth else 2)
        if kind < 2:
            return rng.choice(leaves) if kind else "".join(rng.choices(words, k=rng.randrange(6)))
        items = [value(depth - 1) for _ in range(rng.randrange(5))]
        return items if kind == 2 else dict(zip(rng.sample(keys, len(items)), items, strict=True))

    for number in range(4000):
        mended = standard_schema(value(4), of_tool=number % 2)
        assert json.loads(json.dumps(mended)) == mended
