"""`mlx-fleet service`, with stand-ins for launchd and sudo."""

import getpass
import plistlib
import subprocess

import pytest

from mlx_fleet.cli.node import launchd, macos
from tests.support.waiting import free_port


@pytest.fixture
def mac(mac):
    """A Mac without made-up addresses, because the service checks that it can bind the head's."""
    mac.addresses.clear()
    return mac


def free_ports():
    return [f"--{name}-port={free_port()}" for name in ("http", "grpc", "ray")]


def test_the_launchd_file_runs_the_command_at_full_speed_and_holds_no_secret(
    mlx_fleet, mac, home, head, monkeypatch
):
    monkeypatch.setenv("MLX_FLEET_NODE_NAME", "Ann's <Studio> & co")
    monkeypatch.setenv("RAY_AUTH_TOKEN", head.token)
    monkeypatch.setenv("HF_TOKEN", "sesame")
    outcome = mlx_fleet("service", "install", "join", head.address, "--memory", "24 GB")
    assert outcome.code == 0
    assert "does not get HF_TOKEN" in outcome.output

    job = plistlib.loads(launchd.PLIST.read_bytes())
    assert job["ProgramArguments"][-4:] == ["join", head.address, "--memory", "24 GB"]
    assert (job["ProcessType"], job["KeepAlive"], job["RunAtLoad"]) == ("Interactive", True, True)
    assert (job["UserName"], job["WorkingDirectory"]) == (getpass.getuser(), str(home))
    assert job["SoftResourceLimits"]["NumberOfFiles"] > 256
    assert job["EnvironmentVariables"]["MLX_FLEET_NODE_NAME"] == "Ann's <Studio> & co"
    assert "sesame" not in str(job)
    assert head.token not in str(job)
    assert (home / ".ray/auth_token").read_text() == head.token
    assert mac.calls("install")[0][:6] == ["-m", "644", "-o", "root", "-g", "wheel"]
    assert mac.calls("sudo")[-1] == ["launchctl", "bootstrap", "system", str(launchd.PLIST)]

    # With only the job's own environment, the command finds the stored token and gets as far as
    # comparing versions.
    head.release = "Ray 2.1.0"
    started = subprocess.run(
        job["ProgramArguments"][:-2],
        env=job["EnvironmentVariables"],
        cwd=job["WorkingDirectory"],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    assert "studio has Ray 2.1.0" in started.stderr


def test_a_second_install_replaces_the_first_and_uninstall_removes_it(mlx_fleet, mac):
    first = mlx_fleet("service", "install", "up", "--model", "a/b", *free_ports())
    assert "mlx-fleet join 127.0.0.1:" in first.output
    assert mlx_fleet("service", "install", "up", "--model", "c/d", *free_ports()).code == 0
    assert "c/d" in plistlib.loads(launchd.PLIST.read_bytes())["ProgramArguments"]
    assert launchd.is_loaded()

    assert mlx_fleet("service", "uninstall") == (0, "Removed the service.\n")
    assert not launchd.PLIST.exists()
    assert not launchd.is_loaded()
    assert mlx_fleet("service", "uninstall") == (0, "No service is installed.\n")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["up", "--modle", "a/b"], "No such option"),
        (["up", "absent.yaml"], "cannot be read"),
        (["join"], "in no fleet yet"),
        (["chat"], "is not one of"),
    ],
)
def test_what_would_fail_at_boot_is_not_installed(mlx_fleet, mac, arguments, cause):
    outcome = mlx_fleet("service", "install", *arguments)
    assert outcome.code != 0
    assert cause in outcome.output
    assert mac.calls("sudo") == []


def test_a_refusal_by_sudo_is_an_error(mlx_fleet, mac):
    mac.tool("sudo", "exit 1")
    outcome = mlx_fleet("service", "install", "up", *free_ports())
    assert outcome.code == 1
    assert "`sudo install" in outcome.output


def test_a_folder_that_macos_protects_gets_a_warning(mlx_fleet, mac, home):
    (home / "Documents/model").mkdir(parents=True)
    outcome = mlx_fleet("service", "install", "up", "--model", "Documents/model", *free_ports())
    assert "out of ~/Documents" in outcome.output


def test_without_a_mac_the_file_can_be_printed_but_not_installed(mlx_fleet, monkeypatch):
    monkeypatch.setattr(macos, "is_mac", lambda: False)
    printed = mlx_fleet("service", "install", "--print", "up")
    assert plistlib.loads(printed.output.encode())["ProgramArguments"][-1] == "up"
    refused = mlx_fleet("service", "install", "up")
    assert refused.code == 1
    assert "needs macOS" in refused.output
