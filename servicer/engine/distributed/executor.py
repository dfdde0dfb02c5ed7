"""The first shard. It has the embeddings and the output layer, so it alone sees tokens."""

import itertools
import logging
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, TypeVar

import mlx.core as mx
import numpy as np

from servicer.engine.distributed.messages import (
    Choice,
    Failure,
    Hidden,
    Orders,
    Pass,
    Question,
    Reset,
)
from servicer.engine.model_runner import device, serialising
from servicer.engine.model_runner.caches import Cache
from servicer.engine.model_runner.draft_model import DraftModel
from servicer.engine.model_runner.pipeline_stage import PipelineStage
from servicer.engine.model_runner.runner import ModelRunner
from servicer.engine.model_runner.self_test import SelfTestResult, can_pad
from servicer.engine.scheduler.output import (
    ModelRunnerOutput,
    Prefill,
    Release,
    SchedulerOutput,
    Source,
    Start,
)
from servicer.engine.scheduler.rank_profile import RankProfile, common_capabilities
from servicer.protocol.backend import GenerateRequest
from servicer.protocol.kv_transfer import KVChunk
from servicer.protocol.pipeline import PipelineChannel
from servicer.protocol.sampling import SamplingParams

logger = logging.getLogger(__name__)

Value = TypeVar("Value")

# A chunk that rows wait for goes round in parts, so that the shards work on it together. Each part
# reads the weights again, so it is no shorter than this.
LEAST_PART_TOKENS = 128
PARTS_PER_SHARD = 2
# A follower's row needs neither the prompt nor a way to sample.
_BLANK = GenerateRequest("", "", (0,), 0, SamplingParams(temperature=0))


