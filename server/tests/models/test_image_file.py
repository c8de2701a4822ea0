"""Files of each format and colour mode give the pixels that a viewer shows."""

import io
import struct

import numpy as np
import pytest
from PIL import Image, ImageOps
from tiny_vision import file_of, noise

from text_generation_server.models.vision.image_file import ImageError, ImageFile

WHITE = (255, 255, 255)


def palette():
    image = Image.new("P", (8, 8), 1)
    image.putpalette([0, 0, 0, 200, 30, 90])
    return image


@pytest.mark.parametrize(
    ("image", "form", "options", "colour"),
    [
        *(
            (Image.new("RGB", (8, 8), (200, 30, 90)), form, {}, (200, 30, 90))
            for form in ("PNG", "JPEG", "WEBP", "GIF")
        ),
        *(
            (Image.new("RGBA", (8, 8), (0, 0, 200, 128)), form, {}, (127, 127, 227))
            for form in ("PNG", "WEBP")
        ),
        *((Image.new("L", (8, 8), 70), form, {}, (70, 70, 70)) for form in ("PNG", "JPEG")),
        (Image.new("LA", (8, 8), (0, 0)), "PNG", {}, WHITE),
        (Image.new("1", (8, 8), 1), "PNG", {}, WHITE),
        (Image.new("I;16", (8, 8), 70 * 257), "PNG", {}, (70, 70, 70)),
        (Image.new("I;16", (8, 8), 700), "PNG", {"transparency": 700}, WHITE),
        (Image.new("RGB", (8, 8), (1, 2, 3)), "PNG", {"transparency": (1, 2, 3)}, WHITE),
        (Image.new("CMYK", (8, 8), (0, 255, 255, 0)), "JPEG", {}, (255, 0, 0)),
        (palette(), "PNG", {}, (200, 30, 90)),
        (palette(), "PNG", {"transparency": 1}, WHITE),
        (palette(), "GIF", {"save_all": True, "append_images": [Image.new("RGB", (8, 8))]}, (200, 30, 90)),
    ],
)
def test_colours(image, form, options, colour):
    decoded = ImageFile(file_of(image, form, **options)).decode()
    assert decoded.mode == "RGB"
    assert np.abs(np.asarray(decoded, int) - colour).max() <= 3


@pytest.mark.parametrize("form", ["JPEG", "PNG", "WEBP"])
def test_exif_orientation_is_applied(form):
    for orientation in range(10):
        exif = Image.Exif()
        exif[0x0112] = orientation
        file = file_of(noise(0), form, exif=exif)
        upright = ImageOps.exif_transpose(Image.open(io.BytesIO(file)))
        assert ImageFile(file).size() == upright.size == ((30, 50) if 5 <= orientation <= 8 else (50, 30))
        assert np.array_equal(ImageFile(file).decode(), upright)


def test_a_long_side_is_scaled_down():
    file = file_of(Image.new("L", (8192, 50)))
    assert ImageFile(file).pixels == 8192 * 50
    assert ImageFile(file).size() == ImageFile(file).decode().size == (4096, 25)


@pytest.mark.parametrize(
    ("file", "reason"),
    [
        (b"", "not a PNG"),
        (file_of(noise(0), "TIFF"), "not a PNG"),
        *((file_of(noise(0), form)[:-300], "damaged|not a PNG") for form in ("PNG", "JPEG", "WEBP", "GIF")),
        (file_of(Image.new("L", (1, 201))), "200 times"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_broken_files_are_refused(file, reason):
    with pytest.raises(ImageError, match=reason):
        ImageFile(file).decode()


def test_a_gif_that_claims_too_many_pixels_is_refused_as_it_is_opened():
    """Pillow fills in at once the area that a frame is to be cleared from."""
    size = struct.pack("<HH", 16385, 16385)
    cleared_frame = b"!\xf9\x04\x08" + bytes(4) + b"," + bytes(4) + size + b"\0\x02\x02\x44\x01\0"
    with pytest.raises(ImageError, match="scale it down"):
        ImageFile(b"GIF89a" + size + b"\x80\x01" + bytes(7) + cleared_frame + b";")
