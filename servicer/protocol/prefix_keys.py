"""Block hashes that identify token prefixes, for a worker's prefix cache and for the router."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Tokens = NDArray[np.int32]

BLOCK_TOKENS = 16


@dataclass(frozen=True, slots=True)
class CachedPrefixes:
    """The keys of the prefixes that a worker can restore. `version` changes when they do."""

    version: int = 0
    keys: frozenset[int] = frozenset()


def prefix_keys(
    tokens: Sequence[int] | Tokens, weights: str, cache_salt: str, known: Sequence[int] = ()
) -> list[int]:
    """Return a key for each full block of tokens: a hash of the block and all tokens before it.

    `weights` identifies the model, and `known` has leading keys that are already computed. Keys are
    equal only for the same `weights` and cache salt. The disk cache stores them, so the hash is a
    part of its format.
    """
    seed = f"{weights}\0{cache_salt}" if cache_salt else weights
    keys = list(known[: len(tokens) // BLOCK_TOKENS])
    rest = np.asarray(tokens[len(keys) * BLOCK_TOKENS :], "<i4")
    previous = keys[-1].to_bytes(8) if keys else seed.encode()
    for block in rest[: len(rest) // BLOCK_TOKENS * BLOCK_TOKENS].reshape(-1, BLOCK_TOKENS):
        previous = hashlib.blake2b(previous + block.tobytes(), digest_size=8).digest()
        keys.append(int.from_bytes(previous))
    return keys
