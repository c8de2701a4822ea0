"""Keeps large bodies from holding up the event loop.

The JSON parser holds the GIL from start to end, so a thread alone would not help. Its time and memory go
by the number of values, which is bounded first; and the loop gets a turn between any two large bodies.
"""

import asyncio
import gc
import time
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from pydantic import BaseModel

from text_generation_router.errors import BodyTooLarge
from text_generation_router.http.body import as_utf8, parse_body

_INLINE_BYTES = 2**16  # a few milliseconds at worst
_SLICE_BYTES = 2**17  # counted in one go, with the GIL

_Model = TypeVar("_Model", bound=BaseModel)


class BodyParser:
    def __init__(self, max_values: int) -> None:
        self._max_values = max_values
        self._thread = ThreadPoolExecutor(1, "bodies")
        self._rested_at = 0.0

    async def parse(self, model: type[_Model], body: bytes) -> _Model:
        if len(body) <= _INLINE_BYTES:
            return self._parse(model, body)
        return await asyncio.get_running_loop().run_in_executor(self._thread, self._in_turn, model, body)

    def _in_turn(self, model: type[_Model], body: bytes) -> _Model:
        time.sleep(max(self._rested_at - time.monotonic(), 0))
        start = time.thread_time()
        gc.disable()  # it would go over the growing result again and again
        try:
            return self._parse(model, body)
        finally:
            gc.enable()
            self._rested_at = time.monotonic() + time.thread_time() - start

    def _parse(self, model: type[_Model], body: bytes) -> _Model:
        body, limit = as_utf8(body), self._max_values
        if len(body) > limit and exceeds_values(body, limit):
            raise BodyTooLarge(f"the body holds more than {limit} JSON values (--max-body-values)")
        return parse_body(model, body)


def exceeds_values(body: bytes, limit: int) -> bool:
    """Each value but the outermost follows a comma or an opening bracket. An empty bracket counts too."""
    count, in_string, escape = 1, False, b""
    for start in range(0, len(body), _SLICE_BYTES):
        text = escape + body[start : start + _SLICE_BYTES]
        if b"\\" in text:
            text = text.replace(b"\\\\", b"").replace(b'\\"', b"")
        escape = b"\\" if text.endswith(b"\\") else b""
        pieces = text.split(b'"')
        count += sum(map(b"".join(pieces[in_string::2]).count, (b",", b"[", b"{")))
        if count > limit:
            return True
        in_string ^= len(pieces) % 2 == 0
    return False
