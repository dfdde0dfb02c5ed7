"""Replaces the running supervisor with the release that has been installed over it.

The process keeps its id and its children, so launchd and the terminal notice nothing. The new
release then moves from the old node to one of its own, as after the loss of a head.
"""

import os
import sys
import time
from importlib import metadata
from typing import NoReturn

from mlx_fleet.cli.node.ray_node import installed_release
from mlx_fleet.cli.supervisor.options import SupervisorOptions
from servicer import spawning

# Every later release must keep this module, and read the options from this variable.
RESUMING_MODULE = "mlx_fleet.cli.supervisor.resume"
OPTIONS_VARIABLE = "MLX_FLEET_SUPERVISOR"
CHECK_EVERY_S = 2.0
# An installer replaces the packages one after another.
SETTLE_S = 5.0


class UpgradeWatch:
    """Notices when the installed release is no longer the running one."""

    def __init__(self) -> None:
        self.running = self._installed = installed_release()
        self._checked_at = self._changed_at = time.monotonic()

    @property
    def is_installing(self) -> bool:
        """Whether a process that starts now would be of another release."""
        return self._installed != self.running

    def ready_release(self) -> str | None:
        """The other release, once it is wholly installed."""
        now = time.monotonic()
        if now < self._checked_at + CHECK_EVERY_S:
            return None
        self._checked_at = now
        try:
            installed = installed_release()
        except (metadata.PackageNotFoundError, OSError):
            installed = ""
        if installed != self._installed:
            self._installed, self._changed_at = installed, now
        if not (installed and self.is_installing) or now < self._changed_at + SETTLE_S:
            return None
        self._changed_at = now
        try:
            trial = [sys.executable, "-P", "-c", f"import {RESUMING_MODULE}"]
            return installed if spawning.run(trial, capture_output=True).returncode == 0 else None
        except OSError:
            return None


def become_installed_release(options: SupervisorOptions) -> NoReturn:
    environment = {**os.environ, OPTIONS_VARIABLE: options.model_dump_json()}
    os.execve(sys.executable, [sys.executable, "-P", "-m", RESUMING_MODULE], environment)
