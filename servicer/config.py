"""The `args` of serve_config.yaml. docs/configuration.md describes each key."""

import difflib
import platform
import sys
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    ByteSize,
    ConfigDict,
    Field,
    IPvAnyNetwork,
    SecretStr,
    ValidationError,
    model_validator,
)

APPLE_SILICON_MODEL = "mlx-community/Qwen3-0.6B-4bit"
CPU_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

Replicas = Annotated[int, Field(ge=0)] | Literal["all"]
Seconds = Annotated[float, Field(gt=0)]


class ConfigError(ValueError):
    """The configuration is wrong. The message names the key."""


class Section(BaseModel):
    """A mapping in which an unknown key is an error that names the nearest known one."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, hide_input_in_errors=True)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, data: Any) -> Any:
        for key in data if isinstance(data, Mapping) else ():
            if key not in cls.model_fields:
                (nearest,) = difflib.get_close_matches(str(key), cls.model_fields, 1, cutoff=0)
                raise ValueError(f"unknown key {key!r}; the nearest known key is {nearest!r}")
        return data


class SamplingDefaults(Section):
    """The sampling fields that have a cascade of defaults, with their ranges. None is unset."""

    temperature: float | None = Field(None, ge=0, le=100)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1, le=2**31 - 1)
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    frequency_penalty: float | None = Field(None, ge=-2, le=2)
    presence_penalty: float | None = Field(None, ge=-2, le=2)


class ModelConfig(Section):
    model: str = Field(min_length=1)
    name: str = ""
    min_replicas: Replicas = 1
    max_replicas: Replicas = "all"
    sampling_defaults: Literal["model", "openai"] = "model"
    preferred_sampling_params: SamplingDefaults = SamplingDefaults()

    trust_remote_code: bool = False
    dtype: Literal["auto", "float32", "float16", "bfloat16"] = "auto"
    max_context_length: int | None = Field(None, ge=2)

    memory: ByteSize | None = None
    kv_cache_budget: ByteSize | None = Field(None, gt=0)
    prefix_cache_size: ByteSize | None = None
    wired_memory: Literal["weights", "all", "none"] = "weights"
    max_batch_size: int = Field(32, ge=1, le=1024)
    prefill_chunk_s: Seconds = 0.5

    max_queued_requests: int = Field(256, ge=0)
    target_requests_per_replica: float = Field(4, gt=0)
    scale_up_delay_s: float = Field(5, ge=0)
    scale_down_delay_s: float = Field(600, ge=0)

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if self.model == "auto":
            apple_silicon = sys.platform == "darwin" and platform.machine() == "arm64"
            self.model = APPLE_SILICON_MODEL if apple_silicon else CPU_MODEL
        self.name = self.name or self.model
        low, high = self.min_replicas, self.max_replicas
        if high == 0:
            raise ValueError("max_replicas must be at least 1, or 'all'")
        if isinstance(low, int) and isinstance(high, int) and low > high:
            raise ValueError(f"min_replicas ({low}) is above max_replicas ({high})")
        return self


class FleetConfig(Section):
    models: list[ModelConfig] = Field(min_length=1)
    enable_request_statistics: bool = False
    api_keys: list[SecretStr] = []
    api_keys_file: str | None = None
    trusted_networks: list[IPvAnyNetwork] = []
    allowed_hosts: list[str] = []
    cors_origins: list[str] = []
    worker_wait_s: Seconds = 120

    @model_validator(mode="after")
    def _refuse_repeated_names(self) -> Self:
        names = [model.name for model in self.models]
        for name in names:
            if names.count(name) > 1:
                raise ValueError(f"two models are named {name!r}; give each its own name")
        return self


def parse_config(args: Mapping[str, Any]) -> FleetConfig:
    try:
        return FleetConfig.model_validate(args)
    except ValidationError as error:
        raise ConfigError(f"The mlx-fleet configuration is wrong. {describe(error)}") from None


def describe(error: ValidationError) -> str:
    """Name each wrong field and its fault, and never its value, which may be a key."""
    faults = []
    for fault in error.errors():
        place = ".".join(str(step) for step in fault["loc"])
        message = fault["msg"].removeprefix("Value error, ")
        faults.append(f"{place}: {message}" if place else message)
    return "; ".join(faults) + "."
