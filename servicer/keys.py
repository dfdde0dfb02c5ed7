"""API keys and their sources: the config, the environment, and a keys file that may change."""

import hashlib
import logging
import os
import re
import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Protocol

from servicer.config import ConfigError, FleetConfig

logger = logging.getLogger(__name__)

KEYS_VARIABLE = "MLX_FLEET_API_KEYS"
REREAD_AFTER_S = 1.0
NAME_CHARACTERS = 64
HASHED = "sha256:"


def digest(key: str) -> str:
    return hashlib.sha256(key.encode("utf-8", "surrogatepass")).hexdigest()


def hashed(key: str) -> str:
    """A configured key in the form `sha256:DIGEST`. A key already in that form is unchanged.

    In a config the digest admits the key's holder, but a caller cannot present it as a key.
    """
    key = key.strip()
    return key if not key or re.fullmatch(HASHED + "[0-9a-f]{64}", key) else HASHED + digest(key)


def shareable_args(config: FleetConfig) -> dict[str, Any]:
    """The config as Serve's `args`, with its API keys hashed.

    Ray logs `args` and shows them to every node.
    """
    args = config.model_dump(mode="json", exclude_unset=True)
    return {**args, "api_keys": [hashed(key.get_secret_value()) for key in config.api_keys]}


def read_line(line: str) -> tuple[str, str]:
    """Parse a `KEY  # name` line of the keys file into its key and name.

    Either may be empty. A key may contain "#", but not after a space.
    """
    key, *comment = re.split(r"(?:^|\s)#", line, maxsplit=1)
    words = "".join(c if c.isprintable() else " " for c in "".join(comment)).split()
    return key.strip(), " ".join(words)[:NAME_CHARACTERS].rstrip()


def read_lines(path: str) -> list[str]:
    try:
        return Path(path).expanduser().read_text("utf-8-sig").splitlines()
    except (OSError, UnicodeError) as error:
        raise ConfigError(f"api_keys_file cannot be read: {error}") from None


def configured_keys(config: FleetConfig) -> list[str]:
    lines = read_lines(config.api_keys_file) if config.api_keys_file else []
    return fixed_keys(config) + [key for key, _ in map(read_line, lines) if key]


def fixed_keys(config: FleetConfig) -> list[str]:
    """The keys from the config and the environment, as opposed to those in the keys file."""
    keys = [key.get_secret_value() for key in config.api_keys]
    keys += os.environ.get(KEYS_VARIABLE, "").split(",")
    return [key.strip() for key in keys if key.strip()]


def names_by_digest(entries: Iterable[tuple[str, str]]) -> dict[str, str]:
    """The name of each of these keys. A key that is listed twice keeps its name, and with it the
    narrower rights."""
    ordered = sorted(entries, key=lambda entry: entry[1])
    return {hashed(key).removeprefix(HASHED): name for key, name in ordered if key}


class KeySource(Protocol):
    """The valid API keys."""

    def names(self) -> Mapping[str, str]:
        """The name of each key, by the key's digest. An unnamed key has an empty name."""

    @property
    def is_current(self) -> bool:
        """False while a revocation may have been missed, as just after the Mac has slept."""


class KeyRing:
    """The KeySource of this machine's own files. It rereads the keys file as time passes.

    While the file is missing or unreadable its keys are refused, so that no revocation is missed.
    """

    is_current = True

    def __init__(self, config: FleetConfig) -> None:
        self._fixed = [(key, "") for key in fixed_keys(config)]
        self._path = config.api_keys_file
        self._fault = ""
        self._read()

    def names(self) -> dict[str, str]:
        if self._path and time.monotonic() > self._read_at + REREAD_AFTER_S:
            self._read()
        return self._names

    def _read(self) -> None:
        self._read_at = time.monotonic()
        lines = []
        fault = ""
        try:
            lines = read_lines(self._path) if self._path else []
        except ConfigError as error:
            fault = str(error)
            if fault != self._fault:
                logger.error("%s. Its keys are refused until it can be.", fault)
        self._fault = fault
        self._names = names_by_digest([*self._fixed, *map(read_line, lines)])
