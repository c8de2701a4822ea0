"""Reads a body into a route's fields."""

from typing import Any, TypeVar

from pydantic import BaseModel

from text_generation_router.http.json_body import load_json
from text_generation_router.http.validation import Lengths, validate
from text_generation_router.throttling import throttled

_Model = TypeVar("_Model", bound=BaseModel)


class BodyParser:
    def __init__(self, max_values: int, lengths: Lengths) -> None:
        self._lengths = lengths
        self._max_values = max_values

    async def parse(self, model: type[_Model], body: bytes) -> _Model:
        return await self.check(model, await throttled(lambda: load_json(body, self._max_values)))

    async def check(self, model: type[_Model], value: Any) -> _Model:
        return await throttled(lambda: validate(model, value, self._lengths))
