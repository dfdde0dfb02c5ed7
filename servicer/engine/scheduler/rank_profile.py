"""Joins what each shard has found, for the scheduler. A model that is not split is one shard."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from servicer.engine.scheduler.capabilities import Decoding, KvCost, Traits


@dataclass(frozen=True, slots=True)
class Survey:
    weight_bytes: int
    traits: Traits
    prefill_tokens_per_s: float
    # Whether it can take tokens back without a pass.
    undoes_in_place: bool
    # How many arrays a span of it has, and how many leaves a checkpoint.
    cache_form: tuple[int, int]


def common_traits(surveys: Sequence[Survey], *, pads: bool) -> Traits:
    """`pads` says whether those that need no padding would work with it."""
    each = [survey.traits for survey in surveys]
    ways = {traits.decoding for traits in each}
    decoding: Decoding = "padded" if "padded" in ways else "unpadded"
    if "single" in ways or not pads:
        decoding = "single"
    windows = sum((Counter(dict(traits.cost.windows)) for traits in each), Counter[int]())
    cost = KvCost(
        sum(traits.cost.span_bytes for traits in each),
        sum(traits.cost.growing_bytes for traits in each),
        tuple(windows.items()),
        sum(traits.cost.recurrent_bytes for traits in each),
        sum(traits.cost.draft_bytes for traits in each),
    )
    return Traits(
        cost,
        rewindable=all(traits.rewindable for traits in each),
        decoding=decoding,
        packs=all(traits.packs for traits in each),
        regroups=all(traits.regroups for traits in each),
        verifies=all(traits.verifies for traits in each),
        portable=all(traits.portable for traits in each),
    )


def cache_share(own: KvCost, whole: KvCost) -> float:
    """The most that a shard can hold of whatever the whole model's caches hold."""
    windows = dict(own.windows)
    pairs = [
        (own.span_bytes, whole.span_bytes),
        (own.growing_bytes, whole.growing_bytes),
        (own.recurrent_bytes, whole.recurrent_bytes),
        (own.draft_bytes, whole.draft_bytes),
        *((windows.get(size, 0), each) for size, each in whole.windows),
    ]
    return max((part / total for part, total in pairs if total), default=1)


def prefill_tokens_per_s(surveys: Sequence[Survey]) -> float:
    """For a chunk that has the shards to itself."""
    return 1 / sum(1 / survey.prefill_tokens_per_s for survey in surveys)
