"""Gets the files of a request's images, within the limits, and learns what stands for each in a prompt."""

import binascii
import hashlib
import re
from collections.abc import Sequence
from functools import partial

from text_generation_proto import generate_pb2 as pb
from text_generation_proto.launch import RouterSettings
from text_generation_router.images.image import FetchError, FileTooLarge, Image, ImageSource
from text_generation_router.shards.client import ShardClient
from text_generation_router.throttling import throttled

_DATA_URI = re.compile(r"data:[^,]{0,200};base64,", re.IGNORECASE)  # the file itself says what it is
_WEB_URL = re.compile(r"https?://", re.IGNORECASE)
_FROM_URL_SAFE = bytes.maketrans(b"-_", b"+/")
_SLICE_BYTES = 2**18  # decoded in one go, with the GIL


class ImageReader:
    def __init__(self, settings: RouterSettings, model: pb.InfoResponse, shards: ShardClient) -> None:
        self._settings = settings
        self._refusal = model.vision.refusal if model.HasField("vision") else "this model reads only text"
        self._shards = shards
        self._fetcher = None
        if settings.image_hosts:
            from text_generation_router.images.fetch import ImageFetcher  # only now, as httpx is slow to load

            self._fetcher = ImageFetcher(settings.image_hosts, settings.image_timeout)

    async def read(self, sources: Sequence[ImageSource]) -> list[Image]:
        settings = self._settings
        if sources and self._refusal:
            raise sources[0].refusal(f"it is an image, but {self._refusal}")
        if len(sources) > settings.max_images:
            raise sources[-1].refusal(f"a request may have {settings.max_images} images (--max-images)")
        images: list[Image] = []
        pixels = 0
        for source in sources:
            file = await self._file(source, settings.payload_limit - sum(len(each.file) for each in images))
            given = pb.Image(file=file, low_detail=source.low_detail)
            most = settings.max_image_pixels - pixels
            found = await self._shards.measure_image(pb.MeasureRequest(image=given, most_pixels=most))
            if found.refusal:
                raise source.refusal(found.refusal)
            if (pixels := pixels + found.pixels) > settings.max_image_pixels:
                raise source.refusal(
                    f"it brings the request's images to {pixels} pixels, and the limit is "
                    f"{settings.max_image_pixels} (--max-image-pixels); scale it down"
                )
            image = Image(
                source=source,
                file=file,
                digest=await throttled(partial(_digest, file, source.low_detail), len(file)),
                text=found.text,
                rows=found.rows,
            )
            images.append(image)
        return images

    async def encode(self, image: Image) -> bytes:
        """The vision tower's rows."""
        message = pb.Image(file=image.file, low_detail=image.source.low_detail)
        response = await self._shards.encode_image(message)
        if response.refusal:
            raise image.source.refusal(response.refusal)
        return response.rows

    async def _file(self, source: ImageSource, room: int) -> bytes:
        """Fetched files together get the `room` that they would have in a body."""
        most = self._settings.max_image_bytes
        try:
            if header := _DATA_URI.match(source.url):
                return await throttled(partial(_from_base64, source.url, header.end(), most))
            if not _WEB_URL.match(source.url):
                reason = "its URL must be a data URI, as in data:image/png;base64,..., or http or https"
            elif self._fetcher is None:
                reason = "this server fetches no URLs (--image-hosts); send the image as a data URI"
            else:
                return await self._fetcher.get(source.url, min(most, room))
        except FetchError as error:
            reason = str(error)
        except FileTooLarge:
            reason = f"its file has more than {most} bytes (--max-image-bytes)"
            if room < most and not header:
                reason = f"the request's files exceed {self._settings.payload_limit} bytes (--payload-limit)"
        except (binascii.Error, UnicodeError):
            reason = "its data is not valid base64"
        raise source.refusal(reason)


def _from_base64(url: str, start: int, most_bytes: int) -> bytes:
    """Takes both alphabets, with or without line breaks and padding."""
    starts = range(start, len(url), _SLICE_BYTES)
    pieces = (
        url[at : at + _SLICE_BYTES].encode("ascii").translate(_FROM_URL_SAFE, b" \t\r\n") for at in starts
    )
    data = b"".join(pieces).rstrip(b"=")
    if len(data) * 3 // 4 > most_bytes:
        raise FileTooLarge
    if b"=" in data:
        raise binascii.Error
    pieces = (data[at : at + _SLICE_BYTES] for at in range(0, len(data), _SLICE_BYTES))
    return b"".join(
        [binascii.a2b_base64(each + b"=" * (-len(each) % 4), strict_mode=True) for each in pieces]
    )


def _digest(file: bytes, low_detail: bool) -> int:
    digest = hashlib.sha256(bytes([low_detail]))
    digest.update(file)
    return int.from_bytes(digest.digest())
