"""The self-test at load: it checks each fast path against plain decoding, and measures the model.

In float32 a path must agree at every position, which proves its logic. With 16-bit or quantised
weights, Metal rounds differently for each batch size, and one near tie in a router of experts moves
a position's logits more than a small fault would. So the logic is proved on a float32 miniature of
the model. The real weights then only have to agree at the median, within the noise between two
passes that are known to be right.
"""

import copy
import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import get_args

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from servicer.config import ModelConfig
from servicer.engine.model_runner import caches, device, packing, serialising
from servicer.engine.model_runner.batch import NativeBatch, SlotBatch
from servicer.engine.model_runner.caches import Cache, CacheLayout
from servicer.engine.model_runner.forward_context import ForwardContext, LanguageModel
from servicer.engine.model_runner.kv_cost import cost_of, prefilled
from servicer.engine.model_runner.quantising import Codecs
from servicer.engine.model_runner.slots import slot_layers
from servicer.engine.scheduler.capabilities import (
    HEADROOM_TOKENS,
    Decoding,
    KvCost,
    ModelCapabilities,
    Rollback,
)
from servicer.engine.scheduler.output import Bucket, RestoreKVChunk
from servicer.protocol.errors import UnavailableError
from servicer.protocol.progress import note_progress

logger = logging.getLogger(__name__)

# Every vocabulary has these ids. A window or a sparse budget of up to 16 tokens is passed by the
# second prompt, and by the third as it goes on.
PROMPTS = (tuple(range(11, 16)), tuple(range(20, 84, 2)), tuple(range(90, 60, -2)))
CONTINUATIONS = ((7, 31, 5, 43, 19), (9, 17, 53, 3, 29), (13, 41, 23, 37, 47))
ROWS = range(len(PROMPTS))
CAPACITY = len(PROMPTS[1]) + len(CONTINUATIONS[0]) + HEADROOM_TOKENS
# Errors are shares of the logits' standard deviation.
EXACT_TOLERANCE = 1e-3
# Otherwise the median may be this, or so many times the median noise.
ROUNDING_TOLERANCE, NOISE_FACTOR = 0.1, 4
# A larger median error, as from a quantised KV cache, ruins the model.
RUINED_ERROR = 0.5

NOT_PACKED = "It failed the self-test of packed passes, so short prompts are prefilled one by one."
NOT_SLICED = "Its KV cache cannot be cut, so it reuses a prefix only where it has a state snapshot."
NOT_SAMPLED = "It cannot sample in a prefill, so a first token takes a further pass."
NOT_PROVEN = "No float32 miniature of it could be built, so its self-test may miss a small fault."


class WrongDecodingError(Exception):
    """A model is not autoregressive, or its library's KV cache has a fault."""

    def refusal(self, config: ModelConfig) -> UnavailableError:
        return UnavailableError(
            f"{config.model} would give wrong answers: {self}. Either it does not generate token "
            "by token, or this release of mlx-vlm has a fault in it."
        )


