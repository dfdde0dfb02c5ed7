"""Turns what a user typed for a new model into its entry in the config."""

import contextlib
import json
import re
from pathlib import Path
from urllib.parse import quote

from mlx_fleet.cli.errors import CommandError
from servicer.config import ModelConfig, parse_config
from servicer.config_values import revision_in_address
from servicer.model_names import short_name
from servicer.models import hub, source

_GGUF = re.compile(r"[-_.]gguf\b.*", re.IGNORECASE)


def entry_for(typed: str, name: str | None) -> dict[str, str | int]:
    """The entry of a Hub id, a folder, or a model that LM Studio has. This may ask the Hub."""
    typed = typed.strip()
    entry: dict[str, str | int] = {"model": parse_config({"models": [typed]}).models[0].model}
    if revision := revision_in_address(typed):
        entry["revision"] = revision
    config = config_of(entry)
    if not (source.is_folder(config.model) or revision) and (found := _in_lm_studio(config.model)):
        entry["model"], name = str(found), name or f"{found.parent.name}/{found.name}"
    else:
        _refuse_other_formats(typed, config)
    return entry | ({"name": name} if name else {})


def config_of(entry: dict[str, str | int]) -> ModelConfig:
    return parse_config({"models": [entry]}).models[0]


def _in_lm_studio(model: str) -> Path | None:
    """The complete MLX model of that id among LM Studio's downloads. The publisher is optional."""
    found = [
        folder
        for root in _lm_studio_folders()
        for folder in root.glob("*/*")
        if model.lower() in (f"{folder.parent.name}/{folder.name}".lower(), folder.name.lower())
        and source.find_local(ModelConfig(model=str(folder)), weights=True)
    ]
    if len(ids := {f"{folder.parent.name}/{folder.name}" for folder in found}) > 1:
        raise CommandError(f"LM Studio has {' and '.join(sorted(ids))}. Name one of them.")
    return next(iter(found), None)


def _lm_studio_folders() -> list[Path]:
    homes, folders = [Path.home() / ".lmstudio", Path.home() / ".cache/lm-studio"], []
    with contextlib.suppress(OSError, ValueError):
        pointer = (Path.home() / ".lmstudio-home-pointer").read_text("utf-8-sig")
        homes.insert(0, Path(pointer.strip().strip('"')))
    for home in homes:
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
            settings = json.loads((home / "settings.json").read_bytes())
            folders.append(Path(settings["downloadsFolder"]))
        folders.append(home / "models")
    return [folder.expanduser() for folder in folders]


def _refuse_other_formats(typed: str, config: ModelConfig) -> None:
    if source.is_folder(config.model):
        path = Path(config.model)
        files = [path.name] if not path.is_dir() else [file.name for file in path.iterdir()]
    elif _GGUF.search(typed):
        files = [".gguf"]
    elif "/" not in config.model or ":" in config.model:
        raise _needs_conversion(typed, "looks like an Ollama tag, whose model is a GGUF file")
    elif source.find_local(config, weights=True):
        return
    else:
        files = list(hub.file_sizes(config.model, config.revision))
    suffixes = {file.rpartition(".")[2].lower() for file in files}
    if "gguf" in suffixes and "safetensors" not in suffixes:
        raise _needs_conversion(typed, "is in the GGUF format")


def _needs_conversion(typed: str, fault: str) -> CommandError:
    # What is left is the family and the size, without the quantisation.
    words = _GGUF.sub("", short_name(typed)).removesuffix(":latest").replace(":", "-")
    words = re.sub(r"[-_.](i?q\d|b?fp?16).*", "", words, flags=re.IGNORECASE)
    return CommandError(
        f"{typed!r} {fault}. MLX needs a conversion of the model. Find one at "
        f"https://huggingface.co/models?library=mlx&search={quote(words, errors='replace')} and "
        "give its id, such as mlx-community/Qwen3-8B-4bit. If there is none, convert the original "
        "weights with `mlx_lm.convert --hf-path ORG/MODEL -q`, and give the folder."
    )
