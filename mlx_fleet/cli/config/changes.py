"""Describes how one config differs from another, and what a reload will do about it."""

from typing import Any

from pydantic import BaseModel

from servicer.config import CallerConfig, FleetConfig, ModelConfig


def describe_changes(old: FleetConfig, new: FleetConfig) -> list[str]:
    """One line for each change. API keys are never shown, only that they have changed."""
    before = {model.name: model for model in old.models}
    lines = [f"- {name}: removed" for name in before if all(m.name != name for m in new.models)]
    for model in new.models:
        if model.name not in before:
            lines.append(f"+ {model.name}: added")
        elif model != before[model.name]:
            lines.append(_describe_model(before[model.name], model))
    if new.models[0].name != old.models[0].name:
        lines.append(f"~ the default model is now {new.models[0].name}")
    if old.api_keys != new.api_keys:
        lines.append(f"~ api_keys: changed, and now {len(new.api_keys)}")
    for name in old.callers | new.callers:
        earlier, later = (side.callers.get(name, CallerConfig()) for side in (old, new))
        if differences := _differences(earlier, later):
            lines.append(f"~ callers.{name}: {', '.join(differences)}")
    others = _differences(old, new, "models", "api_keys", "callers")
    return lines + [f"~ {change}" for change in others]


def _describe_model(old: ModelConfig, new: ModelConfig) -> str:
    effect = "" if old.for_worker() == new.for_worker() else " (its workers will be replaced)"
    return f"~ {new.name}: {', '.join(_differences(old, new))}{effect}"


def _differences(old: BaseModel, new: BaseModel, *excluded: str) -> list[str]:
    before, after = (side.model_dump(mode="json", exclude=set(excluded)) for side in (old, new))
    return [
        f"{key} {_shown(before[key])} -> {_shown(value)}"
        for key, value in after.items()
        if value != before[key]
    ]


def _shown(value: Any) -> str:
    if isinstance(value, dict):
        return str({key: inner for key, inner in value.items() if inner is not None})
    return "unset" if value is None else str(value)
