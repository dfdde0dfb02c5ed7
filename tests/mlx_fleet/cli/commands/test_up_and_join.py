"""`up` and `join` on real Ray nodes. Ray is slow to start, so one test tells the whole story."""

import contextlib
import dataclasses
import json
import shutil
import sys

import grpc
import httpx
import psutil
import pytest

from mlx_fleet.cli.node import tls
from tests.support.commands import Command, completion_tokens, get_json, short_scratch
from tests.support.ray_environment import loopback_environment
from tests.support.ray_shim import with_ray_shim
from tests.support.waiting import free_port, wait_until

MLX_FLEET = [sys.executable, "-P", "-m", "mlx_fleet.cli.main"]
API_KEY = "sesame-0f3a9c"


@pytest.mark.timeout(600)
@pytest.mark.long
def test_two_nodes_on_one_machine_serve_stop_together_and_start_again(tiny_model, tmp_path):
    shutil.copytree(tiny_model(), tmp_path / "conf/good model")
    shutil.copytree(tiny_model(), tmp_path / "conf/broken")
    (tmp_path / "conf/broken/config.json").write_text(
        (tiny_model() / "config.json").read_text().replace('"llama"', '"no_such_family"')
    )
    (tmp_path / "deployments.py").write_text("raise ImportError('this is the wrong deployments')")
    http_port, ray_port = free_port(), free_port()
    url = f"http://127.0.0.1:{http_port}"

    def up(folder):
        args = {
            "models": [{"model": folder, "name": "tiny", "min_replicas": "all"}, "./absent"],
            "api_keys": [API_KEY],
        }
        config = json.dumps({"applications": [{"args": args}]})
        (tmp_path / "conf/fleet.yaml").write_text(config, "utf-8-sig")
        arguments = [*MLX_FLEET, "up", "conf/fleet.yaml", "--enable-request-statistics"]
        arguments += ["--http-port", http_port, "--grpc-port", free_port(), "--ray-port", ray_port]
        return Command(arguments, environment=environment("first"), folder=tmp_path)

    def environment(name):
        own = {"MLX_FLEET_NODE_NAME": name, "XDG_STATE_HOME": str(scratch / name / "state")}
        return {**loopback_environment(scratch / name), **own}

    with short_scratch() as scratch, contextlib.ExitStack() as commands:
        head = commands.enter_context(up("./good model/"))
        head.wait_for(f"\n  mlx-fleet join 127.0.0.1:{ray_port}\n")
        token = (scratch / "first/home/.ray/auth_token").read_text()

        join = [*MLX_FLEET, "join", f"127.0.0.1:{ray_port}", "--memory", "2GiB"]
        with Command(join, environment=environment("second"), folder=tmp_path, stdin="no") as bad:
            assert bad.process.wait() == 1
            assert "refuses the token" in bad.output
        node = commands.enter_context(
            Command(join, environment=environment("second"), folder=tmp_path, stdin=token)
        )
        node.wait_for("Joined. The cluster has 2 nodes.")
        head.wait_for(f"OpenAI API     {url}/v1")
        head.wait_for("tiny on first: serving")
        head.wait_for("tiny on second: serving")
        assert get_json(f"{url}/health")["serving"]
        assert completion_tokens(url, 7) == 7
        head.wait_for('"event": "request_stats"')

        public = [command_line(process) for process in head.survivors() + node.survivors()]
        assert not any("dashboard.py" in line for line in public)
        assert head.output.count('"event": "request_stats"') == 1

        def operate(*arguments, on="first"):
            with Command([*MLX_FLEET, *arguments], environment=environment(on), folder="/") as done:
                assert done.process.wait() == 0
                return done.output

        def is_let_in():
            headers = {"x-api-key": API_KEY, "x-forwarded-for": "127.0.0.1"}
            return httpx.get(f"{url}/v1/models", headers=headers, trust_env=False).is_success

        assert is_let_in()
        config = tmp_path / "conf/fleet.yaml"
        changed = json.loads(config.read_text("utf-8-sig").replace(API_KEY, "another"))
        split = {"model": "good model", "name": "split", "shards": 2}
        changed["applications"][0]["args"]["models"].append(split)
        config.write_text(json.dumps(changed))
        assert "api_keys: changed" in operate("reload")
        assert not is_let_in()
        assert "tiny on second: serving" in operate("logs", "first", on="second")

        everyone = head.survivors() + node.survivors()
        (shard,) = (p for p in everyone if command_line(p).startswith("ray::PipelineRank"))
        (port,) = {c.laddr.port for c in shard.net_connections() if c.status == "LISTEN"}
        own, forged = tls.credentials(token), tls.credentials("another token")
        assert ask_worker(port, own, token) == grpc.StatusCode.OK
        assert ask_worker(port, own, "no") == grpc.StatusCode.UNAUTHENTICATED
        forged = dataclasses.replace(forged, authority=own.authority)
        assert {ask_worker(port, c, token) for c in (forged, None)} == {grpc.StatusCode.UNAVAILABLE}

        plain = with_ray_shim({**environment("third"), "RAY_AUTH_TOKEN": token}, scratch / "bin")
        script = scratch / "second/home/.ray/mlx-fleet-tls/env"
        start = ["sh", "-c", '. "$0" && exec "$@" --address="$RAY_ADDRESS"', script]
        start += ["ray", "start", "--block", "--memory=1000"]
        start += [f"--temp-dir={scratch}/third", "--dashboard-agent-listen-port=0"]
        with Command(start, environment=plain, folder=scratch) as third:
            third.wait_for("Ray runtime started")
            doctor = [*MLX_FLEET, "doctor", "conf/fleet.yaml", f"--head=127.0.0.1:{ray_port}"]
            with Command(doctor, environment=environment("second"), folder=tmp_path) as report:
                assert report.process.wait() == 0
                assert "for models on first" in report.output
                assert report.output.count("can be reached from here") == 3

        body = {"model": "tiny", "prompt": "The", "max_tokens": 900, "ignore_eos": True}
        with httpx.stream(
            "POST",
            f"{url}/v1/completions",
            json=body | {"stream": True},
            timeout=60,
            trust_env=False,
        ) as stream:
            assert "Stopping second, first" in operate("down", "--all")
            assert b'"finish_reason":"length"' in stream.read()
        assert head.process.wait() == node.process.wait() == 0
        wait_until(lambda: not head.survivors() + node.survivors())
        assert len(head.output.splitlines()) < 40
        assert not (scratch / "first/ray/ray_current_cluster").exists()

        # A start with a model that cannot load ends the command, and leaves nothing behind.
        again = commands.enter_context(up("broken"))
        again.wait_for(lambda: not again.survivors())
        assert again.process.wait() == 1
        assert "no_such_family" in again.output.partition("Error: The deployment failed.")[2]
        assert "Traceback" not in again.output

        logs = [path for path in scratch.rglob("*") if path.is_file() and path.name != "auth_token"]
        assert {"up.log", "join.log", "gcs_server.out"} <= {path.name for path in logs}
        public += [head.output, node.output, *(path.read_text(errors="replace") for path in logs)]
        assert [text for text in public if token in text or API_KEY in text] == []


def ask_worker(port, own, token):
    """A call of the service by which a Ray worker, and so a shard, takes every message."""
    address, options = f"127.0.0.1:{port}", [("grpc.enable_http_proxy", 0)]
    if own:
        pems = (text.encode() for text in dataclasses.astuple(own))
        channel = grpc.secure_channel(address, grpc.ssl_channel_credentials(*pems), options)
    else:
        channel = grpc.insecure_channel(address, options)
    with channel:
        call = channel.unary_unary("/ray.rpc.CoreWorkerService/NumPendingTasks")
        metadata = [("authorization", f"Bearer {token}")]
        return call.future(b"", timeout=30, metadata=metadata).code()


def command_line(process):
    try:
        return " ".join(process.cmdline())
    except psutil.Error:
        return ""
