"""Each shard tries its own layers, by itself."""

from mlx_lm.models.cache import KVCache

from servicer.config import ModelConfig
from servicer.engine.model_runner import caches
from servicer.engine.model_runner.pipeline_stage import PipelineStage
from servicer.engine.model_runner.self_test import SelfTestResult, try_model


def try_stage(stage: PipelineStage, config: ModelConfig) -> SelfTestResult:
    # A shard may have only layers that are never quantised.
    attends_fully = any(type(leaf) is KVCache for leaf in caches.leaves(stage.make_cache()))
    return try_model(stage, config.kv_cache_bits if attends_fully else None)
