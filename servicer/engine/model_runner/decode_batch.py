"""All decoding rows of a model runner, in the buckets that the scheduler has planned."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from servicer.engine.model_runner.batch import NativeBatch, SlotBatch
from servicer.engine.model_runner.caches import Cache
from servicer.engine.model_runner.decoder import Decoder
from servicer.engine.model_runner.forward_context import LanguageModel
from servicer.engine.model_runner.row import Row
from servicer.engine.model_runner.slots import SlotLayer
from servicer.engine.scheduler.capabilities import ModelCapabilities
from servicer.engine.scheduler.output import Bucket
from servicer.protocol.backend import Priority

# The key of the sub-batch that has all buckets of a priority, for a model that allows that.
SHARED: dict[Priority, int] = {"interactive": -1, "background": -2}


class DecodeBatch:
    """The decoders, one for each sub-batch: a set of buckets that share a forward pass."""

    def __init__(
        self, model: LanguageModel, layers: Mapping[int, SlotLayer], capabilities: ModelCapabilities
    ) -> None:
        self.decoders: dict[int, Decoder] = {}
        # By sequence id.
        self.rows: dict[int, Row] = {}
        self._model, self._layers, self._capabilities = model, layers, capabilities
        # By sequence id: its decoder's key and its bucket.
        self._homes: dict[int, tuple[int, int]] = {}
        self._plans: Sequence[Bucket] | None = ()

    @property
    def nbytes(self) -> int:
        return sum(decoder.batch.nbytes for decoder in self.decoders.values())

    def cache_of(self, sequence: int) -> Cache:
        return self.decoders[self._homes[sequence][0]].batch.cache_of(sequence)

    def release(self, sequences: Sequence[int]) -> None:
        """Forget these rows. A slot is freed by the next `arrange`, unless its decoder is empty."""
        for sequence in sequences:
            if self.rows.pop(sequence, None):
                del self._homes[sequence]
                self._plans = None
        in_use = {key for key, _ in self._homes.values()}
        self.decoders = {key: decoder for key, decoder in self.decoders.items() if key in in_use}

    def arrange(
        self, plans: Sequence[Bucket], joining: Mapping[Row, tuple[Cache, int]]
    ) -> list[list[Any]]:
        """Put the rows into these buckets. `joining` has each new row's cache and length.

        It returns the lazy copies, to be evaluated by layers before `finish_moves`.
        """
        if plans == self._plans and not joining:
            return []
        self._plans = plans
        arriving = {row.sequence: own for row, own in joining.items()}
        self.rows |= {row.sequence: row for row in joining}
        by_key: dict[int, list[Bucket]] = {}
        for plan in plans:
            # A row that has failed in this step is still in the plan.
            if present := tuple(sequence for sequence in plan.sequences if sequence in self.rows):
                is_shared = self._capabilities.decoding == "batched" and not plan.is_native
                key = SHARED[plan.priority] if is_shared else plan.id
                by_key.setdefault(key, []).append(replace(plan, sequences=present))
        homes = {s: (key, p.id) for key, own in by_key.items() for p in own for s in p.sequences}
        for sequence, (key, _) in self._homes.items():
            if homes[sequence] != self._homes[sequence]:
                decoder = self.decoders[key]
                assert isinstance(decoder.batch, SlotBatch)
                decoder.read_tokens()
                arriving[sequence] = self.cache_of(sequence), decoder.batch.cache.lengths[sequence]
        self._homes = homes
        self.decoders = {key: self._arranged(key, own, arriving) for key, own in by_key.items()}
        return [arrays for d in self.decoders.values() for arrays in d.batch.contents()]

    def finish_moves(self) -> None:
        for decoder in self.decoders.values():
            if isinstance(decoder.batch, SlotBatch):
                decoder.batch.cache.finish_moves()

    def _arranged(
        self, key: int, plans: list[Bucket], arriving: Mapping[int, tuple[Cache, int]]
    ) -> Decoder:
        decoder, order = self.decoders.get(key), list(plans[0].sequences)
        priority = plans[0].priority
        if decoder is None and plans[0].is_native:
            decoder = Decoder(NativeBatch(self._model, arriving[order[0]][0]), priority)
        elif decoder is None:
            decoder = Decoder(SlotBatch(self._model, self._layers, self._capabilities), priority)
        if isinstance(decoder.batch, SlotBatch):
            decoder.batch.cache.arrange(plans, arriving)
            order = list(decoder.batch.cache.lengths)
        decoder.set_rows([self.rows[sequence] for sequence in order])
        return decoder
