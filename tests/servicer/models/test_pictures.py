"""Image files as people save them."""

import io
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageFile

from servicer.models.pictures import EXACT_BYTES, decoded, normalised
from servicer.protocol import limits
from servicer.protocol.errors import InvalidRequestError
from tests.support.vision_models import picture, saved

# Black on white, and unlike itself when it is turned.
DRAWING = Image.new("RGB", (48, 32), "white")
DRAWING.paste("black", (0, 0, 16, 16))
GREY = DRAWING.convert("L")


def ink(mode="RGBA"):
    """The paper is clear, and black under that."""
    clear = Image.new("RGBA", DRAWING.size, "black")
    clear.putalpha(GREY.point(lambda level: 255 - level))
    return clear.convert(mode)


def turned(format):
    (exif := Image.Exif())[0x0112] = 6
    return saved(DRAWING.rotate(90, expand=True), format, exif=exif, quality=100)


def with_clear_colour(format):
    indexed = GREY.point(lambda level: level // 255).convert("P")
    indexed.putpalette([0, 0, 0, 9, 9, 9])
    return saved(indexed, format, transparency=1)


FILES = {
    **{format: saved(DRAWING, format, quality=100) for format in ("PNG", "JPEG", "WEBP", "GIF")},
    **{f"{format} with alpha": saved(ink(), format, lossless=True) for format in ("PNG", "WEBP")},
    **{f"{format} with a clear colour": with_clear_colour(format) for format in ("PNG", "GIF")},
    **{f"{format} turned by EXIF": turned(format) for format in ("PNG", "JPEG", "WEBP")},
    "grey with alpha": saved(ink("LA")),
    "grey": saved(GREY, "JPEG"),
    "one bit": saved(DRAWING.convert("1")),
    "16 bits": saved(Image.fromarray(np.array(GREY, np.uint16) * 250 + 1000)),
    "CMYK": saved(DRAWING.convert("CMYK"), "JPEG", quality=100),
    "progressive": saved(DRAWING, "JPEG", progressive=True),
    "a phone's JPEG with a depth map": saved(DRAWING, "MPO", save_all=True, append_images=[GREY]),
}


def read(data, most=limits.SHOWN_IMAGE_PIXELS):
    return normalised(data, most, "here")


@pytest.mark.parametrize("name", FILES)
def test_it_reads_like_a_clean_one(name):
    data, is_animated = read(FILES[name])
    assert np.abs(np.subtract(decoded(data), DRAWING, dtype=int)).max() < 12
    assert not is_animated


def test_an_animation_gives_its_first_frame_and_says_so():
    data, is_animated = read(
        saved(DRAWING, "GIF", save_all=True, append_images=[picture(1, (48, 32))])
    )
    assert is_animated
    assert np.array_equal(decoded(data), DRAWING)


def test_a_5k_screenshot_is_scaled_down_and_travels_small():
    data, _ = read(saved(picture(1, (1280, 720)).resize((5120, 2880), 0), compress_level=1))
    assert decoded(data).size == (1920, 1080)
    assert len(data) < 2 * EXACT_BYTES


def claiming(side):
    data = bytearray(saved(DRAWING))
    data[16:24] = side.to_bytes(4) * 2
    data[29:33] = zlib.crc32(data[12:29]).to_bytes(4)
    return bytes(data)


@pytest.mark.parametrize("side", [7100, 12_000, 100_000])
def test_too_many_pixels_are_refused_before_any_is_decoded(side, monkeypatch):
    data = claiming(side)
    monkeypatch.delattr(ImageFile.ImageFile, "load")
    with pytest.raises(InvalidRequestError, match=r"Too many pixels.*here.*50,000,000"):
        read(data)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (saved(DRAWING, "BMP"), "not a PNG"),
        (b"<svg/>", "not a PNG"),
        (saved(picture(1))[:900], "broken"),
    ],
    ids=["BMP", "SVG", "cut off"],
)
def test_another_kind_of_file_is_named(data, message):
    with pytest.raises(InvalidRequestError, match=message):
        read(data)


@given(st.sampled_from(sorted(FILES)), st.integers(0, 400), st.binary(min_size=1, max_size=4))
def test_a_damaged_file_is_read_or_refused(name, place, damage):
    data = FILES[name][:place] + damage + FILES[name][place + len(damage) :]
    try:
        assert Image.open(io.BytesIO(read(data, 4096)[0])).mode == "RGB"
    except InvalidRequestError as error:
        assert error.param == "here"
