"""A model's manifest: the exact content of its files, which every worker of a revision holds."""

import contextlib
from pathlib import Path
from typing import Literal, NamedTuple

from pydantic import BaseModel

from servicer.config import ModelConfig
from servicer.models import copies, hub, source, weight_files
from servicer.models.digests import cache_folder, digest, short_hash
from servicer.models.weight_files import Headers
from servicer.protocol.errors import UnavailableError


class Manifest(BaseModel):
    """The size and the SHA-256 of each file, and the tensors that the weight files have."""

    format: Literal[1] = 1
    # By file.
    sizes: dict[str, int]
    digests: dict[str, str]
    headers: Headers
    # Set if the Hub has these files.
    commit: str | None = None

    @property
    def version(self) -> str:
        """The content digest."""
        return copies.version_of(self.digests)

    @property
    def small_files(self) -> list[str]:
        """All but the weights: the configuration, the tokenizer and the template."""
        return [name for name in self.sizes if not name.endswith(".safetensors")]


class LocalManifest(NamedTuple):
    """A model's manifest on one machine, and when the files came there if they are a copy."""

    manifest: Manifest
    copied_at: float | None


def local_manifest(config: ModelConfig) -> LocalManifest | None:
    """The manifest of the whole model on this machine, if it has one."""
    if source.find_local(config, weights=True):
        source.fetch(config, weights=True)  # it adds any small file that the snapshot lacks
    if (files := copies.local_model_files(config)) is None:
        return None
    folder = Path(files.folder)
    is_snapshot = not (files.is_copy or source.is_folder(config.model))
    manifest = Manifest(
        sizes=files.sizes,
        digests=files.digests,
        headers=weight_files.read_headers(folder),
        commit=folder.name if is_snapshot else None,
    )
    return LocalManifest(manifest, folder.stat().st_mtime if files.is_copy else None)


def note_partial_copy(config: ModelConfig, manifest: Manifest) -> None:
    """Keep the manifest of a model of which this machine has copied some weights."""
    _partial_note(config).write_text(manifest.model_dump_json())


def of_partial_copy(config: ModelConfig) -> Manifest | None:
    with contextlib.suppress(OSError, ValueError):
        noted = Manifest.model_validate_json(_partial_note(config).read_bytes())
        return noted if copies.partial_folder(config, noted.version).is_dir() else None
    return None


def _partial_note(config: ModelConfig) -> Path:
    return copies.copies_folder_of(config).with_suffix(".manifest")


def from_source(config: ModelConfig) -> Manifest:
    """The manifest of a model that no machine has whole. This raises the cause if there is none."""
    if not source.is_folder(config.model):
        source.fetch(config, weights=False)
        with contextlib.suppress(UnavailableError):
            if (described := from_hub(config)).headers:
                return described
    # A Hub that serves files and does not describe them leaves only the download.
    source.fetch(config, weights=True)
    if (found := local_manifest(config)) is None:
        raise UnavailableError(f"The files of {config.model} changed while they were being read.")
    return found.manifest


def from_hub(config: ModelConfig) -> Manifest:
    """The manifest as the Hub describes it, without downloading weights. It is asked only once."""
    folder = source.fetch(config, weights=False)
    commit = folder.name
    name = short_hash(f"{config.model} {commit} {config.trust_remote_code}")
    note = cache_folder() / "manifests" / f"{name}.json"
    with contextlib.suppress(OSError, ValueError):
        return Manifest.model_validate_json(note.read_bytes())
    files = hub.weight_files(config.model, commit)
    paths = {str(path.relative_to(folder)): path for path in source.model_files(folder, config)}
    others = {name: path for name, path in paths.items() if name not in files}
    manifest = Manifest(
        sizes={n: p.stat().st_size for n, p in others.items()}
        | {n: f.size for n, f in files.items()},
        digests={name: digest(path) for name, path in others.items()}
        | {name: file.digest for name, file in files.items()},
        headers={name: file.tensors for name, file in files.items() if "/" not in name},
        commit=commit,
    )
    with contextlib.suppress(OSError):
        note.parent.mkdir(parents=True, exist_ok=True)
        note.write_text(manifest.model_dump_json())
    return manifest


def find_files(config: ModelConfig, manifest: Manifest, names: list[str]) -> Path | None:
    """A folder on this machine with those files of the manifest, and with no other weights."""
    folders = [
        source.find_local(config, weights=False),
        copies.newest_copy(config),
        copies.partial_folder(config, manifest.version),
        hub.cached(config.model, manifest.commit, names) if manifest.commit else None,
    ]
    return next((f for f in folders if f and has_files(f, manifest, names)), None)


def has_files(folder: Path, manifest: Manifest, names: list[str]) -> bool:
    """Whether the folder has that content. This hashes each file that it has not seen before."""
    # mlx-lm loads every weight file that it finds.
    present = {path.name for path in folder.glob(weight_files.pattern_among(manifest.sizes))}
    if not present.isdisjoint(names) and not present <= manifest.sizes.keys():
        return False
    with contextlib.suppress(OSError):
        is_there = all((folder / name).stat().st_size == manifest.sizes[name] for name in names)
        return is_there and all(digest(folder / n) == manifest.digests[n] for n in names)
    return False
