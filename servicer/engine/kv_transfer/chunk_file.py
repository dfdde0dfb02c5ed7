"""A piece as a file: a line of JSON, the buffers, and the SHA-256 of all that."""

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


class Label(BaseModel):
    """Which state a file has."""

    fingerprint: str
    # The prefix keys of its blocks. A file with a checkpoint has instead the key of the block
    # before it, and a key of all its tokens.
    keys: list[int] = []
    anchor: int | None = None
    exact: int | None = None


class Header(BaseModel):
    # It also stands for how the executor lays out and quantises the buffers.
    format: Literal[1]
    label: Label
    start: int
    end: int
    description: str
    sizes: list[int]

    @classmethod
    def of(cls, kv_chunk: KVChunk, label: Label) -> "Header":
        sizes = [buffer.nbytes for buffer in kv_chunk.buffers]
        start, end, description = kv_chunk.start, kv_chunk.end, kv_chunk.description
        return cls(
            format=1, label=label, start=start, end=end, description=description, sizes=sizes
        )

    @property
    def line(self) -> bytes:
        return self.model_dump_json().encode() + b"\n"

    @property
    def file_bytes(self) -> int:
        return len(self.line) + sum(self.sizes) + DIGEST_BYTES


def write(folder: Path, header: Header, kv_chunk: KVChunk) -> Path:
    """Only its owner can read it. There is no fsync, as the checksum finds what a crash left."""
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


def read_header(path: Path) -> Header:
    """It is not checked yet. Raises ValueError for a file of another kind or format."""
    with path.open("rb") as file:
        return Header.model_validate_json(file.readline(LONGEST_HEADER_BYTES))


def read(path: Path, header: Header) -> KVChunk:
    """Raises ValueError unless the file is whole, and has that header."""
    content = np.fromfile(path, np.uint8)
    body, digest, line = content[:-DIGEST_BYTES], content[-DIGEST_BYTES:], header.line
    if (
        hashlib.sha256(body.data).digest() != digest.tobytes()
        or body[: len(line)].tobytes() != line
    ):
        raise ValueError(f"the file {path} is damaged")
    buffers = np.split(body, list(itertools.accumulate([len(line), *header.sizes])))[1:-1]
    has_snapshot = header.label.exact is not None
    return KVChunk(header.start, header.end, has_snapshot, header.description, buffers)
