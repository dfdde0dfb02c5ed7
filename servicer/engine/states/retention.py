"""Deletes the disk caches that a server no longer has a use for.

Several servers may share one machine's cache folder. A note beside each model's folder names the
server that owns it, and a server deletes only its own folders and those that have no owner.
"""

import contextlib
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from servicer.engine.states import disk


class OwnerNote(BaseModel):
    format: Literal[1] = 1
    owner: str
    # The id of the latest flush that has reached this folder.
    flush: str = ""


def sweep(owner: str, kept: Mapping[str, str]) -> int:
    """Delete the owner's folders but for those of the `kept` models, and return the bytes freed.

    `kept` maps a model's name to the id of its latest flush, if it has had one. A folder that has
    missed that flush is emptied.
    """
    freed = 0
    for model, flush in kept.items():
        folder = disk.folder_of(model)
        note = _read_note(folder)
        if flush and (note is None or note.flush != flush):
            freed += disk.empty(folder)
        folder.parent.mkdir(parents=True, exist_ok=True)
        _note_path(folder).write_text(OwnerNote(owner=owner, flush=flush).model_dump_json())
    found = {path.with_suffix("") for path in disk.root_folder().glob("*")}
    for folder in found - set(map(disk.folder_of, kept)):
        if (note := _read_note(folder)) is None or note.owner == owner:
            freed += disk.empty(folder)
            shutil.rmtree(folder, ignore_errors=True)
            _note_path(folder).unlink(missing_ok=True)
    return freed


def _note_path(folder: Path) -> Path:
    return folder.with_suffix(".owner")


def _read_note(folder: Path) -> OwnerNote | None:
    with contextlib.suppress(FileNotFoundError, ValidationError):
        return OwnerNote.model_validate_json(_note_path(folder).read_bytes())
    return None
