"""Reads a model's weights: whole, or one pipeline rank's layers."""

from dataclasses import dataclass, replace
from pathlib import Path

from servicer.config import ModelConfig
from servicer.engine.model_runner import device
from servicer.engine.model_runner.building import build_model, is_mlx_vlm_model
from servicer.engine.model_runner.drafters.loading import LoadedDrafter, open_drafter
from servicer.engine.model_runner.forward_context import MlxModel
from servicer.engine.model_runner.miniature import prove_paths
from servicer.engine.model_runner.multimodal.runner import MultiModalRunner, open_multimodal
from servicer.engine.model_runner.patches import install_patches
from servicer.engine.model_runner.pipeline_stage import PipelineStage
from servicer.engine.model_runner.splitting import build_stage, check_stage
from servicer.engine.scheduler.capabilities import ModelCapabilities
from servicer.models import drafters, weight_files
from servicer.models.footprint import fits_with_headroom, require_capacity
from servicer.models.image_processor import ImageProcessor, VisionUnsupportedError
from servicer.models.layers import ModelPartition


@dataclass(frozen=True)
class LoadedModel:
    """A model with its weights in memory. `nbytes` includes whatever drafts, and the tower."""

    model: MlxModel | PipelineStage
    draft_model: MlxModel | None
    drafter: LoadedDrafter | None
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
        if is_mlx_vlm_model(model.module) and not fits_with_headroom(
            device.size_of(model.parameters()), memory_limit
        ):
            from servicer.engine.model_runner.vlm.building import leave_tables_on_disk

            leave_tables_on_disk(model.module, folders[0])
    parameters = [model.parameters()]
    has_drafter = len(folders) > 1 and drafters.is_trained_drafter(folders[1])
    draft_model = None
    if len(folders) > 1 and not has_drafter:
        draft_model = MlxModel(build_model(folders[1], config.parts[1]))
        parameters.append(draft_model.parameters())
    nbytes = device.size_of(parameters)
    which = f"layers {part.layers[0]} to {part.layers[-1]} of " if part else ""
    require_capacity(which + config.model, nbytes, memory_limit)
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
    drafter, notes = None, list[str]()
    if has_drafter or (len(folders) == 1 and config.speculation and _has_mtp_head(folders[0])):
        tower_bytes = multimodal.tower.nbytes if multimodal else 0
        opened = open_drafter(folders[-1], model, config, memory_limit - tower_bytes)
        if isinstance(opened, str):
            notes.append(opened)
        else:
            drafter = opened
            parameters.append(drafter.parameters)
            nbytes += device.size_of(drafter.parameters)
            require_capacity(config.model, nbytes, memory_limit)
    proven = prove_paths(folders[0], config, model.module, model.parameters())
    proven = replace(proven, notes=(*proven.notes, *notes))
    device.wire_memory(config.name, config.wired_memory, nbytes)
    device.limit_pool(0)
    device.read_tensors(parameters)
    if isinstance(model, PipelineStage):
        model.reset_cache_layout()
        check_stage(model, folders[0], config)
    return LoadedModel(
        model, draft_model, drafter, nbytes, proven, multimodal, vision_unsupported_reason
    )


def _has_mtp_head(folder: Path) -> bool:
    return drafters.has_mtp_head(folder, weight_files.read_headers(folder))
