"""A pipeline rank after rank 0. It runs the same steps, on the hidden states that it receives."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import mlx.core as mx

from servicer.config import ModelConfig
from servicer.engine.distributed.messages import (
    Choice,
    ForwardPass,
    HiddenStates,
    MemoryLimits,
    PipelineReset,
    Question,
    RankSteps,
    StepFailure,
)
from servicer.engine.distributed.profiling import self_test_stage
from servicer.engine.model_runner import caches, device
from servicer.engine.model_runner.forward_context import ForwardContext
from servicer.engine.model_runner.loading import load_weights
from servicer.engine.model_runner.pipeline_stage import PipelineStage
from servicer.engine.model_runner.runner import ModelRunner
from servicer.engine.model_runner.self_test import can_pad
from servicer.engine.scheduler.capabilities import ModelCapabilities
from servicer.engine.scheduler.output import PrefixSource
from servicer.engine.scheduler.rank_profile import RankProfile
from servicer.models.footprint import divide_memory_limit
from servicer.models.layers import ModelPartition
from servicer.protocol.kv_transfer import KVChunk
from servicer.protocol.pipeline import PipelineChannel

logger = logging.getLogger(__name__)

Message = TypeVar("Message", ForwardPass, Choice)


class _StepAbandoned(Exception):
    """An earlier rank has abandoned the step. The argument is the message that it sent instead."""


class PipelineWorker:
    """Loads one later rank's layers, and serves the messages of the previous rank."""

    def __init__(
        self, channel: PipelineChannel, folder: Path, config: ModelConfig, part: ModelPartition
    ) -> None:
        """Wait for the memory limit from rank 0, then load and self-test this rank's layers."""
        self._channel = channel
        self._is_last = part.layers.stop == part.count
        memory_limit = self._take_memory_limit(channel.receive())
        without_draft_model = config.model_copy(update={"draft_model": None})
        weights = load_weights([folder], without_draft_model, memory_limit, part)
        device.limit_pool(divide_memory_limit(memory_limit, weights.nbytes)[1])
        assert isinstance(weights.model, PipelineStage)
        self._stage = weights.model
        self._weight_bytes = weights.nbytes
        self._self_test = self_test_stage(self._stage, config)
        self._runner = self._new_runner()
        self._is_in_sync = True

    def serve(self) -> NoReturn:
        """Handle messages for ever. Raises when the channel is broken or the device has failed."""
        message = None
        while True:
            current = message or self._channel.receive()
            message = None
            try:
                self._handle(current)
            except _StepAbandoned as abandoned:
                (message,) = abandoned.args
            except Exception as error:
                if device.is_fatal(error):
                    raise
                logger.warning("A step failed on this pipeline rank", exc_info=error)
                message = StepFailure(f"{type(error).__name__}: {error}")

    def profile(self) -> RankProfile:
        return self._self_test.profile(self._weight_bytes)

    def can_pad(self) -> bool:
        return can_pad(self._self_test.model)

    def agree(self, capabilities: ModelCapabilities, rewinds_in_place: bool) -> None:
        self._self_test = self._self_test.agreed(capabilities, rewinds_in_place=rewinds_in_place)
        self._runner = self._new_runner()
        self._stage.run = self._forward

    def export(self, source: PrefixSource, start: int, end: int) -> KVChunk:
        return self._runner.export(source, start, end)

    def cache_bytes(self) -> int:
        return self._runner.nbytes

    def _handle(self, message: Any) -> None:
        match message:
            case MemoryLimits():
                device.limit_pool(
                    divide_memory_limit(self._take_memory_limit(message), self._weight_bytes)[1]
                )
            case PipelineReset() | StepFailure():
                self._runner = self._new_runner()
                self._is_in_sync = isinstance(message, PipelineReset)
                self._channel.send(message)
            case RankSteps(steps) if self._is_in_sync:
                self._send_on(RankSteps(steps[1:]))
                self._runner.run(steps[0])
            case Question(method, arguments, answers) if self._is_in_sync:
                answer = getattr(self, method)(*arguments)
                self._channel.send(replace(message, answers=(*answers, answer)))

    def _new_runner(self) -> ModelRunner:
        self_test = self._self_test
        return ModelRunner(
            self_test.model, self_test.layout, self_test.capabilities, {}, choose=self._choose
        )

    def _take_memory_limit(self, memory_limits: MemoryLimits) -> int:
        self._send_on(MemoryLimits(memory_limits.sizes[1:]))
        return memory_limits.sizes[0]

    def _send_on(self, message: object) -> None:
        if not self._is_last:
            self._channel.send(message)

    def _expect(self, kind: type[Message]) -> Message:
        if not isinstance(message := self._channel.receive(), kind):
            raise _StepAbandoned(message)
        return message

    def _choose(self, decide: Any) -> Any:
        self._send_on(choice := self._expect(Choice))
        return choice.value

    def _forward(self, context: ForwardContext) -> mx.array:
        """Run this rank's layers on the hidden states that arrive, and send the result on.

        The logits that it returns have one column, so every row samples token 0, which nothing
        reads.
        """
        given = self._expect(ForwardPass)
        assert given.hidden and given.tokens.shape == context.tokens.shape
        hidden = self._stage.run_later(
            replace(context, tokens=mx.array(given.tokens)), given.hidden.array()
        )
        if self._is_last and not given.needs_logits:
            caches.evaluate(context.cache)
            self._channel.send(replace(given, hidden=None))
        else:
            self._channel.send(replace(given, hidden=HiddenStates.of(hidden)))
        return mx.zeros((*context.tokens.shape, 1))
