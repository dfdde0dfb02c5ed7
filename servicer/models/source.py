"""Finds a model's files in a folder or on the Hugging Face Hub."""

import asyncio
import contextlib
import fnmatch
import functools
from collections.abc import Callable
from pathlib import Path

from servicer.config import ModelConfig
from servicer.models import hub, weight_files
from servicer.models.hub import Progress
from servicer.models.weight_files import MODULES, WEIGHTS
from servicer.protocol.errors import UnavailableError

TOKENIZER_FILES = ("tokenizer.json", "vocab.json", "*.model", "*.tiktoken")
TEXT_FILES = ("*.json", "*.model", "*.tiktoken", "*.txt", "*.jinja")


def file_patterns(config: ModelConfig, *, weights: bool) -> list[str]:
    code = ["*.py"] if config.trust_remote_code else []
    return [*TEXT_FILES, *code, *([WEIGHTS, f"{MODULES}/{WEIGHTS}"] if weights else [])]


def model_files(folder: Path, config: ModelConfig) -> list[Path]:
    """The files of `folder` that serving needs."""
    patterns = file_patterns(config, weights=True)
    return sorted(
        path
        for path in (*folder.iterdir(), *folder.glob(f"{MODULES}/*"))
        if path.is_file() and any(fnmatch.fnmatch(path.name, pattern) for pattern in patterns)
    )


def has_tokenizer(folder: Path) -> bool:
    return any(any(folder.glob(pattern)) for pattern in TOKENIZER_FILES)


def is_folder(model: str) -> bool:
    """Whether `model` names a folder, present on this machine or not, and not a Hub id."""
    return model.startswith(("/", ".", "~")) or Path(model).is_dir()


def find_local(config: ModelConfig, *, weights: bool) -> Path | None:
    """The model's folder if this machine has all that is needed, without using the network."""
    if is_folder(config.model):
        folder = Path(config.model).expanduser()
        return folder if _is_whole(folder, weights=weights) else None
    cached = hub.cached(config.model, config.revision, file_patterns(config, weights=weights))
    return cached if cached and _is_whole_snapshot(cached, weights=weights) else None


def fetch(config: ModelConfig, *, weights: bool, on_progress: Progress | None = None) -> Path:
    """The model's folder, downloaded from the Hub if need be."""
    found, patterns = find_local(config, weights=weights), file_patterns(config, weights=weights)
    if is_folder(config.model):
        if found is None:
            raise UnavailableError(_folder_fault(Path(config.model).expanduser()))
        return found
    if found:
        # Another program cached it. Only the Hub knows whether, say, a template is missing.
        if not hub.is_listed(found):
            with contextlib.suppress(UnavailableError):
                hub.download(config.model, found.name, patterns, on_progress)
        return found
    folder = hub.download(config.model, config.revision, patterns, on_progress)
    if not _is_whole_snapshot(folder, weights=weights):
        raise UnavailableError(_folder_fault(folder))
    return folder


async def download(config: ModelConfig, on_progress: Progress) -> Path:
    """Fetch the whole model without blocking the event loop. Cancelling this ends the download."""
    return await _in_a_thread(
        lambda report: fetch(config, weights=True, on_progress=report), on_progress
    )


async def download_files(model: str, commit: str, names: list[str], on_progress: Progress) -> Path:
    return await _in_a_thread(functools.partial(hub.download, model, commit, names), on_progress)


async def _in_a_thread(get: Callable[[Progress], Path], on_progress: Progress) -> Path:
    abandoned = False

    def report(progress: float) -> None:
        if abandoned:  # the only way to end the thread, which the process waits for
            hub.abort_downloads()
            raise InterruptedError
        on_progress(progress)

    try:
        return await asyncio.to_thread(get, report)
    except asyncio.CancelledError:
        abandoned = True
        hub.abort_downloads()
        raise


def _is_whole(folder: Path, *, weights: bool) -> bool:
    return (folder / "config.json").is_file() and (not weights or weight_files.are_whole(folder))


def _is_whole_snapshot(folder: Path, *, weights: bool) -> bool:
    tokenizes = has_tokenizer(folder) and (folder / "tokenizer_config.json").is_file()
    return (tokenizes or hub.is_listed(folder)) and _is_whole(folder, weights=weights)


def _folder_fault(folder: Path) -> str:
    if not folder.is_dir():
        return f"The model folder {folder} does not exist."
    if not (folder / "config.json").is_file():
        return f"The model folder {folder} has no config.json. MLX cannot load GGUF or ONNX files."
    if weight_files.are_whole(folder):
        return f"The model folder {folder} lacks its tokenizer files."
    return f"The model folder {folder} lacks some or all of its {WEIGHTS} files, or one is cut off."
