"""What the router keeps of images, and for how long."""

import asyncio

import pytest

from text_generation_router.images.image import Image, ImagePlaceholder, ImageSource
from text_generation_router.images.store import ImageStore


def image(digest, rows=4):
    return Image(source=ImageSource("", "", ""), file=b"", digest=digest, text="", rows=rows)


class Tower:
    """Gives two bytes a row. Image 0 fails."""

    def __init__(self):
        self.started, self.ended = [], []

    async def __call__(self, image):
        self.started.append(image.digest)
        await asyncio.sleep(0.01)
        self.ended.append(image.digest)
        if not image.digest:
            raise ValueError("broken")
        return bytes(range(2 * image.rows))


async def use(store, *digests):
    async with store.hold(map(image, digests)):
        await asyncio.sleep(0.001)


def test_an_image_is_encoded_once_until_it_is_pushed_out():
    async def main():
        store = ImageStore(tower := Tower(), most_rows=100, idle_bytes=16)
        await asyncio.gather(use(store, 1, 1), use(store, 1))
        for digest in (2, 1, 3, 1, 2):
            await use(store, digest)
        return tower.started

    assert asyncio.run(main()) == [1, 2, 3, 2]


def test_a_slice_gets_just_its_rows():
    async def main():
        store = ImageStore(Tower(), most_rows=100)
        placeholder = [ImagePlaceholder(image(1), [2, 3, 5, 6]), ImagePlaceholder(image(2), [8, 9, 10, 11])]
        async with store.hold(each.image for each in placeholder):
            return [(positions, list(rows)) for positions, rows in store.rows(placeholder, 4, 9)]

    assert asyncio.run(main()) == [([5, 6], [4, 5, 6, 7]), ([8], [0, 1])]


def test_requests_wait_in_order_for_room():
    async def main():
        store = ImageStore(tower := Tower(), most_rows=8)
        async with store.hold([image(1)]):
            waiting = asyncio.gather(use(store, 2, 3, 4), use(store, 5))  # the first fits only alone
            await asyncio.sleep(0.02)
            assert tower.started == [1]
        await waiting
        return tower.started

    assert asyncio.run(main()) == [1, 2, 3, 4, 5]


def test_an_encoding_stops_with_its_last_request():
    async def main():
        store = ImageStore(tower := Tower(), most_rows=100)
        leaving, staying = asyncio.create_task(use(store, 1, 2)), asyncio.create_task(use(store, 1))
        while not tower.started:
            await asyncio.sleep(0)
        leaving.cancel()
        await staying
        return tower.started, tower.ended

    assert asyncio.run(main()) == ([1, 2], [1])


def test_a_failure_is_not_kept_and_frees_its_room():
    async def main():
        store = ImageStore(tower := Tower(), most_rows=4)
        for _ in range(2):
            with pytest.raises(ValueError, match="broken"):
                await use(store, 0)
        await use(store, 1)
        return tower.started

    assert asyncio.run(main()) == [0, 0, 1]
