"""Thin models with the depth and the vocabulary of real ones, which is what launches depend on."""

import importlib
import json
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten, tree_map_with_path

from tests.support.drafter_pairs import vlm_module
from tests.support.tiny_models import save_model, write_tokenizer

_THIN = {
    "hidden_size": 64,
    "intermediate_size": 16,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e6,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 8,
    "tie_word_embeddings": True,
    "max_position_embeddings": 4096,
}
MODELS: dict[str, dict[str, Any]] = {
    "dense": {"model_type": "qwen3", "num_hidden_layers": 36, "vocab_size": 151_936},
    "sliding-window": {
        "model_type": "gpt_oss",
        "num_hidden_layers": 24,
        "vocab_size": 201_088,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
        "sliding_window": 128,
    },
    "hybrid": {
        "model_type": "qwen3_5",
        "num_hidden_layers": 32,
        "vocab_size": 248_320,
        "linear_num_value_heads": 2,
        "linear_num_key_heads": 1,
        "linear_conv_kernel_dim": 4,
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 8,
    },
    "latent": {
        "model_type": "deepseek_v3",
        "num_hidden_layers": 27,
        "vocab_size": 129_280,
        "kv_lora_rank": 8,
        "q_lora_rank": 8,
        "num_key_value_heads": 2,
        "qk_rope_head_dim": 8,
        "qk_nope_head_dim": 8,
        "v_head_dim": 8,
    },
}
MODELS["hybrid-mtp"] = MODELS["hybrid"] | {
    "mtp_num_hidden_layers": 1,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e6, "partial_rotary_factor": 0.5}
    | {"mrope_section": [2, 0, 0]},
}
# With these at zero a layer adds nothing.
_OUTPUTS = ("o_proj.", "out_proj.", "down_proj.")


def write_model(folder: Path, name: str, **overrides: Any) -> Any:
    """Save a model whose greedy answer repeats its last token, and return it."""
    config = _THIN | MODELS[name] | overrides
    module = importlib.import_module(f"mlx_lm.models.{config['model_type']}")
    mx.random.seed(0)
    model = module.Model(module.ModelArgs.from_dict(json.loads(json.dumps(config))))
    embeddings = mx.random.normal((config["vocab_size"], config["hidden_size"]))

    def weight(path: str, array: mx.array) -> mx.array:
        if path.endswith(("embed_tokens.weight", "lm_head.weight")):
            return embeddings
        return array * 0 if any(output in path for output in _OUTPUTS) else array

    model.update(tree_map_with_path(weight, model.parameters()))
    mx.eval(model.parameters())
    save_model(folder, model, config)
    if "mtp_num_hidden_layers" in config:
        head = vlm_module({"model_type": "qwen3_5_mtp", "text_config": config})
        tensors = dict(tree_flatten({"mtp": head.parameters()}))
        mx.save_safetensors(str(folder / "model-mtp.safetensors"), tensors, {"format": "mlx"})
    write_tokenizer(folder)
    return model
