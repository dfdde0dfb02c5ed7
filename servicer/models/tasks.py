"""What a model is for, and for an encoder, what its files ask to be done around it."""

import contextlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from servicer.config import ModelConfig
from servicer.models import copies, source
from servicer.models.architecture import model_classes
from servicer.models.facts import read_json
from servicer.protocol.errors import UnavailableError

Task = Literal["generate", "embed", "rerank"]

RERANKING_FAMILIES = ("bert", "xlm-roberta", "modernbert")
ENCODERS_ONLY = (*RERANKING_FAMILIES, "mpnet")
# Every embedding model of these families has one pooling. The others' files must name theirs.
FIXED_POOLING = {"qwen3": "lasttoken", "gemma3_text": "mean"}
FAMILIES = (*ENCODERS_ONLY, *FIXED_POOLING)
# An input takes one pass, whose attention grows with the square of its length.
USUAL_MAX_TOKENS = 8192
_POOLING_SWITCHES = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_lasttoken": "lasttoken",
}


@dataclass(frozen=True, slots=True)
class EncoderFacts:
    task: Task
    max_tokens: int
    width: int
    pooling: str = ""
    normalises: bool = False
    # What is done to each text first.
    prefix: str = ""
    lower_case: bool = False
    # The length to which its files cut a vector, after it has been normalised.
    truncate_dim: int | None = None


def task_of(folder: Path, settings: ModelConfig) -> Task:
    config = read_json(folder / "config.json")
    family, architectures = config.get("model_type"), map(str, config.get("architectures") or ())
    if any(name.endswith("ForSequenceClassification") for name in architectures):
        return "rerank"
    is_bidirectional = family == "gemma3_text" and config.get("use_bidirectional_attention")
    if settings.pooling or family in ENCODERS_ONLY or is_bidirectional:
        return "embed"
    pools = "Pooling" in _modules(folder)
    return "embed" if pools and (family in FAMILIES or not model_classes(config)) else "generate"


def local_task(config: ModelConfig) -> Task | None:
    """None if this machine lacks the files that tell. Loading names the fault of a broken one."""
    if folder := source.find_local(config, weights=False) or copies.newest_copy(config):
        with contextlib.suppress(UnavailableError):
            return task_of(folder, config)
    return None


def read_encoder(folder: Path, config: ModelConfig) -> EncoderFacts | None:
    """None for a model that generates."""
    if (task := task_of(folder, config)) == "generate":
        return None
    own, modules = read_json(folder / "config.json"), _modules(folder)
    _require_supported(config, task, own, modules)
    family, settings = own["model_type"], _optional(folder / "sentence_bert_config.json")
    positions = own.get("max_position_embeddings")
    if positions and family in (
        "xlm-roberta",
        "mpnet",
    ):  # its positions begin after that of the padding
        positions -= own.get("pad_token_id", 1) + 1
    stated = _optional(folder / "tokenizer_config.json").get("model_max_length")
    wanted = config.max_context_length or USUAL_MAX_TOKENS
    longest = int(min(filter(None, (positions, settings.get("max_seq_length") or stated, wanted))))
    saved = _optional(folder / "config_sentence_transformers.json")
    facts = EncoderFacts(
        task,
        longest,
        own["hidden_size"],
        prefix=(saved.get("prompts") or {}).get(saved.get("default_prompt_name")) or "",
        lower_case=bool(settings.get("do_lower_case")),
    )
    if task == "rerank":
        return facts
    pooling = config.pooling or _pooling(
        config, _optional(folder / modules.get("Pooling", "1_Pooling") / "config.json")
    )
    if not (pooling := pooling or FIXED_POOLING.get(family, "")):
        raise UnavailableError(
            f"The files of {config.name} name no pooling, and a wrong one gives wrong vectors. Set "
            "`pooling` to that in the original model's 1_Pooling/config.json, such as mean or cls."
        )
    normalises = "Normalize" in modules or not modules
    return replace(
        facts, pooling=pooling, normalises=normalises, truncate_dim=saved.get("truncate_dim")
    )


def _require_supported(
    config: ModelConfig, task: Task, own: dict[str, Any], modules: dict[str, str]
) -> None:
    family, name = own.get("model_type"), config.name
    if family not in (families := FAMILIES if task == "embed" else RERANKING_FAMILIES):
        raise UnavailableError(
            f"{name} is a model to {task} with, of the family {family!r}. "
            f"The families that are served for that are {', '.join(families)}."
        )
    labels = own.get("num_labels") or len(own.get("id2label") or ()) or 2
    if task == "rerank" and labels > 1:
        raise UnavailableError(f"{name} is a classifier with {labels} labels. A reranker has one.")
    known = {"Transformer", "Pooling", "Normalize", *["Dense"] * (family == "gemma3_text")}
    for module in modules.keys() - known:
        raise UnavailableError(f"{name} has a module of the kind {module}, which is not served.")
    unfit = {
        key: getattr(config, key) for key in ("draft_model", "kv_cache_bits", "disk_cache_size")
    }
    for key in filter(unfit.get, unfit):
        raise UnavailableError(f"{name} generates nothing, so {key} has no use. Remove the key.")
    if task == "rerank" and config.pooling:
        raise UnavailableError(f"{name} is a reranker, so pooling has no use. Remove the key.")
    if config.shards not in ("auto", 1):
        raise UnavailableError(f"{name} is an encoder, and is never split. Remove `shards`.")


def _pooling(config: ModelConfig, settings: dict[str, Any]) -> str:
    switches = (key for key, is_on in settings.items() if key.startswith("pooling_mode_") and is_on)
    named = settings.get("pooling_mode") or [_POOLING_SWITCHES.get(key, key) for key in switches]
    mode = named if isinstance(named, str) else " and ".join(named)
    if settings.get("include_prompt") is False:
        mode += " without the prompt"
    if mode and mode not in _POOLING_SWITCHES.values():
        raise UnavailableError(
            f"{config.name} asks for the pooling {mode!r}. "
            f"The kinds that are served are {', '.join(_POOLING_SWITCHES.values())}."
        )
    return mode


def _modules(folder: Path) -> dict[str, str]:
    """The folder of each kind of sentence-transformers' modules."""
    path = folder / "modules.json"
    listed = read_json(path, list) if path.is_file() else []
    return {str(m.get("type")).rpartition(".")[2]: str(m.get("path")) for m in listed}


def _optional(path: Path) -> dict[str, Any]:
    return dict(read_json(path)) if path.is_file() else {}
