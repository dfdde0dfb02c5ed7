import os
import socket
import sys

from servicer.engine.kv_transfer import disk, retention
from tests.support.commands import Command, completion_tokens, get_json
from tests.support.waiting import free_port

ENDLESS_LOAD = """
import mlx.core as mx
from mlx_fleet.cli.main import main
from servicer.engine import core

def load(*arguments):
    print("in the load", flush=True)
    while True:
        mx.eval(mx.ones((200, 200)) @ mx.ones((200, 200)))

core.load_weights = load
main()
"""


def test_standalone_serves_logs_statistics_and_ends_cleanly_on_sigterm(tiny_model, home):
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    arguments = [sys.executable, "-m", "mlx_fleet.cli.main", "standalone", "--model", tiny_model()]
    arguments += ["--http-port", port, "--grpc-port", free_port(), "--enable-request-statistics"]
    retention.sweep(f"standalone on port {port}", {"removed": ""}, takes_unowned=False)
    (removed := disk.folder_of("removed")).mkdir()
    with Command(arguments, environment=os.environ, folder=home) as server:
        server.wait_for(lambda: get_json(f"{url}/health").get("serving"))
        assert not removed.exists()
        assert completion_tokens(url, 5) == 5
        server.wait_for('"event": "request_stats"')
        assert server.stop() == 0


def test_standalone_ends_cleanly_on_sigterm_while_a_model_loads(tiny_model, home):
    arguments = [sys.executable, "-c", ENDLESS_LOAD, "standalone", "--model", tiny_model()]
    arguments += ["--http-port", free_port(), "--grpc-port", free_port()]
    with Command(arguments, environment=os.environ, folder=home) as server:
        server.wait_for("in the load")
        assert server.stop() == 0


def test_standalone_fails_with_one_line_on_a_taken_port(mlx_fleet, tiny_model, monkeypatch):
    # The command runs in this process, and its log handlers would outlive the test.
    monkeypatch.setattr("servicer.standalone.configure_logging", lambda: None)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        outcome = mlx_fleet(
            "standalone", "--model", tiny_model(), "--http-port", port, "--grpc-port", free_port()
        )
    assert outcome.code == 1
    assert str(port) in outcome.output
    assert len(outcome.output.splitlines()) == 1


def test_standalone_refuses_tls_settings_that_it_would_not_honour(mlx_fleet, home):
    (home / "tls.yaml").write_text("http_options: {ssl_keyfile: a.pem, ssl_certfile: b.pem}")
    outcome = mlx_fleet("standalone", "tls.yaml")
    assert outcome.code == 1
    assert "no TLS" in outcome.output
