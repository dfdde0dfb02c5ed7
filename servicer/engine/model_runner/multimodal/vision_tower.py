"""The part of a vision checkpoint that turns an image into embeddings, from mlx-vlm."""

from collections import deque
from collections.abc import Generator
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten

from servicer import libraries
from servicer.engine.model_runner import device, hooks
from servicer.models.image_processor import ImageProcessor
from servicer.models.weight_files import is_of_tower


@dataclass(frozen=True, slots=True)
class ImageFeatures:
    """The vision tower's output for one image, with a row for each of the image's tokens."""

    embeddings: mx.array
    # What is added to the hidden states after each of the language model's first layers.
    deepstack: list[mx.array]


class VisionTower:
    """mlx-vlm's vision encoder and projector, run one block at a time."""

    def __init__(self, vision_processor: ImageProcessor, language_model: Any, dtype: str) -> None:
        """Build the tower without reading a tensor. mlx-vlm's own language model is never read."""
        with libraries.first_use:
            from mlx_vlm.utils import load_model

            self._model = load_model(vision_processor.folder, lazy=True)
        self.vision_processor = vision_processor
        device.set_dtype(self._model, dtype)
        named: Any = tree_flatten(self._model.parameters())
        self.parameters = [array for name, array in named if is_of_tower(name)]
        self.nbytes = sum(array.nbytes for array in self.parameters)
        self.embed = _holder_of_embeddings(language_model).embed_tokens
        inner = _holder_of_embeddings(self._model.language_model)
        inner.embed_tokens = self.embed
        # For Gemma 4, mlx-vlm returns scaled embeddings, which mlx-lm would scale again.
        self._scale = inner.embed_scale if vision_processor.config["model_type"] == "gemma4" else 1
        # Outside training, mlx-vlm evaluates the whole tower at once. The flag is set only on the
        # outermost module.
        self._model._training = True
        self.image_token = next(
            number
            for name in ("image_token_index", "image_token_id")
            if (number := getattr(self._model.config, name, None)) is not None
        )
        self._block_outputs = deque[mx.array]()
        hooks.intercept(_blocks_of(self._model), self._record_block)

    def encode(
        self, arrays: dict[str, Any], runs: tuple[int, ...]
    ) -> Generator[bool, None, ImageFeatures]:
        """Encode an image. Yields after each block of the tower, so that decode steps can run."""
        embeddings, deepstack = [], []
        for number, length in enumerate(runs):
            tile = slice(number, number + 1)
            inputs = arrays
            if self.vision_processor.family.is_tiled:
                inputs = {name: array[:, tile] for name, array in arrays.items()}
            outputs = self._block_outputs = deque()
            found = self._model.get_input_embeddings(
                mx.full((1, length), self.image_token),
                **{n: mx.array(a) for n, a in inputs.items()},
            )
            while outputs:
                mx.eval(outputs.popleft())
                yield True
            embeddings.append(found.inputs_embeds[0] / self._scale)
            if found.deepstack_visual_embeds is not None:
                deepstack = list(found.deepstack_visual_embeds)
            mx.eval(embeddings, deepstack)
        return ImageFeatures(mx.concatenate(embeddings), deepstack)

    def _record_block(self, number: int, run: Any, arguments: tuple[Any, ...]) -> Any:
        output = run()
        self._block_outputs.append(hooks.hidden_of(output))
        return output


def _holder_of_embeddings(model: Any) -> Any:
    return next(module for module in model.modules() if "embed_tokens" in module)


def _blocks_of(model: Any) -> list[Any]:
    lists = (
        module.get(key) or []
        for name, module in model.named_modules()
        if is_of_tower(name)
        for key in ("layers", "blocks")
    )
    return list(max(lists, key=len))
