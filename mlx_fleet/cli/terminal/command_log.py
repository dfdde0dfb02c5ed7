"""A running command's output: a few lines on the terminal, and everything in a rotating file."""

import collections
import contextlib
import logging
import re
from logging.handlers import RotatingFileHandler
from pathlib import Path

from mlx_fleet.cli.terminal.display import printable

MAX_LOG_BYTES = 10 * 1024**2
OLD_LOGS = 3

_COLOURS = re.compile(r"\x1b\[[0-9;]*m")


class CommandLog:
    """The log of a long-running command."""

    def __init__(self, path: Path, *, max_bytes: int = MAX_LOG_BYTES) -> None:
        path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        self.path = path
        self._file = RotatingFileHandler(
            path, maxBytes=max_bytes, backupCount=OLD_LOGS, encoding="utf-8", errors="replace"
        )
        self._file.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
        self._recent: collections.deque[str] = collections.deque(maxlen=12)

    def say(self, message: str) -> None:
        """Print a message to the terminal, and write it to the log file."""
        self._write(message)
        # A closed terminal or pipe must not stop the cluster.
        with contextlib.suppress(OSError):
            print(plain(message), flush=True)

    def record(self, line: str) -> None:
        """Write a line to the log file only. The latest such lines are kept for `last_lines`."""
        if line.strip():
            self._recent.append(plain(line))
            self._write(line)

    def last_lines(self) -> str:
        """The latest recorded lines and the log's path, for an error message."""
        lines = "".join(f"  {line}\n" for line in list(self._recent))
        return f"{lines}The full log is {self.path}."

    def close(self) -> None:
        self._file.close()

    def _write(self, message: str) -> None:
        self._file.handle(logging.makeLogRecord({"msg": plain(message)}))


def plain(text: str) -> str:
    """Remove colour codes and replace control characters.

    Text from other machines and from models' files must not control the terminal.
    """
    return printable(_COLOURS.sub("", text))
