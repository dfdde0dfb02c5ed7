"""Reads a config.json through mlx-lm and transformers, to get the defaults that it leaves out."""

import copy
from typing import Any

from servicer import libraries

TEXT_SECTIONS = ("text_config", "llm_config", "language_config")

Config = dict[str, Any]


def text_sections(config: Config) -> list[Config]:
    """Return the nested configs in which a multimodal checkpoint describes its language model."""
    return [config[name] for name in TEXT_SECTIONS if isinstance(config.get(name), dict)]


def model_classes(config: Config) -> tuple[Any, Any] | None:
    """Return mlx-lm's model class and arguments class, or None if it lacks the architecture."""
    libraries.keep_open_file_limit()
    with libraries.first_use:
        from mlx_lm.utils import _get_classes

        try:
            model, arguments = _get_classes(config)
        except (KeyError, ValueError, SystemExit):  # one exits for want of a package
            return None
    return model, arguments


def inner_language_model(config: Config) -> Config | None:
    """Return the config of the language model inside a checkpoint that mlx-lm does not support.

    Return None if mlx-lm supports the whole checkpoint, or does not support that language model
    either.
    """
    sections = text_sections(config)
    if not sections or "model_file" in config or model_classes(config):
        return None
    inner = (transformers_defaults(config) or transformers_defaults(sections[0])) | sections[0]
    rope = inner.get("rope_parameters") or {}
    if "rope_theta" in rope:
        inner.setdefault("rope_theta", rope["rope_theta"])
    return inner if model_classes(inner) else None


def needs_mlx_vlm(config: Config) -> bool:
    """Whether mlx-lm has neither this architecture nor that of the language model inside it."""
    return not ("model_file" in config or model_classes(config) or inner_language_model(config))


def mlx_lm_defaults(config: Config) -> list[Config]:
    """Return mlx-lm's arguments, with defaults: the language model's first, then the whole's."""
    if (classes := model_classes(config)) is None:
        return []
    try:
        whole = vars(classes[1].from_dict(copy.deepcopy(config)))
    except Exception:  # the error is reported when the model is loaded
        return []
    inner = [whole[name] for name in TEXT_SECTIONS if whole.get(name)]
    return [*(dict(getattr(part, "__dict__", part)) for part in inner), whole]


def transformers_defaults(config: Config) -> Config:
    """Return the language model's config with transformers' defaults, or {} if that fails."""
    with libraries.first_use:
        from transformers import AutoConfig

        try:
            whole = AutoConfig.for_model(**copy.deepcopy(config))
            return dict(whole.get_text_config().to_dict())
        except Exception:  # transformers lacks some architectures, and is stricter than mlx-lm
            return {}
