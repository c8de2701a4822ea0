"""Checks a body against a route's fields, and says which of them is wrong."""

import re
from collections.abc import Mapping
from itertools import takewhile
from typing import Any, NamedTuple, TypeVar

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from text_generation_proto.schemas import TypeNames
from text_generation_router.errors import InvalidRequest
from text_generation_router.http.json_body import FieldPath, field_name

# What pydantic adds to a path to name one option of a union.
_OPTION = re.compile(r"(constrained-)?(str|int|float|bool)|[a-z-]+\[.*|\[key\]|(?:[A-Z][a-z]+){2,}")
# pydantic's messages for these would name Python's types, and our classes.
_IN_JSON_TERMS = {
    **dict.fromkeys(("model_type", "dict_type"), "Input should be an object"),
    "list_type": "Input should be a valid array",
}

_Model = TypeVar("_Model", bound=BaseModel)
Lengths = Mapping[str, tuple[int, str]]  # for the name of a list: the most items, and the flag that says so


class BodyState(NamedTuple):
    """What the validators of one body share."""

    lengths: Lengths
    compared: dict[Any, str | None]  # the unknown names that they have met
    type_names: TypeNames


def validate(model: type[_Model], value: Any, lengths: Lengths | None = None) -> _Model:
    try:
        return model.model_validate(value, context=BodyState(lengths or {}, {}, TypeNames()))
    except ValidationError as invalid:
        errors = invalid.errors(include_input=False, include_url=False)
    # For a union, the option that got furthest is the one that the client meant.
    field = tuple(takewhile(_is_field, errors[0]["loc"]))
    error = max((e for e in errors if _path(e)[: len(field)] == field), key=_closeness)
    name = field_name(_path(error))
    raise InvalidRequest(f"`{name}`: {reason_of(error)}", name)


def reason_of(error: ErrorDetails) -> str:
    return _IN_JSON_TERMS.get(error["type"], error["msg"].removeprefix("Value error, "))


def _is_field(step: str | int) -> bool:
    return isinstance(step, int) or not _OPTION.fullmatch(step)


def _path(error: ErrorDetails) -> FieldPath:
    return tuple(filter(_is_field, error["loc"]))


def _closeness(error: ErrorDetails) -> tuple[int, bool, bool]:
    return len(_path(error)), error["type"] != "missing", not error["type"].endswith("_type")
