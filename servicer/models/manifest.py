"""All that the Macs of a group must agree on about a model's files, none of them having all."""

import contextlib
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from servicer.config import ModelConfig
from servicer.models import copies, hub, source
from servicer.models.weight_files import Headers


class Manifest(BaseModel):
    format: Literal[1] = 1
    # By file.
    sizes: dict[str, int]
    digests: dict[str, str]
    headers: Headers
    # Set if the Hub has these files.
    commit: str | None = None

    @property
    def version(self) -> str:
        return copies.version_of(self.digests)


def from_hub(config: ModelConfig) -> Manifest:
    """No weights are downloaded. It is kept, so that the Hub is asked once for each commit."""
    folder = source.fetch(config, weights=False)
    commit = folder.name
    name = copies.short_hash(f"{config.model} {commit} {config.trust_remote_code}")
    note = copies.cache_folder() / "manifests" / f"{name}.json"
    with contextlib.suppress(OSError, ValueError):
        return Manifest.model_validate_json(note.read_bytes())
    files = hub.weight_files(config.model, commit)
    others = [
        path
        for path in source.model_files(folder, config)
        if path.parent == folder and path.name not in files
    ]
    manifest = Manifest(
        sizes={p.name: p.stat().st_size for p in others} | {n: f.size for n, f in files.items()},
        digests={p.name: copies.digest(p) for p in others}
        | {name: file.digest for name, file in files.items()},
        headers={name: file.tensors for name, file in files.items()},
        commit=commit,
    )
    with contextlib.suppress(OSError):
        note.parent.mkdir(parents=True, exist_ok=True)
        note.write_text(manifest.model_dump_json())
    return manifest


def find_files(config: ModelConfig, manifest: Manifest, names: list[str]) -> Path | None:
    """A folder on this machine with those files. This reads each that it has not seen before."""
    folders = [
        copies.local_folder(config),
        copies.partial_folder(config, manifest.version),
        hub.cached(config.model, manifest.commit, names) if manifest.commit else None,
    ]
    return next((f for f in folders if f and has_files(f, manifest, names)), None)


def has_files(folder: Path, manifest: Manifest, names: list[str]) -> bool:
    with contextlib.suppress(OSError):
        is_there = all((folder / name).stat().st_size == manifest.sizes[name] for name in names)
        return is_there and all(copies.digest(folder / n) == manifest.digests[n] for n in names)
    return False
