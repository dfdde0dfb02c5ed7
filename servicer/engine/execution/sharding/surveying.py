"""Each shard tries its own layers, by itself."""

import mlx.core as mx
from mlx_lm.models.cache import KVCache

from servicer.config import ModelConfig
from servicer.engine.execution import caches
from servicer.engine.execution.loading import refusal_to_split
from servicer.engine.execution.sharding.stage import Stage
from servicer.engine.execution.trial import PROMPTS, Findings, try_model


def try_stage(stage: Stage, config: ModelConfig) -> Findings:
    cache = stage.make_cache()
    if mx.isnan(stage(mx.array(PROMPTS[:1]), cache)).any():
        raise refusal_to_split(config, "its layers use weights that another Mac would hold")
    # A shard may have only layers that are never quantised.
    attends_fully = any(type(leaf) is KVCache for leaf in caches.leaves(cache))
    return try_model(stage, config.kv_cache_bits if attends_fully else None)
