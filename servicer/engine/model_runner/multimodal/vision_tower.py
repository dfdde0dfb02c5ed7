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
    # A row for each of the image's tokens: its embedding, and what is added after the first layers.
    embeddings: mx.array
    additions: list[mx.array]


class VisionTower:
    def __init__(self, vision_processor: ImageProcessor, language_model: Any, dtype: str) -> None:
        """No tensor is read yet, and those of mlx-vlm's own language model never are."""
        with libraries.first_use:
            from mlx_vlm.utils import load_model

            self.vision_processor, self._model = (
                vision_processor,
                load_model(vision_processor.folder, lazy=True),
            )
        device.set_dtype(self._model, dtype)
        named: Any = tree_flatten(self._model.parameters())
        self.parameters = [array for name, array in named if is_of_tower(name)]
        self.nbytes = sum(array.nbytes for array in self.parameters)
        self.embed = _holder_of_embeddings(language_model).embed_tokens
        inner = _holder_of_embeddings(self._model.language_model)
        inner.embed_tokens = self.embed
        # mlx-lm scales what it is given, and here mlx-vlm gives what is scaled already.
        self._scale = inner.embed_scale if vision_processor.config["model_type"] == "gemma4" else 1
        # Otherwise it would run all of the tower at once. Only the outermost module is told.
        self._model._training = True
        self._soft = next(
            number
            for name in ("image_token_index", "image_token_id")
            if (number := getattr(self._model.config, name, None)) is not None
        )
        self._outputs = deque[mx.array]()
        hooks.intercept(_blocks_of(self._model), self._note)

    def look(
        self, arrays: dict[str, Any], runs: tuple[int, ...]
    ) -> Generator[bool, None, ImageFeatures]:
        """It yields after each block of the tower, so that other work can come between."""
        embeddings, additions = [], []
        for number, length in enumerate(runs):
            tile = slice(number, number + 1)
            own = {
                n: a[:, tile] if self.vision_processor.family.is_tiled else a
                for n, a in arrays.items()
            }
            outputs = self._outputs = deque()
            found = self._model.get_input_embeddings(
                mx.full((1, length), self._soft), **{n: mx.array(a) for n, a in own.items()}
            )
            while outputs:
                mx.eval(outputs.popleft())
                yield True
            embeddings.append(found.inputs_embeds[0] / self._scale)
            if found.deepstack_visual_embeds is not None:
                additions = list(found.deepstack_visual_embeds)
            mx.eval(embeddings, additions)
        return ImageFeatures(mx.concatenate(embeddings), additions)

    def _note(self, number: int, run: Any, arguments: tuple[Any, ...]) -> Any:
        self._outputs.append(hooks.hidden_of(output := run()))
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
