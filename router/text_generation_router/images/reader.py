"""Gets the files of a request's images, within the limits, and learns what stands for each in a prompt."""

import asyncio
import binascii
import hashlib
import re
from collections.abc import Sequence

from text_generation_proto import generate_pb2 as pb
from text_generation_proto.launch import RouterSettings
from text_generation_router.images.fetch import Fetcher, FetchError, TooLarge
from text_generation_router.images.image import Image, Link
from text_generation_router.shards.client import ShardClient

_DATA_URI = re.compile(r"data:[^,]{0,200};base64,", re.IGNORECASE)  # the file itself says what it is
_WEB_URL = re.compile(r"https?://", re.IGNORECASE)
_FROM_URL_SAFE = bytes.maketrans(b"-_", b"+/")


class ImageReader:
    def __init__(self, settings: RouterSettings, model: pb.InfoResponse, shards: ShardClient) -> None:
        self._settings = settings
        self._refusal = model.vision.refusal if model.HasField("vision") else "this model reads only text"
        self._shards = shards
        self._fetcher = Fetcher(settings.image_hosts, settings.image_timeout)

    async def read(self, links: Sequence[Link]) -> list[Image]:
        settings = self._settings
        if links and self._refusal:
            raise links[0].refusal(f"it is an image, but {self._refusal}")
        if len(links) > settings.max_images:
            raise links[-1].refusal(f"a request may have {settings.max_images} images (--max-images)")
        images: list[Image] = []
        pixels = 0
        for link in links:
            file = await self._file(link, settings.payload_limit - sum(len(each.file) for each in images))
            given = pb.Image(file=file, low_detail=link.low_detail)
            most = settings.max_image_pixels - pixels
            found = await self._shards.measure_image(pb.MeasureRequest(image=given, most_pixels=most))
            if found.refusal:
                raise link.refusal(found.refusal)
            if (pixels := pixels + found.pixels) > settings.max_image_pixels:
                raise link.refusal(
                    f"it brings the request's images to {pixels} pixels, and the limit is "
                    f"{settings.max_image_pixels} (--max-image-pixels); scale it down"
                )
            image = Image(
                link=link,
                file=file,
                digest=await asyncio.to_thread(_digest, file, link.low_detail),
                text=found.text,
                rows=found.rows,
            )
            images.append(image)
        return images

    async def _file(self, link: Link, room: int) -> bytes:
        """Fetched files together get the `room` that they would have in a body."""
        most = self._settings.max_image_bytes
        try:
            if header := _DATA_URI.match(link.url):
                return await asyncio.to_thread(_from_base64, link.url, header.end(), most)
            if _WEB_URL.match(link.url):
                return await self._fetcher.get(link.url, min(most, room))
            reason = "its URL must be a data URI, as in data:image/png;base64,..., or http or https"
        except FetchError as error:
            reason = str(error)
        except TooLarge:
            reason = f"its file has more than {most} bytes (--max-image-bytes)"
            if room < most and not header:
                reason = f"the request's files exceed {self._settings.payload_limit} bytes (--payload-limit)"
        except (binascii.Error, UnicodeError):
            reason = "its data is not valid base64"
        raise link.refusal(reason)


def _from_base64(url: str, start: int, most_bytes: int) -> bytes:
    """Takes both alphabets, with or without line breaks and padding."""
    data = url[start:].encode("ascii").translate(_FROM_URL_SAFE, b" \t\r\n").rstrip(b"=")
    if len(data) * 3 // 4 > most_bytes:
        raise TooLarge
    return binascii.a2b_base64(data + b"=" * (-len(data) % 4), strict_mode=True)


def _digest(file: bytes, low_detail: bool) -> int:
    digest = hashlib.sha256(bytes([low_detail]))
    digest.update(file)
    return int.from_bytes(digest.digest())
