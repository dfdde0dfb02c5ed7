"""Executes the scheduler's steps on one device."""

import contextlib
import logging
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, TypeVar

import mlx.core as mx

from servicer.engine.model_runner import caches, device, sampling, serialising, unpadded, verifying
from servicer.engine.model_runner.caches import Cache, CacheLayout, Span, StateSnapshot
from servicer.engine.model_runner.decoder import BatchDecoder, Decoder, SingleDecoder
from servicer.engine.model_runner.draft_model import DraftModel
from servicer.engine.model_runner.forward_context import ForwardContext, LanguageModel
from servicer.engine.model_runner.multimodal.runner import MultiModalRunner
from servicer.engine.model_runner.row import Row
from servicer.engine.scheduler.capabilities import ModelCapabilities
from servicer.engine.scheduler.output import (
    CacheOp,
    DraftVerification,
    DropState,
    JoinBatch,
    KeepSnapshot,
    KeepSpan,
    ModelRunnerOutput,
    PrefixSource,
    ReleaseSequence,
    RestoreKVChunk,
    SampledToken,
    ScheduledDraft,
    ScheduledPrefill,
    SchedulerOutput,
    SplitSpan,
    StartSequence,
)
from servicer.protocol.kv_transfer import KVChunk

logger = logging.getLogger(__name__)

Item = TypeVar("Item")


