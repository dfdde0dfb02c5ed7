"""Normalises an image file for a vision model. It needs Pillow, from the optional extra."""

import io
import math
import warnings
from dataclasses import dataclass
from typing import Any

from servicer.models.image_metadata import JPEG_SIGNATURE, read_orientation, split_metadata
from servicer.protocol import limits
from servicer.protocol.errors import InvalidRequestError

FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "AVIF", "BMP")
# An image is sent to a worker with every turn. It stays a lossless PNG up to this size, which suits
# drawings and screenshots, and becomes a JPEG beyond it.
MAX_PNG_BYTES = 1 * limits.MIB
JPEG_QUALITY = 92
# The name of the Pillow transposition that makes each EXIF orientation upright.
_TRANSPOSITIONS = {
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
    """An upright RGB image, encoded as PNG or JPEG, with facts about the original file."""

    data: bytes
    original_pixels: int
    is_animated: bool


def normalised(data: bytes, max_pixels: int, location: str) -> NormalisedImage:
    """Return the image's first frame: upright, on white, and scaled down to `max_pixels`.

    `location` is the image's path in the request, for error messages.
    """
    from PIL import Image, UnidentifiedImageError

    try:
        with warnings.catch_warnings(action="ignore"):  # Pillow warns of large images and odd EXIF
            data, exif = split_metadata(data)
            opened = _open(data, location)
            orientation = read_orientation(exif or opened.info.get("exif", b""))
        pixels = math.prod(opened.size)
        is_animated = getattr(opened, "is_animated", False)
        scale = min(1, math.sqrt(max_pixels / pixels))
        size = tuple(max(1, int(side * scale)) for side in opened.size)
        opened.draft(None, size)
        image = _to_rgb(opened).resize(size, Image.Resampling.LANCZOS, reducing_gap=3)
    except InvalidRequestError:
        raise
    except UnidentifiedImageError:
        raise InvalidRequestError(
            f"The image at {location} is not a PNG, JPEG, WebP, GIF, AVIF or BMP file.", location
        ) from None
    except Image.DecompressionBombError:
        raise InvalidRequestError(
            f"Too many pixels in the image at {location}; the limit is {limits.IMAGE_PIXELS:,}.",
            location,
        ) from None
    except Exception as error:  # each decoder has errors of its own
        raise InvalidRequestError(
            f"The image at {location} is broken: {error!s:.200}.", location
        ) from None
    if orientation in _TRANSPOSITIONS:
        image = image.transpose(Image.Transpose[_TRANSPOSITIONS[orientation]])
    image.info = {}
    file = io.BytesIO()
    image.save(file, "PNG", compress_level=3)
    if file.tell() > MAX_PNG_BYTES:
        file = io.BytesIO()
        image.save(file, "JPEG", quality=JPEG_QUALITY, subsampling=0)
    return NormalisedImage(file.getvalue(), pixels, is_animated)


def decoded(data: bytes) -> Any:
    """Decode the bytes of a NormalisedImage into a PIL image."""
    from PIL import Image

    return Image.open(io.BytesIO(data), formats=FORMATS).convert("RGB")


def _open(data: bytes, location: str) -> Any:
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
    limits.require_at_most(
        math.prod(opened.size), limit, f"pixels in the image at {location}", location
    )
    return opened


def _to_rgb(image: Any) -> Any:
    """Convert an image to RGB, with any transparency composited onto white."""
    from PIL import Image

    if image.mode.startswith("I"):  # 16 bits of grey, which a conversion would clip
        image = image.point(lambda level: level / 257).convert("L")
    if not image.has_transparency_data:
        return image.convert("RGB")
    background = Image.new("RGB", image.size, "white")
    foreground = image.convert("RGBA")
    background.paste(foreground, mask=foreground)
    return background
