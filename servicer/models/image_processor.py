"""How each checked family of vision models cuts an image up, and writes it into a prompt."""

import contextlib
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from servicer import extra
from servicer.models.architecture import Config, text_sections
from servicer.models.facts import read_json
from servicer.protocol.errors import UnavailableError


@dataclass(frozen=True, slots=True)
class ImagePlaceholder:
    # Each soft token in it stands for a run of them.
    text: str
    runs: tuple[int, ...]
    # How many pixels the processor has scaled the image to.
    pixels: int
    grid: tuple[int, int] | None = None


@dataclass(frozen=True, slots=True)
class VisionFamily:
    # One of transformers' processors that need no PyTorch.
    processor: str
    # What its template writes for an image, and the token that stands for each part of one.
    placeholder: str
    soft_token: str
    # From the processor's output and the model's config.
    spell: Callable[[Any, Config], ImagePlaceholder]
    # Whether each run is an image of its own to the tower.
    is_tiled: bool = False
    # Whether a position has three axes, and whether those take turns over the frequencies.
    has_grid: bool = False
    interleaves: bool = False


def _tiles(inputs: Any, config: Config) -> ImagePlaceholder:
    rows, columns, edge = inputs["rows"][0][0], inputs["cols"][0][0], "<fake_token_around_image>"
    lines = [
        "".join(f"{edge}<row_{row}_col_{column}><image>" for column in range(1, columns + 1))
        for row in range(1, rows + 1)
    ]
    text = "\n".join([*lines, *[""] * bool(lines), f"{edge}<global-img><image>{edge}"])
    side = inputs["pixel_values"].shape[-1] // config["vision_config"]["patch_size"]
    runs = ((side // config.get("scale_factor", 2)) ** 2,) * (rows * columns + 1)
    return ImagePlaceholder(
        text, runs, max(1, rows * columns) * inputs["pixel_values"].shape[-1] ** 2
    )


def _grid(inputs: Any, config: Config) -> ImagePlaceholder:
    merged = config["vision_config"].get("spatial_merge_size", 2)
    rows, columns = (int(patches) // merged for patches in inputs["image_grid_thw"][0][1:])
    pixels = rows * columns * (merged * config["vision_config"].get("patch_size", 14)) ** 2
    return ImagePlaceholder(_QWEN2.placeholder, (rows * columns,), pixels, (rows, columns))


def _gemma3(inputs: Any, config: Config) -> ImagePlaceholder:
    text = "\n\n<start_of_image><image_soft_token><end_of_image>\n\n"
    pixels = math.prod(inputs["pixel_values"].shape[-2:])
    return ImagePlaceholder(text, (config.get("mm_tokens_per_image", 256),), pixels)


def _gemma4(inputs: Any, config: Config) -> ImagePlaceholder:
    tokens, tower = int(inputs["num_soft_tokens_per_image"][0]), config["vision_config"]
    side = tower.get("patch_size", 16) * tower.get("pooling_kernel_size", 3)
    return ImagePlaceholder("<|image><|image|><image|>", (tokens,), tokens * side**2)


_IDEFICS = VisionFamily("Idefics3", "<image>", "<image>", _tiles, is_tiled=True)
_QWEN2 = VisionFamily(
    "Qwen2VL", "<|vision_start|><|image_pad|><|vision_end|>", "<|image_pad|>", _grid, has_grid=True
)
_QWEN3 = replace(_QWEN2, interleaves=True)
FAMILIES = {
    "idefics3": _IDEFICS,
    "smolvlm": replace(_IDEFICS, processor="SmolVLM"),
    **dict.fromkeys(("qwen2_vl", "qwen2_5_vl"), _QWEN2),
    **dict.fromkeys(("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"), _QWEN3),
    "gemma3": VisionFamily("Gemma3", "<start_of_image>", "<image_soft_token>", _gemma3),
    "gemma4": VisionFamily("Gemma4", "<|image|>", "<|image|>", _gemma4),
}


class VisionUnsupportedError(Exception):
    """The message says why a vision checkpoint takes no images."""


class ImageProcessor:
    """Any thread may use it."""

    def __init__(self, folder: Path, config: Config) -> None:
        import transformers

        self.folder, self.config = folder, config
        self.family = FAMILIES[config["model_type"]]
        kind = getattr(transformers, f"{self.family.processor}ImageProcessorPil")
        self._processor = kind.from_pretrained(folder, local_files_only=True)
        self.text_config = next(iter(text_sections(config)), config)

    @property
    def mutual_layers(self) -> tuple[str, ...]:
        """The kinds of layer in which an image's tokens see the later ones too."""
        if self.config["model_type"] == "gemma3":
            return "sliding", "full"
        return ("sliding",) * (self.text_config.get("use_bidirectional_attention") == "vision")

    def preprocess(
        self, picture: Any, *, low_detail: bool = False
    ) -> tuple[dict[str, Any], ImagePlaceholder]:
        """From a PIL image in RGB. The arrays are for the model's tower."""
        options = {"return_row_col_info": True} if self.family.is_tiled else {}
        if self.family.is_tiled and low_detail:
            options["do_image_splitting"] = False
        inputs = self._processor([picture], **options)
        names = ("pixel_values", "pixel_attention_mask", "image_grid_thw", "image_position_ids")
        arrays = {name: np.asarray(inputs[name]) for name in names if name in inputs}
        return arrays, self.family.spell({**inputs, **arrays}, self.config)


def supports_vision(folder: Path) -> bool:
    """Whether it takes images where the extra is installed."""
    with contextlib.suppress(UnavailableError):
        config = read_json(folder / "config.json")
        return bool(config.get("vision_config")) and config.get("model_type") in FAMILIES
    return False


def open_image_processor(folder: Path) -> ImageProcessor | None:
    """None for a model that has no eyes."""
    if not (config := read_json(folder / "config.json")).get("vision_config"):
        return None
    if not supports_vision(folder):
        raise VisionUnsupportedError(
            f"its family, {config.get('model_type')}, has not been checked with them"
        )
    if not extra.has_extra():
        raise VisionUnsupportedError(f"they need the extra. On each Mac, {extra.ADVICE}")
    try:
        return ImageProcessor(folder, config)
    except Exception as error:
        raise VisionUnsupportedError(
            f"its image processor does not load: {error!s:.200}"
        ) from error
