"""Turns an image file, as people save it, into what a model should see. It needs the extra."""

import io
import math
import warnings
from dataclasses import dataclass
from typing import Any

from servicer.models.image_metadata import JPEG_SIGNATURE, read_orientation, split_metadata
from servicer.protocol import limits
from servicer.protocol.errors import InvalidRequestError

FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "AVIF", "BMP")
# An image travels to a worker with every turn. A drawing or a screenshot stays exact within this.
EXACT_BYTES = 1 * limits.MIB
JPEG_QUALITY = 92
# Pillow's name for what turns each EXIF orientation upright.
_TURNS = {
    2: "FLIP_LEFT_RIGHT",
    3: "ROTATE_180",
    4: "FLIP_TOP_BOTTOM",
    5: "TRANSPOSE",
    6: "ROTATE_270",
    7: "TRANSVERSE",
    8: "ROTATE_90",
}


@dataclass(frozen=True, slots=True)
class NormalisedImage:
    data: bytes
    # How many pixels the file had.
    given_pixels: int
    is_animated: bool


def normalised(data: bytes, most_pixels: int, place: str) -> NormalisedImage:
    """The image's first frame: upright, on white, and scaled down to `most_pixels`."""
    from PIL import Image, UnidentifiedImageError

    try:
        with warnings.catch_warnings(action="ignore"):  # of large images and odd metadata
            data, exif = split_metadata(data)
            opened = _open(data, place)
            orientation = read_orientation(exif or opened.info.get("exif", b""))
        pixels, is_animated = math.prod(opened.size), getattr(opened, "is_animated", False)
        scale = min(1, math.sqrt(most_pixels / pixels))
        size = tuple(max(1, int(side * scale)) for side in opened.size)
        opened.draft(None, size)
        picture = _flat(opened).resize(size, Image.Resampling.LANCZOS, reducing_gap=3)
    except InvalidRequestError:
        raise
    except UnidentifiedImageError:
        raise InvalidRequestError(
            f"The image at {place} is not a PNG, JPEG, WebP, GIF, AVIF or BMP file.", place
        ) from None
    except Image.DecompressionBombError:
        raise InvalidRequestError(
            f"Too many pixels in the image at {place}; the limit is {limits.IMAGE_PIXELS:,}.", place
        ) from None
    except Exception as error:  # each decoder has errors of its own
        raise InvalidRequestError(
            f"The image at {place} is broken: {error!s:.200}.", place
        ) from None
    if orientation in _TURNS:
        picture = picture.transpose(Image.Transpose[_TURNS[orientation]])
    picture.info = {}
    picture.save(file := io.BytesIO(), "PNG", compress_level=3)
    if file.tell() > EXACT_BYTES:
        picture.save(file := io.BytesIO(), "JPEG", quality=JPEG_QUALITY, subsampling=0)
    return NormalisedImage(file.getvalue(), pixels, is_animated)


def decoded(data: bytes) -> Any:
    """The PIL image of what `normalised` gave."""
    from PIL import Image

    return Image.open(io.BytesIO(data), formats=FORMATS).convert("RGB")


def _open(data: bytes, place: str) -> Any:
    """Read the header, and refuse too many pixels before any is decoded."""
    from PIL import Image, JpegImagePlugin

    opened: Any
    if data.startswith(JPEG_SIGNATURE):
        # Image.open would apply Pillow's own limit, which is below a phone's largest photo.
        opened = JpegImagePlugin.JpegImageFile(io.BytesIO(data))
    else:
        opened = Image.open(io.BytesIO(data), formats=FORMATS)
    is_baseline_jpeg = opened.format == "JPEG" and not opened.info.get("progressive")
    limit = limits.JPEG_PIXELS if is_baseline_jpeg else limits.IMAGE_PIXELS
    limits.require_at_most(math.prod(opened.size), limit, f"pixels in the image at {place}", place)
    return opened


def _flat(picture: Any) -> Any:
    from PIL import Image

    if picture.mode.startswith("I"):  # 16 bits of grey, which a conversion would clip
        picture = picture.point(lambda level: level / 257).convert("L")
    if not picture.has_transparency_data:
        return picture.convert("RGB")
    paper, drawn = Image.new("RGB", picture.size, "white"), picture.convert("RGBA")
    paper.paste(drawn, mask=drawn)
    return paper
