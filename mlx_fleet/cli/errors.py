"""The error with which a command fails."""

import contextlib
import io
import sys
from collections.abc import Iterator

from servicer.config import ConfigError
from servicer.protocol.errors import FleetError


class CommandError(Exception):
    """A failure whose message says what went wrong and what to do. It prints with no traceback."""


@contextlib.contextmanager
def exiting_on_errors() -> Iterator[None]:
    """Print an expected error in one line, and exit with 1."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A name that the terminal cannot show must not stop a cluster.
        sys.stdout.reconfigure(errors="replace")
    try:
        yield
    except (CommandError, ConfigError, FleetError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(1)
