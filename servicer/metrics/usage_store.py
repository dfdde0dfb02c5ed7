"""The usage file: requests and tokens by day, caller and model, in SQLite.

Each ingress process counts in rows of its own, under a random `origin`, and a row only grows. So a
Mac can take in another's rows any number of times, in any order, and nothing counts twice.
"""

import contextlib
import os
import sqlite3
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

FORMAT = 1
FILE_VARIABLE = "MLX_FLEET_USAGE_FILE"

_SCHEMA = f"""
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS usage (
    origin TEXT NOT NULL,
    day TEXT NOT NULL,
    caller TEXT NOT NULL,
    model TEXT NOT NULL,
    requests INTEGER NOT NULL,
    prompt_tokens INTEGER NOT NULL,
    cached_tokens INTEGER NOT NULL,
    completion_tokens INTEGER NOT NULL,
    change INTEGER NOT NULL UNIQUE,
    PRIMARY KEY (day, caller, model, origin)
);
PRAGMA user_version = {FORMAT};
COMMIT;
"""
_MERGE = """
INSERT INTO usage VALUES (?, ?, ?, ?, ?, ?, ?, ?, (SELECT coalesce(max(change), 0) + 1 FROM usage))
ON CONFLICT (day, caller, model, origin) DO UPDATE SET
    requests = excluded.requests,
    prompt_tokens = excluded.prompt_tokens,
    cached_tokens = excluded.cached_tokens,
    completion_tokens = excluded.completion_tokens,
    change = excluded.change
WHERE excluded.requests > requests
"""
_TOTALS = """
SELECT '', day, caller, model,
    sum(requests), sum(prompt_tokens), sum(cached_tokens), sum(completion_tokens)
FROM usage WHERE day BETWEEN ? AND ? GROUP BY day, caller, model ORDER BY day, caller, model
"""


class UsageRow(NamedTuple):
    """What one origin has served to one caller with one model on one day."""

    origin: str
    # As 2026-12-31, in the time zone of the Mac that took the request.
    day: str
    # The key's name. The empty name has all other callers.
    caller: str
    model: str
    requests: int = 0
    # These include the cached tokens.
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0


def usage_file() -> Path:
    """This process's usage file. `up` and `join` name one in the folder of their fleet."""
    return Path(os.environ.get(FILE_VARIABLE) or Path.home() / ".ray/mlx-fleet/usage.sqlite")


class UsageStore:
    """One connection, for one thread. Its methods block, and raise sqlite3.Error or OSError."""

    def __init__(self, path: Path | None) -> None:
        """Without a path, the rows are kept in memory."""
        if path:
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with contextlib.suppress(FileExistsError):
                path.touch(0o600, exist_ok=False)
        database = self._database = sqlite3.connect(path or ":memory:")
        (version,) = database.execute("PRAGMA user_version").fetchone()
        if version > FORMAT:
            raise sqlite3.DatabaseError(f"it has format {version}, from a later release")
        # A commit survives the process at once, and a power cut after `flush`.
        for setting in ("journal_mode = WAL", "synchronous = NORMAL", "checkpoint_fullfsync = ON"):
            database.execute(f"PRAGMA {setting}")
        if not version:
            database.executescript(_SCHEMA)

    def merge(self, rows: Iterable[UsageRow]) -> None:
        """Store each row, unless a later state of it is here already."""
        with self._database:
            self._database.executemany(_MERGE, rows)

    def changes(self, after: int, limit: int) -> tuple[list[UsageRow], int]:
        """The rows that have changed since `after`, and the `after` that continues from them."""
        query = "SELECT * FROM usage WHERE change > ? ORDER BY change LIMIT ?"
        found = self._database.execute(query, (after, limit)).fetchall()
        return [UsageRow(*row[:-1]) for row in found], found[-1][-1] if found else after

    def totals(self, first_day: str, last_day: str) -> list[UsageRow]:
        """The rows of these days, added up over all origins."""
        return [UsageRow(*row) for row in self._database.execute(_TOTALS, (first_day, last_day))]

    def flush(self) -> None:
        """Write what has been committed through to the disk."""
        self._database.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall()
