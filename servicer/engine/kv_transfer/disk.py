"""The disk tier of the prefix cache: a folder of KV chunk files for each model.

The folder is the only record, so a worker and its replacement can share it. A file's modification
time says when it was last used.
"""

import contextlib
import dataclasses
import errno
import hashlib
import os
import shutil
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from servicer.engine.kv_transfer import chunk_file
from servicer.engine.kv_transfer.chunk_file import ChunkHeader, ChunkLabel
from servicer.models.digests import cache_folder, short_hash
from servicer.protocol.kv_transfer import KVChunk, Prefix
from servicer.protocol.prefix_keys import BLOCK_TOKENS, CachedPrefixes

MIN_FREE_BYTES = 1 << 30


def root_folder() -> Path:
    return cache_folder() / "prompts"


def folder_of(model: str) -> Path:
    return root_folder() / short_hash(model)


def empty(folder: Path) -> int:
    """Delete the folder's files, and return the bytes freed."""
    freed = 0
    for path in filter(Path.is_file, folder.glob("*")):
        with contextlib.suppress(FileNotFoundError):
            size = path.stat().st_size
            path.unlink()
            freed += size
    return freed


def snapshot_start(prefix: Prefix) -> int:
    """Return the first token in the file that has the prefix's state snapshot."""
    return max(0, len(prefix) - 1) // BLOCK_TOKENS * BLOCK_TOKENS


@dataclass(eq=False)
class _CacheFile:
    name: str
    size: int
    used_ns: int
    # None for a file that this engine cannot use, which stays until it is evicted.
    header: ChunkHeader | None


