"""A shard after the first. It carries out the same steps, on the hidden states that reach it."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import mlx.core as mx

from servicer.config import ModelConfig
from servicer.engine.distributed.messages import (
    Choice,
    Failure,
    Grants,
    Hidden,
    Orders,
    Pass,
    Question,
    Reset,
)
from servicer.engine.distributed.profiling import try_stage
from servicer.engine.model_runner import caches, device
from servicer.engine.model_runner.caches import Cache
from servicer.engine.model_runner.loading import load_weights
from servicer.engine.model_runner.runner import ModelRunner
from servicer.engine.model_runner.self_test import can_pad
from servicer.engine.scheduler.capabilities import ModelCapabilities
from servicer.engine.scheduler.output import Source
from servicer.engine.scheduler.rank_profile import RankProfile
from servicer.models.footprint import divide_memory_limit
from servicer.models.layers import ModelPartition
from servicer.protocol.kv_transfer import KVChunk
from servicer.protocol.pipeline import PipelineChannel

logger = logging.getLogger(__name__)

Message = TypeVar("Message", Pass, Choice)


class _CutShort(Exception):
    """An earlier shard has given the step up, with this message."""


class PipelineWorker:
    """Its public methods, but for `serve`, are the questions that it answers."""

    def __init__(
        self, ring: PipelineChannel, folder: Path, config: ModelConfig, part: ModelPartition
    ) -> None:
        """This waits for the first shard, and then loads while the others do."""
        self._ring = ring
        self._is_last = part.layers.stop == part.count
        grant = self._take_grant(ring.receive())
        alone = config.model_copy(update={"draft_model": None})
        weights = load_weights([folder], alone, grant, part)
        device.limit_pool(divide_memory_limit(grant, weights.nbytes)[1])
        self._stage, self._weight_bytes = weights.model, weights.nbytes
        self._found = try_stage(self._stage, config)
        self._executor = self._new_executor()
        self._is_in_step = True

    def serve(self) -> NoReturn:
        """It ends only by an error, when the ring is broken or the device has failed."""
        message = None
        while True:
            current, message = message or self._ring.receive(), None
            try:
                self._handle(current)
            except _CutShort as cut:
                (message,) = cut.args
            except Exception as error:
                if device.is_fatal(error):
                    raise
                logger.warning("A step failed on this shard", exc_info=error)
                message = Failure(f"{type(error).__name__}: {error}")

    def survey(self) -> RankProfile:
        return self._found.survey(self._weight_bytes)

    def can_pad(self) -> bool:
        return can_pad(self._found.model)

    def agree(self, capabilities: ModelCapabilities, undoes_in_place: bool) -> None:
        self._found = self._found.agreed(capabilities, undoes_in_place=undoes_in_place)
        self._executor, self._stage.run = self._new_executor(), self._pass

    def export(self, source: Source, start: int, end: int) -> KVChunk:
        return self._executor.export(source, start, end)

    def cache_bytes(self) -> int:
        return self._executor.nbytes

    def _handle(self, message: Any) -> None:
        match message:
            case Grants():
                device.limit_pool(
                    divide_memory_limit(self._take_grant(message), self._weight_bytes)[1]
                )
            case Reset() | Failure():
                self._executor, self._is_in_step = self._new_executor(), isinstance(message, Reset)
                self._ring.send(message)
            case Orders(steps) if self._is_in_step:
                self._send_on(Orders(steps[1:]))
                self._executor.run(steps[0])
            case Question(method, arguments, answers) if self._is_in_step:
                answer = getattr(self, method)(*arguments)
                self._ring.send(replace(message, answers=(*answers, answer)))

    def _new_executor(self) -> ModelRunner:
        found = self._found
        return ModelRunner(found.model, found.layout, found.capabilities, {}, choose=self._choose)

    def _take_grant(self, memory_limits: Grants) -> int:
        self._send_on(Grants(memory_limits.sizes[1:]))
        return memory_limits.sizes[0]

    def _send_on(self, message: object) -> None:
        if not self._is_last:
            self._ring.send(message)

    def _expect(self, kind: type[Message]) -> Message:
        if not isinstance(message := self._ring.receive(), kind):
            raise _CutShort(message)
        return message

    def _choose(self, decide: Any) -> Any:
        self._send_on(choice := self._expect(Choice))
        return choice.value

    def _pass(self, inputs: mx.array, cache: Cache) -> mx.array:
        """Its rows get one logit each, and so all pick the token 0, which nothing reads."""
        given = self._expect(Pass)
        assert given.hidden and given.tokens.shape == inputs.shape
        hidden = self._stage.follow(mx.array(given.tokens), cache, given.hidden.array())
        if self._is_last and not given.is_wanted:
            caches.evaluate(cache)
            self._ring.send(replace(given, hidden=None))
        else:
            self._ring.send(replace(given, hidden=Hidden.of(hidden)))
        return mx.zeros((*inputs.shape, 1))
