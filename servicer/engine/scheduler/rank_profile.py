"""Combines the self-test results of the pipeline ranks. A model that is not split has one rank."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from servicer.engine.scheduler.capabilities import Decoding, KvCost, ModelCapabilities


@dataclass(frozen=True, slots=True)
class RankProfile:
    """What one rank measured about its own layers when it loaded them."""

    weight_bytes: int
    capabilities: ModelCapabilities
    prefill_tokens_per_s: float
    # Whether the rank can rewind rejected draft tokens without another forward pass.
    rewinds_in_place: bool
    # The number of arrays in the rank's spans, and of cache leaves in its state snapshots.
    cache_counts: tuple[int, int]


def common_capabilities(profiles: Sequence[RankProfile], *, pads: bool) -> ModelCapabilities:
    """Return the fast paths that every rank has, with the KV cost of the whole model.

    `pads` says whether the ranks that need no padding also work with it.
    """
    each = [profile.capabilities for profile in profiles]
    modes = {capabilities.decoding for capabilities in each}
    decoding: Decoding = "padded" if "padded" in modes else "unpadded"
    if "single" in modes or not pads:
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
    """Return the largest fraction of the whole model's KV cache that one rank can hold."""
    windows = dict(own.windows)
    pairs = [
        (own.span_bytes, whole.span_bytes),
        (own.growing_bytes, whole.growing_bytes),
        (own.recurrent_bytes, whole.recurrent_bytes),
        (own.draft_bytes, whole.draft_bytes),
        *((windows.get(size, 0), each) for size, each in whole.windows),
    ]
    return max((part / total for part, total in pairs if total), default=1)


def prefill_tokens_per_s(profiles: Sequence[RankProfile]) -> float:
    """Return the speed of a chunk that passes through the ranks with no other chunk in flight."""
    return 1 / sum(1 / profile.prefill_tokens_per_s for profile in profiles)
