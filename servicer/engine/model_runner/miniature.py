"""A float32 miniature of a model, with random weights, on which the self-test proves its logic.

It has the model's own code, layers and options. Only sizes shrink: the widths so that it is small,
and the windows and sparse budgets so that the self-test's short prompts pass them.
"""

import json
import logging
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx_lm.utils import load_config

from servicer.engine.model_runner import caches, device
from servicer.engine.model_runner.forward_context import MlxModel
from servicer.engine.model_runner.self_test import NOT_PROVEN, SelfTest
from servicer.engine.scheduler.capabilities import KvCost, ModelCapabilities
from servicer.models.architecture import Config, text_sections

logger = logging.getLogger(__name__)

EVERY_PATH = ModelCapabilities(KvCost(0))
# The keys that count tokens, and their largest value.
SPANS = ("sliding_window", "sliding_window_size", "attention_chunk_size", "index_topk")
SPAN_TOKENS = 16
# By the end of a key's name: its largest value.
WIDTHS = {
    "vocab_size": 512,
    "vocab_size_per_layer_input": 512,
    "intermediate_size": 16,
    "intermediate_size_mlp": 16,
    "ffn_hidden_size": 16,
    "lora_rank": 32,
}
HIDDEN_SIZE = 64
# A miniature may be as large as the model's own weights, which are read after it, or this large.
MIN_BYTES, MAX_BYTES = 64 << 20, 1 << 30


def prove_paths(folder: Path, parameters: Any, build: Callable[[Path], Any]) -> ModelCapabilities:
    """Return the paths whose logic is right for the model in `folder`, which has `parameters`.

    `build` makes a float32 model from a folder without weights.
    """
    config = load_config(folder)
    sections = [config, *text_sections(config)]
    has_long_span = any(
        _shrunk(s.get(key), SPAN_TOKENS) != s.get(key) for s in sections for key in SPANS
    )
    if device.is_float32(parameters) and not has_long_span:
        return EVERY_PATH  # the model's own test is exact
    largest = min(max(_size(parameters), MIN_BYTES), MAX_BYTES)
    for small in _configs(config):
        try:
            model = _built(folder, small, build)
            if _size(model.parameters()) <= largest:
                mx.eval(model.parameters())
                return SelfTest(MlxModel(model)).capabilities(EVERY_PATH)
        except Exception as failure:
            if device.is_fatal(failure):
                raise
            logger.debug("A miniature of the model does not run", exc_info=failure)
    return ModelCapabilities(KvCost(0), notes=(NOT_PROVEN,))


def _configs(config: Config) -> Iterator[Config]:
    """Yield the smallest config first. An architecture may tie other sizes to the hidden size."""
    for shrinks in ({"hidden size", "heads"}, {"hidden size"}, set()):
        small = json.loads(json.dumps(config))
        for section in (small, *text_sections(small)):
            _shrink(section, shrinks)
        yield small


def _shrink(section: Config, shrinks: set[str]) -> None:
    for key, value in list(section.items()):
        if key in ("quantization", "quantization_config"):
            del section[key]
        elif key in SPANS:
            section[key] = _shrunk(value, SPAN_TOKENS)
        elif ending := next((ending for ending in WIDTHS if key.endswith(ending)), None):
            section[key] = _shrunk(value, WIDTHS[ending])
    heads = section.get("num_attention_heads")
    if "heads" in shrinks and isinstance(heads, int):
        groups = section.get("num_key_value_heads") or heads
        section["num_key_value_heads"] = min(groups, 2)
        heads = section["num_attention_heads"] = min(groups, 2) * min(heads // groups, 2)
    if "hidden size" in shrinks and "hidden_size" in section:
        least = 16 * heads if isinstance(heads, int) else 0
        section["hidden_size"] = min(section["hidden_size"], max(HIDDEN_SIZE, least))


def _shrunk(value: Any, largest: int) -> Any:
    if isinstance(value, list):
        return [_shrunk(entry, largest) for entry in value]
    return min(value, largest) if isinstance(value, int) else value


def _built(folder: Path, config: Config, build: Callable[[Path], Any]) -> Any:
    with tempfile.TemporaryDirectory() as name:
        Path(name, "config.json").write_text(json.dumps(config))
        for code in folder.glob("*.py"):
            Path(name, code.name).symlink_to(code.resolve())
        mx.random.seed(0)
        return build(Path(name))


def _size(parameters: Any) -> int:
    return sum(array.nbytes for array in caches.arrays_of(parameters))
