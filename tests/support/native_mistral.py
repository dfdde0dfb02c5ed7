"""A tiny Mistral 5 with random weights, in Mistral's native layout."""

import base64
import json

from tests.support.tiny_models import VOCAB_SIZE

SPECIAL_TOKENS = (
    *("<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]"),
    *("[TOOL_RESULTS]", "[/TOOL_RESULTS]", "[TOOL_CALLS]", "[IMG]", "<pad>", "[IMG_BREAK]"),
    *("[IMG_END]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]", "[ARGS]", "[THINK]", "[/THINK]"),
    *("[MODEL_SETTINGS]", "[/MODEL_SETTINGS]"),
)
EOS = SPECIAL_TOKENS.index("</s>")
SHARDS = ("consolidated-00001-of-00002.safetensors", "consolidated-00002-of-00002.safetensors")
PARAMS = {
    "dim": 64,
    "hidden_dim": 128,
    # Two blocks: a recurrent mixer with a dense FFN, and sparse attention with experts.
    "n_layers": 4,
    "hybrid_layer_pattern": "M-*E",
    "n_heads": 4,
    "n_kv_heads": 1,
    "head_dim": 32,
    "vocab_size": VOCAB_SIZE,
    "norm_eps": 1e-5,
    "max_position_embeddings": 16_384,
    "squared_relu_tanh_clamp_scale": 16.0,
    "residual": {"wide_residual": {"num_residuals": 2, "retention": {"max_forget": 0.1}}},
    "gdp": {
        "n_qk_heads": 2,
        "n_v_heads": 2,
        "qk_head_dim": 32,
        "v_head_dim": 32,
        "num_householder": 2,
        "conv_kernel_size": 4,
        "decay": {"lower_bound": -5.0},
    },
    "dsa": {"topk": 16, "n_heads": 4, "head_dim": 32, "norm_eps": 1e-5},
    "moe": {
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "expert_latent_dim": 32,
        "expert_hidden_dim": 64,
        "routed_scale": 1.0,
        "router_bias_space": "score",
    },
    "vision_encoder": {
        "hidden_size": 32,
        "intermediate_size": 32,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "image_size": 56,
        "patch_size": 14,
        "spatial_merge_size": 2,
        "image_token_id": SPECIAL_TOKENS.index("[IMG]"),
    },
}


def write_native_mistral(folder, seed=0):
    """Write params.json, tekken.json and two shards of float32 weights, and return the folder."""
    import mlx.core as mx
    from mlx.utils import tree_flatten
    from mlx_vlm.models import mistral5
    from mlx_vlm.utils import load_config

    folder.mkdir(parents=True, exist_ok=True)
    (folder / "params.json").write_text(json.dumps(PARAMS))
    (folder / "tekken.json").write_text(json.dumps(_tekken()))
    mx.random.seed(seed)
    model = mistral5.Model(mistral5.ModelConfig.from_dict(load_config(folder)))
    tensors = [pair for item in tree_flatten(model.parameters()) for pair in _native(*item)]
    for number, name in enumerate(SHARDS):
        mx.save_safetensors(str(folder / name), dict(tensors[number :: len(SHARDS)]))
    return folder


def _native(name, tensor):
    """Return the native names and tensors that one of mlx-vlm's parameters is built from."""
    import mlx.core as mx

    name = name.replace("vision_tower.vision_model.", "vision_encoder.")
    name = name.replace("language_model.lm_head.", "output.").removeprefix("language_model.model.")
    name = name.replace("embed_tokens.", "tok_embeddings.").replace("layers.1.", "layers.2.")
    if name.endswith("patch_conv.weight"):
        return [(name, tensor.transpose(0, 3, 1, 2))]
    if name.endswith(("attention.qkv.weight", "attention.conv.weight")):
        gdp = PARAMS["gdp"]
        queries = gdp["n_qk_heads"] * gdp["qk_head_dim"]
        parts = mx.split(tensor, [queries, queries * (1 + gdp["num_householder"])])
        pairs = zip("qkv", parts, strict=True)
        if "qkv" in name:
            return [(name.replace("qkv", f"w{letter}"), part) for letter, part in pairs]
        return [(name.replace("conv", f"{letter}_conv1d"), part[..., 0]) for letter, part in pairs]
    if ".ffn.experts.fc" in name:
        layer, _, rest = name.partition(".ffn.experts.fc")
        suffix = rest.replace("scales", "weight_scale")
        experts = enumerate(tensor.view(mx.uint8))
        return [(f"{layer}.experts.{number}.w{suffix}", expert) for number, expert in experts]
    return [(name, tensor)]


def _tekken():
    tokens = [*(bytes([byte]) for byte in range(256)), b"he", b"ll", b"hell", b"hello", b" b"]
    return {
        "config": {
            "pattern": r" ?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+|\s+",
            "default_vocab_size": VOCAB_SIZE,
            "default_num_special_tokens": VOCAB_SIZE - len(tokens),
            "version": "v15",
        },
        "vocab": [
            {"rank": rank, "token_bytes": base64.b64encode(token).decode()}
            for rank, token in enumerate(tokens)
        ],
        "special_tokens": [
            {"rank": rank, "token_str": text, "is_control": True}
            for rank, text in enumerate(SPECIAL_TOKENS)
        ],
        "image": {"max_image_size": 56, "image_patch_size": 14, "spatial_merge_size": 2},
    }
