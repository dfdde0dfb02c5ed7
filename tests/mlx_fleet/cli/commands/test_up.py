import json
import socket
import subprocess
import sys

import pytest

from deployments.ray.runtime import last_error
from mlx_fleet.cli.commands import up
from mlx_fleet.cli.config.config_file import Overrides, load_settings
from mlx_fleet.cli.node import progress, token_file
from mlx_fleet.cli.node.network import HostPort
from mlx_fleet.cli.node.ray_node import node_environment
from mlx_fleet.cli.terminal.command_log import OLD_LOGS, CommandLog
from servicer.config import parse_config
from tests.support.waiting import free_port


def test_the_command_starts_without_importing_ray_or_mlx():
    code = "import sys, mlx_fleet.cli.main; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "mlx_fleet.cli.commands.up" in loaded
    assert not {"ray", "mlx", "transformers", "grpc", "fastapi"} & set(loaded)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["org/name"], "To serve a model, use --model"),
        (["--model", "./absent"], "absent does not exist"),
        (["--memory", "8"], "add a unit"),
        (["--memory", "900TB"], "more than this machine's"),
        (["--node-ip", "studio.local"], "not an IP address"),
        (["--node-ip", "0.0.0.0"], "cannot call"),
    ],
)
def test_up_refuses_bad_arguments_before_it_starts_anything(mlx_fleet, arguments, cause):
    outcome = mlx_fleet("up", *arguments)
    assert outcome.code != 0
    assert cause in outcome.output


@pytest.mark.parametrize("option", ["--http-port", "--grpc-port", "--ray-port"])
def test_up_names_the_option_for_a_taken_port(mlx_fleet, option):
    ports = {name: free_port() for name in ("--http-port", "--grpc-port", "--ray-port")}
    with socket.create_server(("127.0.0.1", 0)) as taken:
        ports[option] = taken.getsockname()[1]
        outcome = mlx_fleet("up", *(f"{name}={port}" for name, port in ports.items()))
    assert outcome.code == 1
    assert (
        f"Port {ports[option]} is in use. Stop what uses it, or change {option}" in outcome.output
    )


def test_up_refuses_an_option_that_only_serves_proxy_honours(mlx_fleet, home):
    (home / "serve_config.yaml").write_text("http_options: {request_timeout_s: 30}")
    assert "request_timeout_s needs Ray Serve's proxy" in mlx_fleet("up").output


def test_the_config_reaches_the_application_whole_and_without_its_keys(home):
    path = home / "fleet.yaml"
    model = "{model: a/b, memory: 1GB, preferred_sampling_params: {top_k: 3}}"
    path.write_text(f"applications: [{{args: {{models: [{model}], api_keys: [sesame]}}}}]")
    settings = load_settings(path, Overrides())
    assert "sesame" not in json.dumps(settings.for_serve())
    received = parse_config(settings.for_serve()["applications"][0]["args"])
    assert received.models == settings.fleet.models


def test_the_heads_token_is_private_and_survives_a_restart(home):
    token = token_file.head_token()
    assert len(token) == 64
    assert token_file.head_token() == token == (home / ".ray/auth_token").read_text()
    assert (home / ".ray/auth_token").stat().st_mode & 0o777 == 0o600


def test_the_user_may_tune_a_node_but_not_turn_its_token_off(home, monkeypatch):
    monkeypatch.setenv("RAY_health_check_period_ms", "3000")
    monkeypatch.setenv("RAY_AUTH_MODE", "disabled")
    monkeypatch.setenv("RAY_AUTH_TOKEN", "sesame")
    monkeypatch.setenv("TMPDIR", "/var/folders/zz/zyxvpxvq6csfxvn_n0000000000000/T")
    environment = node_environment(home / "token")
    assert environment["RAY_health_check_period_ms"] == "3000"
    assert environment["RAY_AUTH_MODE"] == "token"
    assert environment["RAY_TMPDIR"] == "/tmp"
    assert "sesame" not in environment.values()


def test_the_join_line_offers_a_macs_other_addresses(mac):
    lines = up.join_instructions(HostPort(up.head_address(), 6379)).splitlines()
    assert lines[1] == "  mlx-fleet join 192.168.1.20"
    assert "--node-ip 192.168.1.21 (en1)" in lines[2]


def test_a_failed_deployment_shows_the_error_and_not_its_traceback():
    message = (
        "The deployment failed to start 3 times in a row. Error:\n"
        "Traceback (most recent call last):\n"
        '  File "a.py", line 1, in build\n'
        "    load()\n"
        "ValueError: no such thing.\nTry another.\n"
    )
    assert last_error(message) == "ValueError: no such thing.\nTry another."
    assert last_error("One line.") == "One line."


def test_progress_has_a_line_for_each_tenth_of_a_download_and_each_change_of_state():
    worker = {"worker_id": "w", "model": "m", "machine": {"name": "studio"}, "detail": ""}
    steps = [[{**worker, "state": "downloading", "progress": n / 100}] for n in range(25)]
    steps += [[{**worker, "state": "serving", "progress": None}]] * 2 + [[]]
    said, before = [], {}
    for workers in steps:
        after = progress.describe(workers)
        said += progress.changes(before, after)
        before = after
    states = ["downloading 0%", "downloading 10%", "downloading 20%", "serving", "stopped"]
    assert said == [f"m on studio: {state}" for state in states]


def test_the_log_rotates_and_only_chosen_lines_reach_the_terminal(tmp_path, capsys):
    log = CommandLog(tmp_path / "up.log", max_bytes=1000)
    for number in range(500):
        log.record(f"warning {number}")
    log.say("100%s \x1b[31mready\x1b]0;title\x07")
    log.close()
    assert capsys.readouterr().out == "100%s ready\ufffd]0;title\ufffd\n"
    assert len(list(tmp_path.iterdir())) == 1 + OLD_LOGS
    assert max(path.stat().st_size for path in tmp_path.iterdir()) <= 1000
    assert "warning 499" in log.last_lines()
