"""Joins what each shard has found, for the scheduler. A model that is not split is one shard."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from servicer.engine.scheduler.capabilities import Decoding, KvCost, ModelCapabilities


@dataclass(frozen=True, slots=True)
class RankProfile:
    weight_bytes: int
    capabilities: ModelCapabilities
    prefill_tokens_per_s: float
    # Whether it can take tokens back without a pass.
    undoes_in_place: bool
    # How many arrays a span of it has, and how many leaves a checkpoint.
    cache_form: tuple[int, int]


def common_capabilities(surveys: Sequence[RankProfile], *, pads: bool) -> ModelCapabilities:
    """`pads` says whether those that need no padding would work with it."""
    each = [survey.capabilities for survey in surveys]
    ways = {capabilities.decoding for capabilities in each}
    decoding: Decoding = "padded" if "padded" in ways else "unpadded"
    if "single" in ways or not pads:
        decoding = "single"
    windows = sum(
        (Counter(dict(capabilities.cost.windows)) for capabilities in each), Counter[int]()
    )
    cost = KvCost(
        sum(capabilities.cost.span_bytes for capabilities in each),
        sum(capabilities.cost.growing_bytes for capabilities in each),
        tuple(windows.items()),
        sum(capabilities.cost.recurrent_bytes for capabilities in each),
        sum(capabilities.cost.draft_bytes for capabilities in each),
    )
    return ModelCapabilities(
        cost,
        rewindable=all(capabilities.rewindable for capabilities in each),
        decoding=decoding,
        packs=all(capabilities.packs for capabilities in each),
        regroups=all(capabilities.regroups for capabilities in each),
        verifies=all(capabilities.verifies for capabilities in each),
        portable=all(capabilities.portable for capabilities in each),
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


def prefill_tokens_per_s(surveys: Sequence[RankProfile]) -> float:
    """For a chunk that has the shards to itself."""
    return 1 / sum(1 / survey.prefill_tokens_per_s for survey in surveys)
