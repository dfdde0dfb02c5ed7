"""Tiny vision checkpoints as mlx-vlm converts them, and its own pass as the independent answer."""

import base64
import copy
import functools
import io
import json

import mlx.core as mx
import numpy as np
from mlx.utils import tree_map
from PIL import Image

from tests.support.tiny_models import EOS, VOCAB_SIZE, save_model, write_tokenizer
from tests.support.vlm_models import NGRAMS, QWEN4_TEXT, add_noise

TEXT = {
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 4,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "vocab_size": VOCAB_SIZE,
    "rms_norm_eps": 1e-5,
    # Low, so that a wrong position on any axis shows.
    "rope_theta": 20.0,
    "max_position_embeddings": 4096,
    "tie_word_embeddings": False,
}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
TOWER = {"hidden_size": 32, "intermediate_size": 32, "patch_size": 4}
SIGLIP = {**TOWER, "num_hidden_layers": 3, "num_attention_heads": 2, "image_size": 32}
QWEN_TOWER = {**TOWER, "depth": 3, "num_heads": 2, "out_hidden_size": 64, "spatial_merge_size": 2}
QWEN3_TOWER = {**QWEN_TOWER, "num_position_embeddings": 16}
QWEN2 = {**TEXT, "rope_scaling": {"type": "mrope", "mrope_section": [4, 6, 6]}}
QWEN3 = {**TEXT, "rope_scaling": {"rope_type": "default", "mrope_section": [6, 5, 5]}}
QWEN3_5 = {
    **TEXT,
    **dict.fromkeys(
        ("linear_num_value_heads", "linear_num_key_heads", "full_attention_interval"), 2
    ),
    **dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim"), 32),
    "linear_conv_kernel_dim": 4,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 20.0,
        "mrope_section": [3, 3, 2],
        "partial_rotary_factor": 0.5,
    },
}
GEMMA4 = {
    **TEXT,
    "model_type": "gemma4_text",
    "global_head_dim": 32,
    "vocab_size_per_layer_input": VOCAB_SIZE,
    "tie_word_embeddings": True,
    "rope_parameters": {
        f"{kind}_attention": {"rope_theta": 20.0, "rope_type": "default"}
        for kind in ("full", "sliding")
    },
}
GEMMA4_TOWER = {**SIGLIP, "model_type": "gemma4_vision", "num_key_value_heads": 2, "head_dim": 16}
GEMMA4_TOWER |= {"position_embedding_size": 64, "default_output_length": 70}
IDEFICS = {"text_config": {**TEXT, "model_type": "llama"}, "scale_factor": 2}

