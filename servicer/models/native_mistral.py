"""Mistral's native layout: params.json, tekken.json and consolidated weights.

A folder that also has a config.json is in the Hugging Face layout, and its native files are unused.
"""

from collections.abc import Collection
from pathlib import Path
from typing import Any

from servicer import extra, libraries
from servicer.protocol.errors import UnavailableError

PARAMS = "params.json"
TOKENIZER = "tekken.json"
# mlx-vlm reads only shards. It skips a single consolidated.safetensors.
WEIGHTS = "consolidated-*.safetensors"


def is_native(folder: Path) -> bool:
    return (folder / PARAMS).is_file() and not (folder / "config.json").exists()


def is_native_listing(names: Collection[str]) -> bool:
    """Like `is_native`, for the names of a repository's or a manifest's files."""
    return PARAMS in names and "config.json" not in names


def translated_config(folder: Path) -> dict[str, Any]:
    """Return params.json as the config that mlx-vlm builds the model from.

    Raise UnavailableError if mlx-vlm is missing, or cannot build this model from native files.
    """
    if not extra.has_extra():
        raise UnavailableError(
            f"{folder} is in Mistral's native layout, which needs the extra. "
            f"On each Mac, {extra.ADVICE}."
        )
    libraries.keep_open_file_limit()
    with libraries.first_use:
        from mlx_vlm.utils import load_config

        try:
            config = dict(load_config(folder))
        except KeyError as error:
            raise UnavailableError(f"{folder / PARAMS} lacks the key {error}.") from None
        except (OSError, ValueError, TypeError, AttributeError, ArithmeticError) as error:
            raise UnavailableError(f"{folder / PARAMS} cannot be read: {error}") from None
    if config.get("model_type") != "mistral5":
        raise UnavailableError(
            f"{folder} has a {PARAMS} and no config.json. In that native layout only Mistral 5 "
            "can be served, and this is another model. Use a conversion that has a config.json."
        )
    return config
