"""The self-test at load: checks each fast path against plain decoding, and measures the model."""

import copy
import logging
import math
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten
from mlx_lm.models.cache import ArraysCache, RotatingKVCache

from servicer.engine.model_runner import caches, device, serialising, unpadded, verifying
from servicer.engine.model_runner.caches import Cache, CacheLayout
from servicer.engine.model_runner.forward_context import ForwardContext, LanguageModel
from servicer.engine.model_runner.quantising import QuantisingModel
from servicer.engine.scheduler.capabilities import (
    GROWTH_TOKENS,
    Decoding,
    KvCost,
    ModelCapabilities,
)
from servicer.engine.scheduler.output import RestoreKVChunk
from servicer.engine.scheduler.rank_profile import RankProfile
from servicer.protocol.errors import UnavailableError
from servicer.protocol.progress import note_progress

logger = logging.getLogger(__name__)

# Two rows of different lengths. Every vocabulary has these ids.
PROMPTS = (tuple(range(11, 16)), tuple(range(20, 84, 2)))
CONTINUATIONS = ((7, 31), (9, 17))
# The error that rounding may cause, as a share of the logits' standard deviation.
FLOAT32_TOLERANCE = 1e-3
HALF_TOLERANCE = 0.1
EIGHT_BIT_TOLERANCE = 0.25
NOT_QUANTISED = (
    "kv_cache_bits does not work with this model. It needs layers of full attention whose "
    "heads are a multiple of 32 wide, and which only they read. Remove the key."
)


@dataclass(frozen=True)
class SelfTestResult:
    """The fast paths that a model passed, with its cache layout and its prefill speed."""

    # The model to run: the one that was tested, or a wrapper that quantises its KV cache.
    model: LanguageModel
    capabilities: ModelCapabilities
    layout: CacheLayout
    prefill_tokens_per_s: float

    def profile(self, weight_bytes: int, draft_bytes: int = 0) -> RankProfile:
        layout = self.layout
        cost = replace(self.capabilities.cost, draft_bytes=draft_bytes)
        counts = 2 * layout.is_sliceable.count(True), layout.is_sliceable.count(False)
        capabilities = replace(self.capabilities, cost=cost)
        return RankProfile(
            weight_bytes, capabilities, self.prefill_tokens_per_s, layout.rewinds_in_place, counts
        )

    def agreed(
        self, capabilities: ModelCapabilities, *, rewinds_in_place: bool
    ) -> "SelfTestResult":
        """Return a copy with the pipeline's common capabilities, which every rank must use."""
        layout = copy.copy(self.layout)
        layout.rewinds_in_place = rewinds_in_place
        return replace(self, capabilities=capabilities, layout=layout)


def run_self_test(model: LanguageModel, kv_cache_bits: int | None = None) -> SelfTestResult:
    """Test a model. Raises UnavailableError if its KV cache cannot have `kv_cache_bits`."""
    plain = SelfTest(model)
    capabilities = plain.capabilities()
    if kv_cache_bits is None:
        return SelfTestResult(model, capabilities, plain.layout, plain.tokens_per_s)
    # Quantisation hides small errors, so the paths are chosen without it, and confirmed at 8 bits.
    try:
        probe = SelfTest(QuantisingModel(model, 8, plain.layout.is_sliceable), plain)
        works = probe.has(capabilities) and probe.cost().span_bytes < capabilities.cost.span_bytes
    except Exception as failure:
        if device.is_fatal(failure):
            raise
        works = False
    if not works:
        raise UnavailableError(NOT_QUANTISED)
    final = SelfTest(QuantisingModel(model, kv_cache_bits, plain.layout.is_sliceable), plain)
    return SelfTestResult(
        final.model, replace(capabilities, cost=final.cost()), final.layout, final.tokens_per_s
    )


def can_pad(model: LanguageModel) -> bool:
    """Return whether the model decodes correctly in a padded batch."""
    self_test = SelfTest(model)
    return self_test.has(ModelCapabilities(self_test.cost(), decoding="padded", packs=False))