class PipelineExecutor:
    """It stands in for an executor, and has every shard carry out each step."""

    def __init__(
        self,
        ring: PipelineChannel,
        stage: PipelineStage,
        found: SelfTestResult,
        own: RankProfile,
        grammars: Mapping[int, Any],
        draft_model: DraftModel | None,
    ) -> None:
        """This waits until the others have loaded, and agrees on the paths that all have."""
        self._ring, self._stage, self._grammars = ring, stage, grammars
        self._draft_model = draft_model
        # The passes that are still on their way round, and whether to wait for the next.
        self._on_the_way, self._wants_logits = 0, True
        self._failure: Failure | None = None
        self.surveys: list[RankProfile] = [own, *self._ask("survey")]
        is_mixed = {survey.capabilities.decoding for survey in self.surveys} == {
            "unpadded",
            "padded",
        }
        pads = not is_mixed or (all(self._ask("can_pad")) and can_pad(found.model))
        self.capabilities = common_capabilities(self.surveys, pads=pads)
        undoes_in_place = all(survey.undoes_in_place for survey in self.surveys)
        self._ask("agree", self.capabilities, undoes_in_place)
        self._found = found.agreed(self.capabilities, undoes_in_place=undoes_in_place)
        self._own, stage.run = self._new_executor(), self._pass

    @property
    def nbytes(self) -> int:
        return self._own.nbytes + sum(self._ask("cache_bytes"))

    def run(self, step: SchedulerOutput) -> ModelRunnerOutput:
        """After a failure, no shard can tell how far the others came. So all is dropped."""
        earlier = self._own.sequences
        try:
            return self._read_and_decode(step) if step.prefills else self._run_everywhere(step)
        except Exception as error:
            if device.is_fatal(error):
                raise
            logger.warning("A step of the group failed", exc_info=error)
            cause = error.with_traceback(None)
        self._reset(earlier)
        released = {move.sequence for move in step.moves if isinstance(move, Release)}
        started = {move.sequence for move in step.moves if isinstance(move, Start)}
        return ModelRunnerOutput(
            failed=dict.fromkeys(earlier - released | started, cause), drop_cache=True
        )

    def export(self, source: Source, start: int, end: int) -> KVChunk:
        """The piece is that of the whole model, whatever the cuts."""
        own = self._own.export(source, start, end)
        return serialising.join_layers([own, *self._ask("export", source, start, end)])

    def _read_and_decode(self, step: SchedulerOutput) -> ModelRunnerOutput:
        """Unless a row waits for it, a chunk is left on its way while the next is begun."""
        started, total = time.monotonic(), ModelRunnerOutput()
        is_awaited = bool(step.joins) or self._own.is_decoding
        parts = self._in_parts(step.prefills) if is_awaited else [step.prefills]
        prefilled = {prefill.sequence for prefill in step.prefills}
        self._wants_logits = any(prefill.scored for prefill in step.prefills)
        reading = replace(step, joins=(), drafts=(), eager=False, only_collects=True)
        for part in parts:
            is_last = part is parts[-1]
            due = tuple(c for c in reading.snapshots if is_last or c.sequence not in prefilled)
            result = self._run_everywhere(replace(reading, prefills=part, snapshots=due))
            total.prompt_logprobs |= result.prompt_logprobs
            reading = replace(reading, moves=(), restores=())
        self._wants_logits = True
        if is_awaited:
            self._wait_until(0)
            prefill_s = time.monotonic() - started
            rest = replace(step, moves=(), restores=(), prefills=(), snapshots=())
            result = self._run_everywhere(rest)
            return replace(result, prompt_logprobs=total.prompt_logprobs, prefill_s=prefill_s)
        return replace(total, prefill_s=time.monotonic() - started)

    def _in_parts(self, prefills: tuple[Prefill, ...]) -> list[tuple[Prefill, ...]]:
        first, length = prefills[0], len(prefills[0].tokens)
        count = min(length // LEAST_PART_TOKENS, PARTS_PER_SHARD * len(self.surveys))
        if prefills[1:] or first.scored or count < 2:
            return [prefills]
        ends = itertools.pairwise(length * number // count for number in range(count + 1))
        return [(replace(first, tokens=first.tokens[start:end]),) for start, end in ends]

    def _run_everywhere(self, step: SchedulerOutput) -> ModelRunnerOutput:
        forms = [survey.cache_form for survey in self.surveys]
        kv_chunks = [serialising.split_layers(restore.kv_chunk, forms) for restore in step.restores]

        def with_kv_chunks(step: SchedulerOutput, shard: int) -> SchedulerOutput:
            pairs = zip(step.restores, kv_chunks, strict=True)
            return replace(step, restores=tuple(replace(r, kv_chunk=p[shard]) for r, p in pairs))

        blank = replace(
            step,
            prefills=tuple(
                replace(p, scored=(0,) * len(p.scored), alternatives=0) for p in step.prefills
            ),
            joins=tuple(replace(join, request=_BLANK, output=()) for join in step.joins),
        )
        self._send(Orders(tuple(with_kv_chunks(blank, shard) for shard in range(1, len(forms)))))
        result = self._own.run(with_kv_chunks(step, 0))
        if step.restores:  # or pieces would pile up before a slow link
            self._ask("cache_bytes")
        return result

    def _new_executor(self) -> ModelRunner:
        found = self._found
        return ModelRunner(
            found.model,
            found.layout,
            found.capabilities,
            self._grammars,
            self._draft_model,
            self._choose,
        )

    def _reset(self, sequences: set[int]) -> None:
        if self._draft_model:
            self._draft_model.release(list(sequences))
        self._own = self._new_executor()
        self._ring.send(Reset())
        while not isinstance(self._ring.receive(), Reset):
            pass
        self._on_the_way, self._wants_logits, self._failure = 0, True, None

    def _choose(self, decide: Callable[[], Value]) -> Value:
        self._send(Choice(value := decide()))
        return value

    def _pass(self, inputs: mx.array, cache: Cache) -> mx.array:
        def onward(hidden: mx.array) -> mx.array:
            self._send(Pass(np.array(inputs, np.int32), Hidden.of(hidden), self._wants_logits))
            self._on_the_way += 1
            if not self._wants_logits:
                self._wait_until(len(self.surveys) - 1)
                return hidden  # for logits that stay lazy
            returned: Hidden = self._wait_until(0).hidden
            return returned.array()

        return self._stage.lead(inputs, cache, onward)

    def _ask(self, method: str, *arguments: Any) -> tuple[Any, ...]:
        self._send(Question(method, arguments))
        self._on_the_way += 1
        return tuple(self._wait_until(0).answers)

    def _send(self, message: object) -> None:
        self._raise_failure()
        self._ring.send(message)

    def _wait_until(self, on_the_way: int) -> Any:
        """Return the last message that came back."""
        message = None
        while self._on_the_way > on_the_way:
            if isinstance(message := self._ring.receive(), Failure):
                self._failure = message
            self._raise_failure()
            self._on_the_way -= 1
        return message

    def _raise_failure(self) -> None:
        """One that shows between two steps is raised again in the next."""
        if self._failure:
            raise RuntimeError(self._failure.cause)
