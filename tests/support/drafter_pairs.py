"""Models and trained drafters whose weights are constructed, so that the drafter is mostly right.

Random weights accept nothing, and so cannot show a miswired drafter. Here a token is a pair (a, b).
The next has a + 1, and b plus a step that a marker anywhere in the prompt has chosen. A drafter
needs a from the token's embedding, b from the hidden state after the target's last norm, which
flips its sign, and the marker from its KV cache. After about one token in 55 it errs.
"""

import importlib
import json

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten

from tests.support.tiny_models import EOS, VOCAB_SIZE, write_tokenizer
from tests.support.vlm_models import add_noise, save_weights

A, B, FIRST = 19, 23, 60
MASK, MARKERS, STEPS = VOCAB_SIZE - 3, (VOCAB_SIZE - 2, VOCAB_SIZE - 1), (1, 7)
# The parts of a hidden state: the token, the next token, which marker the token is, which marker
# attention has found, which marker the MLP has seen the token to be, a constant, and a spare.
IN_A, IN_B, OUT_A, OUT_B, IS_MARKER, FOUND, SEEN, (ONE,), SPARE = np.split(
    np.arange(3 * B + 2 * A + 7), np.cumsum([A, B, A, B, 2, 2, 2, 1])
)
HEAD = 64
NORMS = ("layernorm.weight", "q_norm.weight", "k_norm.weight", "norm_embedding.weight")
NORMS += ("norm_hidden.weight", "model.norm.weight", "mtp.norm.weight")
COMMON = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 128,
    "intermediate_size": 96,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "head_dim": HEAD,
    "rms_norm_eps": 1e-6,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": False,
    "eos_token_id": EOS,
}
# So slow that a head's last dimension does not turn.
THETA = 1e12
QWEN = {
    **COMMON,
    "model_type": "qwen3_5_text",
    "num_hidden_layers": 4,
    "full_attention_interval": 4,
    "mtp_num_hidden_layers": 1,
    **dict.fromkeys(("linear_num_value_heads", "linear_num_key_heads"), 2),
    **dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim"), 32),
    "linear_conv_kernel_dim": 4,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25}
    | {"mrope_section": [3, 3, 2]},
}
GEMMA = {
    **COMMON,
    "model_type": "gemma4_text",
    "num_hidden_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"],
    "sliding_window": 16,
    "global_head_dim": HEAD,
    "num_kv_shared_layers": 0,
    "hidden_size_per_layer_input": 0,
    "use_double_wide_mlp": False,
    "final_logit_softcapping": None,
    "rope_parameters": {
        f"{kind}_attention": {"rope_theta": THETA, "rope_type": "default"}
        for kind in ("full", "sliding")
    },
}
ASSISTANT = {
    "model_type": "gemma4_assistant",
    "backbone_hidden_size": 128,
    "tie_word_embeddings": False,
    "text_config": GEMMA,
}
DFLASH = {
    **COMMON,
    "model_type": "qwen3",
    "architectures": ["DFlashDraftModel"],
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "rope_theta": THETA,
    "block_size": 4,
    "dflash_config": {"mask_token_id": MASK, "target_layer_ids": [1, 3]},
}


def continuation(prompt, count):
    """The greedy answer to a prompt that has one marker."""
    (step,) = (step for marker, step in zip(MARKERS, STEPS, strict=True) if marker in prompt)
    a, b = divmod((prompt[-1] - FIRST) % (A * B), B)
    return [FIRST + (a + n) % A * B + (b + n * step) % B for n in range(1, count + 1)]


def write_qwen(folder, *, has_head=True, **sizes):
    """Save a Qwen3.5 as its publisher does, with its MTP head among its tensors."""
    from mlx_vlm.speculative.drafters import qwen3_5_mtp

    text = QWEN | sizes
    config = {"model_type": "qwen3_5", "text_config": text, "eos_token_id": EOS}
    weights = _target(config, "language_model.", f"model.layers.{text['num_hidden_layers'] - 1}.")
    weights = {
        name.replace("language_model.model.", "model.language_model.").removeprefix(
            "language_model."
        ): array.swapaxes(1, 2) if "conv1d" in name else array
        for name, array in weights.items()
    }
    if has_head:
        head = _idle(qwen3_5_mtp.Model(qwen3_5_mtp.ModelConfig.from_dict({"text_config": text})))
        _read_token_and_hidden(head["fc.weight"])
        _find_marker(head, "layers.0.")
        _advance(head, "layers.0.", errs=True)
        head["norm.weight"] *= -1
        weights |= {f"mtp.{name}": array for name, array in head.items()}
    # The publisher stores these norms' weights less 1.
    _save(folder, config, {n: w - 1 if n.endswith(NORMS) else w for n, w in weights.items()})
    write_tokenizer(folder)
    return folder


def write_gemma(folder):
    _save(folder, GEMMA, _target(GEMMA, "", "model.layers.1."))
    write_tokenizer(folder)
    return folder


def write_assistant(folder):
    weights = _idle(vlm_module(ASSISTANT))
    _read_token_and_hidden(weights["pre_projection.weight"])
    _find_marker(weights, "model.layers.1.")
    _advance(weights, "model.layers.1.", errs=True)
    _read_out(weights, "")
    weights["post_projection.weight"][:] = np.eye(COMMON["hidden_size"])
    return _save(folder, ASSISTANT, weights)


