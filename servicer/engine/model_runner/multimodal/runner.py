"""Holds the image that each sequence is reading, and runs the chunks that have images in them."""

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
from servicer.engine.scheduler.output import Prefill, ScheduledEncoderInput
from servicer.models import image_files
from servicer.models.footprint import LEAST_KV_BYTES, memory_limit_for
from servicer.models.image_processor import ImageProcessor, VisionUnsupportedError
from servicer.protocol import images
from servicer.protocol.images import ImageInput

# While an image is being decoded, a step waits no longer than this for it.
DECODING_WAIT_S = 0.02
# A tower must leave the KV caches this share of the size of the other weights.
TEXT_KV_SHARE = 0.05

_decoder = ThreadPoolExecutor(1, "images")


class MultiModalRunner:
    def __init__(self, tower: VisionTower, model: Any) -> None:
        self.tower, vision_processor = tower, tower.vision_processor
        self._looking: dict[int, Generator[bool, None, ImageFeatures]] = {}
        self._seen: dict[int, tuple[ImageInput, ImageFeatures]] = {}
        self._additions: list[mx.array] = []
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
            hooks.intercept(model.layers[: len(stacked)], self._add)

    def look(self, look: ScheduledEncoderInput) -> bool:
        """Go on for about its time, and say whether the image is ready."""
        if (looking := self._looking.get(look.sequence)) is None:
            self.release([look.sequence])
            looking = self._looking[look.sequence] = self._encode(look.image)
        deadline = time.monotonic() + look.seconds
        try:
            while next(looking) and time.monotonic() < deadline:
                pass
        except StopIteration as end:
            del self._looking[look.sequence]
            self._seen[look.sequence] = look.image, end.value
        return look.sequence in self._seen

    def release(self, sequences: list[int]) -> None:
        for sequence in sequences:
            self._looking.pop(sequence, None)
            self._seen.pop(sequence, None)

    def prefill(self, model: Any, cache: Cache, prefill: Prefill) -> None:
        """Of all its images, the chunk may hold only tokens of the one last looked at."""
        start, end = prefill.start, prefill.start + len(prefill.tokens)
        tokens = np.array([prefill.tokens])
        if not (is_image := tokens[0] < 0).any():
            with positions.shifted([images.position_shift(prefill.images, start)]):
                model(mx.array(tokens), cache=cache)
            return
        image, features = self._seen[prefill.sequence]
        first = int(np.searchsorted(image.places, start))
        own, rows = mx.array(np.flatnonzero(is_image)), slice(first, first + int(is_image.sum()))
        inputs = mx.array(np.maximum(tokens, 0))

        def merged(base: mx.array, given: mx.array) -> mx.array:
            base[0, own] = given[rows].astype(base.dtype)
            return base

        embeddings = merged(self.tower.embed(inputs), features.embeddings)
        with contextlib.ExitStack() as stack:
            self._additions = [merged(mx.zeros_like(embeddings), a) for a in features.additions]
            stack.callback(self._additions.clear)
            if self._has_axes:
                stack.enter_context(positions.placed(images.positions(prefill.images, start, end)))
            if image.is_mutual and len(own) > 1:
                stack.enter_context(self._seeing_ahead(cache, mx.array(is_image)))
            model(inputs, cache=cache, input_embeddings=embeddings)
        if end >= image.end:
            self.release([prefill.sequence])

    def _encode(self, image: ImageInput) -> Generator[bool, None, ImageFeatures]:
        """It yields whether it could go on at once."""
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
        return (yield from self.tower.look(arrays, spelling.runs))

    def _add(self, number: int, run: Any, arguments: tuple[Any, ...]) -> Any:
        return run() + self._additions[number] if self._additions else run()

    @contextlib.contextmanager
    def _seeing_ahead(self, cache: Cache, is_image: mx.array) -> Iterator[None]:
        """A model takes its masks from its caches."""
        ahead = mx.triu(is_image[:, None] & is_image[None])

        def opened(make_mask: Any, length: int, **options: Any) -> Any:
            mask = make_mask(length, **{**options, "return_array": True})
            return mask | mx.pad(ahead, [(0, 0), (mask.shape[-1] - length, 0)])

        with contextlib.ExitStack() as stack:
            for leaf in caches.leaves(cache):
                kind = "sliding" if isinstance(leaf, RotatingKVCache) else "full"
                if kind in self.tower.vision_processor.mutual_layers:
                    own = functools.partial(opened, leaf.make_mask)
                    stack.enter_context(mock.patch.object(leaf, "make_mask", own))
            yield


def open_multimodal(
    vision_processor: ImageProcessor, model: Any, config: ModelConfig, weight_bytes: int, grant: int
) -> MultiModalRunner:
    """No tensor is read yet. Raises NoSightError, after which the model still serves text."""
    try:
        tower = VisionTower(vision_processor, model, config.dtype)
        # What is left must do for a conversation, as it would have without the tower.
        kv_bytes = config.kv_cache_budget or max(LEAST_KV_BYTES, int(weight_bytes * TEXT_KV_SHARE))
        if memory_limit_for(kv_bytes, weight_bytes + tower.nbytes) > grant:
            raise MemoryError(f"it takes {tower.nbytes:,} bytes, and there is no room for them")
        return MultiModalRunner(tower, model)
    except Exception as error:
        raise VisionUnsupportedError(f"its vision tower does not load: {error!s:.300}") from error
