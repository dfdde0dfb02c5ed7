"""What goes round the ring. All of it starts at the first shard, but for a failure."""

from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from servicer.engine.scheduler.output import SchedulerOutput


@dataclass(frozen=True, slots=True)
class Grants:
    """Each shard takes the first. It does not come back, nor do the next two."""

    sizes: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Orders:
    """Each shard takes the first. The steps differ only in their pieces."""

    steps: tuple[SchedulerOutput, ...]


@dataclass(frozen=True, slots=True)
class Choice:
    """What only the first shard can know within a step, since it depends on tokens."""

    value: Any


@dataclass(frozen=True, slots=True)
class Hidden:
    content: NDArray[np.uint8]
    dtype: str

    @classmethod
    def of(cls, array: mx.array) -> "Hidden":
        content = np.array(mx.contiguous(array).view(mx.uint8))
        return cls(content, str(array.dtype).rpartition(".")[2])

    def array(self) -> mx.array:
        return mx.array(self.content).view(getattr(mx, self.dtype))


@dataclass(frozen=True, slots=True)
class Pass:
    """One call of the model. It comes back without a state if that is not wanted."""

    tokens: NDArray[np.int32]
    hidden: Hidden | None
    is_wanted: bool


@dataclass(frozen=True, slots=True)
class Question:
    """Between two steps, each shard calls its method of this name and adds the answer."""

    method: str
    arguments: tuple[Any, ...] = ()
    answers: tuple[Any, ...] = ()


@dataclass(frozen=True, slots=True)
class Failure:
    """A shard has fallen out of step. It and those after it ignore all until a Reset."""

    cause: str


@dataclass(frozen=True, slots=True)
class Reset:
    """Each shard drops every sequence and state."""