def write_dflash(folder):
    """Head 0 finds the marker. Head n copies the block's first token to the nth after it."""
    weights = _idle(vlm_module(DFLASH))
    _zeroed(weights, "fc.weight")[IS_MARKER, COMMON["hidden_size"] + SEEN] = 1
    _find_marker(weights, "layers.0.")
    q, k, v, o = (weights[f"layers.0.self_attn.{name}_proj.weight"] for name in "qkvo")
    for name in "qk":
        weights[f"layers.0.self_attn.{name}_norm.weight"][:] = 6
    for distance in (1, 2, 3):
        own = np.arange(HEAD) + distance * HEAD
        # The first pair of dimensions turns by one radian a token.
        q[own[[0, HEAD // 2, -1]], ONE] = np.cos(distance), -np.sin(distance), -0.77
        k[np.ix_(own[[0, -1]], IN_A)] = 1
        v[own[: A + B], [*IN_A, *IN_B]] = 1
        o[np.roll(OUT_A, -distance), own[:A]] = 1
        for part, step in zip((IN_B, SPARE), STEPS, strict=True):
            o[np.roll(part, -distance * step), own[A : A + B]] = 1
    units = [(FOUND[n], p[b], OUT_B[b], 1) for n, p in enumerate((IN_B, SPARE)) for b in range(B)]
    _set_mlp(weights, "layers.0.", [*units, (OUT_A[5], IN_B[:8], OUT_A[9], 9)])
    weights["norm.weight"] *= -1
    return _save(folder, DFLASH, weights)


def write_random_drafter(folder, config):
    # Large weights, so that attention is sharp enough for a wrong position or mask to show.
    module = add_noise(vlm_module(config), 0.2)
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    save_weights(folder, dict(tree_flatten(module.parameters())), {"format": "mlx"})
    return folder


def head_config(config):
    """The config of a separate MTP head for a model."""
    from mlx_vlm.speculative.drafters.mtp_split import get_mtp_splitter

    splitter = get_mtp_splitter(source_config=config)
    return {
        "model_type": splitter.output_model_type,
        "text_config": splitter.read_text_config(config),
    }


def vlm_module(config):
    from mlx_vlm.utils import get_model_and_args

    module, _ = get_model_and_args(config)
    return module.Model(module.ModelConfig.from_dict(json.loads(json.dumps(config))))


def lm_module(config):
    module = importlib.import_module(f"mlx_lm.models.{config['model_type']}")
    return module.Model(module.ModelArgs.from_dict(json.loads(json.dumps(config))))


def _target(config, prefix, layer):
    weights = _idle(lm_module(config))
    embeddings = _zeroed(weights, f"{prefix}model.embed_tokens.weight")
    ids = np.arange(MASK)
    a, b = np.divmod((ids - FIRST) % (A * B), B)
    embeddings[ids, IN_A[a]] = embeddings[ids, IN_B[b]] = 1
    embeddings[:, ONE] = embeddings[list(MARKERS), IS_MARKER] = 1
    _find_marker(weights, prefix + layer)
    _advance(weights, prefix + layer, errs=False)
    _read_out(weights, prefix)
    return weights


def _idle(module):
    """The module's random weights, with which every layer computes and then adds nothing."""
    outputs = ("o_proj.weight", "out_proj.weight", "down_proj.weight")
    named = tree_flatten(module.parameters())
    return {name: np.array(array) * (not name.endswith(outputs)) for name, array in named}


def _zeroed(weights, name):
    weights[name][:] = 0
    return weights[name]


def _read_token_and_hidden(weight):
    weight[:] = 0
    own = [*IN_A, *IS_MARKER, ONE]
    weight[own, own] = 1
    weight[IN_B, len(weight) + OUT_B] = -1


def _find_marker(weights, layer):
    attention = f"{layer}self_attn."
    _zeroed(weights, f"{attention}q_proj.weight")[HEAD - 1, ONE] = 1
    weights[f"{attention}q_norm.weight"][:] = 3
    if f"{attention}k_proj.weight" in weights:  # Gemma's assistant uses its target's
        _zeroed(weights, f"{attention}k_proj.weight")[HEAD - 1, IS_MARKER] = 1
        _zeroed(weights, f"{attention}v_proj.weight")[[0, 1], IS_MARKER] = 1
    weights[f"{attention}o_proj.weight"][FOUND, [0, 1]] = 1


def _advance(weights, layer, *, errs):
    units = [(ONE, IN_A[a], OUT_A[(a + 1) % A], 1) for a in range(A)]
    for marker, step in enumerate(STEPS):
        units += [(FOUND[marker], IN_B[b], OUT_B[(b + step) % B], 1) for b in range(B)]
        units += [(ONE, IS_MARKER[marker], SEEN[marker], 1)]
    _set_mlp(weights, layer, units + ([(IN_A[5], IN_B[:8], OUT_A[9], 9)] if errs else []))


def _set_mlp(weights, layer, units):
    """Each unit multiplies two parts of the hidden state, and adds that to a third, scaled."""
    gate, up, down = (
        _zeroed(weights, f"{layer}mlp.{n}_proj.weight") for n in ("gate", "up", "down")
    )
    for unit, (first, second, output, scale) in enumerate(units):
        gate[unit, first], up[unit, second], down[output, unit] = 1, 1, scale


def _read_out(weights, prefix):
    weights[f"{prefix}model.norm.weight"] *= -1
    a, b = np.divmod(np.arange(A * B), B)
    head, ids = _zeroed(weights, f"{prefix}lm_head.weight"), FIRST + np.arange(A * B)
    head[ids, OUT_A[a]] = head[ids, OUT_B[b]] = -20


def _save(folder, config, weights):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    tensors = {name: mx.array(np.ascontiguousarray(array)) for name, array in weights.items()}
    save_weights(folder, tensors, {"format": "pt"})
    return folder
