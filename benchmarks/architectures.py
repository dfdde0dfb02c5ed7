"""Builds a tiny model of each language model that only mlx-vlm has, and prints what it gets.

Each is given random weights and put through the engine: alone, among rows of other lengths, with
wrong drafts and from the prefix cache. Its logprobs must be those of mlx-vlm's own full pass.
"""

import argparse
import asyncio
import dataclasses
import importlib
import json
import re
import subprocess
import sys
import tempfile
import traceback
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx_vlm
import pytest
from mlx.nn import Module
from mlx.utils import tree_flatten
from mlx_vlm.models.mistral5.config import from_consolidated

from servicer.engine.model_runner import device
from servicer.engine.model_runner.vlm.building import with_random_weights
from servicer.models import architecture
from servicer.protocol.errors import UnavailableError
from tests.support import native_mistral
from tests.support.architectures import check, draft_wrongly
from tests.support.drafter_pairs import QWEN
from tests.support.vlm_models import (
    CONFIGS,
    make_vlm_model,
    mlx_vlms_rows,
    save_weights,
    vlm_reference,
)

Config = dict[str, Any]

LAYERS = 4
# For the fields that an architecture has, in place of its defaults.
SIZES = {
    **dict.fromkeys(("hidden_size", "d_model", "dim", "n_embd"), 128),
    **dict.fromkeys(("num_hidden_layers", "n_layers", "num_layers", "n_layer"), LAYERS),
    **dict.fromkeys(("intermediate_size", "moe_intermediate_size", "ffn_hidden_size"), 32),
    **dict.fromkeys(("num_experts", "n_routed_experts", "num_local_experts"), 8),
    **dict.fromkeys(("sliding_window", "index_topk", "indexer_budget"), 16),
    **dict.fromkeys(("index_n_heads", "indexer_n_heads"), 16),
    **dict.fromkeys(("n_group", "topk_group", "first_k_dense_replace"), 1),
    **dict.fromkeys(("vocab_size", "embedding_size"), 512),
    "num_experts_per_tok": 2,
}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32}
# For the fields that have no default.
REQUIRED = {
    **SIZES,
    **HEADS,
    "rms_norm_eps": 1e-5,
    "layer_norm_eps": 1e-5,
    "rope_theta": 1e4,
    "max_position_embeddings": 4096,
    "shared_expert_intermediate_size": 32,
    "decoder_sparse_step": 1,
    "mlp_only_layers": [],
    **dict.fromkeys(("linear_num_value_heads", "linear_num_key_heads"), 2),
    **dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim"), 32),
    "linear_conv_kernel_dim": 4,
}
_LFM3 = {"layer_types": ["conv", "full_attention"] * 2}
# What the guesses cannot know about a language model.
HINTS: dict[str, Config] = {
    **{name: {"model_type": "llama"} for name in ("colidefics3", "llava_next", "multi_modality")},
    **{
        name: {"model_type": "qwen2", "rope_theta": 1e6}
        for name in ("internvl_chat", "llava_bunny", "fastvlm")
    },
    **{
        name: {"model_type": "deepseek_v2"}
        for name in ("deepseek_vl_v2", "deepseekocr", "deepseekocr_2", "unlimited_ocr")
    },
    **dict.fromkeys(("lfm2_vl", "lfm3", "lfm3_audio", "lfm3_vl"), _LFM3),
    **{name: QWEN | {"model_type": name} for name in ("qwen3_5_text", "sensenova_loop")},
    "ernie5_5_moe": {"o_groups": 1},
    "hunyuan_vl": {"hidden_size": 128, "num_attention_heads": 1, "num_key_value_heads": 1}
    | {"head_dim": 128},
    "kolibri1": {"layer_types": ["sliding_attention", "full_attention"] * 2},
    "mimo_v2": {"hybrid_layer_pattern": [0, 1, 1, 0], "moe_layer_freq": [0, 1, 1, 1]},
    "mistral5": from_consolidated(native_mistral.PARAMS)["text_config"],
    "paligemma": {"model_type": "gemma"},
    "raon1_mini": {"rda_layers": [0, 2], "mla_layers": [1, 3]},
}
TOWERS = {
    **dict.fromkeys(("aya_vision", "colidefics3", "internvl_chat"), "siglip_vision_model"),
    **dict.fromkeys(("llava_bunny", "paligemma"), "siglip_vision_model"),
    **dict.fromkeys(("deepseek_vl_v2", "deepseekocr", "deepseekocr_2", "unlimited_ocr"), "vision"),
    "llava_next": "clip_vision_model",
}
LARGEST_BYTES = 400 << 20


def names() -> list[str]:
    """The architectures that have a language model in mlx-vlm, and no namesake in mlx-lm."""
    folders = sorted(
        path for path in Path(mlx_vlm.__path__[0], "models").iterdir() if path.is_dir()
    )
    return [
        folder.name
        for folder in folders
        if any(
            re.search(r"\bself\.language_model\b.* = ", p.read_text()) for p in folder.glob("*.py")
        )
        and not architecture.model_classes({"model_type": folder.name})
    ]


