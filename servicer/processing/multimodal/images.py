"""Loads a conversation's images off the event loop, and finds their positions in the prompt."""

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

# Processed images are cached, because every turn of a conversation sends its images again.
CACHE_BYTES = 128 * limits.MIB
# Beyond the limits, the oldest images are dropped this many at a time, because each change to the
# prompt's prefix costs a prefill.
DROP_STEP = 32
# An image that keeps this share of its pixels counts as rounded by the processor, not as shrunk.
ROUNDING_TOLERANCE = 0.85
# The notes name no cause: it may differ from turn to turn, and the prompt would then miss the
# prefix cache.
UNUSABLE_NOTE = "[Image left out: it could not be read.]"
TOO_MANY_NOTE = "[Image left out: the conversation has too many.]"
# A pool apart from the threads that tokenize. Its size bounds the memory for decoded pixels.
_threads = ThreadPoolExecutor(2, "images")


@dataclass(frozen=True, slots=True)
class ProcessedImage:
    """A normalised image file, with the placeholder that represents it in the prompt."""

    data: bytes
    digest: bytes
    placeholder: ImagePlaceholder
    low_detail: bool
    original_pixels: int
    is_animated: bool


_cache = LRUCache[tuple[object, ...], ProcessedImage](
    CACHE_BYTES, getsizeof=lambda image: len(image.data) + 4096
)


async def read_images(
    model: ServedModel, parts: Sequence[ImagePart], ignored: list[Ignored], cache_salt: str
) -> dict[int, ProcessedImage | str]:
    """Return, by index, each processed image or the note that the model reads in its place.

    An agent sends its images again in every turn, so a bad image fails the request only if it is
    essential (see `ImagePart.is_essential`).
    """
    essential = [index for index, part in enumerate(parts) if part.is_essential]
    first_protected = essential[0] if essential else len(parts) - 1
    limits.require_at_most(len(parts) - first_protected, limits.IMAGES, "images", "messages")
    dropped = min(_round_up(max(0, len(parts) - limits.IMAGES), DROP_STEP), first_protected)
    results: dict[int, ProcessedImage | str] = {}
    total = 0
    for index in reversed(range(dropped, len(parts))):
        part = parts[index]
        try:
            data = await _load_bytes(model, part)
            total += len(data)
            if total > limits.ALL_IMAGES_BYTES and index < first_protected:
                step = min(DROP_STEP, 1 << index.bit_length())
                dropped = min(_round_up(index + 1, step), first_protected)
                break
            limits.require_at_most(total, limits.ALL_IMAGES_BYTES, "bytes of images", part.location)
            image = await _process_cached(model, part, data, cache_salt)
            results[index] = image
            if part.refuse_if_oversized and (loss := _describe_downscaling(model, part, image)):
                raise InvalidRequestError(
                    f"The image at {part.location} has {loss}, and oversized_image is error.",
                    part.location,
                )
        except InvalidRequestError:
            if part.is_essential:
                raise
            results[index] = UNUSABLE_NOTE
    results |= dict.fromkeys(range(dropped), TOO_MANY_NOTE)
    for index, part in enumerate(parts):
        ignored += _losses(model, part, results[index])
    return results


def _round_up(count: int, step: int) -> int:
    return math.ceil(count / step) * step


async def _load_bytes(model: ServedModel, part: ImagePart) -> bytes:
    if image_sources.is_url(part):
        return await image_sources.fetch(part, model.image_hosts)
    return await asyncio.to_thread(image_sources.inline_bytes, part)


async def _process_cached(
    model: ServedModel, part: ImagePart, data: bytes, cache_salt: str
) -> ProcessedImage:
    assert model.vision_processor
    max_pixels = model.config.max_image_pixels
    low_detail = part.detail == "low"
    if low_detail:
        max_pixels = min(max_pixels, limits.LOW_DETAIL_PIXELS)
    digest = (await asyncio.to_thread(hashlib.sha256, data)).digest()
    key = (model.vision_processor, cache_salt, digest, max_pixels, low_detail)
    if (image := _cache.get(key)) is None:
        image = await asyncio.get_running_loop().run_in_executor(
            _threads, _process, model.vision_processor, part, data, max_pixels
        )
        with contextlib.suppress(ValueError):  # the image is larger than the whole cache
            _cache[key] = image
    return image


