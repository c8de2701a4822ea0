"""Keeps what the vision tower has made of images, as bytes, for as long as requests may need it.

Steps carry the rows that they compute, so the shards keep nothing of an image, and chunked prefill,
preemption and further shards are no special cases.
"""

import asyncio
from bisect import bisect_left
from collections import OrderedDict
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

from text_generation_router.images.image import Image, ImagePlaceholder

_IDLE_BYTES = 256 << 20  # kept for images that come again, as each turn of a chat sends those before it


@dataclass(slots=True)
class _EncodedImage:
    encoding: asyncio.Future[bytes]
    rows: int
    users: int = 0


class ImageStore:
    def __init__(
        self, encode: Callable[[Image], Awaitable[bytes]], most_rows: int, idle_bytes: int = _IDLE_BYTES
    ) -> None:
        """Requests wait while their images would make more than `most_rows` in use, unless none is."""
        self._encode = encode
        self._most_rows = most_rows
        self._most_idle_bytes = idle_bytes
        self._used: dict[int, _EncodedImage] = {}  # by digest
        self._idle: OrderedDict[int, _EncodedImage] = OrderedDict()  # least recently used first
        self._idle_bytes = 0
        self._turn = asyncio.Lock()  # so that small requests can't starve a large one
        self._freed = asyncio.Event()

    @asynccontextmanager
    async def hold(self, images: Iterable[Image]) -> AsyncIterator[None]:
        """Entering waits until all are encoded. An encoding that nobody waits for any more is stopped."""
        distinct = {image.digest: image for image in images}
        async with self._turn:
            while self._used and self._rows_with(distinct) > self._most_rows:
                self._freed.clear()
                await self._freed.wait()
        encodings = [self._take(image) for image in distinct.values()]
        try:
            for encoding in encodings:
                await asyncio.shield(encoding)
            yield
        finally:
            for digest in distinct:
                self._give_back(digest)

    def rows(
        self, images: Iterable[ImagePlaceholder], start: int, end: int
    ) -> Iterator[tuple[list[int], memoryview]]:
        """The positions from `start` up to `end` that these held images fill, with their rows."""
        for image, positions in images:
            if (first := bisect_left(positions, start)) < (last := bisect_left(positions, end)):
                data = memoryview(self._used[image.digest].encoding.result())
                size = len(data) // image.rows
                yield positions[first:last], data[first * size : last * size]

    def _rows_with(self, images: dict[int, Image]) -> int:
        new = sum(image.rows for digest, image in images.items() if digest not in self._used)
        return new + sum(encoded.rows for encoded in self._used.values())

    def _take(self, image: Image) -> asyncio.Future[bytes]:
        if encoded := self._idle.pop(image.digest, None):
            self._idle_bytes -= len(encoded.encoding.result())
        elif (encoded := self._used.get(image.digest)) is None:
            encoded = _EncodedImage(asyncio.ensure_future(self._encode(image)), image.rows)
        self._used[image.digest] = encoded
        encoded.users += 1
        return encoded.encoding

    def _give_back(self, digest: int) -> None:
        encoded = self._used[digest]
        encoded.users -= 1
        if encoded.users:
            return
        del self._used[digest]
        self._freed.set()
        if encoded.encoding.cancel() or encoded.encoding.cancelled() or encoded.encoding.exception():
            return
        self._idle[digest] = encoded
        self._idle_bytes += len(encoded.encoding.result())
        while self._idle_bytes > self._most_idle_bytes:
            self._idle_bytes -= len(self._idle.popitem(last=False)[1].encoding.result())
