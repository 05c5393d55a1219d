import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from keras_capsules import data
from keras_capsules.data.formats import read_header

GREY = np.random.default_rng(0).integers(256, size=(6, 9), dtype="uint8")
RGB = np.random.default_rng(1).integers(256, size=(6, 9, 3), dtype="uint8")


def image_shape(file):
    return read_header(file).shape


def encoded(image, format, **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


@pytest.mark.parametrize(
    ("mode", "format"),
    [("RGB", f) for f in ("PNG", "BMP", "TIFF", "WEBP", "PPM", "JPEG2000")]
    + [("RGBA", "PNG"), ("CMYK", "TIFF"), ("P", "PNG"), ("P", "BMP"), ("P", "GIF")],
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
        (Image.fromarray(GREY), "PPM"),
        (Image.fromarray(GREY), "GIF"),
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


@pytest.mark.parametrize(
    ("mode", "format", "subsampling"),
    [("RGB", "JPEG", 0), ("CMYK", "JPEG", 0), ("RGB", "AVIF", "4:4:4")],
)
def test_lossy_formats(mode, format, subsampling):
    file = encoded(Image.fromarray(RGB).convert(mode), format, quality=100, subsampling=subsampling)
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


def exif_block(*entries):
    rows = b"".join(struct.pack("<HHI4s", *entry) for entry in entries)
    return b"Exif\0\0II*\0\x08\0\0\0" + struct.pack("<H", len(entries)) + rows + bytes(4)


@pytest.mark.parametrize(
    ("exif", "turns"),
    [
        (exif_block((0x0112, 3, 1, b"\6"), (0x011A, 2, 3, b"72")), 1),  # a resolution as text
        (exif_block((0x0112, 3, 1, b"\6"), (0x8769, 2, 3, b"no")), 1),
        (exif_block((0x0112, 2, 3, b"up")), 0),
        (b"Exif\0\0nonsense", 0),
    ],
)
def test_an_odd_exif_block_does_no_harm(exif, turns):
    file = encoded(Image.fromarray(np.rot90(RGB, turns)), "PNG", exif=exif)
    assert image_shape(file) == (6, 9, 3)
    assert (data.read_image(file, (6, 9, 3)) == RGB).all()


def test_a_format_that_would_start_another_program_is_refused():
    with pytest.raises(ValueError, match="not a JPEG"):
        data.read_image(encoded(Image.fromarray(RGB), "EPS"), (6, 9, 3))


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
