"""What a packet capture between two nodes shows."""

import contextlib
import json
import shutil
import sys

import pytest

from tests.support.commands import Command, short_scratch
from tests.support.namespaces import can_make_namespaces, capturing, ipv4_payloads, linked_hosts
from tests.support.ray_environment import loopback_environment

MLX_FLEET = [sys.executable, "-P", "-m", "mlx_fleet.cli.main"]
IN_THE_MODEL, IN_THE_REQUEST = "a-word-in-the-model", "a-word-in-the-request"
TLS_HANDSHAKE = b"\x16\x03"
# Ray is imported first, as in the manual, and has then read its variables before `connect`.
CLIENT = f"""
from ray import serve
import mlx_fleet

words = {IN_THE_REQUEST!r}
print(mlx_fleet.connect().generate(words, request_id=words, choice=[words]).text)
"""


@pytest.mark.timeout(600)
@pytest.mark.skipif(not can_make_namespaces(), reason="needs Linux's namespaces, and iproute2")
def test_a_join_a_model_copy_and_a_request_show_nothing_on_the_wire(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model(), tmp_path / "models/tiny")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({**config, "note": IN_THE_MODEL}))
    args = {"models": [{"model": str(folder), "name": "tiny", "nodes": "second"}]}
    (tmp_path / "fleet.yaml").write_text(json.dumps({"applications": [{"args": args}]}))

    def environment(name):
        own = {"XDG_STATE_HOME": scratch / name / "state", "XDG_CACHE_HOME": scratch / name}
        own = {key: str(path) for key, path in own.items()}
        return {**loopback_environment(scratch / name), **own, "MLX_FLEET_NODE_NAME": name}

    def start(host, name, *arguments, stdin=""):
        command = host.command(*MLX_FLEET, *arguments)
        started = Command(command, environment=environment(name), folder="/", stdin=stdin)
        return stack.enter_context(started)

    with short_scratch() as scratch, contextlib.ExitStack() as stack:
        first, second = stack.enter_context(linked_hosts())
        second.run("mount", "-t", "tmpfs", "none", folder.parent)  # so it needs a copy
        stack.enter_context(capturing(first, tmp_path / "capture"))
        head = start(first, "first", "up", tmp_path / "fleet.yaml", "--node-ip", first.address)
        head.wait_for(f"mlx-fleet join {first.address}")
        token = (scratch / "first/home/.ray/auth_token").read_text()
        node = start(second, "second", "join", first.address, "--memory", "2GiB", stdin=token)
        node.wait_for("Joined.")
        head.wait_for("tiny on second: serving")
        assert IN_THE_REQUEST in second.run(sys.executable, "-c", CLIENT, env=environment("second"))
        copies = (scratch / "second").rglob("config.json")
        assert any(IN_THE_MODEL in path.read_text() for path in copies)
        assert node.survivors() and head.survivors()

    flows = ipv4_payloads(tmp_path / "capture")
    everything = b"".join(flows.values())
    assert len(everything) > (folder / "model.safetensors").stat().st_size
    words = [token, IN_THE_MODEL, IN_THE_REQUEST, "ray.rpc", "PRI * HTTP/2.0", "HTTP/1.1"]
    assert [word for word in words if word.encode() in everything] == []
    assert [flow for flow, data in flows.items() if not data.startswith(TLS_HANDSHAKE)] == []
