"""Combines the self-test results of the pipeline ranks. A model that is not split has one rank."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import get_args

from servicer.engine.scheduler.capabilities import Decoding, KvCost, ModelCapabilities


@dataclass(frozen=True, slots=True)
class RankProfile:
    """What one rank measured about its own layers when it loaded them."""

    weight_bytes: int
    capabilities: ModelCapabilities
    prefill_tokens_per_s: float
    # The number of arrays in the rank's spans, and of cache leaves in its state snapshots.
    cache_counts: tuple[int, int]


def common_capabilities(profiles: Sequence[RankProfile]) -> ModelCapabilities:
    """Return the fast paths that every rank has, with the KV cost of the whole model."""
    each = [profile.capabilities for profile in profiles]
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
        decoding=max((own.decoding for own in each), key=get_args(Decoding).index),
        packs=all(capabilities.packs for capabilities in each),
        # Only rank 0 samples, and it does not wait for a chunk to pass through the others.
        samples_in_prefill=len(each) == 1 and each[0].samples_in_prefill,
        rollbacks=frozenset.intersection(*(capabilities.rollbacks for capabilities in each)),
        portable=all(capabilities.portable for capabilities in each),
        max_draft_tokens=min(capabilities.max_draft_tokens for capabilities in each),
        cache_format=each[0].cache_format,
        notes=tuple(dict.fromkeys(note for capabilities in each for note in capabilities.notes)),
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
