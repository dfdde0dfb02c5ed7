"""One model's folder of pieces, within a size. Every method blocks, and any thread may call it.

The folder is the only record, so a worker and its replacement can share it. A file's time says
when it was last used.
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
from servicer.engine.kv_transfer.chunk_file import Header, Label
from servicer.models.copies import cache_folder, short_hash
from servicer.protocol.kv_transfer import KVChunk, Prefix
from servicer.protocol.prefix_keys import BLOCK_TOKENS, CachedPrefixes

LEAST_FREE_BYTES = 1 << 30


def root_folder() -> Path:
    return cache_folder() / "prompts"


def folder_of(model: str) -> Path:
    return root_folder() / short_hash(model)


def empty(folder: Path) -> int:
    """Delete the folder's files, and return the bytes freed."""
    freed = 0
    for path in folder.glob("*"):
        with contextlib.suppress(FileNotFoundError, IsADirectoryError):
            size = path.stat().st_size
            path.unlink()
            freed += size
    return freed


def snapshot_start(prefix: Prefix) -> int:
    """The file with an opening's checkpoint also has the tokens from here on."""
    return max(0, len(prefix) - 1) // BLOCK_TOKENS * BLOCK_TOKENS


@dataclass(eq=False)
class _File:
    name: str
    size: int
    used_ns: int
    # None for a file that is of no use here, and only waits for its turn to go.
    header: Header | None


