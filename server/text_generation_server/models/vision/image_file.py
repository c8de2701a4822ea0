"""Reads an image's file into upright RGB pixels."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")  # Pillow has many more, and some of them run other programs
# Processors pad an image to a square or scale up its short side. These two bound what that can take.
_MAX_SIDE = 4096
_MAX_ASPECT = 200
_TO_UPRIGHT = {  # by EXIF orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_SIDEWAYS = (5, 6, 7, 8)

# Merely opening a GIF can fill a byte for each pixel that it claims, before --max-image-pixels is checked.
_MAX_PIXELS = 1 << 28
Image.MAX_IMAGE_PIXELS = _MAX_PIXELS // 2  # Pillow warns above this, and refuses twice as many
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


class ImageError(Exception):
    """The image is at fault. The message is for its client."""


class ImageFile:
    """Opening one reads only the header, so that `pixels` can be checked before anything else is asked."""

    def __init__(self, file: bytes) -> None:
        with _reading():
            self._image = Image.open(io.BytesIO(file), formats=_FORMATS)
        width, height = self._image.size
        self.pixels = width * height
        if max(width, height) > _MAX_ASPECT * min(width, height):
            raise ImageError(
                f"it has {width} x {height} pixels; one side may be at most {_MAX_ASPECT} times the other"
            )

    def size(self) -> tuple[int, int]:
        """The width and height of what `decode` gives."""
        width, height = self._scaled_size()
        return (height, width) if self._orientation() in _SIDEWAYS else (width, height)

    def decode(self) -> Image.Image:
        """The first frame, on white where it is transparent."""
        turn = _TO_UPRIGHT.get(self._orientation())
        with _reading():
            image = _to_rgb(self._image)
        image = image.resize(self._scaled_size(), Image.Resampling.LANCZOS)
        return image if turn is None else image.transpose(turn)

    def _orientation(self) -> int:
        with _reading():
            value = self._image.getexif().get(ExifTags.Base.Orientation)
        return value if isinstance(value, int) else 1

    def _scaled_size(self) -> tuple[int, int]:
        scale = min(1, _MAX_SIDE / max(self._image.size))
        return round(self._image.width * scale), round(self._image.height * scale)


@contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except UnidentifiedImageError:
        raise ImageError("its file is not a PNG, JPEG, WebP or GIF image") from None
    except Image.DecompressionBombError:
        raise ImageError(
            f"it has over {_MAX_PIXELS} pixels, more than any --max-image-pixels admits; scale it down"
        ) from None
    except MemoryError:  # the machine's fault
        raise
    except Exception as error:  # decoders raise all kinds
        raise ImageError(f"its file is damaged ({str(error)[:200]})") from None


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip at 255
        levels = np.asarray(image)
        grey = (levels >> 8).astype(np.uint8)
        grey[levels == image.info.get("transparency", -1)] = 255
        image = Image.fromarray(grey)
    if not image.has_transparency_data:
        return image.convert("RGB")
    white, image = Image.new("RGB", image.size, "white"), image.convert("RGBA")
    white.paste(image, mask=image)
    return white
