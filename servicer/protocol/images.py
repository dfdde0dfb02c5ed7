"""Images in a prompt: their token ranges, their cache identity and their M-RoPE positions."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from servicer.protocol.prefix_keys import Tokens


@dataclass(frozen=True, slots=True)
class ImageInput:
    """One image of a request, and the placeholder tokens that it fills."""

    # A PNG or a JPEG, upright and in RGB, and its hash.
    data: bytes
    digest: bytes
    # The start and the end of each range of prompt tokens that the image fills.
    runs: tuple[tuple[int, int], ...]
    # The image's rows and columns of tokens, for a model with three-axis positions (M-RoPE).
    grid: tuple[int, int] | None = None
    # Whether the image's tokens attend bidirectionally, so that they must share one forward pass.
    is_bidirectional: bool = False
    # Whether a model that cuts images into tiles takes this one whole.
    low_detail: bool = False

    @property
    def start(self) -> int:
        return self.runs[0][0]

    @property
    def end(self) -> int:
        return self.runs[-1][1]

    @property
    def token_indices(self) -> Tokens:
        """The index in the prompt of each of the image's tokens."""
        return np.concatenate([np.arange(*run, dtype=np.int32) for run in self.runs])


def with_image_hashes(prompt: Sequence[int], images: Sequence[ImageInput]) -> Tokens:
    """Return the prompt with each image's placeholders replaced by a hash of the image.

    Every cache is keyed by this form, so different images never match. The hashed tokens are
    negative, which tells them from text.
    """
    tokens = np.array(prompt, np.int32)
    for image in images:
        token_indices = image.token_indices
        hashed = hashlib.shake_128(image.digest).digest(4 * len(token_indices))
        tokens[token_indices] = np.frombuffer(hashed, "<i4") | np.int32(-(1 << 31))
    return tokens


def position_shift(images: Sequence[ImageInput], index: int) -> int:
    """Return the RoPE position minus the token index, for the text token at `index`.

    An image with a grid advances the position by its longer side, not by its number of tokens.
    """
    return sum(
        max(image.grid) - (image.end - image.start)
        for image in images
        if image.grid and image.end <= index
    )


def positions(images: Sequence[ImageInput], start: int, end: int) -> Tokens:
    """Return the M-RoPE time, row and column of the tokens from `start` to `end`.

    The shape is (3, tokens). For a text token the three are equal.
    """
    axes = np.tile(np.arange(end, dtype=np.int32), (3, 1))
    for image in images:
        if image.grid and image.start < end:
            origin = axes[0, image.start]
            of_image = axes[:, image.start : image.end]
            offsets = np.indices((1, *image.grid)).reshape(3, -1)
            of_image[:] = origin + offsets[:, : of_image.shape[1]]
            axes[:, image.end :] += position_shift([image], image.end)
    return axes[:, start:]
