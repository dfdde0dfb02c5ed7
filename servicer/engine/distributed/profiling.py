"""The self-test of one pipeline rank's layers, which needs no other rank."""

from mlx_lm.models.cache import KVCache

from servicer.config import ModelConfig
from servicer.engine.model_runner import caches
from servicer.engine.model_runner.pipeline_stage import PipelineStage
from servicer.engine.model_runner.self_test import SelfTestResult, run_self_test


def self_test_stage(stage: PipelineStage, config: ModelConfig) -> SelfTestResult:
    # A rank may have only layers whose KV cache is never quantised.
    attends_fully = any(type(leaf) is KVCache for leaf in caches.leaves(stage.make_cache()))
    return run_self_test(stage, config.kv_cache_bits if attends_fully else None)
