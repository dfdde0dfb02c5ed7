"""Deletes the disk caches of models that a server no longer serves.

Several servers may share one machine's cache folder. A file beside each model's folder lists the
servers that own it, and the folder is deleted when the last of them releases it.
"""

import contextlib
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from servicer.engine.kv_transfer import disk


class OwnerNote(BaseModel):
    """The content of the `.owner` file beside a model's folder."""

    format: Literal[1] = 1
    # For each server, the id of its latest flush that has been applied to this folder.
    owners: dict[str, str] = {}


def sweep(owner: str, kept: Mapping[str, str], *, takes_unowned: bool) -> int:
    """Release the owner's folders except those of the `kept` models, and return the bytes freed.

    `kept` maps a model's name to the id of its latest flush, or to "" if it has had none. A folder
    that has missed that flush is emptied. With `takes_unowned`, a folder without an `.owner` file
    counts as the owner's.
    """
    freed = 0
    flushes = {disk.folder_of(model): flush for model, flush in kept.items()}
    found = {path.with_suffix("") for path in disk.root_folder().glob("*")}
    for folder in found | flushes.keys():
        owners = _read_note(folder).owners
        if (flush := flushes.get(folder)) is not None:
            if flush and owners.get(owner) != flush:
                freed += disk.empty(folder)
            owners[owner] = flush
        elif owners.pop(owner, None) is None and (owners or not takes_unowned):
            continue
        if owners:
            folder.parent.mkdir(parents=True, exist_ok=True)
            _note_path(folder).write_text(OwnerNote(owners=owners).model_dump_json())
        else:
            freed += disk.empty(folder)
            shutil.rmtree(folder, ignore_errors=True)
            _note_path(folder).unlink(missing_ok=True)
    return freed


def _note_path(folder: Path) -> Path:
    return folder.with_suffix(".owner")


def _read_note(folder: Path) -> OwnerNote:
    with contextlib.suppress(FileNotFoundError, ValidationError):
        return OwnerNote.model_validate_json(_note_path(folder).read_bytes())
    return OwnerNote()
