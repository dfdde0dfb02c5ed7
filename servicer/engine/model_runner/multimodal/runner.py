"""Encodes each sequence's current image, and prefills the chunks that contain image tokens."""

import contextlib
import functools
import time
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any
from unittest import mock

import mlx.core as mx
import numpy as np
from mlx_lm.models.cache import RotatingKVCache

from servicer.config import ModelConfig
from servicer.engine.model_runner import caches, hooks
from servicer.engine.model_runner.caches import Cache
from servicer.engine.model_runner.multimodal import positions
from servicer.engine.model_runner.multimodal.vision_tower import ImageFeatures, VisionTower
from servicer.engine.scheduler.output import ScheduledEncoderInput, ScheduledPrefill
from servicer.models import image_files
from servicer.models.footprint import LEAST_KV_BYTES, memory_limit_for
from servicer.models.image_processor import ImageProcessor, VisionUnsupportedError
from servicer.protocol import images
from servicer.protocol.images import ImageInput

# While an image file is being decoded, a step waits no longer than this for it.
DECODING_WAIT_S = 0.02
# The vision tower is loaded only if it leaves the KV cache this share of the other weights' size.
TEXT_KV_SHARE = 0.05

_decoder = ThreadPoolExecutor(1, "images")


class MultiModalRunner:
    """Runs the vision tower, and holds one image's features for each sequence."""

    def __init__(self, tower: VisionTower, model: Any) -> None:
        self.tower = tower
        vision_processor = tower.vision_processor
        self._encoding: dict[int, Generator[bool, None, ImageFeatures]] = {}
        self._encoded: dict[int, tuple[ImageInput, ImageFeatures]] = {}
        self._deepstack: list[mx.array] = []
        settings = [
            vision_processor.text_config.get(key) or {}
            for key in ("rope_scaling", "rope_parameters")
        ]
        sections = next(filter(None, (own.get("mrope_section") for own in settings)), None)
        self._has_axes = vision_processor.family.has_grid
        if self._has_axes:
            if not sections:
                raise ValueError("its config.json has no mrope_section")
            positions.install(model, sections, interleaves=vision_processor.family.interleaves)
        if stacked := vision_processor.config["vision_config"].get("deepstack_visual_indexes"):
            hooks.intercept(model.layers[: len(stacked)], self._add_deepstack)

    def encode(self, encoder_input: ScheduledEncoderInput) -> bool:
        """Work on the image for about the scheduled time, and return whether it is encoded."""
        if (encoding := self._encoding.get(encoder_input.sequence)) is None:
            self.release([encoder_input.sequence])
            encoding = self._encoding[encoder_input.sequence] = self._encoding_steps(
                encoder_input.image
            )
        deadline = time.monotonic() + encoder_input.seconds
        try:
            while next(encoding) and time.monotonic() < deadline:
                pass
        except StopIteration as end:
            del self._encoding[encoder_input.sequence]
            self._encoded[encoder_input.sequence] = encoder_input.image, end.value
        return encoder_input.sequence in self._encoded

    def release(self, sequences: list[int]) -> None:
        for sequence in sequences:
            self._encoding.pop(sequence, None)
            self._encoded.pop(sequence, None)

    def prefill(self, model: Any, cache: Cache, prefill: ScheduledPrefill) -> None:
        """Prefill a chunk.

        Any image tokens in it must belong to the last image that was encoded.
        """
        start = prefill.start
        end = start + len(prefill.tokens)
        tokens = np.array([prefill.tokens])
        is_image = tokens[0] < 0
        if not is_image.any():
            with positions.shifted([images.position_shift(prefill.images, start)]):
                model(mx.array(tokens), cache=cache)
            return
        image, features = self._encoded[prefill.sequence]
        first = int(np.searchsorted(image.places, start))
        image_indices = mx.array(np.flatnonzero(is_image))
        rows = slice(first, first + int(is_image.sum()))
        inputs = mx.array(np.maximum(tokens, 0))

        def merged(base: mx.array, image_rows: mx.array) -> mx.array:
            base[0, image_indices] = image_rows[rows].astype(base.dtype)
            return base

        embeddings = merged(self.tower.embed(inputs), features.embeddings)
        with contextlib.ExitStack() as stack:
            self._deepstack = [merged(mx.zeros_like(embeddings), a) for a in features.deepstack]
            stack.callback(self._deepstack.clear)
            if self._has_axes:
                stack.enter_context(positions.placed(images.positions(prefill.images, start, end)))
            if image.is_mutual and len(image_indices) > 1:
                stack.enter_context(self._bidirectional_masks(cache, mx.array(is_image)))
            model(inputs, cache=cache, input_embeddings=embeddings)
        if end >= image.end:
            self.release([prefill.sequence])

    def _encoding_steps(self, image: ImageInput) -> Generator[bool, None, ImageFeatures]:
        """Encode an image in small steps. Yields False while the file is still being decoded."""
        vision_processor = self.tower.vision_processor
        decoding = _decoder.submit(
            lambda: vision_processor.preprocess(
                image_files.decoded(image.data), low_detail=image.low_detail
            )
        )
        while not wait([decoding], DECODING_WAIT_S).done:
            yield False
        arrays, spelling = decoding.result()
        if spelling.runs != tuple(end - start for start, end in image.runs):
            raise ValueError("this Mac's files cut the image up in another way than the head's")
        return (yield from self.tower.encode(arrays, spelling.runs))

    def _add_deepstack(self, number: int, run: Any, arguments: tuple[Any, ...]) -> Any:
        """Add the image's DeepStack features to the output of one of the first layers."""
        return run() + self._deepstack[number] if self._deepstack else run()

    @contextlib.contextmanager
    def _bidirectional_masks(self, cache: Cache, is_image: mx.array) -> Iterator[None]:
        """Let image tokens attend to later ones, through the masks that the caches make."""
        ahead = mx.triu(is_image[:, None] & is_image[None])

        def bidirectional_mask(make_mask: Any, length: int, **options: Any) -> Any:
            mask = make_mask(length, **{**options, "return_array": True})
            return mask | mx.pad(ahead, [(0, 0), (mask.shape[-1] - length, 0)])

        with contextlib.ExitStack() as stack:
            for leaf in caches.leaves(cache):
                kind = "sliding" if isinstance(leaf, RotatingKVCache) else "full"
                if kind in self.tower.vision_processor.mutual_layers:
                    own = functools.partial(bidirectional_mask, leaf.make_mask)
                    stack.enter_context(mock.patch.object(leaf, "make_mask", own))
            yield


def open_multimodal(
    vision_processor: ImageProcessor,
    model: Any,
    config: ModelConfig,
    weight_bytes: int,
    memory_limit: int,
) -> MultiModalRunner:
    """Build the vision tower without reading a tensor.

    Raises VisionUnsupportedError, after which the model still serves text.
    """
    try:
        tower = VisionTower(vision_processor, model, config.dtype)
        # The memory that is left must still hold a conversation, as it would without the tower.
        kv_bytes = config.kv_cache_budget or max(LEAST_KV_BYTES, int(weight_bytes * TEXT_KV_SHARE))
        if memory_limit_for(kv_bytes, weight_bytes + tower.nbytes) > memory_limit:
            raise MemoryError(f"it takes {tower.nbytes:,} bytes, and there is no room for them")
        return MultiModalRunner(tower, model)
    except Exception as error:
        raise VisionUnsupportedError(f"its vision tower does not load: {error!s:.300}") from error
