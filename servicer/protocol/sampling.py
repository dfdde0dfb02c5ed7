"""Sampling parameters, shared by the config, the entrypoints and the engine."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from pydantic import BaseModel, Field


class SamplingFields(BaseModel):
    """The sampling parameters that fall back to defaults, with their ranges. None is unset."""

    temperature: float | None = Field(None, ge=0, le=100)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1, le=2**31 - 1)
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    frequency_penalty: float | None = Field(None, ge=-2, le=2)
    presence_penalty: float | None = Field(None, ge=-2, le=2)

    def given(self) -> dict[str, float]:
        """The sampling parameters that are set, by name."""
        return self.model_dump(include=set(SamplingFields.model_fields), exclude_none=True)


@dataclass(frozen=True, slots=True)
class SamplingParams:
    """The sampling parameters that the engine gets, with every default filled in."""

    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int = 0
