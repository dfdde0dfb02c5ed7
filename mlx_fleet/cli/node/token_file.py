"""Ray's token, kept where Ray looks for it. It never goes on a command line or into a log."""

import os
import secrets
from pathlib import Path

from mlx_fleet.cli.errors import CommandError
from mlx_fleet.cli.node.private_file import write_private

VARIABLE = "RAY_AUTH_TOKEN"


def token_path() -> Path:
    return Path(os.environ.get("RAY_AUTH_TOKEN_PATH") or Path.home() / ".ray/auth_token").absolute()


def known_token() -> str:
    """The token from the environment or the file, in Ray's order. Empty when there is none."""
    return checked(os.environ.get(VARIABLE, "")) or checked(_stored())


def checked(text: str) -> str:
    """Strip a token, and refuse it unless it is printable ASCII."""
    token = text.strip()
    if not (token.isascii() and token.isprintable()):
        raise CommandError(f"That is not a token. Copy the one line in the head's {token_path()}.")
    return token


def store_token(token: str) -> None:
    """Save the token in a file that only its owner can read."""
    path = token_path()
    if _stored().strip() == token:
        if path.stat().st_mode & 0o077 and path.stat().st_uid == os.getuid():
            path.chmod(0o600)
        return
    write_private(path, token)


def head_token() -> str:
    """The head's token, created on first use.

    It stays the same across restarts, so that other Macs can rejoin.
    """
    token = known_token() or secrets.token_hex(32)
    store_token(token)
    return token


def _stored() -> str:
    try:
        return token_path().read_text("utf-8-sig", errors="replace")
    except FileNotFoundError:
        return ""
