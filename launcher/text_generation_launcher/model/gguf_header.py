"""Copies the header of a GGUF file on the Hub by ranged reads. The shard's own reader then judges it."""

import math
import struct
from pathlib import Path
from typing import Any

from huggingface_hub import get_session
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status

_FIRST_READ = 1 << 16
_LONGEST = 1 << 28  # ten times the header of the largest vocabularies
_STRING, _ARRAY, _UINT32 = 8, 9, 4
_SIZES = {0: 1, 1: 1, 2: 2, 3: 2, 4: 4, 5: 4, 6: 4, 7: 1, 10: 8, 11: 8, 12: 8}  # of the other types of values
_SETTINGS = b"rope_"  # so begin the names of the tensors that are part of a config, all of float32


def copy_header(url: str, token: str | None, size: int, path: Path) -> None:
    """Into a sparse file of the whole `size`."""
    data, places = _read(url, token, 0, min(_FIRST_READ, size)), None
    while places is None:
        try:
            places = _Header(data).settings() if data.startswith(b"GGUF") else []
        except struct.error:  # it goes on
            if len(data) >= min(size, _LONGEST):
                break
            data += _read(url, token, len(data), min(2 * len(data), size))
    with path.open("wb") as file:
        file.write(data)
        for start, stop in places or ():
            file.seek(start)
            file.write(data[start:stop] if stop <= len(data) else _read(url, token, start, stop))
        file.truncate(size)


def _read(url: str, token: str | None, start: int, stop: int) -> bytes:
    headers = build_hf_headers(token=token) | {"range": f"bytes={start}-{stop - 1}"}
    with get_session().stream("GET", url, headers=headers, timeout=30) as response:
        hf_raise_for_status(response)
        if response.status_code == 206:
            start, stop = 0, stop - start
        if stop > _LONGEST:
            raise ValueError("the Hub does not send parts of a file")
        data = bytearray()
        for chunk in response.iter_bytes():
            data += chunk
            if len(data) >= stop:
                return bytes(data[start:stop])
    raise ValueError("the Hub has sent less than its list of files says")


class _Header:
    def __init__(self, data: bytes) -> None:
        self._data, self._at = data, 0

    def settings(self) -> list[tuple[int, int]]:
        """Where each of those tensors starts and stops. It raises struct.error if the header is cut short."""
        _, _, tensors, keys = self._take("4sIQQ")
        alignment, places = 32, []
        for _ in range(keys):
            key, (kind,) = self._text(), self._take("I")
            if (key, kind) == (b"general.alignment", _UINT32):
                (alignment,) = self._take("I")
            else:
                self._skip(*(self._take("IQ") if kind == _ARRAY else (kind, 1)))
        for _ in range(tensors):
            name, (dimensions,) = self._text(), self._take("I")
            *shape, _, offset = self._take(f"{dimensions}QIQ")
            if name.startswith(_SETTINGS):
                places.append((offset, offset + 4 * math.prod(shape)))
        first = self._at + -self._at % alignment
        return [(first + start, first + stop) for start, stop in places]

    def _take(self, layout: str) -> tuple[Any, ...]:
        values = struct.unpack_from(f"<{layout}", self._data, self._at)
        self._at += struct.calcsize(f"<{layout}")
        return values

    def _text(self) -> bytes:
        (length,) = self._take("Q")
        self._at += length
        return self._data[self._at - length : self._at]

    def _skip(self, kind: int, count: int) -> None:
        if kind != _STRING:
            self._at += _SIZES[kind] * count
            return
        for _ in range(count):
            self._at += 8 + struct.unpack_from("<Q", self._data, self._at)[0]
