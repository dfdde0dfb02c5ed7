"""Decodes a block of rows, a token each per step."""

import sys
from typing import Any, Protocol

import mlx.core as mx
from mlx_lm.generate import BatchGenerator

from servicer.engine.model_runner import caches, device, unpadded
from servicer.engine.model_runner.caches import Cache
from servicer.engine.model_runner.multimodal import positions
from servicer.engine.model_runner.row import Row
from servicer.engine.scheduler.capabilities import ModelCapabilities

# Parts of a cache that no logit depends on stay lazy, and each step adds a buffer to them.
EVALUATE_STATE_EVERY = 64
# Verifying parts the rows that share a buffer. They stay apart for this many plain passes.
APART_PASSES = 3


class Decoder(Protocol):
    # By sequence, in the order of the batch.
    rows: dict[int, Row]

    @property
    def nbytes(self) -> int: ...

    def join(self, joining: list[tuple[Row, Cache]], *, is_return: bool = False) -> None:
        """Take over rows whose caches hold all their tokens but the last."""
        ...

    def step(self) -> None:
        """Begin to compute each row's next token."""
        ...

    def cache_of(self, sequence: int) -> Cache: ...

    def remove(self, sequences: list[int]) -> None: ...


class _Passes:
    """The model and the sampler that a BatchGenerator sees.

    The generator gives joining rows a pass of their own. Here that call computes nothing and hands
    each row's input back, so that they share the next pass with the others.
    """

    def __init__(self, model: Any, rows: dict[int, Row], *, regroups: bool = False) -> None:
        self._regroups = regroups
        self.joining = False
        self.apart_for = 0
        self._model = model
        self._rows = rows
        self._count = 0
        self._tokens = mx.array([])

    def __call__(self, inputs: mx.array, cache: Cache) -> mx.array:
        self._tokens = inputs[:, 0] if self.joining else self.pick(inputs, cache)
        # Rows pick from the raw logits, so the generator need not normalise any.
        return mx.zeros((len(inputs), 1, 1))

    def sample(self, logprobs: mx.array) -> mx.array:
        return self._tokens.astype(mx.uint32)

    def pick(self, inputs: mx.array, cache: Cache) -> mx.array:
        if self.apart_for:
            self.apart_for -= 1
        elif self._regroups:
            unpadded.regroup(cache)
        with positions.shifted([row.shift for row in self._rows.values()]):
            # In float32, so that no row's rounding depends on its neighbours' sampling.
            logits = self._model(inputs, cache=cache)[:, -1].astype(mx.float32)
        self._count += 1
        if self._count % EVALUATE_STATE_EVERY == 0:
            mx.async_eval([leaf.state for leaf in caches.leaves(cache)])
        rows = zip(self._rows.values(), mx.split(logits, len(inputs)), strict=True)
        return mx.concatenate([row.pick(own) for row, own in rows])


class BatchDecoder:
    def __init__(self, model: Any, capabilities: ModelCapabilities) -> None:
        self.rows: dict[int, Row] = {}
        self._uids: dict[int, int] = {}
        self._passes = _Passes(model, self.rows, regroups=capabilities.regroups)
        self._as_batch = unpadded.as_batch if capabilities.decoding == "unpadded" else list
        with device.wired_limit_kept():
            # The scheduler bounds the batch and ends the rows.
            self._generator = BatchGenerator(
                self._passes,
                sampler=self._passes.sample,
                max_tokens=sys.maxsize,
                completion_batch_size=sys.maxsize,
                prefill_batch_size=sys.maxsize,
                stream=mx.default_stream(mx.default_device()),
            )

    @property
    def nbytes(self) -> int:
        return int(self._generator.prompt_cache_nbytes)

    def join(self, joining: list[tuple[Row, Cache]], *, is_return: bool = False) -> None:
        uids = self._generator.insert(
            [row.last.tolist() for row, _ in joining],
            caches=[self._as_batch(cache) for _, cache in joining],
        )
        for uid, (row, _) in zip(uids, joining, strict=True):
            self.rows[row.sequence], self._uids[row.sequence] = row, uid
        # A second reference to a buffer would make the next write copy it.
        joining.clear()
        self._passes.joining, self._passes.apart_for = True, APART_PASSES * is_return
        self._generator.next()
        self._passes.joining = False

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
    """For a row whose cache cannot be merged into a batch."""

    def __init__(self, model: Any) -> None:
        self.rows: dict[int, Row] = {}
        self._passes = _Passes(model, self.rows)
        self._cache: Cache = []

    @property
    def nbytes(self) -> int:
        return caches.size_bytes(self._cache)

    def join(self, joining: list[tuple[Row, Cache]], *, is_return: bool = False) -> None:
        ((row, self._cache),) = joining
        self.rows[row.sequence] = row

    def step(self) -> None:
        (row,) = self.rows.values()
        mx.async_eval(self._passes.pick(row.last[None], self._cache))

    def cache_of(self, sequence: int) -> Cache:
        return self._cache

    def remove(self, sequences: list[int]) -> None:
        self.rows.clear()
        self._cache = []
