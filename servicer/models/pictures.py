"""Turns an image file, as people save it, into what a model should see. It needs the extra."""

import io
import math
import warnings
from typing import Any

from servicer.protocol import limits
from servicer.protocol.errors import InvalidRequestError

FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
# An image travels to a worker with every turn. A drawing or a screenshot stays exact within this.
EXACT_BYTES = 1 * limits.MIB
JPEG_QUALITY = 92


def normalised(data: bytes, most_pixels: int, place: str) -> tuple[bytes, bool]:
    """Upright, on white, and scaled down if need be. The flag says that it had further frames."""
    from PIL import Image, UnidentifiedImageError

    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            opened = Image.open(io.BytesIO(data), formats=FORMATS)
        pixels = opened.width * opened.height
        limits.require_at_most(
            pixels, limits.IMAGE_PIXELS, f"pixels in the image at {place}", place
        )
        picture = _scaled(_flat(opened), most_pixels)
        is_animated = opened.format != "MPO" and getattr(opened, "is_animated", False)
    except InvalidRequestError:
        raise
    except UnidentifiedImageError:
        raise InvalidRequestError(
            f"The image at {place} is not a PNG, JPEG, WebP or GIF file.", place
        ) from None
    except Image.DecompressionBombError:
        raise InvalidRequestError(
            f"Too many pixels in the image at {place}; the limit is {limits.IMAGE_PIXELS:,}.", place
        ) from None
    except Exception as error:  # each decoder has errors of its own
        raise InvalidRequestError(
            f"The image at {place} is broken: {error!s:.200}.", place
        ) from None
    picture.info = {}
    picture.save(file := io.BytesIO(), "PNG", compress_level=3)
    if file.tell() > EXACT_BYTES:
        picture.save(file := io.BytesIO(), "JPEG", quality=JPEG_QUALITY, subsampling=0)
    return file.getvalue(), is_animated


def decoded(data: bytes) -> Any:
    """The PIL image of what `normalised` gave."""
    from PIL import Image

    return Image.open(io.BytesIO(data), formats=FORMATS).convert("RGB")


def _flat(picture: Any) -> Any:
    from PIL import Image, ImageOps

    ImageOps.exif_transpose(picture, in_place=True)
    if picture.mode.startswith("I"):  # 16 bits of grey, which a conversion would clip
        picture = picture.point(lambda level: level / 257).convert("L")
    if not picture.has_transparency_data:
        return picture.convert("RGB")
    paper, drawn = Image.new("RGB", picture.size, "white"), picture.convert("RGBA")
    paper.paste(drawn, mask=drawn)
    return paper


def _scaled(picture: Any, most_pixels: int) -> Any:
    from PIL import Image

    if (scale := math.sqrt(most_pixels / (picture.width * picture.height))) >= 1:
        return picture
    size = tuple(max(1, int(side * scale)) for side in picture.size)
    return picture.resize(size, Image.Resampling.LANCZOS, reducing_gap=3)