def measure_cost(model: LanguageModel) -> KvCost:
    cache = _prefilled(model, model.make_cache(), PROMPTS[0])
    return _cost(model, cache, CacheLayout(model.make_cache, cache, len(PROMPTS[0])))


class SelfTest:
    """Compares the logits of each fast path with those of plain decoding.

    Each path is a method that builds the cache of some test rows, from which two steps are decoded.
    With a `reference`, the expected logits are that test's, and the tolerance is that of 8-bit
    quantisation.
    """

    def __init__(self, model: LanguageModel, reference: "SelfTest | None" = None) -> None:
        self.model = model
        # The first pass compiles kernels and touches the weights, so the second is the one timed.
        short = _prefilled(model, model.make_cache(), PROMPTS[0])
        started = time.monotonic()
        long = _prefilled(model, model.make_cache(), PROMPTS[1])
        self.tokens_per_s = len(PROMPTS[1]) / (time.monotonic() - started)
        self._caches = short, long
        self.layout = CacheLayout(model.make_cache, long, len(PROMPTS[1]))
        parameters: Any = tree_flatten(model.parameters())
        has_half_precision = any(
            array.dtype in (mx.float16, mx.bfloat16) for _, array in parameters
        )
        rounding = HALF_TOLERANCE if has_half_precision else FLOAT32_TOLERANCE
        self._tolerance = EIGHT_BIT_TOLERANCE if reference else rounding
        self._expected: list[mx.array] = (
            reference._expected
            if reference
            else [_decoded(model, copy.deepcopy(c), [row]) for row, c in enumerate(self._caches)]
        )

    def cost(self) -> KvCost:
        return _cost(self.model, self._caches[1], self.layout)

    def capabilities(self) -> ModelCapabilities:
        """Try every path, and return those that work."""
        long = self._caches[1]
        if not self._agrees(self._restored, 1):
            self.layout = CacheLayout(
                self.model.make_cache, long, len(PROMPTS[1]), allow_spans=False
            )
        decoding: Decoding = "single"
        if self._agrees(self._row_by_row, 0, 1):
            decoding = "unpadded"
        elif self._agrees(self._padded, 0, 1):
            decoding = "padded"
        is_unpadded = decoding == "unpadded"
        cost = self.cost()
        return ModelCapabilities(
            cost,
            rewindable=all(self.layout.is_sliceable),
            decoding=decoding,
            packs=is_unpadded and unpadded.can_pack(long) and self._agrees(self._packed, 1),
            regroups=is_unpadded and self._agrees(self._regrouped, 0, 1),
            # Rewinding layers that keep growing would need a state snapshot of all that they hold.
            verifies=not cost.growing_bytes and self._agrees(self._verified, 0),
            portable=self._agrees(self._serialised, 1),
        )

    def has(self, capabilities: ModelCapabilities) -> bool:
        """Return whether restoring, and the batching and packing of `capabilities`, work."""
        batch = {"unpadded": self._row_by_row, "padded": self._padded}.get(capabilities.decoding)
        return (
            self._agrees(self._restored, 1)
            and (batch is None or self._agrees(batch, 0, 1))
            and (not capabilities.packs or self._agrees(self._packed, 1))
        )

    def _agrees(self, path: Callable[[], Cache], *rows: int) -> bool:
        try:
            self._check(_decoded(self.model, path(), list(rows)), *rows)
        except Exception as failure:
            if device.is_fatal(failure):
                raise
            logger.debug("The self-test of the path %s failed", path.__name__, exc_info=failure)
            return False
        return True

    def _check(self, logits: mx.array, *rows: int) -> None:
        wanted = mx.concatenate([self._expected[row] for row in rows])
        share = (mx.std(logits - wanted, axis=-1) / mx.std(wanted, axis=-1)).max()
        is_close = bool(share < self._tolerance)
        note_progress()
        if not is_close:
            raise ArithmeticError(f"the logits are off by {share.item()} of their spread")

    def _restored(self, row: int = 1) -> Cache:
        layout = self.layout
        cache = self._caches[row]
        length = len(PROMPTS[row])
        return layout.restore([layout.span(cache)], layout.snapshot(cache), length, length + 2)

    def _empty_cache(self) -> Cache:
        return self.layout.restore([], None, 0, len(PROMPTS[1]) + 2)

    def _row_by_row(self) -> Cache:
        return _joined([unpadded.as_batch(self._restored(row)) for row in (0, 1)])

    def _padded(self) -> Cache:
        return _joined([self._restored(0), self._restored(1)])

    def _regrouped(self) -> Cache:
        return unpadded.regroup(self._row_by_row())

    def _packed(self) -> Cache:
        rows = [self._restored(0), self._empty_cache()]
        context = unpadded.packed_context(rows, [CONTINUATIONS[0], PROMPTS[1]])
        logits = self.model.forward(context)[:, 0]
        self._check(logits[None, :2], 0)
        return rows[1]

    def _verified(self) -> Cache:
        layout = self.layout
        tokens = (PROMPTS[0][-1], *CONTINUATIONS[0])
        cache = _prefilled(self.model, self.model.make_cache(), PROMPTS[0][:-1])
        earlier = None if layout.rewinds_in_place else layout.snapshot(cache)
        self._check(self.model.forward(ForwardContext(mx.array([tokens]), cache))[:, 1:], 0)
        return verifying.keep_first(self.model, layout, cache, tokens, 1, earlier)

    def _serialised(self) -> Cache:
        layout = self.layout
        long = self._caches[1]
        length = len(PROMPTS[1])
        span = caches.cut(layout.span(long), 0, length)
        kv_chunk = serialising.to_kv_chunk(span, layout.snapshot(long), 0, length)
        cache = self._empty_cache()
        serialising.from_kv_chunk(layout, cache, RestoreKVChunk(0, kv_chunk, 0, commits=True))
        return cache


