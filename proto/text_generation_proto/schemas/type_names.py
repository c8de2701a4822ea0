"""Reads other languages' names for types, such as `STRING`, `varchar(16)` or `Optional[List[int]]`."""

import ast
import re
from contextlib import suppress
from typing import Any

Schema = dict[str, Any]

JSON_TYPES = ("string", "integer", "number", "boolean", "array", "object", "null")

_MAX_CHARACTERS = 200  # of one name
_ALL_CHARACTERS = 100_000  # of a request's compound names, a few µs each


def _each(names: str, kind: str, **keywords: Any) -> dict[str, Schema]:
    return {name: {"type": kind, **keywords} for name in names.split()}


# In lower case, without spaces and underscores.
_NAMES: dict[str, Schema] = {
    **{name: {"type": name} for name in JSON_TYPES},
    **_each("str text tinytext mediumtext longtext ntext clob nclob citext", "string"),
    **_each("char nchar character varchar nvarchar varchar2 charactervarying", "string"),
    **_each("bytes bytearray bytea binary varbinary blob tinyblob mediumblob longblob path", "string"),
    **_each("date", "string", format="date"),
    **_each("time timetz", "string", format="time"),
    **_each("datetime datetime2 smalldatetime timestamp timestamptz", "string", format="date-time"),
    **_each("timedelta interval duration", "string", format="duration"),
    **_each("uuid guid uniqueidentifier", "string", format="uuid"),
    **_each("int long short byte tinyint smallint mediumint bigint biginteger year", "integer"),
    **_each("serial smallserial bigserial", "integer"),
    **_each("int2 int4 int8 int16 int32 int64 i8 i16 i32 i64", "integer"),
    **_each("uint uint8 uint16 uint32 uint64 u8 u16 u32 u64 usize unsigned", "integer", minimum=0),
    **_each("float double doubleprecision real dec decimal bigdecimal numeric num money", "number"),
    **_each("float4 float8 float16 float32 float64 f32 f64", "number"),
    **_each("bool", "boolean"),
    **_each("list arraylist arr tuple sequence collection iterable deque vec", "array"),
    **_each("set frozenset hashset", "array", uniqueItems=True),
    **_each("dict ordereddict defaultdict dictionary map mapping hashmap record struct obj", "object"),
    **_each("none nonetype nil", "null"),
    **{name: {} for name in ("any", "enum", "json", "jsonb", "typeunspecified")},
}
# From each language's notation to Python's.
_REWRITES: list[tuple[re.Pattern[str], Any]] = [
    (re.compile(pattern, re.IGNORECASE), replacement)
    for pattern, replacement in [
        (r"<class '([\w.]+)'>", r"\1"),
        (r", *(optional|default)\b.*| with(out)? time zone| not null$|^type_", ""),
        (r"\?$", " | None"),
        (r"^(\w+) of (\w+?)s?$", r"\1[\2]"),
        (r"^(\w+)(\(\d+\))? unsigned$|^unsigned \w+$", "unsigned"),
        (r"^(double|character) (?=precision|varying)", r"\1"),
        (r"<([\w ,.|<>\[\]]*)>", lambda found: f"[{found[1].replace('<', '[').replace('>', ']')}]"),
        (r"\b(\w+)((?:\[\])+)", lambda found: found[2].replace("[]", "list[") + found[1] + found[2][1::2]),
    ]
]


class TypeNames:
    """One serves all the schemas of a request, so that the cost of their compound names is bounded."""

    def __init__(self) -> None:
        self._left = _ALL_CHARACTERS

    def read(self, given: Any) -> Schema | None:
        """The keywords that a value of `type` stands for, or None if it is not understood."""
        options = [self._read_name(each) for each in (given if isinstance(given, list) else [given])]
        return None if None in options else _union([each for each in options if each is not None])

    def _read_name(self, name: Any) -> Schema | None:
        if name is None:
            return _NAMES["null"]
        if not isinstance(name, str) or len(name) > _MAX_CHARACTERS:
            return None
        if (plain := _NAMES.get(_fold(name))) is not None or len(name) >= self._left:
            return plain
        self._left -= len(name) + 1
        for pattern, replacement in _REWRITES:
            name = pattern.sub(replacement, name.strip())
        with suppress(SyntaxError, ValueError, KeyError, MemoryError):  # the last is the parser's own stack
            return _read(ast.parse(name, mode="eval").body)
        return None


def _fold(name: str) -> str:
    return name.lower().replace("_", "").replace(" ", "")


def _name(node: ast.expr) -> str:
    return _fold(node.attr if isinstance(node, ast.Attribute) else getattr(node, "id", ""))


def _read(node: ast.expr) -> Schema:
    match node:
        case ast.Constant(None):
            return _NAMES["null"]
        case ast.BinOp(left, ast.BitOr(), right) | ast.BoolOp(ast.Or(), [left, right]):
            return _union([_read(left), _read(right)])
        case ast.Tuple([_, *_] as options):
            return _union(list(map(_read, options)))
        case ast.Call(name, [ast.Constant(int(length))]) if "char" in _name(name):
            return _read(name) | {"maxLength": length}
        case ast.Call(name, values) if _name(name) == "enum":
            return _listed(values)
        case ast.Call(name, sizes) if all(isinstance(each, ast.Constant | ast.Name) for each in sizes):
            return _read(name)  # digits, which are no bounds
        case ast.Subscript(name, inside):
            return _generic(_name(name), inside.elts if isinstance(inside, ast.Tuple) else [inside])
    return _NAMES[_name(node)]


def _generic(name: str, arguments: list[ast.expr]) -> Schema:
    if name == "literal":
        return _listed(arguments)
    parts = [_read(each) for each in arguments if getattr(each, "value", None) is not ...]
    if name in ("optional", "union"):
        return _union(parts + [_NAMES["null"]] * (name == "optional"))
    outer = _NAMES[name]
    if name == "tuple" and len(parts) == len(arguments) > 1:
        return outer | {"prefixItems": parts, "minItems": len(parts), "maxItems": len(parts)}
    if outer.get("type") == "object":
        _, values = parts
        return outer | {"additionalProperties": values}
    (items,) = parts
    return outer | {{"array": "items"}[outer["type"]]: items}


def _listed(nodes: list[ast.expr]) -> Schema:
    values = [node.value for node in nodes if isinstance(node, ast.Constant)]
    if not values or len(values) < len(nodes) or not all(map(_is_plain, values)):
        raise ValueError
    return _union([_NAMES[_fold(type(value).__name__)] for value in values]) | {"enum": values}


def _is_plain(value: Any) -> bool:
    """An escape could spell a lone surrogate."""
    return value.isprintable() if isinstance(value, str) else isinstance(value, int | None)


def _union(options: list[Schema]) -> Schema:
    """A list of types where that will do, since each keyword but `enum` is about values of one type."""
    options = list({repr(each): each for each in options}.values())
    if len(options) == 1 or {} in options:
        return min(options, key=len)
    kinds = [each.get("type") for each in options]
    flat = [name for kind in kinds for name in (kind if isinstance(kind, list) else [kind])]
    families = {"number" if name == "integer" else name for name in flat}
    is_bare = all(each.keys() == {"type"} for each in options)
    if not is_bare and (None in flat or len(families) < len(flat) or any("enum" in each for each in options)):
        return {"anyOf": options}
    return {key: value for each in options for key, value in each.items()} | {
        "type": list(dict.fromkeys(flat))
    }
