"""Carries out steps. Every MLX object is here, by the number of its sequence or state."""

import contextlib
import logging
import operator
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import mlx.core as mx

from servicer.engine.model_runner import caches, device, sampling, serialising, unpadded, verifying
from servicer.engine.model_runner.caches import Cache, Checkpoint, Layout, Span
from servicer.engine.model_runner.decoder import BatchDecoder, Decoder, SingleDecoder
from servicer.engine.model_runner.draft_model import DraftModel
from servicer.engine.model_runner.multimodal.runner import MultiModalRunner
from servicer.engine.model_runner.row import Row
from servicer.engine.scheduler.capabilities import ModelCapabilities
from servicer.engine.scheduler.output import (
    Decoded,
    Draft,
    DraftVerification,
    Forget,
    Join,
    KeepSnapshot,
    KeepSpan,
    ModelRunnerOutput,
    Move,
    Prefill,
    Release,
    Restore,
    SchedulerOutput,
    Source,
    SplitSpan,
    Start,
)
from servicer.protocol.kv_transfer import KVChunk

logger = logging.getLogger(__name__)


class ModelRunner:
    def __init__(
        self,
        model: Any,
        layout: Layout,
        capabilities: ModelCapabilities,
        grammars: Mapping[int, Any],
        draft_model: DraftModel | None = None,
        choose: verifying.Choose | None = None,
        multimodal: MultiModalRunner | None = None,
    ) -> None:
        """`grammars` has the compiled grammar of each sequence that needs one.

        With `choose` it is one shard's. It then raises every failure, as it may not go on alone.
        """
        self._is_shard, self._choose = choose is not None, choose or operator.call
        self._model = model
        self._layout = layout
        self._capabilities = capabilities
        self._grammars = grammars
        self._draft_model, self._multimodal = draft_model, multimodal
        self._prefilling: dict[int, Cache] = {}
        # The sequences that have no token in their cache.
        self._blank: set[int] = set()
        self._blocks: dict[int, Decoder] = {}
        self._spans: dict[int, Span] = {}
        self._snapshots: dict[int, Checkpoint] = {}

    @property
    def nbytes(self) -> int:
        """What the caches really take."""
        lists = [*self._prefilling.values(), *self._snapshots.values()]
        spans = sum(array.nbytes for span in self._spans.values() for array in span)
        return (
            sum(map(caches.size_bytes, lists))
            + spans
            + sum(b.nbytes for b in self._blocks.values())
            + (self._draft_model.nbytes if self._draft_model else 0)
        )

    @property
    def sequences(self) -> set[int]:
        return {*self._prefilling, *(s for block in self._blocks.values() for s in block.rows)}

    @property
    def is_decoding(self) -> bool:
        return bool(self._blocks)

    def run(self, step: SchedulerOutput) -> ModelRunnerOutput:
        result = ModelRunnerOutput()
        if step.moves:
            self._move(step.moves, result)
        for restore in step.restores:
            if restore.sequence not in result.failed:
                with self._guarded([restore.sequence], result):
                    self._restore(restore, step.snapshots)
        started = time.monotonic()
        if (look := step.look) and look.sequence not in result.failed:
            assert self._multimodal
            with self._guarded([look.sequence], result):
                result.has_seen = self._multimodal.look(look)
        prefills = [prefill for prefill in step.prefills if prefill.sequence not in result.failed]
        for group in (
            [prefills] if prefills and self._capabilities.packs else ([p] for p in prefills)
        ):
            with self._guarded([prefill.sequence for prefill in group], result):
                self._prefill(group, step.snapshots, result)
        prefilled = time.monotonic()
        self._decode(
            [join for join in step.joins if join.sequence not in result.failed], step, result
        )
        result.prefill_s, result.decode_s = prefilled - started, time.monotonic() - prefilled
        return result

    def export(self, source: Source, start: int, end: int) -> KVChunk:
        """It has the source's checkpoint if it reaches that."""
        spans = self._spans_of(source, self._cache_of)
        state = source.snapshot if end == source.length else None
        snapshot = None if state is None else self._snapshots[state]
        return serialising.to_kv_chunk(caches.stretch(spans, start, end), snapshot, start, end)

    def _cache_of(self, sequence: int) -> Cache:
        block = next((b for b in self._blocks.values() if sequence in b.rows), None)
        return block.cache_of(sequence) if block else self._prefilling[sequence]

    def _spans_of(self, source: Source, cache_of: Callable[[int], Cache]) -> list[Span]:
        if source.parent is None:
            return [self._spans[state] for state in source.spans]
        return [self._layout.span(cache_of(source.parent))]

    @contextlib.contextmanager
    def _guarded(self, sequences: Iterable[int], result: ModelRunnerOutput) -> Iterator[None]:
        """A failure costs these sequences their state, and nobody else."""
        affected = list(sequences)
        try:
            yield
        except Exception as error:
            if device.is_fatal(error) or self._is_shard:
                raise
            logger.warning("A step failed with %d sequences in it", len(affected), exc_info=error)
            # The traceback would keep the arrays of the failed pass alive.
            result.failed.update(dict.fromkeys(affected, error.with_traceback(None)))
            result.drop_cache |= device.is_refused_allocation(error)
            self._release(affected)

    def _move(self, moves: tuple[Move, ...], result: ModelRunnerOutput) -> None:
        """Copies stay lazy until the drops are done, so that each frees its source as it goes."""
        starts = [move.sequence for move in moves if isinstance(move, Start)]
        released = [move.sequence for move in moves if isinstance(move, Release)]
        # Without knowing which state a failure here has spoilt, none can be trusted.
        with self._guarded(self.sequences.difference(released).union(starts), result):
            kept = self._apply(moves, released)
            # Layer by layer, or MLX would make every copy before it frees a source.
            for layer in zip(*(self._spans[s] for s in kept if s in self._spans), strict=True):
                mx.eval(layer)
            caches.evaluate([leaf for state in kept for leaf in self._snapshots.get(state, ())])
        if result.failed:
            result.drop_cache = True
            self._release(released)
            return
        for sequence in starts:
            with self._guarded([sequence], result):
                for leaf in caches.leaves(self._prefilling[sequence]):
                    caches.evaluate([leaf])

    def _apply(self, moves: tuple[Move, ...], released: list[int]) -> list[int]:
        """Return the states that are new."""
        kept: list[int] = []
        started: dict[int, Cache] = {}
        live: dict[int, Cache] = {}

        def cache_of(sequence: int) -> Cache:
            if sequence not in live:
                live[sequence] = self._cache_of(sequence)
            return live[sequence]

        for move in moves:
            match move:
                case KeepSpan(state, sequence, start, end):
                    self._spans[state] = caches.cut(
                        self._layout.span(cache_of(sequence)), start, end
                    )
                    kept.append(state)
                case SplitSpan(state, length, head):
                    self._spans[head] = caches.cut(self._spans[state], 0, length)
                    self._spans[state] = caches.cut(self._spans[state], length, None)
                    kept += [head, state]
                case KeepSnapshot(state, sequence):
                    self._snapshots[state] = self._layout.snapshot(cache_of(sequence))
                    kept.append(state)
                case Forget(state):
                    self._spans.pop(state, None)
                    self._snapshots.pop(state, None)
                case Start(sequence, source, capacity):
                    spans = self._spans_of(source, cache_of)
                    snapshot = self._snapshots[source.snapshot] if source.snapshot else None
                    restored = self._layout.restore(spans, snapshot, source.length, capacity)
                    live[sequence] = started[sequence] = restored
        # Together, because rows that leave a padded block make it copy the rest.
        self._release(released)
        self._prefilling |= started
        self._blank.update(
            m.sequence for m in moves if isinstance(m, Start) and not m.source.length
        )
        return kept

    def _release(self, sequences: list[int]) -> None:
        self._blank.difference_update(sequences)
        if self._draft_model:
            self._draft_model.release(sequences)
        if self._multimodal:
            self._multimodal.release(sequences)
        for sequence in sequences:
            self._prefilling.pop(sequence, None)
        for number, block in list(self._blocks.items()):
            if block.rows.keys() <= set(sequences):
                del self._blocks[number]
            elif leaving := [sequence for sequence in sequences if sequence in block.rows]:
                block.remove(leaving)

    def _restore(self, restore: Restore, snapshots: tuple[KeepSnapshot, ...]) -> None:
        cache = self._prefilling[restore.sequence]
        serialising.from_kv_chunk(self._layout, cache, restore)
        caches.evaluate(cache)
        if restore.settles:
            self._advanced({restore.sequence}, snapshots)

    def _prefill(
        self, group: list[Prefill], snapshots: tuple[KeepSnapshot, ...], result: ModelRunnerOutput
    ) -> None:
        rows = [self._prefilling[prefill.sequence] for prefill in group]
        if group[1:]:
            unpadded.run_packed(self._model, rows, [prefill.tokens for prefill in group])
        elif self._multimodal and group[0].images:
            self._multimodal.prefill(self._model, rows[0], group[0])
        else:
            # The logits stay lazy, and cost nothing unless they are read.
            (prefill,) = group
            logits = self._model(mx.array([prefill.tokens]), cache=rows[0])
            if prefill.scored:
                result.prompt_logprobs[prefill.sequence] = sampling.read_logprobs(
                    logits[0, : len(prefill.scored)], prefill.scored, prefill.alternatives
                )
            del logits
        for cache in rows:
            caches.trim_windows(cache)
        caches.evaluate([layer for layers in zip(*rows, strict=True) for layer in layers])
        self._advanced({prefill.sequence for prefill in group}, snapshots)

    def _advanced(self, members: set[int], snapshots: tuple[KeepSnapshot, ...]) -> None:
        self._blank -= members
        for kept in snapshots:
            if kept.sequence in members:
                state = self._layout.snapshot(self._prefilling[kept.sequence])
                caches.evaluate(state)
                self._snapshots[kept.state] = state

    def _decode(self, joins: list[Join], step: SchedulerOutput, result: ModelRunnerOutput) -> None:
        joining: dict[int, list[Join]] = {}
        for join in joins:
            # Batches stand zeros in for a state that is missing, which not every model means.
            alone = self._capabilities.decoding == "single" or join.sequence in self._blank
            if alone and not (
                self._capabilities.rewindable and self._capabilities.decoding == "unpadded"
            ):
                self._blocks[number := -join.sequence] = SingleDecoder(self._model)
            elif (number := join.block) not in self._blocks:
                self._blocks[number] = BatchDecoder(self._model, self._capabilities)
            joining.setdefault(number, []).append(join)
        # A failure removes empty blocks, so those that are still to be joined are held here.
        blocks, self._blocks = self._blocks, {}
        for number, block in blocks.items():
            self._blocks[number], new = block, joining.get(number, [])
            with self._guarded([*block.rows, *(join.sequence for join in new)], result):
                if new:
                    block.join([self._row_for(join) for join in new])
                if drafts := [draft for draft in step.drafts if draft.sequence in block.rows]:
                    self._verify(block, drafts, result)
                    continue
                if not step.only_collects:
                    block.step()
                result.tokens += _collect(block, eager=step.eager)

    def _row_for(self, join: Join) -> tuple[Row, Cache]:
        return Row(join, self._grammars.get(join.sequence)), self._prefilling.pop(join.sequence)

    def _verify(self, block: Decoder, drafts: list[Draft], result: ModelRunnerOutput) -> None:
        """Rows leave their block for this pass. Those without a draft come along if they can."""
        guesses = self._choose(
            lambda: {d.sequence: self._guess(block.rows[d.sequence], d, result) for d in drafts}
        )
        leaving = list(block.rows if self._capabilities.packs else guesses)
        attempts = [
            verifying.Attempt(block.rows[number], block.cache_of(number), guesses.get(number, ()))
            for number in leaving
        ]
        block.remove(leaving)
        if block.rows:
            block.step()
        tokens = _collect(block, eager=True)
        for group in (
            [attempts] if self._capabilities.packs else ([attempt] for attempt in attempts)
        ):
            verifying.verify(self._model, self._layout, group, self._choose)
        block.join([(attempt.row, attempt.cache) for attempt in attempts], is_return=True)
        result.tokens += tokens + [token for attempt in attempts for token in attempt.decoded]
        result.verdicts |= {
            t.row.sequence: DraftVerification(len(t.draft), t.accepted) for t in attempts
        }

    def _guess(self, row: Row, draft: Draft, result: ModelRunnerOutput) -> tuple[int, ...]:
        if not (self._draft_model and draft.from_model):
            return draft.tokens
        started = time.monotonic()
        tokens = self._draft_model.guess(row, draft.from_model)
        result.draft_s += time.monotonic() - started
        return tokens


def _collect(block: Decoder, *, eager: bool) -> list[Decoded]:
    return [token for row in block.rows.values() for token in row.collect(eager=eager)]
