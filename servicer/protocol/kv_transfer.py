"""Types for KV cache outside an engine: on disk, or in transit to another worker."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from servicer.protocol.prefix_keys import BLOCK_TOKENS, Tokens


@dataclass(frozen=True, slots=True)
class Prefix:
    """The first tokens of a sequence, with the prefix keys of their full blocks."""

    tokens: Tokens
    keys: list[int]
    cache_salt: str

    def __len__(self) -> int:
        return len(self.tokens)

    def cut(self, length: int) -> "Prefix":
        """Return the prefix of the first `length` tokens."""
        return Prefix(self.tokens[:length], self.keys[: length // BLOCK_TOKENS], self.cache_salt)


@dataclass(frozen=True, slots=True)
class KVChunk:
    """The serialised KV cache of the tokens from `start` to `end`.

    With `has_snapshot` it also has the state snapshot at `end`: the state of the layers that cannot
    be sliced by token, such as recurrent ones. The buffers may hold tokens beyond `end`, which must
    not be used.
    """

    start: int
    end: int
    has_snapshot: bool
    # Only the executor reads these two: JSON that describes the buffers, and their bytes.
    description: str
    buffers: list[NDArray[np.uint8]]

    @property
    def nbytes(self) -> int:
        return sum(buffer.nbytes for buffer in self.buffers)


class KVConnector(Protocol):
    """A source of KV chunks, such as the disk cache or another worker.

    All its chunks come from engines with one fingerprint (weights, dtype and cache layout). Either
    method may fail, or find that the prefix has been evicted.
    """

    async def matched_tokens(self, prefix: Prefix) -> int:
        """Return how many leading tokens of `prefix` the source can restore."""
        ...

    async def read(self, prefix: Prefix, position: int) -> KVChunk | None:
        """Return the KV chunk that contains the token at `position`.

        `prefix` must be one that the source can restore in full.
        """
        ...


@dataclass(frozen=True, slots=True)
class KVPeer:
    """Another worker to load KV cache from. `name` is the name of its node."""

    name: str
    connector: KVConnector
