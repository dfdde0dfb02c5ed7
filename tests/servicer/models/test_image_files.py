"""Normalising real-world image files: odd modes, EXIF orientation and damaged metadata."""

import io
import struct
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageFile, ImageOps

from servicer.models.image_files import FORMATS, MAX_PNG_BYTES, decoded, normalised
from servicer.protocol.errors import InvalidRequestError
from tests.support.vision_models import picture, saved

# Black on white, and asymmetric so that a rotation shows.
DRAWING = Image.new("RGB", (48, 32), "white")
DRAWING.paste("black", (0, 0, 16, 16))
GREY = DRAWING.convert("L")
ORIENTATION_TAG = 0x0112
MAKE_TAG = 0x010F


def transparent_drawing(mode="RGBA"):
    """Return the drawing on a transparent background whose hidden colour is black."""
    transparent = Image.new("RGBA", DRAWING.size, "black")
    transparent.putalpha(GREY.point(lambda level: 255 - level))
    return transparent.convert(mode)


def exif_with(tag, value):
    exif = Image.Exif()
    exif[tag] = value
    return exif


def rotated(format):
    exif = exif_with(ORIENTATION_TAG, 6)
    return saved(DRAWING.rotate(90, expand=True), format, exif=exif, quality=100)


def with_transparent_colour(format):
    indexed = GREY.point(lambda level: level // 255).convert("P")
    indexed.putpalette([0, 0, 0, 9, 9, 9])
    return saved(indexed, format, transparency=1)


def with_segment(marker, body, image=DRAWING):
    data = saved(image, "JPEG", quality=100)
    return data[:2] + bytes([0xFF, marker]) + (len(body) + 2).to_bytes(2) + body + data[2:]


def with_odd_exif():
    orientation = struct.pack("<HHIHH", ORIENTATION_TAG, 3, 1, 6, 0)
    resolution = struct.pack("<HHI4s", 0x011A, 2, 3, b"72")
    exif = b"Exif\0\0II*\0\x08\0\0\0\x02\0" + orientation + resolution + bytes(4)
    return with_segment(0xE1, exif, DRAWING.rotate(90, expand=True))


def with_damaged_exif(format):
    exif = exif_with(MAKE_TAG, "a camera")
    data = saved(DRAWING, format, exif=exif, quality=100)
    assert b"MM\0*" in data
    return data.replace(b"MM\0*", b"????")


def with_chunk(kind, body, checksum=None):
    checksum = zlib.crc32(kind + body) if checksum is None else checksum
    data = saved(DRAWING)
    return data[:33] + len(body).to_bytes(4) + kind + body + checksum.to_bytes(4) + data[33:]


FILES = {
    **{format: saved(DRAWING, format, quality=100) for format in FORMATS},
    **{
        f"{format} with alpha": saved(transparent_drawing(), format, lossless=True)
        for format in ("PNG", "WEBP")
    },
    **{
        f"{format} with a clear colour": with_transparent_colour(format)
        for format in ("PNG", "GIF")
    },
    **{f"{format} turned by EXIF": rotated(format) for format in ("PNG", "JPEG", "WEBP", "AVIF")},
    "JPEG turned, with its resolution as text": with_odd_exif(),
    "JPEG with EXIF that is cut off": with_segment(0xE1, b"Exif\0\0II*\0\x08\0\0\0\x09"),
    "JPEG with a short JFIF segment": with_segment(0xE0, b"JFIF\0"),
    "JPEG with a short colour profile": with_segment(0xE2, b"ICC_PROFILE\0"),
    "JPEG with stray bytes": saved(DRAWING, "JPEG", quality=100).replace(
        b"\xff\xdb", b"\0\1\xff\xdb", 1
    ),
    "JPEG without its closing marker": saved(DRAWING, "JPEG", quality=100)[:-2],
    "AVIF with damaged EXIF": with_damaged_exif("AVIF"),
    "WebP with damaged EXIF": with_damaged_exif("WEBP"),
    "PNG with a huge comment": with_chunk(b"zTXt", b"a\0\0" + zlib.compress(bytes(1 << 22))),
    "PNG with a wrong checksum on a comment": with_chunk(b"tEXt", b"a\0b", checksum=0),
    "PNG with a short resolution": with_chunk(b"pHYs", b"\0"),
    "grey with alpha": saved(transparent_drawing("LA")),
    "grey": saved(GREY, "JPEG"),
    "one bit": saved(DRAWING.convert("1")),
    "16 bits": saved(Image.fromarray(np.array(GREY, np.uint16) * 250 + 1000)),
    "CMYK": saved(DRAWING.convert("CMYK"), "JPEG", quality=100),
    "progressive": saved(DRAWING, "JPEG", progressive=True),
    "a phone's JPEG with a depth map": saved(DRAWING, "MPO", save_all=True, append_images=[GREY]),
}


def read(data, max_pixels=1920 * 1080):
    image = normalised(data, max_pixels, "here")
    return image.data, image.is_animated


@pytest.mark.parametrize("name", FILES)
def test_an_unusual_file_gives_the_same_pixels_as_a_clean_one(name):
    data, is_animated = read(FILES[name])
    assert np.abs(np.subtract(decoded(data), DRAWING, dtype=int)).max() < 12
    assert not is_animated


def test_an_animation_gives_its_first_frame_and_says_so():
    data, is_animated = read(
        saved(DRAWING, "GIF", save_all=True, append_images=[picture(1, (48, 32))])
    )
    assert is_animated
    assert np.array_equal(decoded(data), DRAWING)


def test_a_5k_screenshot_is_scaled_down_to_a_small_file():
    data, _ = read(saved(picture(1, (1280, 720)).resize((5120, 2880), 0), compress_level=1))
    assert decoded(data).size == (1920, 1080)
    assert len(data) < 2 * MAX_PNG_BYTES


@pytest.mark.parametrize("orientation", range(1, 9))
def test_each_exif_orientation_is_applied_as_pillow_applies_it(orientation):
    exif = exif_with(ORIENTATION_TAG, orientation)
    data = saved(picture(1), exif=exif)
    upright = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
    assert np.array_equal(decoded(read(data)[0]), upright)


@pytest.mark.parametrize(
    ("size", "shown"), [((8160, 6144), (1659, 1249)), ((16320, 12240), (1662, 1247))]
)
def test_a_phones_largest_photos_are_scaled_down(size, shown):
    assert decoded(read(saved(Image.new("L", size, 99), "JPEG"))[0]).size == shown


def png_claiming_size(side):
    """Return a small PNG whose header claims this width and height."""
    data = bytearray(saved(DRAWING))
    data[16:24] = side.to_bytes(4) * 2
    data[29:33] = zlib.crc32(data[12:29]).to_bytes(4)
    return bytes(data)


@pytest.mark.parametrize("side", [8100, 12_000, 100_000])
def test_too_many_pixels_are_refused_before_any_is_decoded(side, monkeypatch):
    data = png_claiming_size(side)
    monkeypatch.delattr(ImageFile.ImageFile, "load")
    with pytest.raises(InvalidRequestError, match=r"Too many pixels.*here.*64,000,000"):
        read(data)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (saved(DRAWING, "TIFF"), "not a PNG"),
        (b"<svg/>", "not a PNG"),
        (saved(picture(1))[:900], "broken"),
    ],
    ids=["TIFF", "SVG", "cut off"],
)
def test_an_unsupported_or_broken_file_is_refused_with_the_reason(data, message):
    with pytest.raises(InvalidRequestError, match=message):
        read(data)


@given(st.sampled_from(sorted(FILES)), st.integers(0, 400), st.binary(min_size=1, max_size=4))
def test_a_damaged_file_is_read_or_refused(name, offset, damage):
    data = FILES[name][:offset] + damage + FILES[name][offset + len(damage) :]
    try:
        assert Image.open(io.BytesIO(read(data, 4096)[0])).mode == "RGB"
    except InvalidRequestError as error:
        assert error.param == "here"
