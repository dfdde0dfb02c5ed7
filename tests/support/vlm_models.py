"""Tiny models that only mlx-vlm can build, and its full pass as the expected answer."""

import functools
import json

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_flatten, tree_map

from servicer.engine.model_runner import device
from tests.support.tiny_models import EOS, VOCAB_SIZE

_COMMON = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 64,
    "intermediate_size": 32,
    "moe_intermediate_size": 32,
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
    "num_experts_per_tok": 2,
    "max_position_embeddings": 2048,
    "eos_token_id": EOS,
}
_INDEX = {"index_n_heads": 16, "index_head_dim": 16, "hc_mult": 2, "hc_sinkhorn_iters": 2}
_TOWER = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 1}
QWEN4_TEXT = {
    **_COMMON,
    **dict.fromkeys(("linear_num_value_heads", "linear_num_key_heads", "hc_count"), 2),
    **dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim", "head_dim"), 32),
    "num_key_value_heads": 1,
    "linear_conv_kernel_dim": 3,
    "rms_norm_eps": 1e-5,
    "hc_lowrank": 32,
    "layer_types": ["linear_attention", "full_attention", "full_attention"],
    "indexer_n_heads": 16,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 32,
    "indexer_budget": 12,
    "indexer_compress_ratio": 4,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 20.0,
        "mrope_section": [3, 3, 2],
        "partial_rotary_factor": 0.5,
    },
    "num_experts": 3,
    "shared_expert_intermediate_size": 32,
}
NGRAMS = {
    "ple_layer_ids": [1],
    "ple_embed_dim": 128,
    "ngram_size": 3,
    "heads_per_ngram": 2,
    "ngram_vocab_size_base": 4000,
    "make_ngram_vocab_size_divisible_by": 4,
    "split_ngram_parts": 2,
}
CONFIGS = {
    "qwen4_exp": {
        "text_config": {**QWEN4_TEXT, **NGRAMS, "model_type": "qwen4_exp_text"},
        "vision_config": {**_TOWER, "model_type": "qwen4_exp", "deepstack_visual_indexes": []},
    },
    "deepseek_v4": {
        **_COMMON,
        **_INDEX,
        "n_routed_experts": 3,
        "num_hash_layers": 1,
        "compress_ratios": [0, 4, 128],
        "sliding_window": 12,
        "index_topk": 3,
        "head_dim": 32,
        "qk_rope_head_dim": 16,
        "q_lora_rank": 32,
        "o_groups": 1,
        "o_lora_rank": 32,
    },
    "glm5_next": {
        "text_config": {
            **_COMMON,
            **_INDEX,
            **dict.fromkeys(("kv_lora_rank", "q_lora_rank", "qk_nope_head_dim", "v_head_dim"), 32),
            "model_type": "glm5_next_text",
            "num_key_value_heads": 2,
            "n_routed_experts": 3,
            "first_k_dense_replace": 1,
            "qk_rope_head_dim": 0,
            "index_topk": 12,
            "index_kpool": 4,
            "layer_types": ["linear_attention", *["deepseek_sparse_attention"] * 2],
            "linear_attn_config": {"head_dim": 32, "num_heads": 1, "short_conv_kernel_size": 3},
        },
        "vision_config": {**_TOWER, "model_type": "glm5_next_vision"}
        | {"out_hidden_size": 64, "projection_intermediate_size": 16},
    },
}
CONFIGS = {name: {"model_type": name, **config} for name, config in CONFIGS.items()}


def make_vlm_model(config):
    from servicer.engine.model_runner.vlm.building import with_random_weights

    mx.random.seed(0)
    return add_noise(with_random_weights(config), 0.02)


def add_noise(model, scale):
    """Some weights begin as all zeros or ones, which would hide a fault."""

    def varied(array):
        is_float = mx.issubdtype(array.dtype, mx.floating)
        return array + scale * mx.random.normal(array.shape) if is_float else array

    model.update(tree_map(varied, model.parameters()))
    return model


def write_vlm_model(folder, config, precision="float32"):
    """Save a model with random weights, as mlx-vlm converts one, and return its layer count."""
    model = make_vlm_model(config)
    if precision != "float32":
        device.set_dtype(model, "bfloat16")
    if precision == "4-bit":
        nn.quantize(model, 32, 4, class_predicate=_can_quantise)
        config = config | {"quantization": {"group_size": 32, "bits": 4, "mode": "affine"}}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_weights(folder, dict(tree_flatten(model.parameters())), {"format": "mlx"})
    return len(model.language_model.layers)


def _can_quantise(path, module):
    return hasattr(module, "to_quantized") and module.weight.shape[-1] % 32 == 0


def save_weights(folder, tensors, metadata):
    mx.save_safetensors(str(folder / "model.safetensors"), tensors, metadata)
    index = {"weight_map": dict.fromkeys(tensors, "model.safetensors")}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


@functools.cache
def vlm_reference(folder):
    from mlx_vlm.utils import load_model

    return load_model(folder)


def mlx_vlms_rows(folder, tokens):
    """Return the logprobs of one pass of mlx-vlm's own model over all the tokens."""
    from mlx_vlm.models.cache import make_prompt_cache

    whole, inputs = vlm_reference(folder), mx.array([tokens])
    model = whole.language_model
    model._position_ids = model._rope_deltas = None
    found = whole.get_input_embeddings(inputs, None).to_dict()
    options = {name: value for name, value in found.items() if value is not None}
    logits = model(inputs, cache=make_prompt_cache(model), **options).logits[0].astype(mx.float32)
    return np.array(logits - mx.logsumexp(logits, axis=-1, keepdims=True))
