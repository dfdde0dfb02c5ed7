"""Converts KV cache to and from KV chunks.

A chunk has only JSON and raw bytes, and nothing executable, because it may come from a file. Its
description lists the span's arrays and the snapshot's states. A trained drafter's follow in a third
entry, so that a worker with another drafter or none can still use the chunk.
"""

import copy
import itertools
import json
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import mlx.core as mx
import numpy as np

from servicer.engine.model_runner.caches import (
    Cache,
    CacheLayout,
    DrafterLayout,
    Span,
    StateSnapshot,
    is_window,
    saved_state,
)
from servicer.engine.scheduler.output import RestoreKVChunk
from servicer.protocol.kv_transfer import KVChunk

DRAFTER_FORMAT = 1


def to_kv_chunk(
    layout: CacheLayout, span: Span, snapshot: StateSnapshot | None, start: int, end: int
) -> KVChunk:
    """Serialise a span and a state snapshot. The buffers are views, which the consumer copies."""
    flat: list[mx.array] = []

    def describe(array: mx.array) -> dict[str, Any]:
        if not isinstance(array, mx.array):
            raise TypeError(f"a cache holds a {type(array).__name__}")
        flat.append(mx.contiguous(array.flatten()).view(mx.uint8))
        return {"dtype": str(array.dtype).rpartition(".")[2], "shape": array.shape}

    states = list(map(saved_state, snapshot or ()))
    entries: list[Any] = [span, states]
    if drafter := layout.drafter:
        arrays, leaves = len(span) - drafter.span_arrays, max(0, len(states) - len(drafter.sample))
        own = _label(drafter) | {"span": span[arrays:], "states": states[leaves:]}
        entries = [span[:arrays], states[:leaves], own]
    description = json.dumps(entries, default=describe)
    mx.eval(flat)
    return KVChunk(start, end, snapshot is not None, description, [np.asarray(a) for a in flat])


def from_kv_chunk(layout: CacheLayout, cache: Cache, restore: RestoreKVChunk) -> None:
    """Write a KV chunk into a cache's spare capacity, and commit it if `restore` says so.

    The arrays are copied a few at a time, so that the chunk is never in memory twice.
    """
    kv_chunk = restore.kv_chunk
    buffers = iter(kv_chunk.buffers)

    span, states, *others = json.loads(kv_chunk.description)
    arrays, drafter = layout.span(cache), layout.drafter
    count = len(arrays) - (drafter.span_arrays if drafter else 0)
    _write_span(arrays[:count], span, buffers, restore)
    states = _build(states, buffers)
    if drafter and others and _label(drafter).items() <= others[0].items():
        _write_span(arrays[count:], others[0]["span"], buffers, restore)
        states += _build(others[0]["states"], buffers)
    elif drafter:  # it will draft less well, having seen only zeros of these tokens
        states += [_blank_state(leaf, kv_chunk.end) for leaf in drafter.sample]
    if restore.commits:
        layout.commit(cache, kv_chunk.end, states)


def _label(drafter: DrafterLayout) -> dict[str, Any]:
    return {"format": DRAFTER_FORMAT, "drafter": drafter.name}


def _write_span(
    arrays: Span, forms: list[Any], buffers: Iterator[Any], restore: RestoreKVChunk
) -> None:
    kv_chunk = restore.kv_chunk
    wanted = slice(restore.start - kv_chunk.start, kv_chunk.end - kv_chunk.start)
    queued: list[mx.array] = []
    for array, form in zip(arrays, forms, strict=True):
        array[..., restore.start : kv_chunk.end, :] = _build(form, buffers)[..., wanted, :]
        mx.async_eval(array)
        mx.eval(queued)
        queued = [array]


def _blank_state(sample: Any, length: int) -> Any:
    """Return some valid state for a drafter's leaf after `length` tokens."""
    leaf = copy.deepcopy(sample)
    if is_window(leaf):
        leaf.offset, leaf._idx = length, min(length, leaf.max_size)
        leaf.keys, leaf.values = (
            mx.zeros((*array.shape[:2], leaf._idx, array.shape[3]), array.dtype)
            for array in (leaf.keys, leaf.values)
        )
    return saved_state(leaf)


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
    span, states, *_ = json.loads(kv_chunk.description)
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
