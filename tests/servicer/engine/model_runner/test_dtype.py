"""The `dtype` setting."""

import mlx.core as mx
from mlx.utils import tree_flatten

from servicer.config import ModelConfig
from servicer.engine.model_runner.building import build_model
from tests.support.vision_models import write_vision_model


def test_dtype_spares_the_tensors_that_the_models_cast_predicate_protects(tmp_path):
    folder = write_vision_model(tmp_path, "qwen3_5")
    model = build_model(folder, ModelConfig(model=str(folder), dtype="bfloat16"))
    found = {(name.endswith("A_log"), t.dtype) for name, t in tree_flatten(model.parameters())}
    assert found == {(True, mx.float32), (False, mx.bfloat16)}
