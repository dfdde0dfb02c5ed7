"""What a model's cache costs, and what its architecture allows."""

import bisect
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

# mlx-lm's caches grow by this many tokens at a time.
GROWTH_TOKENS = 256

Decoding = Literal["unpadded", "padded", "single"]


@dataclass(frozen=True, slots=True)
class KvCost:
    """An upper bound on the size of a model's cache."""

    # For each token: in the layers that can be cut anywhere, and in others that keep growing.
    span_bytes: int
    growing_bytes: int = 0
    # The length of each kind of sliding window, with its bytes for a token.
    windows: tuple[tuple[int, int], ...] = ()
    recurrent_bytes: int = 0
    # What a row has beside its cache: that of the draft model.
    draft_bytes: int = 0

    @property
    def bytes_per_token(self) -> int:
        return self.span_bytes + self.growing_bytes

    def snapshot_bytes(self, length: int) -> int:
        length += GROWTH_TOKENS
        windows = sum(min(length, size) * each for size, each in self.windows)
        return self.growing_bytes * length + windows + self.recurrent_bytes

    def state_bytes(self, start: int, end: int) -> int:
        """The span of those tokens, and the checkpoint at their end."""
        return self.span_bytes * (end - start) + self.snapshot_bytes(end)

    def row_bytes(self, capacity: int) -> int:
        return self.state_bytes(0, capacity) + self.draft_bytes

    def longest_sequence(self, budget: int, limit: int) -> int:
        """The most tokens, up to `limit`, that one sequence can hold within the budget."""
        lengths = range(1, limit + 1)
        return bisect.bisect_right(lengths, budget, key=lambda n: self.row_bytes(n + GROWTH_TOKENS))


@dataclass(frozen=True, slots=True)
class ModelCapabilities:
    """What the executor found when it tried the model."""

    cost: KvCost
    # Whether every layer can be cut back to any prefix, so that no checkpoints are needed.
    rewindable: bool = True
    decoding: Decoding = "unpadded"
    # Whether several prompts can share a pass without padding.
    packs: bool = True
    # Whether short unpadded rows of like length may share a buffer.
    regroups: bool = False
    # Whether a pass can take several tokens of a row, and some of them be taken back.
    verifies: bool = True
    # Whether a state survives being turned into bytes.
    portable: bool = True

    def rows_bytes(self, rows: Iterable[tuple[int, int]]) -> int:
        """Each row is given by its block and its capacity."""
        if self.decoding != "padded":
            return sum(self.cost.row_bytes(capacity) for _, capacity in rows)
        blocks: dict[int, list[int]] = {}
        for block, capacity in rows:
            blocks.setdefault(block, []).append(capacity)
        return sum(len(block) * self.cost.row_bytes(max(block)) for block in blocks.values())
