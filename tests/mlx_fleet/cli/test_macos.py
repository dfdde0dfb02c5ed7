import os
import resource

import psutil
import pytest

from mlx_fleet.cli import macos
from mlx_fleet.cli.macos import GIB
from mlx_fleet.cli.run import running
from tests.support.waiting import wait_until


def test_a_mac_stays_awake_while_a_command_runs_and_no_longer(mac, home):
    before = set(psutil.Process().children())
    with running("join") as run:
        assert wait_until(lambda: mac.calls("caffeinate")) == [["-i", "-w", str(os.getpid())]]
        (caffeinate,) = set(psutil.Process().children()) - before
        run.journal.say("Joined.")
    assert not caffeinate.is_running()
    assert "Joined." in (home / "Library/Logs/mlx-fleet/join.log").read_text()


@pytest.mark.parametrize(
    ("limits", "raised"),
    [
        ((256, resource.RLIM_INFINITY), [(10240, resource.RLIM_INFINITY)]),
        ((256, 4096), [(4096, 4096)]),
        ((65536, 65536), []),
    ],
)
def test_the_open_file_limit_is_raised_and_never_lowered(limits, raised, monkeypatch):
    calls = []
    monkeypatch.setattr(resource, "getrlimit", lambda kind: limits)
    monkeypatch.setattr(resource, "setrlimit", lambda kind, new: calls.append(new))
    macos.raise_open_file_limit()
    assert calls == raised


@pytest.mark.parametrize(
    ("total", "sysctl", "offered"),
    [(24, "echo 0", 16), (64, "echo 0", 48), (64, "echo 57344", 56), (64, "exit 1", 48)],
)
def test_models_are_offered_the_gpus_share_of_memory(mac, monkeypatch, total, sysctl, offered):
    monkeypatch.setattr(macos, "total_memory", lambda: total * GIB)
    mac.tool("sysctl", sysctl)
    assert macos.model_memory() == offered * GIB
