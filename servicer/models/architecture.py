"""What mlx-lm and transformers make of a config.json, with the defaults that it leaves out."""

import copy
from typing import Any

from servicer import libraries

TEXT_SECTIONS = ("text_config", "llm_config", "language_config")

Config = dict[str, Any]


def text_sections(config: Config) -> list[Config]:
    return [config[name] for name in TEXT_SECTIONS if isinstance(config.get(name), dict)]


def model_classes(config: Config) -> tuple[Any, Any] | None:
    """mlx-lm's model and its arguments, if it has the architecture."""
    with libraries.first_use:
        from mlx_lm.utils import _get_classes

        try:
            model, arguments = _get_classes(config)
        except (KeyError, ValueError):
            return None
    return model, arguments


def inner_language_model(config: Config) -> Config | None:
    """For a checkpoint that mlx-lm does not know: the language model in it, if it knows that."""
    sections = text_sections(config)
    if not sections or "model_file" in config or model_classes(config):
        return None
    inner = {**transformers_defaults(config), **sections[0]}
    rope = inner.get("rope_parameters") or {}
    if "rope_theta" in rope:
        inner.setdefault("rope_theta", rope["rope_theta"])
    return inner if model_classes(inner) else None


def mlx_lm_defaults(config: Config) -> list[Config]:
    """The arguments of the language model, and of the whole."""
    if (classes := model_classes(config)) is None:
        return []
    try:
        whole = vars(classes[1].from_dict(copy.deepcopy(config)))
    except Exception:  # loading the model names the fault
        return []
    inner = [whole[name] for name in TEXT_SECTIONS if whole.get(name)]
    return [*(dict(getattr(part, "__dict__", part)) for part in inner), whole]


def transformers_defaults(config: Config) -> Config:
    """The settings of the language model."""
    with libraries.first_use:
        from transformers import AutoConfig

        try:
            whole = AutoConfig.for_model(**copy.deepcopy(config))
            return dict(whole.get_text_config().to_dict())
        except Exception:  # it does not know every architecture, and checks more than mlx-lm does
            return {}
