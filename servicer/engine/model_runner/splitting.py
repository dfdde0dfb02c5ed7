"""Builds a pipeline stage of a model, or says why the model cannot be split."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import mlx.core as mx

from servicer.config import ModelConfig
from servicer.engine.model_runner import device
from servicer.engine.model_runner.building import build_model
from servicer.engine.model_runner.layer_graph import NoChainError
from servicer.engine.model_runner.pipeline_stage import PipelineStage
from servicer.engine.model_runner.self_test import PROMPTS
from servicer.models import copies, manifest, native_mistral, source
from servicer.models.facts import read_config
from servicer.models.footprint import known_layer_sizes
from servicer.models.layers import ModelPartition
from servicer.protocol.errors import UnavailableError


def check_splits(config: ModelConfig) -> None:
    """Raise UnavailableError if the model cannot be split into pipeline stages.

    No weights are fetched or read. A model whose layer sizes are unknown is not checked.
    """
    if (sizes := known_layer_sizes(config)) is None:
        return
    count = len(sizes.per_layer)
    if folder := copies.local_folder(config):
        build_stage(folder, config, range(count), count)
        return
    with ModelPartition(manifest.from_hub(config), range(1, 1), count).as_whole_folder(
        source.fetch(config, weights=False)
    ) as outline:
        build_stage(outline, config, range(count), count)


def build_stage(folder: Path, config: ModelConfig, layers: range, count: int) -> PipelineStage:
    model = build_model(folder, config)
    with _refusing_to_split(folder, config):
        if native_mistral.is_native(folder):
            raise NoChainError("the native layout does not say which layer a tensor belongs to")
        return PipelineStage(model, layers, count)


def check_stage(stage: PipelineStage, folder: Path, config: ModelConfig) -> None:
    with _refusing_to_split(folder, config):
        stage.check(mx.array(PROMPTS[:1]))


@contextlib.contextmanager
def _refusing_to_split(folder: Path, config: ModelConfig) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if device.is_fatal(error) or device.is_refused_allocation(error):
            raise
        cause = str(error) if isinstance(error, NoChainError) else f"a self-test gave {error!r}"
        raise UnavailableError(
            f"{config.model} cannot be split over several Macs: "
            f"in {read_config(folder)['model_type']}, {cause}. "
            "Run it on one Mac that holds it, or choose another model."
        ) from error
