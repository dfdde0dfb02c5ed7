"""Reads a conversation's images off the event loop, and gives each its place among the tokens."""

import asyncio
import bisect
import hashlib
import itertools
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from cachetools import LRUCache

from servicer.models import pictures
from servicer.models.optics import Optics, Spelling
from servicer.protocol import limits
from servicer.protocol.errors import InvalidRequestError
from servicer.protocol.images import Image
from servicer.text import image_sources
from servicer.text.catalog import ServedModel
from servicer.text.content import Picture
from servicer.text.ignored import Ignored

# Every turn of a conversation brings its images again.
REMEMBERED_BYTES = 128 * limits.MIB
# They are apart from the threads that tokenise, and bound the memory for pixels.
_threads = ThreadPoolExecutor(2, "images")


@dataclass(frozen=True, slots=True)
class ReadImage:
    data: bytes
    digest: bytes
    spelling: Spelling
    is_animated: bool


_remembered = LRUCache[tuple[object, ...], ReadImage](
    REMEMBERED_BYTES, getsizeof=lambda image: len(image.data) + 4096
)


async def read_images(
    model: ServedModel, given: Sequence[Picture], ignored: list[Ignored], cache_salt: str
) -> list[ReadImage]:
    limits.require_at_most(len(given), limits.IMAGES, "images", "messages")
    images, total = [], 0
    for picture in given:
        assert model.optics
        if image_sources.is_address(picture):
            data = await image_sources.fetch(picture, model.image_hosts)
        else:
            data = await asyncio.to_thread(image_sources.given_bytes, picture)
        total += len(data)
        limits.require_at_most(total, limits.ALL_IMAGES_BYTES, "bytes of images", picture.place)
        digest = (await asyncio.to_thread(hashlib.sha256, data)).digest()
        if (
            image := _remembered.get(key := (model.optics, cache_salt, digest, picture.is_small))
        ) is None:
            image = _remembered[key] = await asyncio.get_running_loop().run_in_executor(
                _threads, _read, model.optics, picture, data
            )
        images.append(image)
        ignored += [Ignored("frames after the first", picture.place)] * image.is_animated
    return images


def spread_out(
    model: ServedModel, tokens: list[int], boundaries: list[int], images: list[ReadImage]
) -> tuple[list[int], list[int], list[Image]]:
    """Each soft token becomes its run. The images are in the order of the prompt."""
    assert model.optics
    soft_token = model.optics.family.soft_token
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
    is_mutual = bool(model.optics.mutual_layers)
    return (
        [token for place, token in enumerate(tokens) for _ in range(counts.get(place, 1))],
        [place + added[bisect.bisect_left(places, place)] for place in boundaries],
        [
            Image(image.data, image.digest, own, image.spelling.grid, is_mutual)
            for image in images
            for own in [tuple(itertools.islice(runs, len(image.spelling.runs)))]
        ],
    )


def _read(optics: Optics, picture: Picture, given: bytes) -> ReadImage:
    most = limits.SMALL_IMAGE_PIXELS if picture.is_small else limits.SHOWN_IMAGE_PIXELS
    data, is_animated = pictures.normalised(given, most, picture.place)
    try:
        _, spelling = optics.cut_up(pictures.decoded(data))
    except ValueError as error:
        raise InvalidRequestError(
            f"The model cannot take the image at {picture.place}: {error!s:.200}", picture.place
        ) from None
    return ReadImage(data, hashlib.sha256(data).digest(), spelling, is_animated)
