"""The file format of a KV chunk: a line of JSON, the buffers, and the SHA-256 of both."""

import hashlib
import itertools
import os
import tempfile
import uuid
from pathlib import Path
from typing import Literal

import numpy as np
from pydantic import BaseModel

from servicer.protocol.kv_transfer import KVChunk

LONGEST_HEADER_BYTES = 1 << 20
DIGEST_BYTES = hashlib.sha256().digest_size


class ChunkLabel(BaseModel):
    """Identifies the engine and the tokens that a file's KV chunk belongs to."""

    fingerprint: str
    # The prefix keys of the chunk's blocks. A file with a state snapshot has instead `anchor`, the
    # key of the block before the chunk, and `exact`, a key of all tokens up to the snapshot.
    keys: list[int] = []
    anchor: int | None = None
    exact: int | None = None


class ChunkHeader(BaseModel):
    """The first line of a file."""

    # The version also covers how the executor lays out and quantises the buffers.
    format: Literal[1]
    label: ChunkLabel
    start: int
    end: int
    description: str
    sizes: list[int]

    @classmethod
    def of(cls, kv_chunk: KVChunk, label: ChunkLabel) -> "ChunkHeader":
        sizes = [buffer.nbytes for buffer in kv_chunk.buffers]
        return cls(
            format=1,
            label=label,
            start=kv_chunk.start,
            end=kv_chunk.end,
            description=kv_chunk.description,
            sizes=sizes,
        )

    @property
    def line(self) -> bytes:
        return self.model_dump_json().encode() + b"\n"

    @property
    def file_bytes(self) -> int:
        return len(self.line) + sum(self.sizes) + DIGEST_BYTES


def write(folder: Path, header: ChunkHeader, kv_chunk: KVChunk) -> Path:
    """Write a new file atomically, readable only by its owner, and return its path.

    There is no fsync, because the checksum detects what a crash leaves.
    """
    descriptor, name = tempfile.mkstemp(".partial", "", folder)
    try:
        with os.fdopen(descriptor, "wb") as file:
            digest = hashlib.sha256()
            for part in [memoryview(header.line), *(buffer.data for buffer in kv_chunk.buffers)]:
                digest.update(part)
                file.write(part)
            file.write(digest.digest())
        return Path(name).rename(folder / f"{uuid.uuid4().hex}.piece")
    finally:
        Path(name).unlink(missing_ok=True)


def read_header(path: Path) -> ChunkHeader:
    """Read a header without verifying it. Raises ValueError for another kind of file or format."""
    with path.open("rb") as file:
        return ChunkHeader.model_validate_json(file.readline(LONGEST_HEADER_BYTES))


def read(path: Path, header: ChunkHeader) -> KVChunk:
    """Read a KV chunk. Raises ValueError unless the file is intact and has that header."""
    content = np.fromfile(path, np.uint8)
    body, digest = content[:-DIGEST_BYTES], content[-DIGEST_BYTES:]
    line = header.line
    if (
        hashlib.sha256(body.data).digest() != digest.tobytes()
        or body[: len(line)].tobytes() != line
    ):
        raise ValueError(f"the file {path} is damaged")
    buffers = np.split(body, list(itertools.accumulate([len(line), *header.sizes])))[1:-1]
    has_snapshot = header.label.exact is not None
    return KVChunk(header.start, header.end, has_snapshot, header.description, buffers)
