"""Reads a conversation's images off the event loop, and gives each its place among the tokens."""

import asyncio
import bisect
import contextlib
import hashlib
import itertools
import math
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from cachetools import LRUCache

from servicer.models import image_files
from servicer.models.image_processor import ImagePlaceholder, ImageProcessor
from servicer.processing.chat.content import ImagePart
from servicer.processing.ignored import Ignored
from servicer.processing.multimodal import image_sources
from servicer.processing.served_model import ServedModel
from servicer.protocol import limits
from servicer.protocol.errors import InvalidRequestError
from servicer.protocol.images import ImageInput

# Every turn of a conversation brings its images again.
REMEMBERED_BYTES = 128 * limits.MIB
# Past the limits, the oldest images go this many at a time, since each change costs a prefill.
DROP_STEP = 32
ROUNDING = 0.85
# The notes name no cause, which may differ from turn to turn and would then miss the prefix cache.
UNUSABLE_NOTE = "[Image left out: it could not be read.]"
TOO_MANY_NOTE = "[Image left out: the conversation has too many.]"
# They are apart from the threads that tokenise, and bound the memory for pixels.
_threads = ThreadPoolExecutor(2, "images")


@dataclass(frozen=True, slots=True)
class ReadImage:
    data: bytes
    digest: bytes
    spelling: ImagePlaceholder
    low_detail: bool
    given_pixels: int
    is_animated: bool


_remembered = LRUCache[tuple[object, ...], ReadImage](
    REMEMBERED_BYTES, getsizeof=lambda image: len(image.data) + 4096
)


async def read_images(
    model: ServedModel, given: Sequence[ImagePart], ignored: list[Ignored], cache_salt: str
) -> dict[int, ReadImage | str]:
    """By each image's number: the image, or the note that the model reads in its place.

    An agent sends its images again in every turn, so only those of a plain question are refused.
    """
    essential = [number for number, picture in enumerate(given) if picture.is_essential]
    kept_from = essential[0] if essential else len(given) - 1
    limits.require_at_most(len(given) - kept_from, limits.IMAGES, "images", "messages")
    dropped = min(_round_up(max(0, len(given) - limits.IMAGES), DROP_STEP), kept_from)
    found: dict[int, ReadImage | str] = {}
    total = 0
    for number in reversed(range(dropped, len(given))):
        picture = given[number]
        try:
            data = await _obtain(model, picture)
            total += len(data)
            if total > limits.ALL_IMAGES_BYTES and number < kept_from:
                step = min(DROP_STEP, 1 << number.bit_length())
                dropped = min(_round_up(number + 1, step), kept_from)
                break
            limits.require_at_most(total, limits.ALL_IMAGES_BYTES, "bytes of images", picture.place)
            image = found[number] = await _read_once(model, picture, data, cache_salt)
            if picture.must_fit and (loss := _shrinking(model, picture, image)):
                raise InvalidRequestError(
                    f"The image at {picture.place} has {loss}, and oversized_image is error.",
                    picture.place,
                )
        except InvalidRequestError:
            if picture.is_essential:
                raise
            found[number] = UNUSABLE_NOTE
    found |= dict.fromkeys(range(dropped), TOO_MANY_NOTE)
    for number, picture in enumerate(given):
        ignored += _losses(model, picture, found[number])
    return found


def _round_up(count: int, step: int) -> int:
    return math.ceil(count / step) * step


async def _obtain(model: ServedModel, picture: ImagePart) -> bytes:
    if image_sources.is_address(picture):
        return await image_sources.fetch(picture, model.image_hosts)
    return await asyncio.to_thread(image_sources.given_bytes, picture)


async def _read_once(
    model: ServedModel, picture: ImagePart, data: bytes, cache_salt: str
) -> ReadImage:
    assert model.vision_processor
    most_pixels, low_detail = model.config.max_image_pixels, picture.detail == "low"
    if low_detail:
        most_pixels = min(most_pixels, limits.LOW_DETAIL_PIXELS)
    digest = (await asyncio.to_thread(hashlib.sha256, data)).digest()
    key = (model.vision_processor, cache_salt, digest, most_pixels, low_detail)
    if (image := _remembered.get(key)) is None:
        image = await asyncio.get_running_loop().run_in_executor(
            _threads, _read, model.vision_processor, picture, data, most_pixels
        )
        with contextlib.suppress(ValueError):  # it alone is larger than the cache
            _remembered[key] = image
    return image


def _losses(model: ServedModel, picture: ImagePart, image: ReadImage | str) -> Iterator[Ignored]:
    """What the model does not get to see of an image."""
    if isinstance(image, str):
        yield Ignored(
            "unusable image" if image == UNUSABLE_NOTE else "oldest images", picture.place
        )
        return
    if image.is_animated:
        yield Ignored("frames after the first", picture.place)
    if loss := _shrinking(model, picture, image):
        yield Ignored(loss, picture.place)


def _shrinking(model: ServedModel, picture: ImagePart, image: ReadImage) -> str:
    """The pixels that the image loses though its sender did not ask for that, if any."""
    most_pixels = model.config.max_image_pixels
    # Every processor rounds the sides a little. Its own size matters to who asks for the original.
    wants_all = picture.detail == "original" or picture.must_fit
    if wants_all and image.spelling.pixels < ROUNDING * min(image.given_pixels, most_pixels):
        return f"pixels beyond the model limit {image.spelling.pixels}"
    if image.given_pixels > most_pixels and not image.low_detail:
        return f"pixels beyond max_image_pixels {most_pixels}"
    return ""


def spread_out(
    model: ServedModel, tokens: list[int], boundaries: list[int], images: list[ReadImage]
) -> tuple[list[int], list[int], list[ImageInput]]:
    """Each soft token becomes its run. The images are in the order of the prompt."""
    assert model.vision_processor
    soft_token = model.vision_processor.family.soft_token
    soft = model.tokenizer.token_id(soft_token)
    places = [place for place, token in enumerate(tokens) if token == soft]
    lengths = [length for image in images for length in image.spelling.runs]
    if len(places) != len(lengths):
        raise InvalidRequestError(
            f"A message spells {soft_token}, which this model takes for an image.", "messages"
        )
    added = list(itertools.accumulate((length - 1 for length in lengths), initial=0))
    counts = dict(zip(places, lengths, strict=True))
    runs = ((p + before, p + before + counts[p]) for p, before in zip(places, added, strict=False))
    is_mutual = bool(model.vision_processor.mutual_layers)
    return (
        [token for place, token in enumerate(tokens) for _ in range(counts.get(place, 1))],
        [place + added[bisect.bisect_left(places, place)] for place in boundaries],
        [
            ImageInput(
                image.data, image.digest, own, image.spelling.grid, is_mutual, image.low_detail
            )
            for image in images
            for own in [tuple(itertools.islice(runs, len(image.spelling.runs)))]
        ],
    )


def _read(
    vision_processor: ImageProcessor, picture: ImagePart, given: bytes, most_pixels: int
) -> ReadImage:
    image, low_detail = (
        image_files.normalised(given, most_pixels, picture.place),
        picture.detail == "low",
    )
    try:
        _, spelling = vision_processor.preprocess(
            image_files.decoded(image.data), low_detail=low_detail
        )
    except ValueError as error:
        raise InvalidRequestError(
            f"The model cannot take the image at {picture.place}: {error!s:.200}", picture.place
        ) from None
    digest = hashlib.sha256(image.data)
    if low_detail and vision_processor.family.is_tiled:
        digest.update(b"whole")
    return ReadImage(
        image.data, digest.digest(), spelling, low_detail, image.given_pixels, image.is_animated
    )
