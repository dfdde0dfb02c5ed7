"""Hashes of files and of names, and the cache folder whose entries they name."""

import contextlib
import hashlib
import json
import os
from pathlib import Path

from servicer.protocol.progress import note_progress

# A file is read in blocks of this size. One that takes more than a block counts as large.
BLOCK_BYTES = 16 << 20


def digest(path: Path) -> str:
    """A file's SHA-256. That of a large file is kept for as long as the file is untouched."""
    stat = path.stat()
    stamp = f"{path.name} {stat.st_ino} {stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}"
    note = cache_folder() / "digests-v1" / short_hash(stamp)
    with contextlib.suppress(OSError, ValueError):
        return str(json.loads(note.read_bytes()))
    with path.open("rb") as file:
        hasher = hashlib.sha256()
        while block := file.read(BLOCK_BYTES):
            hasher.update(block)
            note_progress()
    found = hasher.hexdigest()
    if stat.st_size > BLOCK_BYTES:
        with contextlib.suppress(OSError):
            note.parent.mkdir(parents=True, exist_ok=True)
            note.write_text(json.dumps(found))
    return found


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "mlx-fleet"


def short_hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]
