"""Turns a state into a piece, and back. Nothing in a piece is code, as it may be from a file."""

import itertools
import json
from dataclasses import replace
from typing import Any

import mlx.core as mx
import numpy as np

from servicer.engine.model_runner.caches import Cache, Checkpoint, Layout, Span
from servicer.engine.scheduler.output import Restore
from servicer.protocol.kv_transfer import Piece


def to_piece(span: Span, checkpoint: Checkpoint | None, start: int, end: int) -> Piece:
    """The buffers are views, so whoever writes or sends them does the copying."""
    flat: list[mx.array] = []

    def describe(array: mx.array) -> dict[str, Any]:
        if not isinstance(array, mx.array):
            raise TypeError(f"a cache holds a {type(array).__name__}")
        flat.append(mx.contiguous(array.flatten()).view(mx.uint8))
        return {"dtype": str(array.dtype).rpartition(".")[2], "shape": array.shape}

    description = json.dumps([span, [leaf.state for leaf in checkpoint or ()]], default=describe)
    mx.eval(flat)
    return Piece(start, end, checkpoint is not None, description, [np.asarray(a) for a in flat])


def from_piece(layout: Layout, cache: Cache, restore: Restore) -> None:
    piece = restore.piece
    buffers = iter(piece.buffers)

    def build(form: dict[str, Any]) -> Any:
        if form.keys() != {"dtype", "shape"}:
            return form
        dtype = mx.bool_ if form["dtype"] == "bool" else getattr(mx, form["dtype"])
        return mx.array(next(buffers)).view(dtype).reshape(form["shape"])

    span, states = json.loads(piece.description, object_hook=build)
    wanted = slice(restore.start - piece.start, piece.end - piece.start)
    layout.write(cache, [array[..., wanted, :] for array in span], restore.start)
    if restore.settles:
        layout.settle(cache, piece.end, states)


def join_layers(pieces: list[Piece]) -> Piece:
    """The pieces of a model's shards, as the piece that the whole model would give."""
    span: list[Any] = []
    states: list[Any] = []
    span_buffers, state_buffers = [], []
    for piece in pieces:
        own_span, own_states = json.loads(piece.description)
        span, states = span + own_span, states + own_states
        span_buffers += piece.buffers[: len(own_span)]
        state_buffers += piece.buffers[len(own_span) :]
    description = json.dumps([span, states])
    return replace(pieces[0], description=description, buffers=span_buffers + state_buffers)


def split_layers(piece: Piece, forms: list[tuple[int, int]]) -> list[Piece]:
    """`forms` has each shard's number of arrays in a span, and of leaves in a checkpoint."""
    span, states = json.loads(piece.description)
    streams = span, piece.buffers[: len(span)], states, piece.buffers[len(span) :]
    arrays, span_buffers, leaves, state_buffers = map(iter, streams)
    pieces = []
    for in_span, in_checkpoint in forms:
        own = [
            list(itertools.islice(arrays, in_span)),
            list(itertools.islice(leaves, in_checkpoint)),
        ]
        buffers = [
            *itertools.islice(span_buffers, in_span),
            *itertools.islice(state_buffers, _count_arrays(own[1])),
        ]
        pieces.append(replace(piece, description=json.dumps(own), buffers=buffers))
    return pieces


def _count_arrays(form: Any) -> int:
    if isinstance(form, dict):
        return 1 if form.keys() == {"dtype", "shape"} else _count_arrays(list(form.values()))
    return sum(map(_count_arrays, form)) if isinstance(form, list) else 0
