"""Random-weight models, small enough to build in a moment, that run on the real engine."""

import importlib
import json

import mlx.core as mx
from mlx.utils import tree_flatten
from mlx_lm.utils import quantize_model
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from servicer.engine.model_runner import device

VOCAB_SIZE = 512
EOS = 2
WINDOW = 16
SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
CHAT_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
CORPUS = """A fleet of small machines answers questions from people and their agents.
The capital of France is Paris, and the weather there is often mild in spring.
When one worker sleeps, another continues the answer from the last token delivered.
system user assistant hello world please thank you what where which number string value
Quick brown foxes jump over lazy dogs while seven bright wizards quietly mix black ink.
Memory is bounded, prompts are cached, and every request gets its fair share of time."""

_SHARED = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "vocab_size": VOCAB_SIZE,
    "rms_norm_eps": 1e-5,
    "rope_theta": 10_000.0,
    "max_position_embeddings": 16_384,
    "tie_word_embeddings": False,
    "eos_token_id": EOS,
}
ARCHITECTURES = {
    "plain": {"model_type": "llama"},
    "qwen3": {"model_type": "qwen3"},
    "sliding": {
        "model_type": "gemma3_text",
        "sliding_window": WINDOW,
        "sliding_window_pattern": 2,
        "query_pre_attn_scalar": 16,
    },
    "latent": {
        "model_type": "deepseek_v3",
        "num_key_value_heads": 4,
        "kv_lora_rank": 16,
        "q_lora_rank": 16,
        "qk_rope_head_dim": 8,
        "qk_nope_head_dim": 16,
        "v_head_dim": 16,
    },
    "mamba": {
        "model_type": "mamba",
        "state_size": 8,
        "conv_kernel": 4,
        "use_bias": False,
        "use_conv_bias": True,
        "time_step_rank": 4,
    },
    "recurrent": {
        "model_type": "qwen3_next",
        "full_attention_interval": 2,
        "linear_num_value_heads": 2,
        "linear_num_key_heads": 2,
        "linear_key_head_dim": 32,
        "linear_value_head_dim": 32,
        "linear_conv_kernel_dim": 4,
        "num_experts": 0,
        "num_experts_per_tok": 0,
        "decoder_sparse_step": 1,
        "shared_expert_intermediate_size": 64,
        "moe_intermediate_size": 64,
        "mlp_only_layers": [0, 1],
        "partial_rotary_factor": 0.5,
    },
}


def write_tokenizer(
    folder, *, corpus=CORPUS, chat_template=CHAT_TEMPLATE, markers=(), special=False
):
    """Train a byte-level BPE of exactly VOCAB_SIZE tokens, `markers` included.

    Several templates are given as pairs of a name and a template.
    """
    markers = [marker for marker in markers if marker not in SPECIAL_TOKENS]
    if isinstance(chat_template, tuple):
        chat_template = [{"name": name, "template": text} for name, text in chat_template]
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCAB_SIZE - len(markers),
        special_tokens=SPECIAL_TOKENS,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([corpus], trainer)
    (tokenizer.add_special_tokens if special else tokenizer.add_tokens)(markers)
    spare = VOCAB_SIZE - tokenizer.get_vocab_size()
    tokenizer.add_tokens([f"spare{number:03}" for number in range(spare)])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": "<|im_end|>",
        "pad_token": "<|endoftext|>",
        "chat_template": chat_template,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def make_model(kind, seed=0, **overrides):
    config = {**_SHARED, **ARCHITECTURES[kind], **overrides}
    module = importlib.import_module(f"mlx_lm.models.{config['model_type']}")
    mx.random.seed(seed)
    return module.Model(module.ModelArgs.from_dict(config)), config


def in_precision(model, config, precision):
    """Turn the model into "bfloat16" or "4-bit", as Macs run it, and return its config."""
    if precision == "float32":
        return config
    device.set_dtype(model, "bfloat16")
    if precision == "bfloat16":
        return config
    return quantize_model(model, config, group_size=32, bits=4)[1]


def save_model(folder, model, config):
    (folder / "config.json").write_text(json.dumps(config))
    mx.save_safetensors(str(folder / "model.safetensors"), dict(tree_flatten(model.parameters())))


def write_tiny_model(folder, kind="plain", precision="float32", **overrides):
    folder.mkdir(parents=True, exist_ok=True)
    model, config = make_model(kind, **overrides)
    save_model(folder, model, in_precision(model, config, precision))
    write_tokenizer(folder)
    return folder
