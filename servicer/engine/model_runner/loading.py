"""Builds a model with mlx-lm, and reads its weights: whole, or one pipeline rank's layers."""

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx.utils import tree_reduce
from mlx_lm.utils import load_config, load_model

from servicer import libraries
from servicer.config import ModelConfig
from servicer.engine.model_runner import device
from servicer.engine.model_runner.forward_context import MlxModel
from servicer.engine.model_runner.layer_graph import NoChainError
from servicer.engine.model_runner.miniature import prove_paths
from servicer.engine.model_runner.multimodal.runner import MultiModalRunner, open_multimodal
from servicer.engine.model_runner.patches import install_patches
from servicer.engine.model_runner.pipeline_stage import PipelineStage
from servicer.engine.model_runner.self_test import PROMPTS
from servicer.engine.scheduler.capabilities import ModelCapabilities
from servicer.models import architecture, copies, manifest, source, weight_files
from servicer.models.footprint import known_layer_sizes, require_room
from servicer.models.image_processor import ImageProcessor, VisionUnsupportedError
from servicer.models.layers import ModelPartition
from servicer.protocol.errors import UnavailableError


@dataclass(frozen=True)
class LoadedModel:
    """A model with its weights in memory. `nbytes` includes the draft model and vision tower."""

    model: MlxModel | PipelineStage
    draft_model: MlxModel | None
    nbytes: int
    # The paths that the self-test may try on it.
    proven: ModelCapabilities
    # None for a model that takes no images. If its checkpoint has a vision tower,
    # `vision_unsupported_reason` says why that is not loaded.
    multimodal: MultiModalRunner | None = None
    vision_unsupported_reason: str = ""


def load_weights(
    folders: list[Path],
    config: ModelConfig,
    memory_limit: int,
    part: ModelPartition | None = None,
    vision_processor: ImageProcessor | None = None,
) -> LoadedModel:
    """Load a model within a memory limit, and install the patches of MLX that running it needs.

    `folders` has the model's folder, and then the draft model's if there is one. With `part`, only
    that pipeline rank's layers are read.
    """
    install_patches()
    model: MlxModel | PipelineStage
    if part:
        with part.as_whole_folder(folders[0]) as whole:
            model = build_stage(whole, config, part.layers, part.count)
    else:
        model = MlxModel(build_model(folders[0], config))
    parameters = [model.parameters()]
    draft_model = None
    if len(folders) > 1:
        draft_model = MlxModel(build_model(folders[1], config.parts[1]))
        parameters.append(draft_model.parameters())
    nbytes = tree_reduce(lambda total, array: total + array.nbytes, parameters, 0)
    which = f"layers {part.layers[0]} to {part.layers[-1]} of " if part else ""
    require_room(which + config.model, nbytes, memory_limit)
    multimodal = None
    vision_unsupported_reason = ""
    if vision_processor and isinstance(model, MlxModel):
        try:
            multimodal = open_multimodal(vision_processor, model, config, nbytes, memory_limit)
        except VisionUnsupportedError as cause:
            vision_unsupported_reason = str(cause)
    if multimodal:
        parameters.append(multimodal.tower.parameters)
        nbytes += multimodal.tower.nbytes
    in_float32 = config.model_copy(update={"dtype": "float32"})
    build = functools.partial(build_model, config=in_float32, is_random=True)
    proven = prove_paths(folders[0], model.parameters(), build)
    device.wire_memory(config.name, config.wired_memory, nbytes)
    device.limit_pool(0)
    device.read_tensors(parameters)
    if isinstance(model, PipelineStage):
        check_stage(model, folders[0], config)
    return LoadedModel(model, draft_model, nbytes, proven, multimodal, vision_unsupported_reason)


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
            f"in {load_config(folder)['model_type']}, {cause}. "
            "Run it on one Mac that holds it, or choose another model."
        ) from error


def build_model(folder: Path, config: ModelConfig, *, is_random: bool = False) -> Any:
    """Build a model without reading a tensor.

    Names and shapes are checked if the files are there. With `is_random`, there are none.
    """
    options: dict[str, Any] = {
        "lazy": True,
        "strict": weight_files.are_whole(folder),
        "trust_remote_code": config.trust_remote_code,
    }
    try:
        saved = load_config(folder)
        inner = architecture.inner_language_model(saved)
        if (inner or is_random) and (found := architecture.model_classes(inner or saved)):
            subclass = _class_without_weights if is_random else _language_model_class
            classes = (subclass(found[0]), found[1])
            options.update(model_config=inner, get_model_classes=lambda config: classes)
        with libraries.first_use:
            built = load_model(folder, **options)[0]
    except Exception as error:
        # The message for mismatched weights lists every tensor.
        cause = str(error)[:500]
        raise UnavailableError(f"mlx-lm cannot load the model {config.model}: {cause}") from error
    device.set_dtype(built, config.dtype)
    return built


def _class_without_weights(model: Any) -> Any:
    """Return a subclass of `model` that does not look for tensors to convert."""
    return type(model.__name__, (model,), {"sanitize": lambda self, weights: weights})


def _language_model_class(model: Any) -> Any:
    """Return a subclass of `model` that picks its own weights out of a vision checkpoint."""

    def sanitize(self: Any, weights: dict[str, mx.array]) -> Any:
        embeddings = (name for name in weights if name.endswith("embed_tokens.weight"))
        prefix = next(embeddings, "").removesuffix("embed_tokens.weight")
        own = {}
        for name, tensor in weights.items():
            if "lm_head." in name:
                own[name[name.index("lm_head.") :]] = tensor
            elif name.startswith(prefix):
                own["model." + name.removeprefix(prefix)] = tensor
        return model.sanitize(self, own) if hasattr(model, "sanitize") else own

    return type(model.__name__, (model,), {"sanitize": sanitize})