class ModelRunner:
    """The single-process Executor. It holds every KV cache, by the id of its sequence or state."""

    def __init__(
        self,
        model: LanguageModel,
        layout: CacheLayout,
        capabilities: ModelCapabilities,
        grammars: Mapping[int, Any],
        draft_model: DraftModel | None = None,
        decisions: verifying.DraftDecisions | None = None,
        multimodal: MultiModalRunner | None = None,
    ) -> None:
        """`grammars` has the compiled grammar of each sequence that has one.

        With `decisions`, the runner belongs to a pipeline rank. It then raises every failure,
        because one rank cannot recover without the others.
        """
        self._is_pipeline_rank = decisions is not None
        self._decisions = decisions or verifying.LocalDraftDecisions()
        self._model = model
        self._layout = layout
        self._capabilities = capabilities
        self._grammars = grammars
        self._draft_model = draft_model
        self._multimodal = multimodal
        self._prefilling: dict[int, Cache] = {}
        # The sequences that have no token in their cache.
        self._empty: set[int] = set()
        self._sub_batches: dict[int, Decoder] = {}
        self._spans: dict[int, Span] = {}
        self._snapshots: dict[int, StateSnapshot] = {}

    @property
    def nbytes(self) -> int:
        """The real size of all KV caches, as opposed to the scheduler's upper bound."""
        lists = [*self._prefilling.values(), *self._snapshots.values()]
        spans = sum(array.nbytes for span in self._spans.values() for array in span)
        return (
            sum(map(caches.size_bytes, lists))
            + spans
            + sum(b.nbytes for b in self._sub_batches.values())
            + (self._draft_model.nbytes if self._draft_model else 0)
        )

    @property
    def sequences(self) -> set[int]:
        return {
            *self._prefilling,
            *(s for sub_batch in self._sub_batches.values() for s in sub_batch.rows),
        }

    @property
    def is_decoding(self) -> bool:
        return bool(self._sub_batches)

    def run(self, step: SchedulerOutput) -> ModelRunnerOutput:
        result = ModelRunnerOutput()
        if step.cache_ops:
            self._run_cache_ops(step.cache_ops, result)
        for restore in step.restores:
            if restore.sequence not in result.failed:
                with self._guarded([restore.sequence], result):
                    self._restore(restore, step.snapshots)
        started = time.monotonic()
        encoder_input = step.encoder_input
        if encoder_input and encoder_input.sequence not in result.failed:
            assert self._multimodal
            with self._guarded([encoder_input.sequence], result):
                result.is_image_encoded = self._multimodal.encode(encoder_input)
        prefills = [prefill for prefill in step.prefills if prefill.sequence not in result.failed]
        for group in self._by_pass(prefills):
            with self._guarded([prefill.sequence for prefill in group], result):
                self._prefill(group, step.snapshots, result)
        prefilled = time.monotonic()
        self._decode(
            [join for join in step.joins if join.sequence not in result.failed], step, result
        )
        result.prefill_s = prefilled - started
        result.decode_s = time.monotonic() - prefilled
        return result

    def export(self, source: PrefixSource, start: int, end: int) -> KVChunk:
        """Serialise a range of a prefix. The last range also has the state snapshot."""
        spans = self._spans_of(source, self._cache_of)
        state = source.snapshot if end == source.length else None
        snapshot = None if state is None else self._snapshots[state]
        return serialising.to_kv_chunk(caches.join_range(spans, start, end), snapshot, start, end)

    def _by_pass(self, items: list[Item]) -> list[list[Item]]:
        """Group the items by forward pass: all in one if the model packs, or else one in each."""
        if items and self._capabilities.packs:
            return [items]
        return [[item] for item in items]

    def _cache_of(self, sequence: int) -> Cache:
        sub_batch = next((b for b in self._sub_batches.values() if sequence in b.rows), None)
        return sub_batch.cache_of(sequence) if sub_batch else self._prefilling[sequence]

    def _spans_of(self, source: PrefixSource, cache_of: Callable[[int], Cache]) -> list[Span]:
        if source.parent is None:
            return [self._spans[state] for state in source.spans]
        return [self._layout.span(cache_of(source.parent))]

    @contextlib.contextmanager
    def _guarded(self, sequences: Iterable[int], result: ModelRunnerOutput) -> Iterator[None]:
        """Contain a failure to these sequences: release them, and report them as failed."""
        affected = list(sequences)
        try:
            yield
        except Exception as error:
            if device.is_fatal(error) or self._is_pipeline_rank:
                raise
            logger.warning("A step failed with %d sequences in it", len(affected), exc_info=error)
            # The traceback would keep the arrays of the failed pass alive.
            result.failed.update(dict.fromkeys(affected, error.with_traceback(None)))
            result.drop_cache |= device.is_refused_allocation(error)
            self._release(affected)

    def _run_cache_ops(self, cache_ops: tuple[CacheOp, ...], result: ModelRunnerOutput) -> None:
        """Apply the step's cache operations.

        Copies stay lazy until all drops are done, so that evaluating each copy frees its source.
        """
        starts = [op.sequence for op in cache_ops if isinstance(op, StartSequence)]
        released = [op.sequence for op in cache_ops if isinstance(op, ReleaseSequence)]
        # A failure here may have corrupted any state, so it fails every sequence.
        with self._guarded(self.sequences.difference(released).union(starts), result):
            kept = self._apply(cache_ops, released)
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

    def _apply(self, cache_ops: tuple[CacheOp, ...], released: list[int]) -> list[int]:
        """Apply the operations lazily, and return the ids of the new states."""
        kept: list[int] = []
        started: dict[int, Cache] = {}
        live: dict[int, Cache] = {}

        def cache_of(sequence: int) -> Cache:
            if sequence not in live:
                live[sequence] = self._cache_of(sequence)
            return live[sequence]

        for op in cache_ops:
            match op:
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
                case DropState(state):
                    self._spans.pop(state, None)
                    self._snapshots.pop(state, None)
                case StartSequence(sequence, source, capacity):
                    spans = self._spans_of(source, cache_of)
                    snapshot = self._snapshots[source.snapshot] if source.snapshot else None
                    restored = self._layout.restore(spans, snapshot, source.length, capacity)
                    live[sequence] = started[sequence] = restored
        # All at once, because each removal from a padded sub-batch copies the other rows.
        self._release(released)
        self._prefilling |= started
        self._empty.update(
            op.sequence
            for op in cache_ops
            if isinstance(op, StartSequence) and not op.source.length
        )
        return kept

    def _release(self, sequences: list[int]) -> None:
        self._empty.difference_update(sequences)
        if self._draft_model:
            self._draft_model.release(sequences)
        if self._multimodal:
            self._multimodal.release(sequences)
        for sequence in sequences:
            self._prefilling.pop(sequence, None)
        for number, sub_batch in list(self._sub_batches.items()):
            if sub_batch.rows.keys() <= set(sequences):
                del self._sub_batches[number]
            elif removed := [sequence for sequence in sequences if sequence in sub_batch.rows]:
                sub_batch.remove(removed)

    def _restore(self, restore: RestoreKVChunk, snapshots: tuple[KeepSnapshot, ...]) -> None:
        cache = self._prefilling[restore.sequence]
        serialising.from_kv_chunk(self._layout, cache, restore)
        caches.evaluate(cache)
        if restore.commits:
            self._advanced({restore.sequence}, snapshots)

    def _prefill(
        self,
        group: list[ScheduledPrefill],
        snapshots: tuple[KeepSnapshot, ...],
        result: ModelRunnerOutput,
    ) -> None:
        rows = [self._prefilling[prefill.sequence] for prefill in group]
        if len(group) > 1:
            context = unpadded.packed_context(rows, [prefill.tokens for prefill in group])
            self._model.forward(replace(context, needs_logits=False))
        elif self._multimodal and group[0].images:
            self._multimodal.prefill(self._model, rows[0], group[0])
        else:
            # The logits stay lazy, and cost nothing unless they are read.
            (prefill,) = group
            tokens = mx.array([prefill.tokens])
            needs_logits = bool(prefill.logprob_targets)
            logits = self._model.forward(ForwardContext(tokens, rows[0], needs_logits=needs_logits))
            if prefill.logprob_targets:
                result.prompt_logprobs[prefill.sequence] = sampling.read_logprobs(
                    logits[0, : len(prefill.logprob_targets)],
                    prefill.logprob_targets,
                    prefill.top_logprobs,
                )
            del logits
        for cache in rows:
            caches.trim_windows(cache)
        caches.evaluate([layer for layers in zip(*rows, strict=True) for layer in layers])
        self._advanced({prefill.sequence for prefill in group}, snapshots)

    def _advanced(self, members: set[int], snapshots: tuple[KeepSnapshot, ...]) -> None:
        """Record that these sequences' caches have grown, and take any scheduled snapshots."""
        self._empty -= members
        for kept in snapshots:
            if kept.sequence in members:
                state = self._layout.snapshot(self._prefilling[kept.sequence])
                caches.evaluate(state)
                self._snapshots[kept.state] = state

    def _decode(
        self, joins: list[JoinBatch], step: SchedulerOutput, result: ModelRunnerOutput
    ) -> None:
        joining: dict[int, list[JoinBatch]] = {}
        for join in joins:
            if self._decodes_alone(join.sequence):
                number = -join.sequence
                self._sub_batches[number] = SingleDecoder(self._model)
            else:
                number = join.sub_batch
                if number not in self._sub_batches:
                    self._sub_batches[number] = BatchDecoder(self._model, self._capabilities)
            joining.setdefault(number, []).append(join)
        # A failure removes every empty sub-batch, so each is registered only when its turn comes.
        sub_batches = self._sub_batches
        self._sub_batches = {}
        for number, sub_batch in sub_batches.items():
            self._sub_batches[number] = sub_batch
            new = joining.get(number, [])
            with self._guarded([*sub_batch.rows, *(join.sequence for join in new)], result):
                if new:
                    sub_batch.join([self._row_for(join) for join in new])
                if drafts := [draft for draft in step.drafts if draft.sequence in sub_batch.rows]:
                    self._verify(sub_batch, drafts, result)
                    continue
                if not step.collect_only:
                    sub_batch.step()
                result.tokens += _collect(sub_batch, eager=step.eager)

    def _decodes_alone(self, sequence: int) -> bool:
        capabilities = self._capabilities
        if capabilities.rewindable and capabilities.decoding == "unpadded":
            return False
        # A batch fills a missing state with zeros, which not every model reads as an empty state.
        return capabilities.decoding == "single" or sequence in self._empty

    def _row_for(self, join: JoinBatch) -> tuple[Row, Cache]:
        return Row(join, self._grammars.get(join.sequence)), self._prefilling.pop(join.sequence)

    def _verify(
        self, sub_batch: Decoder, drafts: list[ScheduledDraft], result: ModelRunnerOutput
    ) -> None:
        """Run a step with drafts.

        The rows leave their sub-batch for the verifying pass, and rejoin it. If the model packs,
        the rows without a draft share that pass.
        """
        draft_tokens = self._decisions.draft_tokens(
            lambda: {
                d.sequence: self._draft_tokens(sub_batch.rows[d.sequence], d, result)
                for d in drafts
            }
        )
        removed = list(sub_batch.rows if self._capabilities.packs else draft_tokens)
        batch = [
            verifying.RowVerification(
                sub_batch.rows[number], sub_batch.cache_of(number), draft_tokens.get(number, ())
            )
            for number in removed
        ]
        sub_batch.remove(removed)
        if sub_batch.rows:
            sub_batch.step()
        tokens = _collect(sub_batch, eager=True)
        for group in self._by_pass(batch):
            verifying.verify(self._model, self._layout, group, self._decisions)
        sub_batch.join(
            [(item.row, item.cache) for item in batch],
            after_verify=True,
        )
        result.tokens += tokens + [token for item in batch for token in item.sampled]
        result.verifications |= {
            item.row.sequence: DraftVerification(len(item.draft), item.accepted) for item in batch
        }

    def _draft_tokens(
        self, row: Row, draft: ScheduledDraft, result: ModelRunnerOutput
    ) -> tuple[int, ...]:
        if not (self._draft_model and draft.from_model):
            return draft.tokens
        started = time.monotonic()
        tokens = self._draft_model.propose(row, draft.from_model)
        result.draft_s += time.monotonic() - started
        return tokens


def _collect(sub_batch: Decoder, *, eager: bool) -> list[SampledToken]:
    return [token for row in sub_batch.rows.values() for token in row.collect(eager=eager)]
