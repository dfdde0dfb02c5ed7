"""A model's state outside its engine: on a disk, or on its way to another Mac."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from servicer.protocol.prefix_keys import BLOCK_TOKENS, Tokens


@dataclass(frozen=True, slots=True)
class Prefix:
    """The first tokens of a sequence, with the prefix keys of their whole blocks."""

    tokens: Tokens
    keys: list[int]
    cache_salt: str

    def __len__(self) -> int:
        return len(self.tokens)

    def cut(self, length: int) -> "Prefix":
        return Prefix(self.tokens[:length], self.keys[: length // BLOCK_TOKENS], self.cache_salt)


@dataclass(frozen=True, slots=True)
class KVChunk:
    """The span of the tokens from `start` to `end`, and perhaps the checkpoint at `end`.

    The span may hold further tokens, which are not to be used.
    """

    start: int
    end: int
    has_snapshot: bool
    # Only the executor reads these two: JSON that says what the buffers are, and their bytes.
    description: str
    buffers: list[NDArray[np.uint8]]

    @property
    def nbytes(self) -> int:
        return sum(buffer.nbytes for buffer in self.buffers)


class KVConnector(Protocol):
    """Has states of one fingerprint. Either method may fail, or find that a state has gone."""

    async def reach(self, prefix: Prefix) -> int:
        """How many of these tokens it can restore."""
        ...

    async def read(self, prefix: Prefix, place: int) -> KVChunk | None:
        """The piece with the token at `place`, of an opening that it can restore whole."""
        ...


@dataclass(frozen=True, slots=True)
class KVPeer:
    """Another worker, by the name of its Mac."""

    name: str
    connector: KVConnector