class DiskCache:
    """One model's folder, kept within `size` bytes by evicting the least recently used files.

    Every method blocks, and any thread may call it.
    """

    def __init__(self, model: str, fingerprint: str, size: int, *, rewindable: bool) -> None:
        self.nbytes = 0
        self.listed = CachedPrefixes()
        self.size = size
        self._folder = folder_of(model)
        self._fingerprint = fingerprint
        self._rewindable = rewindable
        self._lock = threading.Lock()
        self._has_changed = False
        self._files: dict[str, _CacheFile] = {}
        # By prefix key: the file with that block, and the files with a state snapshot just after
        # it.
        self._blocks: dict[int, _CacheFile] = {}
        self._snapshots: dict[int, list[_CacheFile]] = {}
        self._make_folder()
        with self._synced():
            self._evict_for(0, time.time_ns())

    def matched_tokens(self, prefix: Prefix) -> int:
        """Return how many tokens of the prefix can be restored.

        Their files are marked as used, so that they are not evicted before they are read.
        """
        with self._synced():
            ends = (file.header.end for file in self._snapshots_on(prefix) if file.header)
            length = self._covered(prefix) if self._rewindable else max(ends, default=0)
            self._touch_all(prefix.cut(length), time.time_ns())
            return length

    def read(self, prefix: Prefix, position: int) -> KVChunk | None:
        """Return the KV chunk with the token at `position`, if there is one.

        A damaged file raises an error and is deleted, so that it is written again.
        """
        limit = len(prefix) if self._rewindable else snapshot_start(prefix)
        with self._lock:
            if position < limit:
                file = self._blocks.get(prefix.keys[position // BLOCK_TOKENS])
            else:
                file = self._snapshot_at(prefix)
        if file is None or file.header is None:
            return None
        try:
            kv_chunk = chunk_file.read(self._folder / file.name, file.header)
        except (OSError, ValueError):
            with self._synced():
                self._delete(file)
            raise
        if kv_chunk.has_snapshot:
            return kv_chunk
        wanted_keys = prefix.keys[kv_chunk.start // BLOCK_TOKENS :]
        pairs = zip(file.header.label.keys, wanted_keys, strict=False)
        end = kv_chunk.start + BLOCK_TOKENS * sum(stored == wanted for stored, wanted in pairs)
        return dataclasses.replace(kv_chunk, end=min(end, limit))

    def use(self, prefix: Prefix, now_ns: int, kv_chunk_tokens: int) -> list[tuple[int, int]]:
        """Mark the prefix's files as used, and return the range of each missing KV chunk."""
        limit = len(prefix) if self._rewindable else snapshot_start(prefix)
        missing: list[tuple[int, int]] = []
        with self._synced():
            keys = prefix.keys[: limit // BLOCK_TOKENS]
            for number, key in enumerate(keys):
                if key in self._blocks:
                    continue
                start = number * BLOCK_TOKENS
                if missing and missing[-1][1] == start and start - missing[-1][0] < kv_chunk_tokens:
                    missing[-1] = (missing[-1][0], start + BLOCK_TOKENS)
                else:
                    missing.append((start, start + BLOCK_TOKENS))
            if not self._rewindable and limit and not self._snapshot_at(prefix):
                missing.append((limit, len(prefix)))
            self._touch_all(prefix, now_ns)
        return missing

    def write(self, prefix: Prefix, kv_chunk: KVChunk, now_ns: int) -> bool:
        """Store a KV chunk, and return whether it fit beside the prefix's earlier chunks."""
        label = ChunkLabel(fingerprint=self._fingerprint)
        if kv_chunk.has_snapshot:
            label.anchor = _anchor(prefix)
            label.exact = _exact_key(prefix, len(prefix))
        else:
            label.keys = prefix.keys[kv_chunk.start // BLOCK_TOKENS : kv_chunk.end // BLOCK_TOKENS]
        header = ChunkHeader.of(kv_chunk, label)
        self._make_folder()
        with self._lock:
            if not self._evict_for(header.file_bytes, now_ns - len(prefix)):
                return False
        if shutil.disk_usage(self._folder).free < MIN_FREE_BYTES + header.file_bytes:
            raise OSError(errno.ENOSPC, "The disk is nearly full")
        path = chunk_file.write(self._folder, header, kv_chunk)
        with self._lock:
            if path.name not in self._files:
                self._add(_CacheFile(path.name, header.file_bytes, 0, header))
            self._touch(self._files[path.name], now_ns)
        return True

    def refresh(self) -> None:
        """Bring `listed` and `nbytes` up to date with the folder."""
        with self._synced():
            pass

    def _make_folder(self) -> None:
        self._folder.mkdir(0o700, parents=True, exist_ok=True)
        self._folder.chmod(0o700)

    @contextlib.contextmanager
    def _synced(self) -> Iterator[None]:
        """Hold the lock: first index other processes' changes, and afterward update `listed`."""
        with self._lock:
            names = set(os.listdir(self._folder) if self._folder.is_dir() else ())  # noqa: PTH208
            for name in self._files.keys() - names:
                self._forget(self._files[name])
            for name in names - self._files.keys():
                with contextlib.suppress(OSError):
                    self._index_file(self._folder / name)
            yield
            if self._has_changed:
                keys = frozenset(self._blocks if self._rewindable else self._snapshots)
                self.listed = CachedPrefixes(self.listed.version + 1, keys)
                self._has_changed = False

    def _index_file(self, path: Path) -> None:
        if not path.is_file():
            return
        stat = path.stat()
        header = None
        with contextlib.suppress(ValueError):
            header = chunk_file.read_header(path) if path.suffix == ".piece" else None
        is_ours = header and header.label.fingerprint == self._fingerprint
        # A time in the future would protect the file from eviction for ever.
        used_ns = min(stat.st_mtime_ns, time.time_ns())
        self._add(_CacheFile(path.name, stat.st_size, used_ns, header if is_ours else None))

    def _add(self, file: _CacheFile) -> None:
        self._files[file.name] = file
        self._has_changed = True
        self.nbytes += file.size
        if file.header:
            label = file.header.label
            self._blocks |= dict.fromkeys(label.keys, file)
            if label.anchor is not None:
                self._snapshots.setdefault(label.anchor, []).append(file)

    def _forget(self, file: _CacheFile) -> None:
        if self._files.pop(file.name, None) is None:
            return
        self.nbytes -= file.size
        self._has_changed = True
        if file.header:
            label = file.header.label
            for key in label.keys:
                if self._blocks.get(key) is file:
                    del self._blocks[key]
            if label.anchor is not None:
                near = self._snapshots.pop(label.anchor)
                left = [other for other in near if other.name != file.name]
                if left:
                    self._snapshots[label.anchor] = left

    def _delete(self, file: _CacheFile) -> None:
        with contextlib.suppress(OSError):
            (self._folder / file.name).unlink()
        self._forget(file)

    def _touch_all(self, prefix: Prefix, now_ns: int) -> None:
        files = {self._blocks.get(key) for key in prefix.keys}
        if not self._rewindable and len(prefix) > BLOCK_TOKENS:
            # The first snapshot is likely at the end of a system prompt. Those between are old
            # turns.
            files |= {self._snapshot_at(prefix), next(self._snapshots_on(prefix), None)}
        for file in filter(None, files):
            self._touch(file, now_ns)

    def _touch(self, file: _CacheFile, now_ns: int) -> None:
        """Mark a file as used.

        Later chunks count as a little older, so eviction starts at the end.
        """
        file.used_ns = now_ns - (file.header.start if file.header else 0)
        with contextlib.suppress(OSError):
            os.utime(self._folder / file.name, ns=(file.used_ns, file.used_ns))

    def _evict_for(self, size: int, used_before_ns: int) -> bool:
        """Evict old files so that `size` more bytes fit. If too few are old enough, evict none."""
        excess = self.nbytes + size - self.size
        if excess <= 0:
            return True
        victims = []
        for file in sorted(self._files.values(), key=lambda file: file.used_ns):
            if excess > 0 and file.used_ns < used_before_ns:
                excess -= file.size
                victims.append(file)
        if excess > 0:
            return False
        for file in victims:
            self._delete(file)
        return True

    def _covered(self, prefix: Prefix) -> int:
        """Return how many leading tokens of the prefix have their blocks on disk."""
        missing = (n for n, key in enumerate(prefix.keys) if key not in self._blocks)
        return BLOCK_TOKENS * next(missing, len(prefix.keys))

    def _snapshots_on(self, prefix: Prefix) -> Iterator[_CacheFile]:
        """Yield the prefix's restorable state snapshots, in the order of their blocks."""
        for key in prefix.keys[: self._covered(prefix) // BLOCK_TOKENS]:
            for file in self._snapshots.get(key, ()):
                header = file.header
                is_within = header and header.start < header.end <= len(prefix)
                if header and is_within and header.label.exact == _exact_key(prefix, header.end):
                    yield file

    def _snapshot_at(self, prefix: Prefix) -> _CacheFile | None:
        if not snapshot_start(prefix):
            return None  # a file is found by the block before it, and this prefix has none
        exact = _exact_key(prefix, len(prefix))
        near = self._snapshots.get(_anchor(prefix), ())
        return next(
            (file for file in near if file.header and file.header.label.exact == exact), None
        )


def _anchor(prefix: Prefix) -> int:
    """Return the key of the block before the prefix's state snapshot file."""
    return prefix.keys[snapshot_start(prefix) // BLOCK_TOKENS - 1]


def _exact_key(prefix: Prefix, length: int) -> int:
    """Return a hash of exactly the first `length` tokens, a partial last block included."""
    blocks = (length - 1) // BLOCK_TOKENS
    tail = prefix.tokens[blocks * BLOCK_TOKENS : length].astype("<i4").tobytes()
    before = prefix.keys[blocks - 1].to_bytes(8) if blocks else b""
    return int.from_bytes(hashlib.blake2b(before + tail, digest_size=8).digest())
