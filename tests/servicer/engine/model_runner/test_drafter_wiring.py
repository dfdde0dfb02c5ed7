"""With random weights, a batch's drafts are those of mlx-vlm's own modules for each row alone."""

import mlx.core as mx
import pytest
from mlx_vlm.utils import load_model

from servicer.config import ModelConfig
from servicer.engine.model_runner import caches
from servicer.engine.model_runner.batch import SlotBatch
from servicer.engine.model_runner.fast_paths import run_self_test
from servicer.engine.model_runner.forward_context import ForwardContext
from servicer.engine.model_runner.loading import load_weights
from servicer.engine.scheduler.output import Bucket
from tests.support import drafter_pairs as pairs
from tests.support.engines import random_prompt
from tests.support.vlm_models import CONFIGS, write_vlm_model

pytestmark = pytest.mark.usefixtures("without_compiling")

PROMPTS = [random_prompt(length, seed=length) for length in (19, 26, 45)]
COUNT = 3
TOWER = {"model_type": "qwen3_5", "depth": 1, "hidden_size": 16, "num_heads": 1}
QWEN = {"model_type": "qwen3_5", "text_config": pairs.QWEN, "vision_config": TOWER}
GEMMA = {
    **pairs.GEMMA,
    "tie_word_embeddings": True,
    "rope_parameters": {
        f"{kind}_attention": {"rope_theta": 20.0, "rope_type": "default"}
        for kind in ("full", "sliding")
    },
}
DFLASH = pairs.DFLASH | {"rope_theta": 20.0, "num_hidden_layers": 2, "num_key_value_heads": 2}
DFLASH2 = DFLASH | {
    "architectures": ["DFlash2DraftModel"],
    "num_target_layers": 4,
    "layer_types": ["sliding_attention"] * 2,
    "sliding_window": 20,
    "dflash_config": DFLASH["dflash_config"]
    | {"block_size": 4, "conv_kernel_size": 2, "conv_group_size": 16}
    | {"selector_rank": 8, "selector_top_k": 4},
}


def greedy(logits, start=0):
    return mx.argmax(logits, axis=-1)


def engines_drafts(target, drafter):
    """Each prompt is prefilled in chunks, and its last tokens come from a partly rejected draft."""
    settings = ModelConfig(model=str(target), draft_model=str(drafter))
    weights = load_weights([target, drafter], settings, 8 << 30)
    tested = run_self_test(
        weights.model, settings, weights.proven, is_partial=False, drafter=weights.drafter.drafter
    )
    model, arriving, kept = tested.model, {}, [1, 3, 2]
    for row, (prompt, count) in enumerate(zip(PROMPTS, kept, strict=True)):
        arriving[row] = cache, length = model.make_cache(), len(prompt) - 1 - count
        for chunk in (prompt[:9], prompt[9:10], prompt[10:length]):
            model.forward(ForwardContext(mx.array([chunk]), cache))
            caches.trim_windows(cache)
    batch = SlotBatch(model, tested.slot_layers, tested.capabilities)
    buckets = [Bucket(0, (0, 1), 2, 128), Bucket(1, (2,), 1, 128)]
    is_batched = tested.capabilities.decoding == "batched"
    batch.cache.arrange(buckets if is_batched else [Bucket(0, (0, 1, 2), 3, 128)], arriving)
    mx.eval(batch.propose([5, 6, 7], COUNT, greedy))
    inputs = [(*p[-1 - count : -1], 9) for p, count in zip(PROMPTS, kept, strict=True)]
    batch.verify(inputs, (), lambda logits: kept)
    return batch.propose([prompt[-1] for prompt in PROMPTS], COUNT, greedy).tolist()


def mlx_vlms_pass(whole, prompt, **options):
    model = whole.language_model
    model._position_ids = model._rope_deltas = None
    return model(mx.array([prompt[:-1]]), cache=model.make_cache(), **options)


@pytest.mark.parametrize("config", [QWEN, *CONFIGS.values()], ids=lambda c: c["model_type"])
def test_an_mtp_head_continues_from_each_token_and_the_hidden_state_before_it(config, tmp_path):
    write_vlm_model(target := tmp_path / "target", config)
    own = pairs.head_config(config)
    drafter = pairs.write_random_drafter(tmp_path / "drafter", own)
    whole, head, expected = load_model(target), load_model(drafter), []
    for prompt in PROMPTS:
        hidden = mlx_vlms_pass(whole, prompt, return_hidden=True).hidden_states[-1].flatten(2)
        hidden, tokens = mx.concatenate([hidden[:, :1], hidden], axis=1), list(prompt)
        for _ in range(COUNT):
            head.reset(whole)
            output = head._forward_tokens(mx.array([tokens]), hidden, mx.int32)
            for_logits, later = output if isinstance(output, tuple) else (output, output)
            tokens.append(greedy(head._lm_head_fn(for_logits[0, -1])).item())
            hidden = mx.concatenate([hidden, later[:, -1:].flatten(2)], axis=1)
        expected.append(tokens[-COUNT:])
    assert engines_drafts(target, drafter) == expected


@pytest.mark.parametrize("config", [DFLASH, DFLASH2], ids=["dflash", "dflash2"])
def test_dflash_drafts_its_own_block(config, tmp_path):
    write_vlm_model(target := tmp_path / "target", QWEN)
    drafter = pairs.write_random_drafter(tmp_path / "drafter", config)
    whole, module, expected = load_model(target), load_model(drafter), []
    for prompt in PROMPTS:
        outputs = mlx_vlms_pass(whole, prompt, capture_layer_ids=[1, 3]).hidden_states
        hidden, cache = mx.concatenate(outputs, axis=-1), module.reset(whole)
        expected += module.draft_block(prompt[-1], hidden, cache, COUNT + 1, greedy).tolist()
    assert engines_drafts(target, drafter) == expected


def test_gemmas_assistant_drafts_its_own_block(tmp_path):
    config = {"model_type": "gemma4", "text_config": GEMMA, "vocab_size": GEMMA["vocab_size"]}
    tower = {"model_type": "gemma4_vision", "num_hidden_layers": 1, "position_embedding_size": 4}
    write_vlm_model(
        target := tmp_path / "target", config | {"vision_config": tower, "audio_config": None}
    )
    drafter = pairs.write_random_drafter(
        tmp_path / "drafter", pairs.ASSISTANT | {"text_config": GEMMA}
    )
    whole, module, expected = load_model(target), load_model(drafter), []
    for prompt in PROMPTS:
        output = mlx_vlms_pass(whole, prompt, return_hidden=True, return_shared_kv=True)
        hidden = whole.language_model.speculative_draft_hidden(output.hidden_states[-1][:, -1:])
        module.reset(whole)
        module.set_shared_kv(output.shared_kv_states, len(prompt) - 1, position=len(prompt) - 2)
        expected += module.draft_block(prompt[-1], hidden, None, COUNT + 1, greedy).tolist()
    assert engines_drafts(target, drafter) == expected
