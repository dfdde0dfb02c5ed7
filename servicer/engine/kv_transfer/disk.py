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
from servicer.protocol.kv_transfer import Opening, Piece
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


def checkpoint_start(opening: Opening) -> int:
    """The file with an opening's checkpoint also has the tokens from here on."""
    return max(0, len(opening) - 1) // BLOCK_TOKENS * BLOCK_TOKENS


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
        self._checkpoints: dict[int, list[_File]] = {}
        self._make_folder()
        with self._catalog():
            self._make_room(0, time.time_ns())

    def reach(self, opening: Opening) -> int:
        """It counts as a use, so that what is about to be read is not the next to go."""
        with self._catalog():
            ends = (file.header.end for file in self._checkpoints_on(opening) if file.header)
            length = self._covered(opening) if self._rewindable else max(ends, default=0)
            self._touch_all(opening.cut(length), time.time_ns())
            return length

    def read(self, opening: Opening, place: int) -> Piece | None:
        """A damaged file is deleted, so that it is written again."""
        limit = len(opening) if self._rewindable else checkpoint_start(opening)
        with self._lock:
            if place < limit:
                file = self._blocks.get(opening.keys[place // BLOCK_TOKENS])
            else:
                file = self._checkpoint_at(opening)
        if file is None or file.header is None:
            return None
        try:
            piece = chunk_file.read(self._folder / file.name, file.header)
        except (OSError, ValueError):
            with self._catalog():
                self._delete(file)
            raise
        if piece.has_checkpoint:
            return piece
        own = zip(file.header.label.keys, opening.keys[piece.start // BLOCK_TOKENS :], strict=False)
        end = piece.start + BLOCK_TOKENS * sum(first == second for first, second in own)
        return dataclasses.replace(piece, end=min(end, limit))

    def use(self, opening: Opening, now_ns: int, piece_tokens: int) -> list[tuple[int, int]]:
        """Mark what it has of the opening as used, and list the start and end of what it lacks."""
        limit = len(opening) if self._rewindable else checkpoint_start(opening)
        lacking: list[tuple[int, int]] = []
        with self._catalog():
            keys = opening.keys[: limit // BLOCK_TOKENS]
            for start in (
                n * BLOCK_TOKENS for n, key in enumerate(keys) if key not in self._blocks
            ):
                first, end = lacking[-1] if lacking else (0, -1)
                goes_on = end == start and end - first < piece_tokens
                lacking[len(lacking) - goes_on :] = [
                    (first if goes_on else start, start + BLOCK_TOKENS)
                ]
            if not self._rewindable and limit and not self._checkpoint_at(opening):
                lacking.append((limit, len(opening)))
            self._touch_all(opening, now_ns)
        return lacking

    def write(self, opening: Opening, piece: Piece, now_ns: int) -> bool:
        """Say whether there was room, without taking it from the opening's earlier pieces."""
        label = Label(fingerprint=self._fingerprint)
        if piece.has_checkpoint:
            label.anchor, label.exact = _anchor(opening), _exact_key(opening, len(opening))
        else:
            label.keys = opening.keys[piece.start // BLOCK_TOKENS : piece.end // BLOCK_TOKENS]
        header = Header.of(piece, label)
        self._make_folder()
        with self._lock:
            if not self._make_room(header.file_bytes, now_ns - len(opening)):
                return False
        if shutil.disk_usage(self._folder).free < LEAST_FREE_BYTES + header.file_bytes:
            raise OSError(errno.ENOSPC, "The disk is nearly full")
        path = chunk_file.write(self._folder, header, piece)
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
                keys = frozenset(self._blocks if self._rewindable else self._checkpoints)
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
                self._checkpoints.setdefault(label.anchor, []).append(file)

    def _forget(self, file: _File) -> None:
        if self._files.pop(file.name, None) is None:
            return
        self.nbytes, self._has_changed = self.nbytes - file.size, True
        if label := file.header and file.header.label:
            for key in label.keys:
                if self._blocks.get(key) is file:
                    del self._blocks[key]
            if label.anchor is not None:
                near = self._checkpoints.pop(label.anchor)
                left = [other for other in near if other.name != file.name]
                self._checkpoints |= {label.anchor: left} if left else {}

    def _delete(self, file: _File) -> None:
        with contextlib.suppress(OSError):
            (self._folder / file.name).unlink()
        self._forget(file)

    def _touch_all(self, opening: Opening, now_ns: int) -> None:
        files = {self._blocks.get(key) for key in opening.keys}
        if not self._rewindable and len(opening) > BLOCK_TOKENS:
            # The first is likely at the end of a system prompt. The others are old turns.
            files |= {self._checkpoint_at(opening), next(self._checkpoints_on(opening), None)}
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

    def _covered(self, opening: Opening) -> int:
        lacking = (n for n, key in enumerate(opening.keys) if key not in self._blocks)
        return BLOCK_TOKENS * next(lacking, len(opening.keys))

    def _checkpoints_on(self, opening: Opening) -> Iterator[_File]:
        """Those that can be restored, shortest first, but for their order within a block."""
        for key in opening.keys[: self._covered(opening) // BLOCK_TOKENS]:
            for file in self._checkpoints.get(key, ()):
                header = file.header
                is_within = header and header.start < header.end <= len(opening)
                if header and is_within and header.label.exact == _exact_key(opening, header.end):
                    yield file

    def _checkpoint_at(self, opening: Opening) -> _File | None:
        if not checkpoint_start(opening):
            return None  # a file is found by the block before it, and so short a prefix has none
        exact = _exact_key(opening, len(opening))
        near = self._checkpoints.get(_anchor(opening), ())
        return next(
            (file for file in near if file.header and file.header.label.exact == exact), None
        )


def _anchor(opening: Opening) -> int:
    return opening.keys[checkpoint_start(opening) // BLOCK_TOKENS - 1]


def _exact_key(opening: Opening, length: int) -> int:
    blocks = (length - 1) // BLOCK_TOKENS
    tail = opening.tokens[blocks * BLOCK_TOKENS : length].astype("<i4").tobytes()
    before = opening.keys[blocks - 1].to_bytes(8) if blocks else b""
    return int.from_bytes(hashlib.blake2b(before + tail, digest_size=8).digest())
