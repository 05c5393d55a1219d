import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from keras_capsules import data
from keras_capsules.data._images import image_shape

GREY = np.random.default_rng(0).integers(256, size=(6, 9), dtype="uint8")
RGB = np.random.default_rng(1).integers(256, size=(6, 9, 3), dtype="uint8")


def encoded(image, format, **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


@pytest.mark.parametrize(
    ("mode", "format"),
    [("RGB", f) for f in ("PNG", "BMP", "TIFF", "WEBP")]
    + [("RGBA", "PNG"), ("CMYK", "TIFF"), ("P", "PNG"), ("P", "BMP")],
)
def test_colour_forms_give_the_same_pixels(mode, format):
    image = Image.fromarray(RGB)
    file = encoded(image.quantize() if mode == "P" else image.convert(mode), format, lossless=True)
    assert image_shape(file) == (6, 9, 3)
    assert (data.read_image(file, (6, 9, 3)) == RGB).all()


@pytest.mark.parametrize(
    ("image", "format"),
    [
        (Image.fromarray(GREY), "PNG"),
        (Image.fromarray(GREY).convert("LA"), "PNG"),
        (Image.fromarray(GREY).convert("P"), "PNG"),
        (Image.fromarray(GREY.astype("uint16") * 257), "PNG"),
        (Image.fromarray(GREY.astype("uint16") * 257), "TIFF"),
        (Image.fromarray(GREY / np.float32(255)), "TIFF"),
    ],
)
def test_grey_forms_give_the_same_pixels(image, format):
    file = encoded(image, format)
    assert image_shape(file) == (6, 9, 1)
    for channels in (1, 3):
        assert (data.read_image(file, (6, 9, channels)) == GREY[..., None]).all()


@pytest.mark.parametrize("mode", ["RGB", "CMYK"])
def test_jpeg(mode):
    file = encoded(Image.fromarray(RGB).convert(mode), "JPEG", quality=100, subsampling=0)
    assert np.abs(data.read_image(file, (6, 9, 3)) - RGB.astype(int)).max() <= 4


@pytest.mark.parametrize("format", ["PNG", "TIFF", "WEBP", "JPEG"])
def test_exif_rotation(format):
    exif = Image.Exif()
    exif[0x0112] = 6
    sideways = Image.fromarray(np.rot90(RGB))
    file = encoded(
        sideways,
        format,
        exif=exif,
        lossless=True,
        **{"JPEG": {"quality": 100, "subsampling": 0}}.get(format, {}),
    )
    assert image_shape(file) == (6, 9, 3)
    assert np.abs(data.read_image(file, (6, 9, 3)) - RGB.astype(int)).max() <= 4 * (
        format == "JPEG"
    )


def test_transparency_shows_white():
    file = encoded(Image.new("RGBA", (2, 2), (9, 9, 9, 0)), "PNG")
    assert (data.read_image(file, (2, 2, 3)) == 255).all()


@pytest.mark.parametrize("side", [9000, 60000])
def test_an_oversized_image_is_refused_from_its_header(side):
    file = bytearray(encoded(Image.fromarray(GREY), "PNG"))
    file[16:24] = struct.pack(">II", side, side)
    file[29:33] = struct.pack(">I", zlib.crc32(file[12:29]))
    with pytest.raises(ValueError, match="more than 80,000,000 pixels"):
        data.read_image(bytes(file), (6, 9, 1))