def configs(name: str) -> Iterator[Config]:
    """Yield some guesses at a tiny config."""
    if name in CONFIGS:
        yield CONFIGS[name]
    module = importlib.import_module(f"mlx_vlm.models.{name}")
    text_class = getattr(module, "TextConfig", module.ModelConfig)
    saved = architecture.transformers_defaults({"model_type": name})
    for sizes in (
        SIZES | HEADS,
        SIZES | {"num_attention_heads": 1, "num_key_value_heads": 1},
        SIZES,
    ):
        for known in ({}, saved) if saved else ({},):
            text = _fields(text_class, name, known, sizes) | HINTS.get(name, {})
            config = _fields(module.ModelConfig, name, {}, sizes) | {
                "model_type": name,
                "eos_token_id": 2,
            }
            for part in ("vision", "audio", "projector", "perceiver"):
                if own := getattr(module, f"{part.title()}Config", None):
                    config[f"{part}_config"] = _fields(
                        own, TOWERS.get(name, name), {}, {"out_hidden_size": 128}
                    )
            yield config | {"text_config": text}
            yield config | text | {"model_type": name}
            yield config | {"language_config": text, "llm_config": text}


def _fields(config_class: Any, name: str, known: Config, sizes: Config) -> Config:
    values = dict(known)
    for field in dataclasses.fields(config_class):
        default = values.get(field.name, field.default)
        if field.default_factory is not dataclasses.MISSING and field.name not in values:
            default = field.default_factory()
        if field.name in sizes and default not in (None, 0):
            values[field.name] = sizes[field.name]
        elif default is dataclasses.MISSING and not field.name.endswith("_config"):
            guess = {"int": 4, "float": 1e-5, "bool": False, "str": name}
            values[field.name] = REQUIRED.get(
                field.name, guess.get(getattr(field.type, "__name__", field.type))
            )
        elif field.name in ("rope_theta", "tie_word_embeddings"):  # the libraries' defaults differ
            values[field.name] = default
        elif isinstance(default, list) and "layer" in field.name and len(default) > LAYERS:
            values[field.name] = [*default[: LAYERS - 1], default[-1]]
        elif field.name.endswith("_token_id") and isinstance(default, int) and default > 511:
            values[field.name] = 2
    return values


def write_model(folder: Path, name: str) -> str:
    """Save the first guess that mlx-vlm itself can run, and return why there is none otherwise."""
    cause = ""
    for config in configs(name):
        try:
            config = json.loads(json.dumps(config))
            model = with_random_weights(config)
            if device.size_of(model.language_model.parameters()) > LARGEST_BYTES:
                continue
            model = make_vlm_model(config)
            for part, module in model.children().items():
                is_tower = part != "language_model" and isinstance(module, Module)
                if is_tower and device.size_of(module.parameters()) > LARGEST_BYTES // 20:
                    del model[part]  # mlx-vlm does without a part that has no weights
            weights = dict(tree_flatten(model.parameters()))
            (folder / "config.json").write_text(json.dumps(config))
            save_weights(folder, weights, {"format": "mlx"})
            if mlx_vlms_rows(folder, list(range(3, 40))).std() > 1e-3:  # nor is it NaN
                return ""
        except Exception as error:
            cause = cause or repr(error)
        vlm_reference.cache_clear()
    return cause or "none is small enough"


def outcome(name: str) -> tuple[str, str]:
    """Return the architecture's group in the table, and any detail."""
    mx.disable_compile()
    draft_wrongly(pytest.MonkeyPatch())
    with tempfile.TemporaryDirectory() as own:
        try:
            cause = write_model(folder := Path(own), name)
        except Exception as error:
            cause = repr(error)
        if cause:
            return "Not built", cause
        try:
            found = asyncio.run(check(folder, full_pass=mlx_vlms_rows))
        except UnavailableError as error:
            return "Refused", str(error).replace(own, name)
        except AssertionError as error:
            return "Wrong", traceback.format_exception(error)[-2]
    path = "packed" if found.packs else found.decoding
    lacks = ["" if found.verifies else "no speculation", "" if found.portable else "no disk cache"]
    return ", ".join(filter(None, [path.capitalize(), *lacks])), " ".join(found.notes)


def in_a_process(name: str) -> tuple[str, str]:
    """A config that is wrong for its architecture can crash MLX."""
    command = [sys.executable, "-m", "benchmarks.architectures", "--one", name]
    try:
        run = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True)
        group, detail = json.loads(run.stdout.splitlines()[-1])
    except subprocess.SubprocessError as error:
        group, detail = "Failed", str(getattr(error, "stderr", None) or error)[-300:]
    print(f"{name}: {group}. {detail[:300]}", file=sys.stderr, flush=True)
    return group, detail


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.architectures", description=__doc__)
    parser.add_argument("names", nargs="*", help="default: all")
    parser.add_argument("--jobs", type=int, default=2, help="default: 2")
    parser.add_argument("--one", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.one:
        print(json.dumps(outcome(options.one)))
        return
    chosen, groups = options.names or names(), defaultdict(list)
    with ThreadPoolExecutor(options.jobs) as pool:
        for name, (group, _) in zip(chosen, pool.map(in_a_process, chosen), strict=True):
            groups[group].append(f"`{name}`")
    for group, own in sorted(groups.items()):
        print(f"| {group} | {len(own)} | {', '.join(own)} |")
    sys.exit("Some were wrong or failed." if groups.keys() & {"Wrong", "Failed"} else 0)


if __name__ == "__main__":
    main()
