"""Copies of a model that came from another machine. A copy has its name only once it is whole.

A Mac that runs only some of a model's layers keeps their files as a partial copy.
"""

import asyncio
import contextlib
import fcntl
import json
import os
import shutil
import tempfile
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path

from servicer.config import MAIN, ModelConfig
from servicer.models import weight_files
from servicer.models.digests import cache_folder, digest, short_hash
from servicer.models.hub import Progress
from servicer.models.source import find_local, model_files
from servicer.protocol.errors import UnavailableError
from servicer.protocol.progress import note_progress

CHUNK_BYTES = 16 << 20
PARTIAL = ".partial"
LABEL_FORMAT = 1
KEEP_SMALL_FILES_S = 24 * 3600

# From a file's name and an offset to the next bytes.
Read = Callable[[str, int], Awaitable[bytes]]


@dataclass(frozen=True, slots=True)
class LocalModelFiles:
    """A model's files on some machine."""

    folder: str
    sizes: dict[str, int]
    digests: dict[str, str]
    is_copy: bool

    @property
    def version(self) -> str:
        return version_of(self.digests)


def version_of(digests: dict[str, str]) -> str:
    return short_hash(json.dumps(digests, sort_keys=True))


def local_folder(config: ModelConfig) -> Path | None:
    """The original, or else the newest copy, if it is not cut off."""
    return find_local(config, weights=True) or newest_copy(config)


def newest_copy(config: ModelConfig) -> Path | None:
    folders = [path for path in copies_folder_of(config).glob("*") if path.suffix != PARTIAL]
    whole = [path for path in folders if path.is_dir() and weight_files.are_whole(path)]
    return max(whole, key=lambda path: path.stat().st_mtime, default=None)


def local_model_files(config: ModelConfig) -> LocalModelFiles | None:
    """The whole model on this machine. This hashes each file that it has not seen before."""
    folder = local_folder(config)
    return _describe(folder, config) if folder else None


def content_version(folder: Path, config: ModelConfig) -> str:
    """A folder's content digest. This hashes each file that it has not seen before."""
    return _describe(folder, config).version


def read_chunk(folder: str, name: str, offset: int) -> bytes:
    with (Path(folder) / name).open("rb") as file:
        file.seek(offset)
        return file.read(CHUNK_BYTES)


async def copy_model(
    config: ModelConfig,
    theirs: LocalModelFiles,
    read: Read,
    report: Progress,
    only: list[str] | None = None,
) -> Path:
    """Copy the files, or `only` some, from another machine, and then delete older copies.

    It goes on from where an earlier try stopped, and checks each file's digest.
    """
    copies_folder = copies_folder_of(config)
    copies_folder.mkdir(parents=True, exist_ok=True)
    label = {"format": LABEL_FORMAT, "model": config.model, "revision": config.revision}
    copies_folder.with_suffix(".json").write_text(json.dumps(label))
    # Two served names can stand for one model, and their workers share this machine's copy.
    with copies_folder.with_suffix(".lock").open("w") as lock:
        while True:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                note_progress()  # the worker that holds the lock has a deadline of its own
                await asyncio.sleep(0.2)
            else:
                return await _copy(config, theirs, read, report, only or list(theirs.sizes))


def keep_small_files(config: ModelConfig, partial: Path, names: list[str]) -> Path:
    """Those files of a partial copy, in a folder that is not renamed when the copy is whole."""
    kept = cache_folder() / "small-files" / copies_folder_of(config).name / partial.stem
    if not kept.is_dir():
        kept.parent.mkdir(parents=True, exist_ok=True)
        # An old revision's ingress has read its files by then.
        for older in kept.parent.iterdir():
            if older.stat().st_mtime < time.time() - KEEP_SMALL_FILES_S:
                shutil.rmtree(older, ignore_errors=True)
        with tempfile.TemporaryDirectory(dir=kept.parent) as scratch:
            for name in names:
                (path := Path(scratch, "files", name)).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(partial / name, path)
            with contextlib.suppress(OSError):  # another process has been faster
                Path(scratch, "files").rename(kept)
    return kept


def copies_root() -> Path:
    return cache_folder() / "models"


def copies_folder_of(config: ModelConfig) -> Path:
    # With and without remote code, a model has different files.
    identity = f"{config.model} {config.trust_remote_code}"
    if config.revision != MAIN:
        identity += f" {config.revision}"
    return copies_root() / short_hash(identity)


def partial_folder(config: ModelConfig, version: str) -> Path:
    return (copies_folder_of(config) / version).with_suffix(PARTIAL)


async def _copy(
    config: ModelConfig, theirs: LocalModelFiles, read: Read, report: Progress, names: list[str]
) -> Path:
    own = await asyncio.to_thread(newest_copy, config)
    if own and (await asyncio.to_thread(_describe, own, config)).version == theirs.version:
        return own
    partial = partial_folder(config, theirs.version)
    partial.mkdir(parents=True, exist_ok=True)
    sizes = {name: theirs.sizes[name] for name in names}
    total, done = sum(sizes.values()), 0
    paths = {
        name: partial.joinpath(*(step for step in name.split("/") if step != ".."))
        for name in sizes
    }
    missing = total - sum(path.stat().st_size for path in paths.values() if path.exists())
    if missing > (free := shutil.disk_usage(partial).free):
        raise UnavailableError(f"{config.name} needs {missing:,} bytes of disk; {free:,} are free.")
    for name, size in sizes.items():
        (path := paths[name]).parent.mkdir(exist_ok=True)
        with path.open("ab") as file:
            while (offset := file.tell()) < size and (chunk := await read(name, offset)):
                await asyncio.to_thread(file.write, chunk)
                report((done + file.tell()) / total)
            file.flush()
            await asyncio.to_thread(os.fsync, file)
        if await asyncio.to_thread(digest, path) != theirs.digests[name]:
            path.unlink()
            raise UnavailableError(f"The copy of {name} has a wrong checksum.")
        done += size
    for older in partial.parent.iterdir():
        if older != partial and older.is_dir():
            await asyncio.to_thread(shutil.rmtree, older)
    return partial.rename(partial.with_suffix("")) if sizes == theirs.sizes else partial


def _describe(folder: Path, config: ModelConfig) -> LocalModelFiles:
    files = {str(path.relative_to(folder)): path for path in model_files(folder, config)}
    sizes = {name: path.stat().st_size for name, path in files.items()}
    digests = {name: digest(path) for name, path in files.items()}
    return LocalModelFiles(str(folder), sizes, digests, folder.parent == copies_folder_of(config))
