"""Finds a model's files in a folder or on the Hugging Face Hub."""

import asyncio
import fnmatch
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors as hub_errors
from huggingface_hub.utils.tqdm import tqdm

from servicer.config import ModelConfig
from servicer.errors import UnavailableError

WEIGHTS = "model*.safetensors"
TOKENIZER_FILES = ("tokenizer.json", "vocab.json", "*.model", "*.tiktoken")
TEXT_FILES = ("*.json", "*.model", "*.tiktoken", "*.txt", "*.jinja")

Progress = Callable[[float], None]


def file_patterns(config: ModelConfig, *, weights: bool) -> list[str]:
    code = ["*.py"] if config.trust_remote_code else []
    return [*TEXT_FILES, *code, *([WEIGHTS] if weights else [])]


def model_files(folder: Path, config: ModelConfig) -> list[Path]:
    """The files of `folder` that serving needs."""
    patterns = file_patterns(config, weights=True)
    return sorted(
        path
        for path in folder.iterdir()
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
    else:
        try:
            folder = _snapshot(config, weights=weights, local_files_only=True)
        except (OSError, ValueError, hub_errors.EntryNotFoundError):
            return None
        if not has_tokenizer(folder):  # another program may have cached config.json alone
            return None
    complete = (folder / "config.json").is_file() and (not weights or _has_weights(folder))
    return folder if complete else None


def fetch(config: ModelConfig, *, weights: bool, on_progress: Progress | None = None) -> Path:
    """The model's folder, downloaded from the Hub if need be."""
    if found := find_local(config, weights=weights):
        return found
    if is_folder(config.model):
        raise UnavailableError(_folder_fault(Path(config.model).expanduser()))
    bar = _reporting_bar(on_progress, (on_progress and weight_bytes(config)) or 0)
    try:
        folder = _snapshot(config, weights=weights, tqdm_class=bar)
    except hub_errors.GatedRepoError:
        raise UnavailableError(
            f"The model {config.model} is gated. Accept its terms on huggingface.co, "
            "then run `hf auth login` or set HF_TOKEN."
        ) from None
    except (hub_errors.RepositoryNotFoundError, hub_errors.HFValidationError):
        raise UnavailableError(
            f"The model {config.model} was not found: it is neither a folder nor on the "
            "Hugging Face Hub. Check the name; a private model needs HF_TOKEN."
        ) from None
    except Exception as error:
        raise UnavailableError(f"The model {config.model} cannot be downloaded: {error}") from None
    if not (folder / "config.json").is_file() or (weights and not _has_weights(folder)):
        raise UnavailableError(_folder_fault(folder))
    return folder


async def download(config: ModelConfig, on_progress: Progress) -> Path:
    """Fetch the whole model without blocking the event loop."""
    abandoned = False

    def report(progress: float) -> None:
        if abandoned:  # the only way to end the thread, which the process waits for
            raise InterruptedError
        on_progress(progress)

    try:
        return await asyncio.to_thread(fetch, config, weights=True, on_progress=report)
    finally:
        abandoned = True


def weight_bytes(config: ModelConfig) -> int | None:
    """The size of the weights on disk, or None when neither this machine nor the Hub knows."""
    if folder := find_local(config, weights=True):
        return sum(path.stat().st_size for path in folder.glob(WEIGHTS))
    if is_folder(config.model):
        return None
    try:
        info = huggingface_hub.model_info(config.model, files_metadata=True, timeout=10)
    except Exception:
        return None
    files = info.siblings or []
    return sum(file.size or 0 for file in files if fnmatch.fnmatch(file.rfilename, WEIGHTS)) or None


def _snapshot(config: ModelConfig, *, weights: bool, **options: Any) -> Path:
    patterns = file_patterns(config, weights=weights)
    # Subfolders hold other formats of the same model.
    folder = huggingface_hub.snapshot_download(
        config.model, allow_patterns=patterns, ignore_patterns=["*/*"], **options
    )
    return Path(str(folder))


def _has_weights(folder: Path) -> bool:
    present = {path.name for path in folder.glob(WEIGHTS) if path.is_file()}
    try:
        index = json.loads((folder / "model.safetensors.index.json").read_bytes())
        listed = set(index["weight_map"].values())
    except (OSError, ValueError, KeyError):
        return bool(present)
    # Some converted models keep an index that names the original shards and none of their own.
    return listed <= present if listed & present else bool(present)


def _folder_fault(folder: Path) -> str:
    if not folder.is_dir():
        return f"The model folder {folder} does not exist."
    if not (folder / "config.json").is_file():
        return f"The model folder {folder} has no config.json. MLX cannot load GGUF or ONNX files."
    return f"The model folder {folder} lacks some or all of its {WEIGHTS} files."


def _reporting_bar(on_progress: Progress | None, expected_bytes: int) -> type[tqdm]:
    """The Hub library counts the same bytes on two bars, whose totals grow as files start."""
    furthest = 0.0

    class ReportingBar(tqdm):
        received = 0.0

        def __init__(self, *args: Any, **options: Any) -> None:
            self.counts_bytes = options.get("unit") == "B"
            super().__init__(*args, **{**options, "disable": True})  # type: ignore[no-untyped-call]

        def update(self, n: float | None = 1) -> None:
            nonlocal furthest
            self.received += n or 0
            if on_progress and self.counts_bytes:
                furthest = max(furthest, self.received / max(self.total or 1, expected_bytes))
                on_progress(min(1.0, furthest))

    return ReportingBar
