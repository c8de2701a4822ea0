"""Checks a request's JSON against the signature of a warper's class or factory."""

import functools
import inspect
import json
import logging
import sys
import typing
from collections.abc import Callable
from types import SimpleNamespace
from typing import Annotated, Any

from pydantic import ConfigDict, Field, PydanticUserError, TypeAdapter, ValidationError, create_model
from pydantic.fields import FieldInfo
from pydantic.json_schema import GenerateJsonSchema

logger = logging.getLogger(__name__)

_CONFIG = ConfigDict(strict=True, arbitrary_types_allowed=True, allow_inf_nan=False)


class Parameters:
    def __init__(self, factory: Callable[..., Any]) -> None:
        """Raises TypeError or ValueError for a factory that can't be called with keywords."""
        listed = inspect.signature(factory).parameters.values()
        for parameter in listed:
            if parameter.kind is parameter.POSITIONAL_ONLY and parameter.default is parameter.empty:
                raise TypeError(f"its parameter {parameter.name!r} can't be passed by name")
        if [parameter.name for parameter in listed][:2] == ["input_ids", "scores"]:
            raise TypeError("this is a warper itself; name its class, or a function that returns it")
        named = {p.name: p for p in listed if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
        self._wants_tokenizer = named.pop("tokenizer", None) is not None
        self._takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in listed)
        self.names = list(named)

        # Aliases, because pydantic keeps some field names for itself.
        fields: dict[str, Any] = {f"field{i}": _field(p, factory) for i, p in enumerate(named.values())}
        # Other defaults are the factory's to fill in.
        self._defaulted = {name for name, p in named.items() if isinstance(p.default, FieldInfo)}
        self._model = create_model("Parameters", __config__=_CONFIG, **fields)
        self.schema = self._model.model_json_schema(schema_generator=_JsonOnly)
        self.schema["additionalProperties"] = self._takes_any
        del self.schema["title"]
        for name, parameter in named.items():
            if _is_json(parameter.default):
                self.schema["properties"][name]["default"] = parameter.default

    def parse(self, params: str, tokenizer: Any) -> dict[str, Any]:
        """The factory's arguments. Raises ValueError, naming the parameter."""
        arguments: dict[str, Any] = json.loads(params)
        for name in arguments:
            if name not in self.names and (name == "tokenizer" or not self._takes_any):
                raise ValueError(f"there is no parameter {name[:100]!r}")
        try:
            checked = self._model.model_validate_json(params)
        except ValidationError as invalid:
            first = invalid.errors(include_input=False)[0]
            raise ValueError(f"`{'.'.join(map(str, first['loc']))}`: {first['msg']}") from None
        except Exception as error:  # from a validator in an annotation
            raise ValueError(repr(error)) from None
        for field, described in self._model.model_fields.items():
            if described.alias and (described.alias in arguments or described.alias in self._defaulted):
                arguments[described.alias] = getattr(checked, field)
        return arguments | ({"tokenizer": tokenizer} if self._wants_tokenizer else {})


class _JsonOnly(GenerateJsonSchema):
    """Describes a type that JSON can't hold, such as a tensor, as the schema that nothing fits."""

    def handle_invalid_for_json_schema(self, schema: Any, error_info: str) -> dict[str, Any]:
        return {"not": {}}


def unwrapped(factory: Any) -> Any:
    while isinstance(factory, functools.partial):
        factory = factory.func
    return inspect.unwrap(factory)


def _field(parameter: inspect.Parameter, factory: Callable[..., Any]) -> Any:
    kind, alias = _type_of(parameter, unwrapped(factory)), Field(alias=parameter.name)
    if isinstance(parameter.default, FieldInfo):
        return Annotated[kind, parameter.default, alias]
    if parameter.default is parameter.empty:
        return Annotated[kind, alias]
    return Annotated[kind, Field(default_factory=lambda: None), alias]


def _type_of(parameter: inspect.Parameter, factory: Callable[..., Any]) -> Any:
    """Any, where there is no annotation, or one that only a type checker can resolve."""
    if parameter.annotation is parameter.empty:
        return Any
    function = factory.__init__ if inspect.isclass(factory) else factory
    module = sys.modules.get(getattr(factory, "__module__", ""))
    names = {**getattr(module, "__dict__", {}), **getattr(function, "__globals__", {})}
    holder = SimpleNamespace(__annotations__={"value": parameter.annotation})
    try:
        kind = typing.get_type_hints(holder, names, include_extras=True)["value"]
        TypeAdapter(list[kind], config=_CONFIG)  # type: ignore[valid-type]
    except (NameError, AttributeError, SyntaxError, TypeError, PydanticUserError) as error:
        logger.warning("The parameter %r of %r goes unchecked: %s", parameter.name, factory, error)
        return Any
    return typing.Optional[kind] if parameter.default is None else kind  # noqa: UP045


def _is_json(value: object) -> bool:
    try:
        json.dumps(value, allow_nan=False)
    except (TypeError, ValueError):
        return False
    return True
