"""A pass's positions come from its ForwardContext alone."""

import mlx.core as mx
import pytest
from mlx_lm.models.cache import make_prompt_cache

from servicer.engine.model_runner.forward_context import ForwardContext, MlxModel
from servicer.engine.model_runner.multimodal import positions
from tests.support.tiny_models import make_model

TOKENS = mx.array([[5, 6, 7]])


def test_a_packed_pass_repeats_each_rows_shift_for_its_tokens():
    packed = ForwardContext(TOKENS.T, [], packed_lengths=(2, 1), position_shifts=(-4, 0))
    assert packed.batch_shifts.tolist() == [-4, -4, 0]
    assert ForwardContext(TOKENS, [], position_shifts=(0,)).batch_shifts is None


def test_a_shift_applies_to_its_own_pass_even_if_that_fails():
    module = make_model("plain")[0]
    expected = module(TOKENS, cache=make_prompt_cache(module))
    model = MlxModel(module)
    positions.install(model, [2, 3, 3], mrope_interleaved=False)

    def logits(shift):
        cache = model.make_cache()
        model.forward(ForwardContext(TOKENS[:, :2], cache))
        return model.forward(ForwardContext(TOKENS[:, 2:], cache, position_shifts=(shift,)))

    assert not mx.allclose(logits(9), expected[:, 2:], atol=1e-5)
    with pytest.raises(AttributeError):
        model.forward(ForwardContext(TOKENS, [object(), object()], position_shifts=(9,)))
    assert model.slot.context is None
    assert mx.allclose(logits(0), expected[:, 2:], atol=1e-5)
