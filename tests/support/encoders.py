"""Tiny encoders of every served family, and mlx-vlm's own pass as the independent answer."""

import functools
import importlib
import json

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten
from tokenizers import Tokenizer, processors

from servicer.engine.model_runner.mpnet import MPNet, MPNetConfig
from tests.support.tiny_models import VOCAB_SIZE, save_model, write_tokenizer

LONGEST = 96
SHARED = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "vocab_size": VOCAB_SIZE,
    "max_position_embeddings": LONGEST,
    "pad_token_id": 0,
}
DECODER = {"num_key_value_heads": 1, "head_dim": 16, "rms_norm_eps": 1e-6, "rope_theta": 1e4}
# By family: mlx-vlm's module, the pooling, and the rest of its config.
FAMILIES = {
    "bert": ("bert", "cls_token", {"type_vocab_size": 2}),
    "xlm-roberta": ("xlm_roberta", "mean_tokens", {"max_position_embeddings": LONGEST + 1}),
    "modernbert": ("modernbert", "max_tokens", {"local_attention": 8}),
    "qwen3": ("qwen3_embedding", "lasttoken", {**DECODER, "tie_word_embeddings": True}),
    "gemma3_text": (
        "gemma3_embedding",
        "mean_tokens",
        {**DECODER, "use_bidirectional_attention": True, "sliding_window_pattern": 2},
    ),
}


def write_encoder(
    folder, family="bert", *, reranks=False, modules=("Pooling", "Normalize"), **more
):
    name, pooling, own = FAMILIES[family]
    config = {**SHARED, "model_type": family, **own, **more}
    config |= (
        {"architectures": ["AnyForSequenceClassification"], "num_labels": 1} if reranks else {}
    )
    module = importlib.import_module(f"mlx_vlm.models.{name}")
    mx.random.seed(0)
    kind = module.SequenceClassificationModel if reranks else module.Model
    folder.mkdir(parents=True, exist_ok=True)
    save_model(folder, kind(module.ModelConfig.from_dict(config)), config)
    return _with_tokenizer_and_modules(folder, family, pooling, () if reranks else modules)


def write_mpnet(folder):
    """Its weights come from NumPy's legacy generator, which gives the same in every release."""
    config = {**SHARED, "model_type": "mpnet", "max_position_embeddings": 202, "pad_token_id": 1}
    model, chance = MPNet(MPNetConfig.from_dict(config)), np.random.RandomState(0)
    shapes = sorted((name, tensor.shape) for name, tensor in tree_flatten(model.parameters()))
    model.load_weights([(name, mx.array(chance.normal(0, 0.3, shape))) for name, shape in shapes])
    save_model(folder, model, config)
    return _with_tokenizer_and_modules(folder, "mpnet", "mean_tokens", ("Pooling", "Normalize"))


def _with_tokenizer_and_modules(folder, family, pooling, modules):
    write_tokenizer(folder, chat_template=None)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    second = ":1" * (family == "bert")
    tokenizer.post_processor = processors.TemplateProcessing(
        "<|im_start|> $A <|im_end|>",
        f"<|im_start|> $A <|im_end|> $B{second} <|im_end|>{second}",
        [("<|im_start|>", 1), ("<|im_end|>", 2)],
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    if modules:
        listed = enumerate(("Transformer", *modules))
        entries = [
            {"type": f"sentence_transformers.models.{m}", "path": f"{n}_{m}"} for n, m in listed
        ]
        (folder / "modules.json").write_text(json.dumps(entries))
        (folder / "1_Pooling").mkdir()
        (folder / "1_Pooling/config.json").write_text(json.dumps({f"pooling_mode_{pooling}": True}))
    return folder


@functools.cache
def _loaded(folder, reranks):
    from mlx_vlm.embedding_loader import load_embedding_model
    from mlx_vlm.models.pooling import read_pooling_config
    from mlx_vlm.reranker_loader import load_sequence_classification_model

    model = (load_sequence_classification_model if reranks else load_embedding_model)(folder)
    model.pooling_config = read_pooling_config(folder)
    return model, Tokenizer.from_file(str(folder / "tokenizer.json"))


def mlx_vlms_vector(folder, text):
    model, tokenizer = _loaded(folder, False)
    return np.array(model(mx.array([tokenizer.encode(text).ids])).text_embeds[0])


def mlx_vlms_score(folder, query, document):
    model, tokenizer = _loaded(folder, True)
    pair = tokenizer.encode(query, document)
    output = model(mx.array([pair.ids]), token_type_ids=mx.array([pair.type_ids]))
    return mx.sigmoid(output.logits).item()
