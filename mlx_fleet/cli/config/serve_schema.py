"""Checks the part of a config that is for Ray Serve, which itself ignores most unknown keys."""

import typing
import warnings
from collections.abc import Iterator
from typing import Any

from pydantic import BaseModel, ValidationError
from ray.serve.schema import ServeDeploySchema

from servicer.config import ConfigError, FleetConfig, describe, unknown_key


def check_serve_config(serve: dict[str, Any]) -> None:
    _check_keys(serve, ServeDeploySchema, ())
    try:
        with warnings.catch_warnings(action="ignore"):
            ServeDeploySchema.model_validate(serve)
    except ValidationError as error:
        raise ConfigError(describe(error)) from None
    except (TypeError, AttributeError) as error:
        raise ConfigError(f"Ray Serve refuses the config: {error}") from None


def _check_keys(value: Any, schema: type[BaseModel], path: tuple[str, ...]) -> None:
    if isinstance(value, list):
        for index, entry in enumerate(value):
            _check_keys(entry, schema, (*path, str(index)))
    for key, entry in value.items() if isinstance(value, dict) else ():
        if key not in schema.model_fields:
            fault = (
                f"{key!r} belongs under `args`"
                if key in FleetConfig.model_fields
                else unknown_key(key, schema.model_fields)
            )
            raise ConfigError(f"{'.'.join(path)}: {fault}." if path else f"{fault}.")
        for inner in _schemas_in(schema.model_fields[key].annotation):
            _check_keys(entry, inner, (*path, key))


def _schemas_in(annotation: Any) -> Iterator[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in typing.get_args(annotation):
        yield from _schemas_in(argument)
