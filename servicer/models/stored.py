"""The models on this machine's disk."""

import contextlib
import json
import shutil
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import huggingface_hub
from huggingface_hub.errors import CacheNotFound

from servicer.config import ModelConfig
from servicer.models import copies
from servicer.models.source import is_folder
from servicer.models.weight_files import WEIGHTS


@dataclass(frozen=True, slots=True)
class StoredModel:
    model: str
    # A folder is the user's own, and the Hub's cache is shared with other programs.
    kind: Literal["folder", "Hub cache", "copy", "partial copy"]
    size: int
    path: str


def stored_models(configs: Sequence[ModelConfig]) -> list[StoredModel]:
    """Of folders, only those that `configs` name are known."""
    folders = dict.fromkeys(config.model for config in configs if is_folder(config.model))
    found = [
        StoredModel(f, "folder", _size(Path(f).glob("*")), f) for f in folders if Path(f).is_dir()
    ]
    with contextlib.suppress(CacheNotFound):
        for repository in huggingface_hub.scan_cache_dir().repos:
            path = repository.repo_path
            if repository.repo_type == "model" and any(path.glob(f"snapshots/*/{WEIGHTS}")):
                size = repository.size_on_disk
                found.append(StoredModel(repository.repo_id, "Hub cache", size, str(path)))
    known = {copies.shelf_of(config): config.model for config in configs}
    for shelf in copies.shelves().glob("*/"):
        if versions := list(shelf.iterdir()):
            is_whole = any(version.suffix != copies.PARTIAL for version in versions)
            name, size = known.get(shelf) or _label(shelf), _size(shelf.rglob("*"))
            found.append(
                StoredModel(name, "copy" if is_whole else "partial copy", size, str(shelf))
            )
    return sorted(found, key=lambda stored: (stored.model, stored.kind))


def remove(stored: StoredModel) -> None:
    if stored.kind == "folder":
        raise ValueError("a user's own folder is never deleted")
    if stored.kind == "Hub cache":
        cache = huggingface_hub.scan_cache_dir()
        own = [repo for repo in cache.repos if str(repo.repo_path) == stored.path]
        cache.delete_revisions(*(r.commit_hash for repo in own for r in repo.revisions)).execute()
    else:
        shutil.rmtree(stored.path)


def _label(shelf: Path) -> str:
    """A copy that release 0.1 made has none, and goes by its folder's name."""
    with contextlib.suppress(OSError, ValueError, KeyError):
        return str(json.loads(shelf.with_suffix(".json").read_bytes())["model"])
    return shelf.name


def _size(paths: Iterable[Path]) -> int:
    return sum(path.stat().st_size for path in paths if path.is_file())
