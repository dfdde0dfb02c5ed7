"""Joins a scheduler to an executor. It lives on the MLX thread."""

import logging
import math
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from servicer.engine.distributed.executor import PipelineExecutor
from servicer.engine.distributed.messages import Grants
from servicer.engine.distributed.profiling import try_stage
from servicer.engine.model_runner import device
from servicer.engine.model_runner.draft_model import DraftModel
from servicer.engine.model_runner.loading import load_weights
from servicer.engine.model_runner.runner import ModelRunner
from servicer.engine.model_runner.self_test import NOT_QUANTISED, try_model
from servicer.engine.scheduler import rank_profile
from servicer.engine.scheduler.capabilities import GROWTH_TOKENS, ModelCapabilities
from servicer.engine.scheduler.output import SchedulerOutput
from servicer.engine.scheduler.scheduler import Scheduler, SchedulerLimits
from servicer.engine.scheduler.sequence import Sequence
from servicer.engine.scheduler.speculation import Speculator
from servicer.engine.scheduler.speed import WINDOW_STEPS, PrefillPace
from servicer.models.footprint import divide_memory_limit, memory_limit_for
from servicer.models.layers import ModelPartition
from servicer.processing.served_model import ServedModel
from servicer.protocol.backend import GenerateRequest
from servicer.protocol.errors import FleetError, UnavailableError
from servicer.protocol.kv_transfer import KVChunk, Prefix
from servicer.protocol.pipeline import PipelineChannel
from servicer.protocol.prefix_keys import CachedPrefixes
from servicer.protocol.sampling import SamplingParams

logger = logging.getLogger(__name__)

LIST_PREFIXES_EVERY_S = 0.5
FALLBACK_NOTES = {
    "unpadded": "",
    "padded": "This architecture needs padding, so only rows of like length share a pass.",
    "single": "This architecture cannot be batched, so each row takes a pass of its own.",
}
NO_SPECULATION = "This architecture cannot take a token back, so it does not speculate."
NOT_PORTABLE = "This architecture's cache cannot be written to disk or sent to another Mac."


@dataclass(frozen=True, slots=True)
class PipelineSetup:
    """For an engine that is the first shard of a split model."""

    part: ModelPartition
    ring: PipelineChannel


