"""Fixtures that run the command in this process, on stand-ins for a Mac and a head."""

import io
import os
import platform
import sys
from typing import NamedTuple

import mlx.core as mx
import pytest

from mlx_fleet.cli.commands import up
from mlx_fleet.cli.doctor import machine_checks
from mlx_fleet.cli.main import main
from mlx_fleet.cli.node import launchd, macos
from tests.support.stand_ins import StandInHead, StandInMac


class Outcome(NamedTuple):
    """A command's exit code, and its standard output and error together."""

    code: int
    output: str


@pytest.fixture
def home(tmp_path, monkeypatch):
    """An empty home folder, which is also the working folder."""
    folder = tmp_path / "home"
    folder.mkdir()
    monkeypatch.chdir(folder)
    monkeypatch.setenv("HOME", str(folder))
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    unset = "RAY_AUTH_TOKEN RAY_AUTH_TOKEN_PATH RAY_TMPDIR XDG_STATE_HOME SUDO_USER HF_TOKEN"
    for name in [*unset.split(), "MLX_FLEET_API_KEYS", "XDG_CACHE_HOME"]:
        monkeypatch.delenv(name, raising=False)
    return folder


@pytest.fixture
def mlx_fleet(home, monkeypatch, capsys):
    """A function that runs the command in this process.

    The command must end before it starts Ray.
    """

    def refuse(*arguments, **options):
        pytest.fail("the command went on to start Ray")

    monkeypatch.setattr("mlx_fleet.cli.node.ray_node.start_child", refuse)

    def run(*arguments, stdin=""):
        monkeypatch.setattr(sys, "argv", ["mlx-fleet", *map(str, arguments)])
        monkeypatch.setattr(sys, "stdin", io.StringIO(stdin) if isinstance(stdin, str) else stdin)
        with pytest.raises(SystemExit) as ending:
            main()
        return Outcome(ending.value.code, "".join(capsys.readouterr()))

    return run


@pytest.fixture
def mac(home, tmp_path, monkeypatch):
    """A desktop Mac with 64 GiB, on Ethernet and Wi-Fi."""
    stand_in = StandInMac(tmp_path / "mac")
    monkeypatch.setenv("PATH", f"{stand_in.folder}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.delenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER")
    monkeypatch.setattr(macos, "is_mac", lambda: True)
    monkeypatch.setattr(macos, "total_memory", lambda: 64 * macos.GIB)
    monkeypatch.setattr(
        mx, "device_info", lambda: {"max_recommended_working_set_size": 48 * macos.GIB}
    )
    monkeypatch.setattr(platform, "machine", lambda: "arm64")
    monkeypatch.setattr(platform, "mac_ver", lambda: ("15.1", ("", "", ""), "arm64"))
    monkeypatch.setattr(launchd, "PLIST", tmp_path / "mlx-fleet.plist")
    stand_in.addresses = {"192.168.1.20": "en0", "192.168.1.21": "en1"}
    for user in (up, machine_checks):
        monkeypatch.setattr(user, "local_addresses", lambda: stand_in.addresses)
    return stand_in


@pytest.fixture
def head():
    with StandInHead().listening() as stand_in:
        yield stand_in
