"""Gives the model a row's last token and its draft in one pass, and keeps what was right.

Each position is sampled just as in a plain pass, and a draft token is right when it equals that
sample. So a draft changes how soon tokens come, and not which, but for rounding in a near tie.
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import mlx.core as mx

from servicer.engine.model_runner import caches, unpadded
from servicer.engine.model_runner.caches import Cache, Checkpoint, Layout
from servicer.engine.model_runner.multimodal import positions
from servicer.engine.model_runner.row import Row
from servicer.engine.scheduler.output import Decoded

# Calls a function that needs tokens. In a split model the first shard does, and tells the others.
Choose = Callable[[Callable[[], Any]], Any]


@dataclass(slots=True)
class Attempt:
    row: Row
    cache: Cache
    draft: tuple[int, ...]
    decoded: list[Decoded] = field(default_factory=list)

    @property
    def accepted(self) -> int:
        return len(self.decoded) - 1

    @property
    def goes_on(self) -> bool:
        last = self.decoded[-1]
        return not last.error and self.draft[self.accepted :][:1] == (last.token,)


def verify(model: Any, layout: Layout, attempts: list[Attempt], choose: Choose) -> None:
    """Several attempts need a model that packs."""
    inputs = [(attempt.row.output[-1], *attempt.draft) for attempt in attempts]
    earlier = None if layout.undoes_in_place else layout.snapshot(attempts[0].cache)
    lines = [a.row.shift for a in attempts for _ in range(1 + len(a.draft) * bool(attempts[1:]))]
    with positions.shifted(lines):
        if attempts[1:]:
            logits = unpadded.run_packed(model, [attempt.cache for attempt in attempts], inputs)
        else:
            logits = model(mx.array(inputs), cache=attempts[0].cache)[0]
        counts = choose(lambda: _judge(attempts, logits))
        for attempt, tokens, kept in zip(attempts, inputs, counts, strict=True):
            attempt.cache = keep_first(model, layout, attempt.cache, tokens, kept, earlier)
    caches.evaluate([layer for attempt in attempts for layer in attempt.cache])


def _judge(attempts: list[Attempt], logits: mx.array) -> list[int]:
    """How many tokens of each attempt's input were right."""
    starts = itertools.accumulate((1 + len(attempt.draft) for attempt in attempts), initial=0)
    going = list(zip(attempts, starts, strict=False))
    while going:
        picks = [a.row.pick(logits[line : line + 1].astype(mx.float32)) for a, line in going]
        mx.eval(picks)
        for attempt, _ in going:
            attempt.decoded += attempt.row.collect(eager=True)
        going = [(attempt, line + 1) for attempt, line in going if attempt.goes_on]
    return [len(attempt.decoded) for attempt in attempts]


def keep_first(
    model: Any,
    layout: Layout,
    cache: Cache,
    tokens: tuple[int, ...],
    count: int,
    earlier: Checkpoint | None,
) -> Cache:
    """Of the tokens of the last pass. A recurrent state goes back to `earlier`, and reads again."""
    if earlier is None:
        cache = layout.undo(cache, len(tokens) - count)
    elif count < len(tokens):
        cache = layout.undo(cache, len(tokens), earlier)
        model(mx.array([tokens[:count]]), cache=cache)
    caches.trim_windows(cache)
    return cache
