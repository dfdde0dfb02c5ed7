"""The file format of a KV chunk."""

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from servicer.engine.kv_transfer import chunk_file
from servicer.protocol.kv_transfer import KVChunk

BUFFERS = [np.arange(size, dtype=np.uint8) for size in (24, 0, 7)]


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    kv_chunk = KVChunk(16, 32, False, "layout", BUFFERS)
    header = chunk_file.ChunkHeader.of(
        kv_chunk, chunk_file.ChunkLabel(fingerprint="weights", keys=[1, 2])
    )
    return chunk_file.write(tmp_path_factory.mktemp("chunks"), header, kv_chunk)


def read(path):
    return chunk_file.read(path, chunk_file.read_header(path))


def test_a_file_gives_back_what_was_written(written):
    kv_chunk = read(written)
    assert (kv_chunk.start, kv_chunk.end, kv_chunk.description) == (16, 32, "layout")
    assert [own.tolist() for own in kv_chunk.buffers] == [own.tolist() for own in BUFFERS]


@given(st.integers(0, 230), st.integers(0, 300), st.binary(max_size=4))
def test_a_file_with_any_bytes_changed_cut_or_added_is_refused(written, position, cut, added):
    whole = written.read_bytes()
    changed = whole[:position] + added + whole[position + cut :]
    assume(changed != whole)
    (path := written.with_name("changed")).write_bytes(changed)
    with pytest.raises(ValueError, match=r"damaged|validation error"):
        read(path)
