"""An image's place in a prompt."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from servicer.protocol.prefix_keys import Tokens


@dataclass(frozen=True, slots=True)
class ImageInput:
    # A PNG or a JPEG, upright and in RGB, and its hash.
    data: bytes
    digest: bytes
    # The start and the end of each stretch of the prompt that it fills.
    runs: tuple[tuple[int, int], ...]
    # Its rows and columns, for a model whose positions have three axes.
    grid: tuple[int, int] | None = None
    # Whether each of its tokens attends to the later ones too, so that they need one pass.
    is_mutual: bool = False
    # Whether a model that cuts images into tiles takes this one whole.
    low_detail: bool = False

    @property
    def start(self) -> int:
        return self.runs[0][0]

    @property
    def end(self) -> int:
        return self.runs[-1][1]

    @property
    def places(self) -> Tokens:
        return np.concatenate([np.arange(*run, dtype=np.int32) for run in self.runs])


def with_image_hashes(prompt: Sequence[int], images: Sequence[ImageInput]) -> Tokens:
    """The prompt as every cache knows it: an image's tokens are negative, and spell its content."""
    tokens = np.array(prompt, np.int32)
    for image in images:
        places = image.places
        noise = hashlib.shake_128(image.digest).digest(4 * len(places))
        tokens[places] = np.frombuffer(noise, "<i4") | np.int32(-(1 << 31))
    return tokens


def position_shift(images: Sequence[ImageInput], place: int) -> int:
    """From the place of a token of text to its position. A grid counts as its longer side."""
    return sum(max(i.grid) - (i.end - i.start) for i in images if i.grid and i.end <= place)


def positions(images: Sequence[ImageInput], start: int, end: int) -> Tokens:
    """The time, the row and the column of each of those tokens. For text they are all the same."""
    found = np.tile(np.arange(end, dtype=np.int32), (3, 1))
    for image in images:
        if image.grid and image.start < end:
            origin, own = found[0, image.start], found[:, image.start : image.end]
            own[:] = origin + np.indices((1, *image.grid)).reshape(3, -1)[:, : own.shape[1]]
            found[:, image.end :] += position_shift([image], image.end)
    return found[:, start:]