class DiskCache:
    def __init__(self, model: str, fingerprint: str, size: int, *, rewindable: bool) -> None:
        self.nbytes = 0
        self.listed = CachedPrefixes()
        self._folder, self._fingerprint, self.size = folder_of(model), fingerprint, size
        self._rewindable = rewindable
        self._lock, self._has_changed = threading.Lock(), False
        self._files: dict[str, _File] = {}
        # By prefix key: the file with that block, and those with a checkpoint just after it.
        self._blocks: dict[int, _File] = {}
        self._snapshots: dict[int, list[_File]] = {}
        self._make_folder()
        with self._catalog():
            self._make_room(0, time.time_ns())

    def reach(self, prefix: Prefix) -> int:
        """It counts as a use, so that what is about to be read is not the next to go."""
        with self._catalog():
            ends = (file.header.end for file in self._snapshots_on(prefix) if file.header)
            length = self._covered(prefix) if self._rewindable else max(ends, default=0)
            self._touch_all(prefix.cut(length), time.time_ns())
            return length

    def read(self, prefix: Prefix, place: int) -> KVChunk | None:
        """A damaged file is deleted, so that it is written again."""
        limit = len(prefix) if self._rewindable else snapshot_start(prefix)
        with self._lock:
            if place < limit:
                file = self._blocks.get(prefix.keys[place // BLOCK_TOKENS])
            else:
                file = self._snapshot_at(prefix)
        if file is None or file.header is None:
            return None
        try:
            kv_chunk = chunk_file.read(self._folder / file.name, file.header)
        except (OSError, ValueError):
            with self._catalog():
                self._delete(file)
            raise
        if kv_chunk.has_snapshot:
            return kv_chunk
        own = zip(
            file.header.label.keys, prefix.keys[kv_chunk.start // BLOCK_TOKENS :], strict=False
        )
        end = kv_chunk.start + BLOCK_TOKENS * sum(first == second for first, second in own)
        return dataclasses.replace(kv_chunk, end=min(end, limit))

    def use(self, prefix: Prefix, now_ns: int, kv_chunk_tokens: int) -> list[tuple[int, int]]:
        """Mark what it has of the opening as used, and list the start and end of what it lacks."""
        limit = len(prefix) if self._rewindable else snapshot_start(prefix)
        lacking: list[tuple[int, int]] = []
        with self._catalog():
            keys = prefix.keys[: limit // BLOCK_TOKENS]
            for start in (
                n * BLOCK_TOKENS for n, key in enumerate(keys) if key not in self._blocks
            ):
                first, end = lacking[-1] if lacking else (0, -1)
                goes_on = end == start and end - first < kv_chunk_tokens
                lacking[len(lacking) - goes_on :] = [
                    (first if goes_on else start, start + BLOCK_TOKENS)
                ]
            if not self._rewindable and limit and not self._snapshot_at(prefix):
                lacking.append((limit, len(prefix)))
            self._touch_all(prefix, now_ns)
        return lacking

    def write(self, prefix: Prefix, kv_chunk: KVChunk, now_ns: int) -> bool:
        """Say whether there was room, without taking it from the opening's earlier pieces."""
        label = Label(fingerprint=self._fingerprint)
        if kv_chunk.has_snapshot:
            label.anchor, label.exact = _anchor(prefix), _exact_key(prefix, len(prefix))
        else:
            label.keys = prefix.keys[kv_chunk.start // BLOCK_TOKENS : kv_chunk.end // BLOCK_TOKENS]
        header = Header.of(kv_chunk, label)
        self._make_folder()
        with self._lock:
            if not self._make_room(header.file_bytes, now_ns - len(prefix)):
                return False
        if shutil.disk_usage(self._folder).free < LEAST_FREE_BYTES + header.file_bytes:
            raise OSError(errno.ENOSPC, "The disk is nearly full")
        path = chunk_file.write(self._folder, header, kv_chunk)
        with self._lock:
            if path.name not in self._files:
                self._add(_File(path.name, header.file_bytes, 0, header))
            self._touch(self._files[path.name], now_ns)
        return True

    def refresh(self) -> None:
        with self._catalog():
            pass

    def _make_folder(self) -> None:
        self._folder.mkdir(0o700, parents=True, exist_ok=True)
        self._folder.chmod(0o700)

    @contextlib.contextmanager
    def _catalog(self) -> Iterator[None]:
        """Learn what others have changed in the folder, and afterward list what it has."""
        with self._lock:
            names = set(os.listdir(self._folder) if self._folder.is_dir() else ())  # noqa: PTH208
            for name in self._files.keys() - names:
                self._forget(self._files[name])
            for name in names - self._files.keys():
                with contextlib.suppress(OSError):
                    self._meet(self._folder / name)
            yield
            if self._has_changed:
                keys = frozenset(self._blocks if self._rewindable else self._snapshots)
                self.listed, self._has_changed = (
                    CachedPrefixes(self.listed.version + 1, keys),
                    False,
                )

    def _meet(self, path: Path) -> None:
        if not path.is_file():
            return
        stat, header = path.stat(), None
        with contextlib.suppress(ValueError):
            header = chunk_file.read_header(path) if path.suffix == ".piece" else None
        is_ours = header and header.label.fingerprint == self._fingerprint
        # A time in the future would keep it for ever.
        used_ns = min(stat.st_mtime_ns, time.time_ns())
        self._add(_File(path.name, stat.st_size, used_ns, header if is_ours else None))

    def _add(self, file: _File) -> None:
        self._files[file.name], self._has_changed = file, True
        self.nbytes += file.size
        if label := file.header and file.header.label:
            self._blocks |= dict.fromkeys(label.keys, file)
            if label.anchor is not None:
                self._snapshots.setdefault(label.anchor, []).append(file)

    def _forget(self, file: _File) -> None:
        if self._files.pop(file.name, None) is None:
            return
        self.nbytes, self._has_changed = self.nbytes - file.size, True
        if label := file.header and file.header.label:
            for key in label.keys:
                if self._blocks.get(key) is file:
                    del self._blocks[key]
            if label.anchor is not None:
                near = self._snapshots.pop(label.anchor)
                left = [other for other in near if other.name != file.name]
                self._snapshots |= {label.anchor: left} if left else {}

    def _delete(self, file: _File) -> None:
        with contextlib.suppress(OSError):
            (self._folder / file.name).unlink()
        self._forget(file)

    def _touch_all(self, prefix: Prefix, now_ns: int) -> None:
        files = {self._blocks.get(key) for key in prefix.keys}
        if not self._rewindable and len(prefix) > BLOCK_TOKENS:
            # The first is likely at the end of a system prompt. The others are old turns.
            files |= {self._snapshot_at(prefix), next(self._snapshots_on(prefix), None)}
        for file in filter(None, files):
            self._touch(file, now_ns)

    def _touch(self, file: _File, now_ns: int) -> None:
        """A later piece counts as a little older, so that a conversation goes from its end."""
        file.used_ns = now_ns - (file.header.start if file.header else 0)
        with contextlib.suppress(OSError):
            os.utime(self._folder / file.name, ns=(file.used_ns, file.used_ns))

    def _make_room(self, size: int, used_before_ns: int) -> bool:
        excess, doomed = self.nbytes + size - self.size, []
        for file in sorted(self._files.values(), key=lambda f: f.used_ns) if excess > 0 else ():
            if excess > 0 and file.used_ns < used_before_ns:
                excess -= file.size
                doomed.append(file)
        for file in doomed if excess <= 0 else ():
            self._delete(file)
        return excess <= 0

    def _covered(self, prefix: Prefix) -> int:
        lacking = (n for n, key in enumerate(prefix.keys) if key not in self._blocks)
        return BLOCK_TOKENS * next(lacking, len(prefix.keys))

    def _snapshots_on(self, prefix: Prefix) -> Iterator[_File]:
        """Those that can be restored, shortest first, but for their order within a block."""
        for key in prefix.keys[: self._covered(prefix) // BLOCK_TOKENS]:
            for file in self._snapshots.get(key, ()):
                header = file.header
                is_within = header and header.start < header.end <= len(prefix)
                if header and is_within and header.label.exact == _exact_key(prefix, header.end):
                    yield file

    def _snapshot_at(self, prefix: Prefix) -> _File | None:
        if not snapshot_start(prefix):
            return None  # a file is found by the block before it, and so short a prefix has none
        exact = _exact_key(prefix, len(prefix))
        near = self._snapshots.get(_anchor(prefix), ())
        return next(
            (file for file in near if file.header and file.header.label.exact == exact), None
        )


def _anchor(prefix: Prefix) -> int:
    return prefix.keys[snapshot_start(prefix) // BLOCK_TOKENS - 1]


def _exact_key(prefix: Prefix, length: int) -> int:
    blocks = (length - 1) // BLOCK_TOKENS
    tail = prefix.tokens[blocks * BLOCK_TOKENS : length].astype("<i4").tobytes()
    before = prefix.keys[blocks - 1].to_bytes(8) if blocks else b""
    return int.from_bytes(hashlib.blake2b(before + tail, digest_size=8).digest())
