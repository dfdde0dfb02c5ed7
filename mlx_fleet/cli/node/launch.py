"""The pid file by which other commands find the `up` or `join` that runs on this Mac."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, Self

import psutil
from pydantic import BaseModel, Field, ValidationError

from mlx_fleet.cli.config.config_file import Overrides
from mlx_fleet.cli.node import macos
from mlx_fleet.cli.node.private_file import locked, write_private


class Launch(BaseModel):
    """The contents of the pid file: a running `up` or `join`, its head and its config."""

    format: Literal[1] = 1
    command: Literal["up", "join"]
    # Ray's head in the cluster of this Mac's newest node. Empty until that node has joined.
    head: str
    config: Path | None = None
    overrides: Overrides = Overrides()
    # The `tls.fleet_id`, which names the folder of the fleet's record.
    fleet: str = ""
    # Whether this Mac's ports still lead to an earlier cluster.
    is_moving: bool = False
    # Where its supervisor listens.
    address: str = ""
    pid: int = Field(default_factory=os.getpid)
    # Distinguishes the process from a later one that reuses its pid.
    started_at: float = Field(default_factory=lambda: psutil.Process().create_time())

    @classmethod
    def find(cls) -> Self | None:
        """The `up` or `join` that is running on this Mac, if any."""
        for command in ("up", "join"):
            with contextlib.suppress(OSError, ValidationError):
                launch = cls.model_validate_json(_path(command).read_bytes())
                if launch.process:
                    return launch
        return None

    @property
    def process(self) -> psutil.Process | None:
        """The command's process, or None if it has ended."""
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(self.pid)
            is_same = abs(process.create_time() - self.started_at) < 2
            if is_same and process.status() != psutil.STATUS_ZOMBIE:
                return process
        return None

    def save(self) -> None:
        write_private(_path(self.command), self.model_dump_json())

    def stored(self) -> Self:
        """The file as it is now. Other commands change it too."""
        with contextlib.suppress(FileNotFoundError):
            return self.model_validate_json(_path(self.command).read_bytes())
        return self

    def update(self, **changes: object) -> None:
        with locked(_path(self.command)):
            self.stored().model_copy(update=changes).save()

    @contextlib.contextmanager
    def noted(self) -> Iterator[None]:
        """Keep the pid file for the duration of the block."""
        self.save()
        try:
            yield
        finally:
            _path(self.command).unlink(missing_ok=True)


def _path(command: str) -> Path:
    return macos.log_folder() / f"{command}.json"
