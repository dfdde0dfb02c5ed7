"""The decode loop of one sub-batch: one token for each row in each step."""

import sys
from typing import Protocol

import mlx.core as mx
from mlx_lm.generate import BatchGenerator

from servicer.engine.model_runner import caches, unpadded
from servicer.engine.model_runner.caches import Cache
from servicer.engine.model_runner.forward_context import ForwardContext, LanguageModel
from servicer.engine.model_runner.row import Row
from servicer.engine.scheduler.capabilities import ModelCapabilities

# Parts of a cache that no logit depends on stay lazy, and each step adds a buffer to their graph.
# They are evaluated after this many steps.
EVALUATE_STATE_EVERY = 64
# Verifying drafts separates the rows that share a buffer. They are not regrouped for this many
# plain passes.
REGROUP_DELAY_PASSES = 3


class Decoder(Protocol):
    """A sub-batch: rows that share each forward pass, with their KV caches."""

    # By sequence id, in the order of the batch.
    rows: dict[int, Row]

    @property
    def nbytes(self) -> int: ...

    def join(self, joining: list[tuple[Row, Cache]], *, after_verify: bool = False) -> None:
        """Take over rows whose caches hold all their tokens but the last.

        `after_verify` marks rows that only left to have their drafts verified.
        """
        ...

    def step(self) -> None:
        """Start to compute each row's next token, without waiting for it."""
        ...

    def cache_of(self, sequence: int) -> Cache: ...

    def remove(self, sequences: list[int]) -> None: ...


class _GeneratorAdapter:
    """The model and the sampler that a BatchGenerator is given.

    The generator gives joining rows a forward pass of their own. Here that call computes nothing
    and returns each row's input token, so that the rows share the next pass with the others.
    """

    def __init__(
        self, model: LanguageModel, rows: dict[int, Row], *, regroups: bool = False
    ) -> None:
        self._regroups = regroups
        self.joining = False
        self.passes_until_regroup = 0
        self._model = model
        self._rows = rows
        self._count = 0
        self._tokens = mx.array([])

    def __call__(self, inputs: mx.array, cache: Cache) -> mx.array:
        self._tokens = inputs[:, 0] if self.joining else self.next_tokens(inputs, cache)
        # Each row samples from the raw logits, so the generator gets none to normalise.
        return mx.zeros((len(inputs), 1, 1))

    def sample(self, logprobs: mx.array) -> mx.array:
        return self._tokens.astype(mx.uint32)

    def next_tokens(self, inputs: mx.array, cache: Cache) -> mx.array:
        """Run one forward pass, and return each row's next token, lazily."""
        if self.passes_until_regroup:
            self.passes_until_regroup -= 1
        elif self._regroups:
            unpadded.regroup(cache)
        shifts = tuple(row.position_shift for row in self._rows.values())
        logits = self._model.forward(ForwardContext(inputs, cache, position_shifts=shifts))
        # In float32, so that no row's rounding depends on how the other rows sample.
        logits = logits[:, -1].astype(mx.float32)
        self._count += 1
        if self._count % EVALUATE_STATE_EVERY == 0:
            mx.async_eval([leaf.state for leaf in caches.leaves(cache)])
        rows = zip(self._rows.values(), mx.split(logits, len(inputs)), strict=True)
        return mx.concatenate([row.sample(row_logits) for row, row_logits in rows])


class BatchDecoder:
    """A sub-batch that mlx-lm's BatchGenerator decodes."""

    def __init__(self, model: LanguageModel, capabilities: ModelCapabilities) -> None:
        self.rows: dict[int, Row] = {}
        self._uids: dict[int, int] = {}
        self._adapter = _GeneratorAdapter(model, self.rows, regroups=capabilities.regroups)
        self._as_batch = unpadded.as_batch if capabilities.decoding == "unpadded" else list
        # The scheduler bounds the batch and ends the rows.
        self._generator = BatchGenerator(
            self._adapter,
            sampler=self._adapter.sample,
            max_tokens=sys.maxsize,
            completion_batch_size=sys.maxsize,
            prefill_batch_size=sys.maxsize,
            stream=mx.default_stream(mx.default_device()),
        )

    @property
    def nbytes(self) -> int:
        return int(self._generator.prompt_cache_nbytes)

    def join(self, joining: list[tuple[Row, Cache]], *, after_verify: bool = False) -> None:
        uids = self._generator.insert(
            [row.last.tolist() for row, _ in joining],
            caches=[self._as_batch(cache) for _, cache in joining],
        )
        for uid, (row, _) in zip(uids, joining, strict=True):
            self.rows[row.sequence] = row
            self._uids[row.sequence] = uid
        # A second reference to a buffer would make the next write copy it.
        joining.clear()
        self._adapter.joining = True
        self._adapter.passes_until_regroup = REGROUP_DELAY_PASSES if after_verify else 0
        self._generator.next()
        self._adapter.joining = False

    def step(self) -> None:
        self._generator.next()

    def cache_of(self, sequence: int) -> Cache:
        uid = self._uids[sequence]
        return list(self._generator.extract_cache([uid])[uid][0])

    def remove(self, sequences: list[int]) -> None:
        for sequence in sequences:
            del self.rows[sequence]
        self._generator.remove([self._uids.pop(sequence) for sequence in sequences])


class SingleDecoder:
    """A sub-batch of one row, whose cache cannot be merged into a batch."""

    def __init__(self, model: LanguageModel) -> None:
        self.rows: dict[int, Row] = {}
        self._adapter = _GeneratorAdapter(model, self.rows)
        self._cache: Cache = []

    @property
    def nbytes(self) -> int:
        return caches.size_bytes(self._cache)

    def join(self, joining: list[tuple[Row, Cache]], *, after_verify: bool = False) -> None:
        ((row, self._cache),) = joining
        self.rows[row.sequence] = row

    def step(self) -> None:
        (row,) = self.rows.values()
        mx.async_eval(self._adapter.next_tokens(row.last[None], self._cache))

    def cache_of(self, sequence: int) -> Cache:
        return self._cache

    def remove(self, sequences: list[int]) -> None:
        self.rows.clear()
        self._cache = []