def _losses(model: ServedModel, part: ImagePart, image: ProcessedImage | str) -> Iterator[Ignored]:
    """Yield an entry for each part of an image that the model does not see."""
    if isinstance(image, str):
        yield Ignored(
            "unusable image" if image == UNUSABLE_NOTE else "oldest images", part.location
        )
        return
    if image.is_animated:
        yield Ignored("frames after the first", part.location)
    if loss := _describe_downscaling(model, part, image):
        yield Ignored(loss, part.location)


def _describe_downscaling(model: ServedModel, part: ImagePart, image: ProcessedImage) -> str:
    """Describe a downscaling that the client did not ask for. Return "" if there is none."""
    max_pixels = model.config.max_image_pixels
    # Every processor rounds the sides a little. The processor's own size limit is reported only to
    # a client that asks for the original size.
    wants_original = part.detail == "original" or part.refuse_if_oversized
    if wants_original and image.placeholder.pixels < ROUNDING_TOLERANCE * min(
        image.original_pixels, max_pixels
    ):
        return f"pixels beyond the model limit {image.placeholder.pixels}"
    if image.original_pixels > max_pixels and not image.low_detail:
        return f"pixels beyond max_image_pixels {max_pixels}"
    return ""


def expand_image_tokens(
    model: ServedModel, tokens: list[int], boundaries: list[int], images: list[ProcessedImage]
) -> tuple[list[int], list[int], list[ImageInput]]:
    """Repeat each image token to the length of its run. `images` must be in prompt order.

    Return the expanded tokens, the boundaries shifted to match, and the images with their
    positions.
    """
    assert model.vision_processor
    image_token = model.vision_processor.family.image_token
    soft_token_id = model.tokenizer.token_id(image_token)
    positions = [position for position, token in enumerate(tokens) if token == soft_token_id]
    lengths = [length for image in images for length in image.placeholder.runs]
    if len(positions) != len(lengths):
        raise InvalidRequestError(
            f"A message spells {image_token}, which this model takes for an image.", "messages"
        )
    # added[i] is the number of tokens that expanding the first i image tokens adds.
    added = list(itertools.accumulate((length - 1 for length in lengths), initial=0))
    counts = dict(zip(positions, lengths, strict=True))
    expanded = [token for index, token in enumerate(tokens) for _ in range(counts.get(index, 1))]
    shifted = [boundary + added[bisect.bisect_left(positions, boundary)] for boundary in boundaries]

    starts = [position + shift for position, shift in zip(positions, added, strict=False)]
    all_runs = ((start, start + length) for start, length in zip(starts, lengths, strict=True))
    is_bidirectional = bool(model.vision_processor.bidirectional_layers)
    inputs = []
    for image in images:
        runs = tuple(itertools.islice(all_runs, len(image.placeholder.runs)))
        grid = image.placeholder.grid
        inputs.append(
            ImageInput(image.data, image.digest, runs, grid, is_bidirectional, image.low_detail)
        )
    return expanded, shifted, inputs


def _process(
    vision_processor: ImageProcessor, part: ImagePart, data: bytes, max_pixels: int
) -> ProcessedImage:
    image = image_files.normalised(data, max_pixels, part.location)
    low_detail = part.detail == "low"
    try:
        _, placeholder = vision_processor.preprocess(
            image_files.decoded(image.data), low_detail=low_detail
        )
    except ValueError as error:
        raise InvalidRequestError(
            f"The model cannot take the image at {part.location}: {error!s:.200}", part.location
        ) from None
    digest = hashlib.sha256(image.data)
    if low_detail and vision_processor.family.is_tiled:
        digest.update(b"whole")
    return ProcessedImage(
        image.data,
        digest.digest(),
        placeholder,
        low_detail,
        image.original_pixels,
        image.is_animated,
    )