def _prefilled(model: LanguageModel, cache: Cache, tokens: tuple[int, ...]) -> Cache:
    model.forward(ForwardContext(mx.array([tokens]), cache))
    caches.trim_windows(cache)
    caches.evaluate(cache)
    note_progress()
    return cache


def _decoded(model: LanguageModel, cache: Cache, rows: list[int]) -> mx.array:
    """Return the logits of two decode steps, since a wrong state may show only in the second."""
    inputs = mx.array([CONTINUATIONS[row] for row in rows])
    steps = []
    for column in mx.split(inputs, 2, axis=1):
        steps.append(model.forward(ForwardContext(column, cache)))
        mx.eval(steps)
        note_progress()
    return mx.concatenate(steps, axis=1).astype(mx.float32)


def _joined(rows: list[Cache]) -> Cache:
    """Merge two rows' caches in the way that BatchGenerator adds a row to a batch."""
    first, second = ([layer.merge([layer]) for layer in row] for row in rows)
    for layer, other in zip(first, second, strict=True):
        layer.extend(other)
    return first


def _cost(model: LanguageModel, cache: Cache, layout: CacheLayout) -> KvCost:
    span = growing = recurrent = 0
    windows = Counter[int]()
    unknown = []
    for index, (leaf, is_sliceable) in enumerate(
        zip(caches.leaves(cache), layout.is_sliceable, strict=True)
    ):
        if isinstance(keys := getattr(leaf, "keys", None), mx.array):
            token_bytes = leaf.nbytes // keys.shape[2]
            if isinstance(leaf, RotatingKVCache):
                windows[leaf.max_size] += token_bytes
            elif is_sliceable:
                span += token_bytes
            else:
                growing += token_bytes
        elif isinstance(leaf, ArraysCache) or not leaf.nbytes:
            recurrent += leaf.nbytes
        else:
            unknown.append((index, leaf.nbytes))
    if unknown:  # only running the model tells how such a cache grows
        longer = _prefilled(model, copy.deepcopy(cache), PROMPTS[0][:1] * GROWTH_TOKENS)
        later = list(caches.leaves(longer))
        growth = sum(later[index].nbytes - size for index, size in unknown)
        growing += math.ceil(growth / GROWTH_TOKENS)
        recurrent += sum(size for _, size in unknown)
    return KvCost(span, growing, tuple(windows.items()), recurrent)