class EngineCore:
    def __init__(
        self,
        model: ServedModel,
        folders: list[Path],
        *,
        node: str,
        memory_limits: tuple[int, ...],
        group: PipelineSetup | None = None,
    ) -> None:
        """Load the model, try it, and warm it up. A grant is all the memory for one shard."""
        self._served, self._group = model, group
        self.held = self._memory_limits = memory_limits
        self._export_s, self.takes_images, self._vision_unsupported_reason = (
            0.0,
            False,
            model.vision_unsupported_reason,
        )
        self._grammars: dict[int, Any] = {}
        self._listed, self._listed_at = CachedPrefixes(), 0.0
        config = model.config
        self.executor, self.capabilities, surveys = self._load(folders)
        if config.draft_model and not self.capabilities.verifies:
            raise UnavailableError(f"{NO_SPECULATION} Remove draft_model.")
        if config.disk_cache_size and not self.capabilities.portable:
            raise UnavailableError(f"{NOT_PORTABLE} Remove disk_cache_size.")
        if config.kv_cache_bits and not self.capabilities.cost.span_bytes:
            raise UnavailableError(NOT_QUANTISED)
        # Of each shard: its weights, and the most that it holds of the caches.
        self._shards = [
            (
                own.weight_bytes,
                rank_profile.cache_share(own.capabilities.cost, self.capabilities.cost),
            )
            for own in surveys
        ]
        limits, shortest = self._limits(), self.capabilities.cost.row_bytes(4 + GROWTH_TOKENS)
        if limits.budget_bytes < shortest:
            raise UnavailableError(
                f"The KV cache budget of {model.name} is {limits.budget_bytes:,} bytes, and the "
                f"shortest request needs {shortest:,}. Raise kv_cache_budget, or choose a "
                "smaller model."
            )
        self.least = tuple(
            memory_limit_for(math.ceil(shortest * share), weights)
            for weights, share in self._shards
        )
        pace = PrefillPace(rank_profile.prefill_tokens_per_s(surveys))
        speculates = config.speculation and self.capabilities.verifies
        speculator = Speculator(has_draft_model=bool(config.draft_model)) if speculates else None
        self.scheduler = Scheduler(
            self.capabilities,
            limits,
            pace,
            node=node,
            weights=config.cache_namespace,
            speculator=speculator,
        )
        self._warm_up(model.name)

    @property
    def note(self) -> str:
        """What this model lacks here."""
        notes = (
            FALLBACK_NOTES[self.capabilities.decoding],
            NO_SPECULATION * (self._served.config.speculation and not self.capabilities.verifies),
            NOT_PORTABLE * (not self.capabilities.portable),
            self._vision_unsupported_reason
            and f"It takes no images: {self._vision_unsupported_reason}.",
        )
        return " ".join(filter(None, notes))

    def add(self, sequence: Sequence, grammar: Any = None) -> None:
        if grammar is not None:
            self._grammars[sequence.id] = grammar
        self.scheduler.add(sequence)

    def set_memory_limits(self, sizes: tuple[int, ...]) -> None:
        """`held` follows once the running sequences allow it."""
        self._memory_limits = tuple(map(max, sizes, self.least))
        self.held = tuple(map(max, self.held, self._memory_limits))
        self._tell_followers()
        device.limit_pool(divide_memory_limit(self._memory_limits[0], self._shards[0][0])[1])
        self.scheduler.resize(self._limits())

    def step(self) -> bool:
        """Say whether there was anything to do. Sequences may all be waiting for their pieces."""
        step = self.scheduler.schedule()
        result = self.executor.run(step)
        # An export waits for the pass in the background, which would then seem to take no time.
        result.decode_s, self._export_s = result.decode_s + self._export_s, 0.0
        self.scheduler.update(result)
        for ended in self._grammars.keys() - {s.id for s in self.scheduler.sequences}:
            del self._grammars[ended]
        if not self.scheduler.is_resizing:
            self.held = self._memory_limits
        return bool(self.scheduler.running) or step != SchedulerOutput(eager=step.eager)

    def list_prefixes(self) -> CachedPrefixes:
        """While there is work the list may lag, as making it walks the whole index."""
        index, now = self.scheduler.index, time.monotonic()
        is_due = now > self._listed_at + LIST_PREFIXES_EVERY_S or not self.scheduler.has_work
        if index.version != self._listed.version and is_due:
            self._listed, self._listed_at = CachedPrefixes(index.version, index.keys()), now
        return self._listed

    def export(self, prefix: Prefix, start: int, end: int) -> KVChunk | None:
        """A piece of the state of all these tokens, if that is in memory."""
        if (source := self.scheduler.find(prefix.tokens, prefix.cache_salt)).length < len(prefix):
            return None
        started = time.monotonic()
        try:
            return self.executor.export(source, start, end)
        except Exception as error:
            if device.is_fatal(error):
                raise
            logger.warning("A state could not be copied out", exc_info=error)
            return None
        finally:
            self._export_s += time.monotonic() - started

    def _load(
        self, folders: list[Path]
    ) -> tuple[ModelRunner | PipelineExecutor, ModelCapabilities, list[rank_profile.RankProfile]]:
        config, group, grant = self._served.config, self._group, self._memory_limits[0]
        self._tell_followers()
        vision_processor = self._served.vision_processor
        if vision_processor and group:
            vision_processor, self._vision_unsupported_reason = None, "a split model never does"
        weights = load_weights(
            folders, config, grant, group.part if group else None, vision_processor
        )
        self.takes_images = bool(weights.multimodal)
        self._vision_unsupported_reason = (
            self._vision_unsupported_reason or weights.vision_unsupported_reason
        )
        device.limit_pool(divide_memory_limit(grant, weights.nbytes)[1])
        model, grammars = weights.model, self._grammars
        found = try_stage(model, config) if group else try_model(model, config.kv_cache_bits)
        draft_model = None if weights.draft_model is None else DraftModel(weights.draft_model)
        own = found.survey(weights.nbytes, draft_model.row_bytes if draft_model else 0)
        if group:
            lead = PipelineExecutor(group.ring, model, found, own, grammars, draft_model)
            return lead, lead.capabilities, lead.surveys
        executor = ModelRunner(
            found.model,
            found.layout,
            own.capabilities,
            grammars,
            draft_model,
            multimodal=weights.multimodal,
        )
        return executor, own.capabilities, [own]

    def _tell_followers(self) -> None:
        if self._group:
            self._group.ring.send(Grants(self._memory_limits[1:]))

    def _limits(self) -> SchedulerLimits:
        """The shard that would be full first sets the budget."""
        config, shards = self._served.config, zip(self._memory_limits, self._shards, strict=True)
        budget = min(
            int(divide_memory_limit(grant, weights)[0] / share)
            for grant, (weights, share) in shards
            if share
        )
        budget = min(budget, config.kv_cache_budget or budget)
        cached = budget if config.prefix_cache_size is None else config.prefix_cache_size
        context = self._served.facts.context_length
        return SchedulerLimits(
            budget, cached, config.max_batch_size, context, config.prefill_chunk_s
        )

    def _warm_up(self, model: str) -> None:
        """Decode a few tokens, to learn the speed, and to find a model that cannot."""

        def check(item: object) -> None:
            if isinstance(item, FleetError):
                raise item

        sampling = SamplingParams(temperature=0.7, top_p=0.9)
        request = GenerateRequest("warm-up", model, (0, 0), WINDOW_STEPS + 2, sampling)
        self.add(Sequence(request, np.zeros(2, np.int32), [], check))
        while self.scheduler.has_work:
            self.step()
        self.scheduler.flush_cache()
        self.step()
