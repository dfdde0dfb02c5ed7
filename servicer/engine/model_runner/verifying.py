"""The verification pass of speculative decoding: a row's last token and its draft in one pass.

Each position is sampled exactly as in a plain pass, and a draft token is accepted when it equals
that sample. So a draft changes how soon tokens come and not which, except for rounding in a near
tie.
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Protocol

import mlx.core as mx

from servicer.engine.model_runner import caches, unpadded
from servicer.engine.model_runner.caches import Cache, CacheLayout, StateSnapshot
from servicer.engine.model_runner.forward_context import ForwardContext, LanguageModel
from servicer.engine.model_runner.row import Row
from servicer.engine.scheduler.output import SampledToken

# By sequence id.
Drafts = dict[int, tuple[int, ...]]


class DraftDecisions(Protocol):
    """The source of the two values in a step that depend on sampled tokens.

    In a pipeline only rank 0 samples. It calls `compute` and sends the result on, and a later rank
    receives the result without calling `compute`.
    """

    def draft_tokens(self, compute: Callable[[], Drafts]) -> Drafts: ...

    def kept_counts(self, compute: Callable[[], list[int]]) -> list[int]: ...


class LocalDraftDecisions:
    """The DraftDecisions of a model that is not split."""

    def draft_tokens(self, compute: Callable[[], Drafts]) -> Drafts:
        return compute()

    def kept_counts(self, compute: Callable[[], list[int]]) -> list[int]:
        return compute()


@dataclass(slots=True)
class RowVerification:
    """One row in a verification pass, with the tokens that have been sampled for it so far."""

    row: Row
    cache: Cache
    draft: tuple[int, ...]
    sampled: list[SampledToken] = field(default_factory=list)

    @property
    def accepted(self) -> int:
        return len(self.sampled) - 1

    @property
    def matches_draft(self) -> bool:
        """Whether the last sample equals its draft token, which makes the next logits valid."""
        last = self.sampled[-1]
        return not last.error and self.draft[self.accepted :][:1] == (last.token,)


def verify(
    model: LanguageModel,
    layout: CacheLayout,
    batch: list[RowVerification],
    decisions: DraftDecisions,
) -> None:
    """Verify the rows' drafts in one pass, and rewind the rejected tokens.

    Several rows need a model that packs.
    """
    inputs = [(item.row.output[-1], *item.draft) for item in batch]
    earlier = None if layout.rewinds_in_place else layout.snapshot(batch[0].cache)
    shifts = tuple(item.row.position_shift for item in batch)
    if len(batch) > 1:
        context = unpadded.packed_context([item.cache for item in batch], inputs)
        logits = model.forward(replace(context, position_shifts=shifts))[:, 0]
    else:
        context = ForwardContext(mx.array(inputs), batch[0].cache, position_shifts=shifts)
        logits = model.forward(context)[0]
    counts = decisions.kept_counts(lambda: _sample_until_rejection(batch, logits))
    for item, tokens, kept, shift in zip(batch, inputs, counts, shifts, strict=True):
        item.cache = keep_first(model, layout, item.cache, tokens, kept, earlier, shift)
    caches.evaluate([layer for item in batch for layer in item.cache])


def _sample_until_rejection(batch: list[RowVerification], logits: mx.array) -> list[int]:
    """Sample each row until it departs from its draft, and return how many inputs it keeps."""
    starts = itertools.accumulate((1 + len(item.draft) for item in batch), initial=0)
    active = list(zip(batch, starts, strict=False))
    while active:
        samples = [
            item.row.sample(logits[index : index + 1].astype(mx.float32)) for item, index in active
        ]
        mx.eval(samples)
        for item, _ in active:
            item.sampled += item.row.collect(eager=True)
        active = [(item, index + 1) for item, index in active if item.matches_draft]
    return [len(item.sampled) for item in batch]


def keep_first(
    model: LanguageModel,
    layout: CacheLayout,
    cache: Cache,
    tokens: tuple[int, ...],
    count: int,
    earlier: StateSnapshot | None,
    position_shift: int = 0,
) -> Cache:
    """Rewind the cache to the first `count` of the last pass's `tokens`.

    A recurrent state cannot be rewound, so it is reset to the snapshot `earlier`, and the kept
    tokens run again.
    """
    if earlier is None:
        cache = layout.rewind(cache, len(tokens) - count)
    elif count < len(tokens):
        cache = layout.rewind(cache, len(tokens), earlier)
        kept = mx.array([tokens[:count]])
        model.forward(ForwardContext(kept, cache, position_shifts=(position_shift,)))
    caches.trim_windows(cache)
    return cache
