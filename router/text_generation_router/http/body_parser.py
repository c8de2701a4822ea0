"""Keeps large bodies from holding up the event loop.

Parsing and validating can each hold the GIL from start to end, so a thread alone would not help. Their time
goes by the number of values, which is bounded first; and the loop gets a turn between any two large bodies.
"""

import asyncio
import gc
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from pydantic import BaseModel

from text_generation_router.http.json_body import load_json
from text_generation_router.http.validation import Lengths, validate

_INLINE_BYTES = 2**16  # a few milliseconds at worst

_T = TypeVar("_T")
_Model = TypeVar("_Model", bound=BaseModel)


class BodyParser:
    def __init__(self, max_values: int, lengths: Lengths) -> None:
        self._lengths = lengths
        self._max_values = max_values
        self._thread = ThreadPoolExecutor(1, "bodies")
        self._rested_at = 0.0

    async def parse(self, model: type[_Model], body: bytes) -> _Model:
        return await self.run(lambda: self.check(model, load_json(body, self._max_values)), len(body))

    def check(self, model: type[_Model], value: Any) -> _Model:
        return validate(model, value, self._lengths)

    async def run(self, work: Callable[[], _T], size: int) -> _T:
        """For any work whose time goes by the `size` of a body."""
        if size <= _INLINE_BYTES:
            return work()
        return await asyncio.get_running_loop().run_in_executor(self._thread, self._in_turn, work)

    def _in_turn(self, work: Callable[[], _T]) -> _T:
        time.sleep(max(self._rested_at - time.monotonic(), 0))
        start = time.thread_time()
        gc.disable()  # it would go over the growing result again and again
        try:
            return work()
        finally:
            gc.enable()
            self._rested_at = time.monotonic() + time.thread_time() - start