class SelfTest:
    """Compares the logits of each fast path with those of rows that are decoded one by one."""

    def __init__(self, model: LanguageModel, codecs: Codecs | None = None) -> None:
        self.model, self.codecs = model, codecs
        self.caches = [prefilled(model, model.make_cache(), PROMPTS[0])]
        # The first pass compiles kernels and touches the weights, so the second is the one timed.
        started = time.monotonic()
        self.caches.append(prefilled(model, model.make_cache(), PROMPTS[1]))
        self.tokens_per_s = len(PROMPTS[1]) / (time.monotonic() - started)
        self.caches.append(prefilled(model, model.make_cache(), PROMPTS[2]))
        self.layout = CacheLayout(model.make_cache, self.caches[1], len(PROMPTS[1]))
        self.slot_layers = slot_layers(self.caches[1], len(PROMPTS[1]), codecs or {})
        self._is_exact = device.is_float32(model.parameters()) and not codecs
        # A wrong state may show only in a later step, and a median needs a few.
        self.steps = 3 if self._is_exact else len(CONTINUATIONS[0])
        self.expected = [self._decoded_alone(copy.deepcopy(self.caches[n]), n) for n in ROWS]
        self.vocab_size = self.expected[0].shape[-1]
        self._tolerance = EXACT_TOLERANCE
        if not self._is_exact:
            noise = [logit_errors(self._in_one_pass(row), self.expected[row]) for row in ROWS]
            self._tolerance = max(ROUNDING_TOLERANCE, NOISE_FACTOR * float(np.median(noise)))

    def cost(self) -> KvCost:
        return cost_of(self.model, self.caches[1], self.layout)

    def check_decoding(self, full_pass: Callable[[mx.array], mx.array]) -> None:
        """Raise WrongDecodingError unless plain decoding gives the logits of one pass over all.

        The last row's prompt is prefilled in two chunks, of which the first ends in mid-window.
        """
        cache = prefilled(self.model, self.model.make_cache(), PROMPTS[-1][:11])
        chunked = self._decoded_alone(prefilled(self.model, cache, PROMPTS[-1][11:]), ROWS[-1])
        leaves = list(caches.leaves(cache))
        if any(leaves[n].offset != len(PROMPTS[-1]) + self.steps for n in self.slot_layers):
            raise WrongDecodingError("a layer's KV cache leaves out some tokens")
        for row, logits in enumerate([*self.expected[:-1], chunked]):
            wanted = full_pass(mx.array([[*PROMPTS[row], *CONTINUATIONS[row][: self.steps]]]))
            error = np.median(logit_errors(logits, wanted[0, -self.steps :].astype(mx.float32)))
            if not error < (EXACT_TOLERANCE if self._is_exact else RUINED_ERROR):
                raise WrongDecodingError(
                    f"decoding token by token changes its logits by {error:.1%} of their spread"
                )

    def check_proposing(self, capabilities: ModelCapabilities) -> None:
        """Raise unless the drafter runs, has the model's vocabulary and changes no logits."""

        def pick(logits: mx.array, start: int) -> mx.array:
            if logits.shape[-1] != self.vocab_size:
                raise ValueError(f"it has {logits.shape[-1]} tokens, and not {self.vocab_size}")
            return mx.argmax(logits, axis=-1)

        for batch in self._batches(capabilities):
            rows = list(batch.cache.lengths)
            mx.eval(batch.propose([CONTINUATIONS[row][0] for row in rows], 2, pick))
            logits = self._decoded(batch, rows, [0] * len(rows), self.steps)
            for row, own in zip(rows, logits, strict=True):
                self._compare(row, own)

    def capabilities(self, allowed: ModelCapabilities) -> ModelCapabilities:
        """Try each of the `allowed` paths, and return those that work."""
        long, notes = self.caches[1], list(allowed.notes)
        if NOT_SLICED in notes or not self._passes(self._restoring):
            self.layout = CacheLayout(
                self.model.make_cache, long, len(PROMPTS[1]), allow_spans=False
            )
            notes.append(NOT_SLICED)
        cost, decoding = self.cost(), allowed.decoding
        if decoding != "single" and not self._passes(self._decoding, "bucketed"):
            decoding = "single"
        # A layer that grows outside the slots is padded to the longest row of its pass.
        if decoding == "batched" and (
            cost.growing_bytes or not self._passes(self._decoding, decoding)
        ):
            decoding = "bucketed"
        found = ModelCapabilities(cost, all(self.layout.is_sliceable), decoding, packs=False)
        if decoding == "batched" and packing.can_pack(long):
            packs = allowed.packs and self._passes(self._packing, replace(found, packs=True))
            found = replace(found, packs=packs)
            notes += [] if packs else [NOT_PACKED]
        # A single position has no median, so only an exact test tries it.
        samples = allowed.samples_in_prefill
        if samples and self._is_exact and not self._passes(self._last_logits, found):
            samples = False
            notes.append(NOT_SAMPLED)
        return replace(
            found,
            samples_in_prefill=samples,
            rollbacks=self._rollbacks(found, allowed.rollbacks),
            portable=allowed.portable and self._passes(self._serialising),
            notes=tuple(dict.fromkeys(notes)),
        )

    def _rollbacks(
        self, found: ModelCapabilities, allowed: frozenset[Rollback]
    ) -> frozenset[Rollback]:
        leaves = enumerate(caches.leaves(self.caches[1]))
        stacked = [leaf for index, leaf in leaves if index not in self.slot_layers]
        if not all(caches.is_recurrent(leaf) or caches.is_opaque(leaf) for leaf in stacked):
            return frozenset()
        # Drafts are verified in slots, even if each row must have a bucket to itself.
        if found.decoding == "single" and not (allowed and self._passes(self._decoding, "single")):
            return frozenset()

        def works(way: Rollback) -> bool:
            return self._passes(self._verifying, replace(found, rollbacks=frozenset([way])))

        if not stacked:  # then all ways are the same
            return allowed if allowed and works("replay") else frozenset()
        return frozenset(way for way in get_args(Rollback) if way in allowed and works(way))

    def _passes(self, check: Callable[..., None], *arguments: object) -> bool:
        try:
            check(*arguments)
        except Exception as failure:
            if device.is_fatal(failure):
                raise
            logger.debug("The self-test of %s failed", check.__name__, exc_info=failure)
            return False
        return True

    def _compare(self, row: int, logits: mx.array) -> None:
        """Raise unless these are the logits of the row's first steps."""
        errors = logit_errors(logits, self.expected[row][: len(logits)])
        note_progress()
        if not (errors.max() if self._is_exact else np.median(errors)) < self._tolerance:
            raise ArithmeticError(f"the logits are off by {errors} of their spread")

    def _decoded_alone(self, cache: Cache, row: int, start: int = 0) -> mx.array:
        return self._decoded(NativeBatch(self.model, cache), [row], [start], self.steps - start)[0]

    def _decoded(
        self, batch: SlotBatch | NativeBatch, rows: list[int], starts: Sequence[int], steps: int
    ) -> mx.array:
        """Return the logits of so many steps, with the shape (rows, steps, vocabulary)."""
        inputs = mx.array(
            [CONTINUATIONS[r][s : s + steps] for r, s in zip(rows, starts, strict=True)]
        )
        logits = []
        for step in range(steps):
            logits.append(batch.decode(inputs[:, step : step + 1], ()).astype(mx.float32))
            mx.eval(logits)
            note_progress()
        return mx.stack(logits, axis=1)

    def _in_one_pass(self, row: int) -> mx.array:
        tokens = mx.array([[*PROMPTS[row], *CONTINUATIONS[row]]])
        logits = self.model.forward(ForwardContext(tokens, self.model.make_cache()))
        return logits[0, len(PROMPTS[row]) :]

    def _restored(self, row: int) -> Cache:
        """A copy of the row's cache, with stale tokens in its spare capacity, as drafts leave."""
        layout, cache, length = self.layout, self.caches[row], len(PROMPTS[row])
        restored = layout.restore([layout.span(cache)], layout.snapshot(cache), length, CAPACITY)
        for buffer in layout.span(restored):
            buffer[..., length:, :] = buffer[..., :1, :]
        return restored

    def _batches(self, capabilities: ModelCapabilities) -> list[SlotBatch]:
        """The rows in two buckets, of which one has a spare slot. They share a pass if they can."""
        plans = [Bucket(0, (0, 2), 3, CAPACITY), Bucket(1, (1,), 1, CAPACITY)]
        groups = [plans] if capabilities.decoding == "batched" else [plans[:1], plans[1:]]
        if capabilities.decoding == "single" or capabilities.rollback == "rerun alone":
            groups = [plans[1:]]
        batches = []
        for own in groups:
            batches.append(SlotBatch(self.model, self.slot_layers, capabilities))
            rows = (row for plan in own for row in plan.sequences)
            batches[-1].cache.arrange(own, {n: (self._restored(n), len(PROMPTS[n])) for n in rows})
        return batches

    def _restoring(self) -> None:
        self._compare(1, self._decoded_alone(self._restored(1), 1))

    def _serialising(self) -> None:
        layout, long, length = self.layout, self.caches[1], len(PROMPTS[1])
        span = caches.cut(layout.span(long), 0, length)
        kv_chunk = serialising.to_kv_chunk(layout, span, layout.snapshot(long), 0, length)
        cache = layout.restore([], None, 0, CAPACITY)
        serialising.from_kv_chunk(layout, cache, RestoreKVChunk(0, kv_chunk, 0, commits=True))
        self._compare(1, self._decoded_alone(cache, 1))

    def _decoding(self, decoding: Decoding) -> None:
        """The last row of each batch leaves its slot for the last step."""
        last = self.steps - 1
        for batch in self._batches(ModelCapabilities(KvCost(0), decoding=decoding)):
            rows = list(batch.cache.lengths)
            *others, own = self._decoded(batch, rows, [0] * len(rows), last)
            rest = self._decoded_alone(batch.cache_of(rows[-1]), rows[-1], last)
            for row, logits in zip(rows, [*others, mx.concatenate([own, rest])], strict=True):
                self._compare(row, logits)

    def _packing(self, capabilities: ModelCapabilities) -> None:
        rows = [self._restored(0), self.layout.restore([], None, 0, CAPACITY)]
        inputs = [CONTINUATIONS[0][: self.steps], PROMPTS[1]]
        self._compare(0, self.model.forward(packing.packed_context(rows, inputs))[: self.steps, 0])
        caches.trim_windows(rows[1])
        self._compare(1, self._decoded_alone(rows[1], 1))
        self._verifying(capabilities)

    def _last_logits(self, capabilities: ModelCapabilities) -> None:
        inputs = [(*PROMPTS[row], CONTINUATIONS[row][0]) for row in (0, 1)]
        contexts = [ForwardContext(mx.array(inputs[:1]), self.model.make_cache())]
        if capabilities.packs:
            empty = [self.layout.restore([], None, 0, CAPACITY) for _ in inputs]
            contexts.append(packing.packed_context(empty, inputs))
        for context in contexts:
            for row, logits in enumerate(self.model.forward(replace(context, last_only=True))):
                self._compare(row, logits)

    def _verifying(self, capabilities: ModelCapabilities) -> None:
        """Drafts of unequal length that go wrong at different places, and the steps after them."""
        for batch in self._batches(capabilities):
            rows = list(batch.cache.lengths)
            kept = [2 - number % 2 for number in range(len(rows))]
            inputs = [
                (*CONTINUATIONS[row][:count], *PROMPTS[0][: 1 + row])
                for row, count in zip(rows, kept, strict=True)
            ]
            verified = _verified(batch, inputs, kept)
            later, start = self._decoded(batch, rows, kept, self.steps - 2), 0
            for row, count, tokens, own in zip(rows, kept, inputs, later, strict=True):
                self._compare(row, mx.concatenate([verified[start : start + count], own]))
                start += len(tokens)


def _verified(batch: SlotBatch, inputs: list[tuple[int, ...]], kept: list[int]) -> mx.array:
    found = []

    def accept(logits: mx.array) -> list[int]:
        found.append(logits)
        return kept

    batch.verify(inputs, (), accept)
    return found[0]


def logit_errors(logits: mx.array, wanted: mx.array) -> NDArray[np.float32]:
    """For each position: the error, as a share of the wanted logits' standard deviation."""
    return np.array(mx.std(logits.astype(mx.float32) - wanted, axis=-1) / mx.std(wanted, axis=-1))
