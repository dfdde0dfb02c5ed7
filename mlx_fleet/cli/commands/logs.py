"""`mlx-fleet logs`."""

import contextlib
import functools
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import typer

from mlx_fleet.cli.errors import CommandError
from mlx_fleet.cli.node import macos
from mlx_fleet.cli.node.connection import connected, say
from servicer.protocol.errors import UnavailableError

FOLLOW_S = 0.5
# A file's inode and an offset in it.
LogPosition = tuple[int, int]


def logs(
    node: Annotated[str | None, typer.Argument(help="Another Mac of the running fleet.")] = None,
    lines: Annotated[int, typer.Option("--lines", "-n", min=0, help="How many to show.")] = 100,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on showing new ones.")] = False,
) -> None:
    """Show the end of this Mac's log. The current head's has the lines of every worker."""
    if node is None:
        _show(functools.partial(read_log, lines), follow=follow)
        return
    with connected() as fleet:
        from deployments.ray.nodes import result_on

        ((node_id, name),) = fleet.nodes([node]).items()

        def read(position: LogPosition | None) -> tuple[list[str], LogPosition]:
            try:
                return result_on(node_id, read_log, lines, position)
            except UnavailableError as error:
                raise CommandError(f"{name}: {error}") from None

        _show(read, follow=follow)


def read_log(count: int, position: LogPosition | None) -> tuple[list[str], LogPosition]:
    """The last `count` whole lines, or all after `position`, and the position where they end."""
    paths = [macos.log_folder() / f"{command}.log" for command in ("up", "join")]
    path = max(filter(Path.exists, paths), key=lambda path: path.stat().st_mtime, default=None)
    if path is None:
        raise CommandError(
            f"`up` and `join` have written no log in {macos.log_folder()}. `serve run` prints its "
            "own, and Ray keeps more in /tmp/ray/session_latest/logs."
        )
    with path.open("rb") as file:
        inode = os.fstat(file.fileno()).st_ino
        start = file.seek(position[1] if position and position[0] == inode else 0)
        whole, end, _ = file.read().rpartition(b"\n")
    found = (whole + end).decode(errors="replace").splitlines()
    shown = found if position else found[max(0, len(found) - count) :]
    return shown, (inode, start + len(whole + end))


def _show(
    read: Callable[[LogPosition | None], tuple[list[str], LogPosition]], *, follow: bool
) -> None:
    position = None
    with contextlib.suppress(KeyboardInterrupt):
        while position is None or follow:
            time.sleep(FOLLOW_S if position else 0)
            found, position = read(position)
            for line in found:
                say(line)
