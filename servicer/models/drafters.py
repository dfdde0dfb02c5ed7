"""Tells from a folder's files whether it has a trained drafter."""

import re
from pathlib import Path

from servicer.models import layers, weight_files
from servicer.models.facts import read_config

_DRAFTER_TYPE = re.compile("mtp|assistant|dflash|dspark|eagle", re.IGNORECASE)


def is_trained_drafter(folder: Path) -> bool:
    """Whether a `draft_model` reads its target's hidden states, and is no model by itself."""
    config = read_config(folder)
    names = [
        config.get("model_type"),
        config.get("architectures"),
        *config.keys() & {"dflash_config"},
    ]
    return bool(_DRAFTER_TYPE.search(str(names)))


def has_mtp_head(folder: Path, headers: weight_files.Headers) -> bool:
    """Whether a checkpoint has a head's tensors. A conversion may keep only the config's flag."""
    count = layers.layer_count(read_config(folder))
    names = (name for tensors in headers.values() for name in tensors)
    return any(
        layers.is_of_mtp(name, count) for name in filter(weight_files.is_of_language_model, names)
    )
