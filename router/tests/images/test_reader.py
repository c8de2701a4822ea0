"""What the reader refuses before the shards see anything."""

import asyncio
import base64
import binascii
from types import SimpleNamespace

import pytest

from text_generation_proto import generate_pb2 as pb
from text_generation_router.errors import InvalidRequest
from text_generation_router.images import reader as reading
from text_generation_router.images.image import ImageSource
from text_generation_router.images.reader import ImageReader


def test_without_listed_hosts_no_url_is_fetched():
    settings = SimpleNamespace(image_hosts=[], max_images=1, max_image_bytes=100, payload_limit=100)
    reader = ImageReader(settings, pb.InfoResponse(vision=pb.Vision(token="<image>")), shards=None)
    with pytest.raises(InvalidRequest, match="image 1: this server fetches no URLs"):
        asyncio.run(reader.read([ImageSource("http://images.test/a.png", "image 1", "inputs")]))


def test_base64_is_read_the_same_wherever_the_slices_end(monkeypatch):
    monkeypatch.setattr(reading, "_SLICE_BYTES", 8)
    for file in (bytes(range(size)) for size in range(100, 106)):
        assert reading._from_base64("x," + base64.encodebytes(file).decode(), 2, 200) == file
    with pytest.raises(binascii.Error):
        reading._from_base64("AAAAAA==AAAA", 0, 200)
