"""Image preprocessing and prompt placeholders for each supported family of vision models."""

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
    """The text and the image tokens that represent one image in a prompt."""

    # Each soft token (image token) in `text` is later repeated to the matching length in `runs`.
    text: str
    runs: tuple[int, ...]
    # How many pixels the processor has scaled the image to.
    pixels: int
    # The rows and columns of the image's tokens, for a model with M-RoPE.
    grid: tuple[int, int] | None = None


@dataclass(frozen=True, slots=True)
class VisionFamily:
    """How one family of vision models preprocesses an image and represents it in a prompt."""

    # The name prefix of a transformers image processor that needs no PyTorch.
    processor: str
    # The text that the chat template writes for an image, and the token whose positions the image's
    # embeddings fill.
    placeholder: str
    image_token: str
    # Builds an image's placeholder from the processor's output and the model's config.
    make_placeholder: Callable[[Any, Config], ImagePlaceholder]
    # Whether the image is split into tiles, each of which the vision tower encodes separately.
    is_tiled: bool = False
    # Whether positions have three axes (M-RoPE), and whether the axes are interleaved across the
    # rotary frequencies.
    uses_mrope: bool = False
    mrope_interleaved: bool = False


def _tiled_placeholder(inputs: Any, config: Config) -> ImagePlaceholder:
    rows, columns = inputs["rows"][0][0], inputs["cols"][0][0]
    edge = "<fake_token_around_image>"
    lines = [
        "".join(f"{edge}<row_{row}_col_{column}><image>" for column in range(1, columns + 1))
        for row in range(1, rows + 1)
    ]
    if lines:
        lines.append("")
    text = "\n".join([*lines, f"{edge}<global-img><image>{edge}"])
    tile_side = inputs["pixel_values"].shape[-1]
    patches_per_side = tile_side // config["vision_config"]["patch_size"]
    tokens_per_tile = (patches_per_side // config.get("scale_factor", 2)) ** 2
    # One run for each tile, and one for the global image.
    runs = (tokens_per_tile,) * (rows * columns + 1)
    return ImagePlaceholder(text, runs, max(1, rows * columns) * tile_side**2)


def _grid_placeholder(inputs: Any, config: Config) -> ImagePlaceholder:
    merged = config["vision_config"].get("spatial_merge_size", 2)
    rows, columns = (int(patches) // merged for patches in inputs["image_grid_thw"][0][1:])
    pixels = rows * columns * (merged * config["vision_config"].get("patch_size", 14)) ** 2
    return ImagePlaceholder(_QWEN2.placeholder, (rows * columns,), pixels, (rows, columns))


def _gemma3_placeholder(inputs: Any, config: Config) -> ImagePlaceholder:
    text = "\n\n<start_of_image><image_soft_token><end_of_image>\n\n"
    pixels = math.prod(inputs["pixel_values"].shape[-2:])
    return ImagePlaceholder(text, (config.get("mm_tokens_per_image", 256),), pixels)


def _gemma4_placeholder(inputs: Any, config: Config) -> ImagePlaceholder:
    tokens = int(inputs["num_soft_tokens_per_image"][0])
    tower = config["vision_config"]
    side = tower.get("patch_size", 16) * tower.get("pooling_kernel_size", 3)
    return ImagePlaceholder("<|image><|image|><image|>", (tokens,), tokens * side**2)


_IDEFICS = VisionFamily("Idefics3", "<image>", "<image>", _tiled_placeholder, is_tiled=True)
_QWEN2 = VisionFamily(
    "Qwen2VL",
    "<|vision_start|><|image_pad|><|vision_end|>",
    "<|image_pad|>",
    _grid_placeholder,
    uses_mrope=True,
)
_QWEN3 = replace(_QWEN2, mrope_interleaved=True)
FAMILIES = {
    "idefics3": _IDEFICS,
    "smolvlm": replace(_IDEFICS, processor="SmolVLM"),
    **dict.fromkeys(("qwen2_vl", "qwen2_5_vl"), _QWEN2),
    **dict.fromkeys(("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"), _QWEN3),
    **dict.fromkeys(("qwen4", "qwen4_moe", "qwen4_exp"), _QWEN3),
    "gemma3": VisionFamily("Gemma3", "<start_of_image>", "<image_soft_token>", _gemma3_placeholder),
    "gemma4": VisionFamily("Gemma4", "<|image|>", "<|image|>", _gemma4_placeholder),
}


class VisionUnsupportedError(Exception):
    """A vision checkpoint cannot take images here. The message gives the reason."""


class ImageProcessor:
    """Turns an image into the vision tower's inputs and a prompt placeholder. It is thread-safe."""

    def __init__(self, folder: Path, config: Config) -> None:
        import transformers

        self.folder = folder
        self.config = config
        self.family = FAMILIES[config["model_type"]]
        processor_class = getattr(transformers, f"{self.family.processor}ImageProcessorPil")
        self._processor = processor_class.from_pretrained(folder, local_files_only=True)
        self.text_config = next(iter(text_sections(config)), config)

    @property
    def bidirectional_layers(self) -> tuple[str, ...]:
        """The kinds of attention layer in which an image's tokens attend bidirectionally."""
        if self.config["model_type"] == "gemma3":
            return "sliding", "full"
        if self.text_config.get("use_bidirectional_attention") == "vision":
            return ("sliding",)
        return ()

    def preprocess(
        self, image: Any, *, low_detail: bool = False
    ) -> tuple[dict[str, Any], ImagePlaceholder]:
        """Return the vision tower's input arrays and the placeholder for a PIL image in RGB."""
        options = {"return_row_col_info": True} if self.family.is_tiled else {}
        if self.family.is_tiled and low_detail:
            options["do_image_splitting"] = False
        inputs = self._processor([image], **options)
        names = ("pixel_values", "pixel_attention_mask", "image_grid_thw", "image_position_ids")
        arrays = {name: np.asarray(inputs[name]) for name in names if name in inputs}
        return arrays, self.family.make_placeholder({**inputs, **arrays}, self.config)


def supports_vision(folder: Path) -> bool:
    """Whether the model takes images, provided that the optional extra is installed."""
    with contextlib.suppress(UnavailableError):
        config = read_json(folder / "config.json")
        return bool(config.get("vision_config")) and config.get("model_type") in FAMILIES
    return False


def open_image_processor(folder: Path) -> ImageProcessor | None:
    """Load the model's image processor, or return None for a text-only model.

    Raise VisionUnsupportedError for a vision checkpoint that cannot take images here.
    """
    config = read_json(folder / "config.json")
    if not config.get("vision_config"):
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
