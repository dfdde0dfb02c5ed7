"""Builds a language model with mlx-vlm, without reading a tensor."""

import copy
import tempfile
from pathlib import Path
from typing import Any

from mlx_vlm import utils
from mlx_vlm.models.qwen4_exp import language as qwen4_exp
from mlx_vlm.models.qwen4_exp import ple_storage

from servicer.engine.model_runner.vlm.adapter import VlmAdapter
from servicer.models.architecture import Config

PARTS = ["text", "vision", "perceiver", "projector", "audio"]


def build(folder: Path, config: Config, *, has_weights: bool) -> VlmAdapter:
    """Build the model in a folder, which has this config. Without weights it gets random ones."""
    whole = utils.load_model(folder, lazy=True) if has_weights else with_random_weights(config)
    if not callable(getattr(whole, "language_model", None)):
        raise ValueError("it has no language model that generates token by token")
    return VlmAdapter(whole)


def with_random_weights(config: Config) -> Any:
    """Build the whole model as `utils.load_model` does, which cannot do without weight files."""
    config = copy.deepcopy(config)
    module, _ = utils.get_model_and_args(config)
    config.setdefault("text_config", config.pop("llm_config", {}))
    config = {"vision_config": {}, "audio_config": {}} | config
    settings = module.ModelConfig.from_dict(config)
    return module.Model(utils.update_module_configs(settings, module, config, PARTS)).eval()


def leave_tables_on_disk(model: Any, folder: Path) -> None:
    """Have Qwen4's quantised n-gram tables read from their files, row by row, when they are used.

    mlx-vlm always does that for tables that are not quantised.
    """
    holders = [
        module
        for module in model.modules()
        if isinstance(module, qwen4_exp.Qwen4ExpNGramEmbedding)
        and any("scales" in shard for shard in getattr(module.ngram_embedding, "shards", ()))
    ]
    if len(holders) != 1:  # mlx-vlm's index of the files describes one table
        return
    with tempfile.TemporaryDirectory() as name:
        index = Path(name, "tables.json").resolve()
        ple_storage.build_quantized_ple_manifest(folder, index)
        holders[0].ngram_embedding = ple_storage.QuantizedMMapNGramEmbedding(index)