CONFIGS = {
    "idefics3": {**IDEFICS, "vision_config": {**SIGLIP, "model_type": "idefics3"}},
    "smolvlm": {**IDEFICS, "vision_config": {**SIGLIP, "model_type": "smolvlm_vision"}},
    "qwen2_vl": {**QWEN2, "vision_config": {**QWEN_TOWER, "embed_dim": 32, "hidden_size": 64}},
    "qwen2_5_vl": {
        **QWEN2,
        "vision_config": {**QWEN_TOWER, "window_size": 16, "fullatt_block_indexes": [2]},
    },
    "qwen3_vl": {
        "text_config": {**QWEN3, "model_type": "qwen3_vl_text"},
        "vision_config": {**QWEN3_TOWER, "deepstack_visual_indexes": [0, 1]},
    },
    "qwen3_vl_moe": {
        "text_config": {**QWEN3, **EXPERTS, "model_type": "qwen3_vl_moe_text"}
        | {"decoder_sparse_step": 1, "mlp_only_layers": [], "norm_topk_prob": True},
        "vision_config": {**QWEN3_TOWER, "deepstack_visual_indexes": [1]},
    },
    "qwen3_5": {
        "text_config": {**QWEN3_5, "model_type": "qwen3_5_text"},
        "vision_config": QWEN3_TOWER,
    },
    "qwen3_5_moe": {
        "text_config": {**QWEN3_5, **EXPERTS, "model_type": "qwen3_5_moe_text"}
        | {"shared_expert_intermediate_size": 32},
        "vision_config": QWEN3_TOWER,
    },
    **{
        name: {
            "text_config": {**QWEN4_TEXT, **own, "model_type": f"{name}_text"},
            "vision_config": {**QWEN3_TOWER, "model_type": tower, "deepstack_visual_indexes": []},
        }
        for name, tower, own in (
            ("qwen4", "qwen4_vision", {}),
            ("qwen4_moe", "qwen4_moe_vision", {}),
            ("qwen4_exp", "qwen4_exp", NGRAMS),
        )
    },
    "gemma3": {
        "text_config": {**TEXT, "model_type": "gemma3_text", "mm_tokens_per_image": 64}
        | {"sliding_window": 48, "sliding_window_pattern": 2, "query_pre_attn_scalar": 32}
        | {"rope_theta": 1e6},
        "vision_config": {**SIGLIP, "model_type": "siglip_vision_model"},
        "mm_tokens_per_image": 64,
    },
    # As the small ones: inputs for each layer, and shared caches.
    "gemma4": {
        "text_config": {**GEMMA4, "sliding_window": 48, "sliding_window_pattern": 2}
        | {"num_kv_shared_layers": 2, "hidden_size_per_layer_input": 16},
        "vision_config": GEMMA4_TOWER,
    },
    # As the large ones. mlx-vlm, unlike transformers, opens an image in full layers too. That
    # makes no difference in the last layer, which is the only full one here.
    "gemma4-mutual": {
        "model_type": "gemma4",
        "text_config": {**GEMMA4, "sliding_window": 96, "sliding_window_pattern": 4}
        | {"num_kv_shared_layers": 0, "hidden_size_per_layer_input": 0}
        | {"use_bidirectional_attention": "vision"},
        "vision_config": GEMMA4_TOWER,
    },
}
HALVES = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
TILES = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
# By the start of a name: the tokens, with the soft one first, the placeholder and the processor.
KINDS = {
    ("idefics", "smolvlm"): (
        ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>", *TILES],
        "<image>",
        {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}, "image_seq_len": 16},
    ),
    ("qwen",): (
        ["<|image_pad|>", "<|vision_start|>", "<|vision_end|>", "<|video_pad|>"],
        "<|vision_start|><|image_pad|><|vision_end|>",
        {"patch_size": 4, "merge_size": 2, "min_pixels": 64, "max_pixels": 4096},
    ),
    ("gemma3",): (
        ["<image_soft_token>", "<start_of_image>", "<end_of_image>"],
        "<start_of_image>",
        {"size": {"height": 32, "width": 32}, "image_seq_length": 64},
    ),
    ("gemma4",): (
        ["<|image|>", "<|image>", "<image|>"],
        "\n\n<|image|>\n\n",
        {"patch_size": 4, "max_soft_tokens": 70},
    ),
}
# A logit bias. An answer with an image's token in it could not be given to mlx-vlm.
NO_MARKERS = dict.fromkeys(range(VOCAB_SIZE - 8, VOCAB_SIZE), -100)
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{{ PLACEHOLDER if part.type == 'image' else part.text | trim }}{% endfor %}{% endif %}"
    "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def write_vision_model(folder, name):
    from mlx_vlm.utils import get_model_and_args, update_module_configs

    markers, placeholder, processing = next(v for k, v in KINDS.items() if name.startswith(k))
    folder.mkdir(parents=True, exist_ok=True)
    template = TEMPLATE.replace("PLACEHOLDER", json.dumps(placeholder))
    write_tokenizer(folder, chat_template=template, markers=markers, special=True)
    added = json.loads((folder / "tokenizer.json").read_text())["added_tokens"]
    ids = [next(token["id"] for token in added if token["content"] == m) for m in markers]
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    if name.startswith("gemma"):
        settings |= zip(("image_token", "boi_token", "eoi_token"), markers, strict=True)
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    kind = {"idefics3": "Idefics3", "smolvlm": "SmolVLM", "gemma3": "Gemma3"}.get(name, "Qwen2VL")
    processing = processing if name.startswith("gemma4") else {**HALVES, **processing}
    named = {} if name.startswith("gemma4") else {"image_processor_type": f"{kind}ImageProcessor"}
    (folder / "preprocessor_config.json").write_text(json.dumps(processing | named))
    lengths = {key: value for key, value in processing.items() if key.startswith("image_seq")}
    (folder / "processor_config.json").write_text(
        json.dumps(lengths or {"image_processor": processing})
    )

    config = {"model_type": name, "vocab_size": VOCAB_SIZE, "eos_token_id": EOS, **CONFIGS[name]}
    config |= dict.fromkeys(("image_token_id", "image_token_index"), ids[0])
    config |= {"vision_start_token_id": ids[1], "video_token_id": ids[-1]} if "qwen" in name else {}
    module, _ = get_model_and_args(own := copy.deepcopy(config))
    own.setdefault("text_config", {})
    arguments = update_module_configs(
        module.ModelConfig.from_dict(own), module, own, ["text", "vision"]
    )
    mx.random.seed(0)
    model = module.Model(arguments)
    # Some weights begin as all ones, through which every image would look alike.
    add_noise(model, 0.05)
    if name == "gemma3":  # its output layer is always its embeddings
        del model.language_model["lm_head"]
    save_model(folder, model, config)
    return folder


