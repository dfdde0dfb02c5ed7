"""The messages between pipeline ranks. Rank 0 sends all of them first, except a failure."""

from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from servicer.engine.scheduler.output import SchedulerOutput


@dataclass(frozen=True, slots=True)
class MemoryLimits:
    """The memory limits of the remaining ranks.

    Each rank takes the first, and none sends it back.
    """

    sizes: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class RankSteps:
    """One step for each remaining rank, which takes the first. They differ only in KV chunks."""

    steps: tuple[SchedulerOutput, ...]


@dataclass(frozen=True, slots=True)
class Choice:
    """A value that depends on sampled tokens, which only rank 0 knows. It is not sent back."""

    value: Any


@dataclass(frozen=True, slots=True)
class HiddenStates:
    """An array of hidden states as bytes, since NumPy has no bfloat16."""

    content: NDArray[np.uint8]
    dtype: str

    @classmethod
    def of(cls, array: mx.array) -> "HiddenStates":
        content = np.array(mx.contiguous(array).view(mx.uint8))
        return cls(content, str(array.dtype).rpartition(".")[2])

    def array(self) -> mx.array:
        return mx.array(self.content).view(getattr(mx, self.dtype))


@dataclass(frozen=True, slots=True)
class ForwardPass:
    """One forward pass. It returns to rank 0 with hidden states only if it `needs_logits`."""

    tokens: NDArray[np.int32]
    hidden: HiddenStates | None
    needs_logits: bool


@dataclass(frozen=True, slots=True)
class Question:
    """A call between two steps. Each rank runs its method of this name, and appends the answer."""

    method: str
    arguments: tuple[Any, ...] = ()
    answers: tuple[Any, ...] = ()


@dataclass(frozen=True, slots=True)
class StepFailure:
    """A rank's step has failed. That rank and the later ones ignore all messages until a reset."""

    cause: str


@dataclass(frozen=True, slots=True)
class PipelineReset:
    """Tells each rank to drop every sequence and stored state."""
