"""What a process needs on macOS: no sleep, enough open files, GPU memory and no fork."""

import os
import resource
import subprocess
import sys
from types import SimpleNamespace

import mlx.core as mx
import psutil
import pytest

from mlx_fleet.cli.node import macos
from mlx_fleet.cli.node.macos import GIB
from mlx_fleet.cli.node.ray_node import offered_memory
from mlx_fleet.cli.node.run import running
from servicer import spawning
from tests.support.waiting import wait_until


def test_a_mac_stays_awake_while_a_command_runs_and_no_longer(mac, home):
    before = set(psutil.Process().children())
    with running("join") as run:
        assert wait_until(lambda: mac.calls("caffeinate")) == [["-i", "-w", str(os.getpid())]]
        (caffeinate,) = set(psutil.Process().children()) - before
        run.log.say("Joined.")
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
    ("total", "recommended", "offered"),
    [(16, 11.84, 11.84), (128, 107.5, 107.5), (24, None, 16), (64, None, 48)],
)
def test_models_are_offered_what_the_gpu_reports(monkeypatch, total, recommended, offered):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=total * GIB))
    info = {"max_recommended_working_set_size": int(recommended * GIB)} if recommended else {}
    monkeypatch.setattr(mx, "device_info", lambda: info)
    assert offered_memory(None) == int(offered * GIB)


def test_no_program_is_started_by_a_fork(mac, home, monkeypatch):
    def fork(*arguments):
        pytest.fail("subprocess forked")

    monkeypatch.setattr(subprocess, "_fork_exec", fork)
    assert macos.tool_output("sysctl", "-n", "anything") == "0"
    script = "import os; print(os.getsid(0) == os.getpid(), os.getcwd())"
    with spawning.start_detached(
        [sys.executable, "-c", script], folder=mac.folder, stdout=subprocess.PIPE, text=True
    ) as child:
        assert child.stdout.read() == f"True {mac.folder}\n"


@pytest.mark.parametrize(("given", "expected"), [({}, "0"), ({"MLX_ENABLE_TF32": "1"}, "1")])
def test_float32_keeps_its_precision_unless_the_user_says_otherwise(given, expected):
    script = "import os, servicer; print(os.environ['MLX_ENABLE_TF32'], end='')"
    environment = {k: v for k, v in os.environ.items() if k != "MLX_ENABLE_TF32"} | given
    assert subprocess.check_output([sys.executable, "-c", script], env=environment) == (
        expected.encode()
    )