def picture(seed, size=(56, 40)):
    pixels = np.random.default_rng(seed).integers(0, 256, (size[1] // 8, size[0] // 8, 3), np.uint8)
    return Image.fromarray(pixels).resize(size, Image.Resampling.BICUBIC)


def saved(image, format="PNG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def data_url(image):
    data = image if isinstance(image, bytes) else saved(image)
    return "data:image/png;base64," + base64.b64encode(data).decode()


def user(*parts):
    """A message in OpenAI's form, from texts and PIL images."""

    def spelt(part):
        if isinstance(part, str):
            return {"type": "text", "text": part}
        return {"type": "image_url", "image_url": {"url": data_url(part)}}

    return {"role": "user", "content": list(map(spelt, parts))}


@functools.cache
def _loaded(folder):
    from mlx_vlm.utils import load_model, load_processor

    return load_model(folder), load_processor(folder, add_detokenizer=False)


def mlx_vlms_pass(folder, messages, output):
    """Its prompt for those messages, and its log-probabilities before each token of the output."""
    model, processor = _loaded(folder)
    # Qwen's would go on from the positions of its last pass.
    model.language_model._position_ids = model.language_model._rope_deltas = None
    images, bare = [], copy.deepcopy(messages)
    for part in (p for m in bare if isinstance(m["content"], list) for p in m["content"]):
        if part["type"] == "image_url":
            data = base64.b64decode(part.pop("image_url")["url"].partition(",")[2])
            images.append(Image.open(io.BytesIO(data)))
            part["type"] = "image"
    text = processor.tokenizer.apply_chat_template(bare, add_generation_prompt=True, tokenize=False)
    inputs = dict(processor(text=[text], images=images or None, add_special_tokens=False))
    prompt = np.array(inputs.pop("input_ids"))[0].tolist()
    tokens = mx.array([[*prompt, *output[:-1]]])
    arrays = {
        n: tree_map(mx.array, a) for n, a in inputs.items() if n.startswith(("pixel", "image_"))
    }
    if model.config.model_type == "gemma4":
        arrays["mm_token_type_ids"] = (tokens == model.config.image_token_id).astype(mx.int32)
    logits = model(tokens, arrays.pop("pixel_values", None), **arrays).logits[0, len(prompt) - 1 :]
    return prompt, np.array(logits - mx.logsumexp(logits, axis=-1, keepdims=True))
