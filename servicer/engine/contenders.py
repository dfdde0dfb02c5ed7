"""The two things that `mlx-fleet bench` times: our engine, and mlx-lm's BatchGenerator."""

import copy
import gc
import sys
from collections.abc import Generator
from pathlib import Path
from typing import Any, Protocol

import mlx.core as mx
import numpy as np
from mlx_lm.generate import BatchGenerator
from mlx_lm.sample_utils import make_sampler

from servicer.engine.core import EngineCore
from servicer.engine.model_runner import device
from servicer.engine.model_runner.building import build_model
from servicer.engine.scheduler.sequence import Sequence
from servicer.processing.served_model import ServedModel
from servicer.protocol.backend import EngineOutput, GenerateRequest
from servicer.protocol.errors import FleetError
from servicer.protocol.sampling import SamplingParams

TOP_P = 0.95
# For each step: the row of each token that it gave.
Steps = Generator[list[int], None, None]


class Contender(Protocol):
    """Generates without end, for as long as its steps are read."""

    def keep_prefix(self, prefix: list[int]) -> None:
        """Prefill these tokens, so that later prompts can begin with them at no cost."""

    def generate(
        self, prompts: list[list[int]], temperature: float, *, after_prefix: bool
    ) -> Steps: ...


class EngineContender:
    """The scheduler and the model runner that a worker has, without Ray or HTTP."""

    def __init__(self, model: ServedModel, folders: list[Path]) -> None:
        limits = (device.working_set_bytes(),)
        self.core = EngineCore(model, folders, node="this Mac", memory_limits=limits)
        self._context_length = model.facts.context_length
        self._prefix: list[int] = []

    def keep_prefix(self, prefix: list[int]) -> None:
        self._prefix = prefix
        steps = self.generate([prefix[:1]], 0, after_prefix=True)
        while not next(steps):
            pass
        steps.close()

    def generate(
        self, prompts: list[list[int]], temperature: float, *, after_prefix: bool
    ) -> Steps:
        rows: list[int] = []
        sequences = []
        for row, own in enumerate(prompts):

            def send(output: EngineOutput | FleetError, row: int = row) -> None:
                if isinstance(output, FleetError):
                    raise output
                rows.extend([row] * len(output.tokens))

            prompt = (*self._prefix, *own) if after_prefix else tuple(own)
            sampling = SamplingParams(temperature, TOP_P, seed=row)
            request = GenerateRequest(str(row), "", prompt, self._context_length, sampling)
            sequences.append(Sequence(request, np.array(prompt, np.int32), [], send))
            self.core.add(sequences[-1])
        try:
            while self.core.scheduler.has_work:
                self.core.step()
                yield rows
                rows.clear()
        finally:
            for sequence in sequences:
                sequence.is_finished = True
            while self.core.scheduler.has_work:
                self.core.step()


class MlxLmContender:
    """mlx-lm's own continuous batching, on the same weights and with its default settings."""

    def __init__(self, model: ServedModel, folder: Path) -> None:
        self._model = build_model(folder, model.config)
        device.read_tensors(self._model.parameters())
        self._prefix_cache: Any = None

    def keep_prefix(self, prefix: list[int]) -> None:
        generator = BatchGenerator(self._model, max_tokens=1)
        generator.insert([prefix])
        (response,) = generator.next_generated()
        self._prefix_cache = response.prompt_cache

    def generate(
        self, prompts: list[list[int]], temperature: float, *, after_prefix: bool
    ) -> Steps:
        sampler = make_sampler(temperature, TOP_P)
        generator = BatchGenerator(
            self._model,
            max_tokens=sys.maxsize,
            sampler=sampler,
            completion_batch_size=max(len(prompts), 32),
        )
        caches = [copy.deepcopy(self._prefix_cache) for _ in prompts] if after_prefix else None
        generator.insert(prompts, caches=caches)
        try:
            while True:
                yield [response.uid for response in generator.next()[1]]
        finally:
            mx.synchronize(generator.stream)


def free_memory() -> None:
    """Give back the memory of a contender that is no longer referred to."""
    gc.collect()
    mx.clear_cache()
