"""The directives that llguidance adds to Lark: `%json`, `%regex` and `%llguidance`."""

import json
import re
from collections.abc import Iterator
from typing import Any

from .._errors import GrammarError, brief
from .._ir.expr import Expr, Ref, Rules, alt, repeat, seq, text
from .._json import IRBuilder, lower_schema
from .._size_limits import SizeLimits

# The first two only ever allow more than is generated here.
_OPTIONS = ("no_forcing", "allow_invalid_utf8", "allow_initial_skip", "ignore_once")
_SEPARATORS = {(",", ":"): "compact", (", ", ": "): "spaced"}
_WORD = re.compile(r"\w+|\s+|[^\w\s]+")
_MAX_CHUNKS = 1000  # all their runs must fit in one lexeme


def read_options(written: str) -> set[str]:
    """Those that are on."""
    for name, value in (options := _object(written)).items():
        if name not in _OPTIONS or not isinstance(value, bool):
            raise GrammarError(f"unknown option {brief(name)}; set {', '.join(_OPTIONS)} to true or false")
    return {name for name, value in options.items() if value}


def json_rules(name: str, written: str, sizes: SizeLimits) -> Rules:
    """The rule `name`, and those that it uses."""
    schema = _object(written)
    builder = IRBuilder(_whitespace(schema.get("x-guidance", {})))
    ir = lower_schema(written, builder, extra_keys=False, key_order="declared", sizes=sizes)
    # The guard against repeats reads a whole answer as JSON.
    if ir.uniqueness and (ir.uniqueness.arrays or any(count > 1 for count in _least_sizes(schema))):
        keyword = "uniqueItems" if ir.uniqueness.arrays else "minProperties"
        raise GrammarError(f'"{keyword}" is not supported in %json; remove it, or use a grammar of type json')
    ir = ir.renamed(f"{name} ")
    return ir.terminals | ir.rules | {name: Ref(ir.start)}


def substrings(written: str) -> Expr:
    match list(_object(written).items()):
        case [("substring_chunks", list(chunks))] if all(isinstance(chunk, str) for chunk in chunks):
            pass
        case [("substring_words", str(words))]:
            chunks = _WORD.findall(words)
        case [("substring_chars", str(letters))]:
            chunks = list(letters)
        case _:
            raise GrammarError("%regex takes one of substring_chunks, substring_words and substring_chars")
    if re.search("[\ud800-\udfff]", "".join(chunks)):
        raise GrammarError("%regex holds a lone surrogate; remove it")
    if len(chunks) > _MAX_CHUNKS:
        raise GrammarError(f"%regex may have at most {_MAX_CHUNKS} chunks, words or characters")
    return _runs(chunks)[2]


def _runs(chunks: list[str]) -> tuple[Expr, Expr, Expr]:
    """The runs of chunks from the first, those up to the last, and all. Each may be empty."""
    if len(chunks) < 2:
        return (repeat(text("".join(chunks)), 0, 1),) * 3
    left, right = chunks[: len(chunks) // 2], chunks[len(chunks) // 2 :]
    (left_heads, left_tails, in_left), (right_heads, right_tails, in_right) = _runs(left), _runs(right)
    return (
        alt([left_heads, seq([text("".join(left)), right_heads])]),
        alt([right_tails, seq([left_tails, text("".join(right))])]),
        alt([in_left, in_right, seq([left_tails, right_heads])]),
    )


def _object(written: str) -> dict[str, Any]:
    try:
        value: dict[str, Any] = json.loads(written)
    except ValueError as error:
        raise GrammarError(f"what follows the directive is not JSON: {error}") from None
    return value


def _whitespace(options: Any) -> str:
    known = {"whitespace_flexible": True, "item_separator": ",", "key_separator": ":", "lenient": False}
    if isinstance(options, dict) and options.keys() <= known.keys() | {"coerce_one_of"}:
        flexible, comma, colon, *_ = (known | options).values()
        if layout := _SEPARATORS.get((str(comma), str(colon))):
            return "flexible" if flexible and layout == "compact" else layout
    raise GrammarError('"x-guidance" may only set whitespace_flexible, or add a space to both separators')


def _least_sizes(value: Any) -> Iterator[float]:
    if isinstance(value, dict) and isinstance(least := value.get("minProperties"), int | float):
        yield least
    for part in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from _least_sizes(part)
