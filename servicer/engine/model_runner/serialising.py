"""Converts KV cache to and from KV chunks.

A chunk has only JSON and raw bytes, and nothing executable, because it may come from a file.
"""

import itertools
import json
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import mlx.core as mx
import numpy as np

from servicer.engine.model_runner.caches import Cache, CacheLayout, Span, StateSnapshot, saved_state
from servicer.engine.scheduler.output import RestoreKVChunk
from servicer.protocol.kv_transfer import KVChunk


def to_kv_chunk(span: Span, snapshot: StateSnapshot | None, start: int, end: int) -> KVChunk:
    """Serialise a span and a state snapshot. The buffers are views, which the consumer copies."""
    flat: list[mx.array] = []

    def describe(array: mx.array) -> dict[str, Any]:
        if not isinstance(array, mx.array):
            raise TypeError(f"a cache holds a {type(array).__name__}")
        flat.append(mx.contiguous(array.flatten()).view(mx.uint8))
        return {"dtype": str(array.dtype).rpartition(".")[2], "shape": array.shape}

    description = json.dumps([span, list(map(saved_state, snapshot or ()))], default=describe)
    mx.eval(flat)
    return KVChunk(start, end, snapshot is not None, description, [np.asarray(a) for a in flat])


def from_kv_chunk(layout: CacheLayout, cache: Cache, restore: RestoreKVChunk) -> None:
    """Write a KV chunk into a cache's spare capacity, and commit it if `restore` says so.

    The arrays are copied a few at a time, so that the chunk is never in memory twice.
    """
    kv_chunk = restore.kv_chunk
    buffers = iter(kv_chunk.buffers)

    span, states = json.loads(kv_chunk.description)
    wanted = slice(restore.start - kv_chunk.start, kv_chunk.end - kv_chunk.start)
    queued: list[mx.array] = []
    for buffer, form in zip(layout.span(cache), span, strict=True):
        buffer[..., restore.start : kv_chunk.end, :] = _build(form, buffers)[..., wanted, :]
        mx.async_eval(buffer)
        mx.eval(queued)
        queued = [buffer]
    if restore.commits:
        layout.commit(cache, kv_chunk.end, _build(states, buffers))


def _build(form: Any, buffers: Iterator[Any]) -> Any:
    """Turn a description back into its tree, with the next buffers as its arrays."""
    if isinstance(form, list):
        return [_build(entry, buffers) for entry in form]
    if not isinstance(form, dict):
        return form
    if form.keys() != {"dtype", "shape"}:
        return {key: _build(value, buffers) for key, value in form.items()}
    dtype = mx.bool_ if form["dtype"] == "bool" else getattr(mx, form["dtype"])
    return mx.array(next(buffers)).view(dtype).reshape(form["shape"])


def join_layers(kv_chunks: list[KVChunk]) -> KVChunk:
    """Join the KV chunks of the pipeline ranks into the chunk that the whole model would give."""
    span: list[Any] = []
    states: list[Any] = []
    span_buffers, state_buffers = [], []
    for kv_chunk in kv_chunks:
        own_span, own_states = json.loads(kv_chunk.description)
        span += own_span
        states += own_states
        span_buffers += kv_chunk.buffers[: len(own_span)]
        state_buffers += kv_chunk.buffers[len(own_span) :]
    description = json.dumps([span, states])
    return replace(kv_chunks[0], description=description, buffers=span_buffers + state_buffers)


def split_layers(kv_chunk: KVChunk, counts: list[tuple[int, int]]) -> list[KVChunk]:
    """Split a KV chunk into one for each pipeline rank.

    `counts` has each rank's number of arrays in a span, and of leaves in a state snapshot.
    """
    span, states = json.loads(kv_chunk.description)
    arrays = iter(span)
    span_buffers = iter(kv_chunk.buffers[: len(span)])
    leaves = iter(states)
    state_buffers = iter(kv_chunk.buffers[len(span) :])
    kv_chunks = []
    for in_span, in_snapshot in counts:
        own = [
            list(itertools.islice(arrays, in_span)),
            list(itertools.islice(leaves, in_snapshot)),
        ]
        buffers = [
            *itertools.islice(span_buffers, in_span),
            *itertools.islice(state_buffers, _count_arrays(own[1])),
        ]
        kv_chunks.append(replace(kv_chunk, description=json.dumps(own), buffers=buffers))
    return kv_chunks


def _count_arrays(form: Any) -> int:
    if isinstance(form, dict):
        return 1 if form.keys() == {"dtype", "shape"} else _count_arrays(list(form.values()))
    return sum(map(_count_arrays, form)) if isinstance(form, list) else 0
