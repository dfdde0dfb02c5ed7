"""Keeps this Mac's keys file and the fleet's record in agreement, in both directions."""

import time
from pathlib import Path

from mlx_fleet.cli.node.private_file import locked, write_private
from mlx_fleet.cli.supervisor.record import IN_CONFIG, IN_ENVIRONMENT, FleetRecord
from mlx_fleet.cli.supervisor.record_store import RecordStore, StoredState
from servicer.config import ConfigError
from servicer.keys import HASHED, hashed, names_by_digest, read_line, read_lines

# An editor may empty a file before it writes it, so a younger change is not read yet.
SETTLE_S = 0.3


def keys_file_here(store: RecordStore, state: StoredState, configured: str) -> Path:
    """The file on this Mac that stands for a config's `api_keys_file`."""
    config = state.record.config
    is_in_force = config is not None and config.keys_file == configured
    is_elsewhere = is_in_force and configured not in state.own_keys_files
    return store.keys_copy if is_elsewhere else Path(configured).resolve()


def adopt_keys_file(state: StoredState, path: str) -> None:
    """Make this Mac's file the original. A key in it that the fleet has revoked stays revoked."""
    now, known = names_by_digest(map(read_line, read_lines(path))), state.record.keys.get(path, {})
    if path not in state.own_keys_files:
        new = {digest: name for digest, name in now.items() if digest not in known}
        state.record = state.record.with_keys(path, new)
        state.own_keys_files = {**state.own_keys_files, path: now}


def sync_keys(store: RecordStore, state: StoredState) -> None:
    """Record what was edited in the file, and then write into it what was edited elsewhere.

    This raises ConfigError if the file cannot be read.
    """
    if not (configured := state.record.config and state.record.config.keys_file):
        return
    path = keys_file_here(store, state, configured)
    is_copy = path == store.keys_copy

    def remember(keys: dict[str, str]) -> None:
        if is_copy:
            state.copied_file, state.copied_keys = configured, keys
        else:
            state.own_keys_files = {**state.own_keys_files, configured: keys}

    if is_copy and (state.copied_file != configured or not path.exists()):
        write_private(path, "")
        remember({})
    elif not path.exists():
        raise ConfigError(f"api_keys_file cannot be read: {path} does not exist")
    elif 0 <= time.time() - path.stat().st_mtime < SETTLE_S:
        return
    with locked(path):
        lines = read_lines(str(path))
        now, valid = names_by_digest(map(read_line, lines)), state.record.keys_of(configured)
        before = state.copied_keys if is_copy else state.own_keys_files[configured]
        # Renaming a key that was revoked elsewhere does not bring it back.
        added = {
            digest: name
            for digest, name in now.items()
            if digest not in before or (before[digest] != name and digest in valid)
        }
        state.record = state.record.with_keys(configured, added, before.keys() - now.keys())
        remember(now)
        if (valid := state.record.keys_of(configured)) != now:
            write_private(path, "".join(f"{line}\n" for line in _following(lines, now, valid)))
            remember(valid)


def valid_keys(record: FleetRecord, *, with_file: bool = True) -> dict[str, str]:
    """The name of each key that an ingress is to admit, by its digest."""
    fixed = record.keys_of(IN_CONFIG) | record.keys_of(IN_ENVIRONMENT)
    path = record.config.keys_file if record.config and with_file else None
    return fixed | record.keys_of(path) if path else fixed


def _following(lines: list[str], now: dict[str, str], valid: dict[str, str]) -> list[str]:
    """The lines with exactly the valid keys. Comments and unchanged keys stay as they are."""
    changed = {HASHED + digest for digest in now | valid if now.get(digest) != valid.get(digest)}
    new = [
        f"{HASHED}{d}  # {n}" if n else HASHED + d
        for d, n in valid.items()
        if HASHED + d in changed
    ]
    return [line for line in lines if hashed(read_line(line)[0]) not in changed] + new
