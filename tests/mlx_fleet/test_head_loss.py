"""One story on two Macs: a join by code, what the wire shows of it, and the loss of the head."""

import json
import shutil
import sys
from collections import Counter

import psutil
import pytest

from tests.support.macs import completion, needs_namespaces, running_macs
from tests.support.namespaces import capturing, ipv4_payloads
from tests.support.tiny_models import write_tokenizer
from tests.support.trained_model import CHAT_TEMPLATE, MARKERS
from tests.support.waiting import wait_until

IN_THE_MODEL, IN_THE_REQUEST = "a-word-in-the-model", "a-word-in-the-request"
# A handshake, or the alert for a caller that only tried the port.
TLS_STARTS = (b"\x16\x03", b"\x15\x03")
TCP = 6
# Ray is imported first, as in the manual, and has then read its variables before `connect`.
CLIENT = f"""
from ray import serve
import mlx_fleet

words = {IN_THE_REQUEST!r}
print(mlx_fleet.connect().generate(words, request_id=words, choice=[words]).text)

from deployments.ray.nodes import live_nodes

print("Macs:", *sorted(node.name for node in live_nodes()))
"""
RESOLVE = """
from zeroconf import AddressResolver, Zeroconf
name = AddressResolver("team.local.")
print(*(name.parsed_addresses() if name.request(Zeroconf(["10.213.0.254"]), 3000) else ()))
"""


@pytest.mark.timeout(900)
@needs_namespaces
def test_a_mac_joins_by_code_in_private_and_serves_through_the_loss_of_the_head(
    tiny_model, tmp_path
):
    folder = shutil.copytree(tiny_model(), tmp_path / "models/tiny")
    write_tokenizer(folder, chat_template=CHAT_TEMPLATE, markers=MARKERS)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({**config, "note": IN_THE_MODEL}))
    (folder.parent / "keys.txt").write_text("anns-key  # ann\n")
    args = {"name": "team", "api_keys_file": "keys.txt", "enable_request_statistics": True}

    with running_macs(2, folder.parent) as macs:
        with capturing(macs.all[0].host, tmp_path / "capture"):
            first, second = macs.start(models=[{"model": str(folder), "name": "tiny"}], **args)
            second.command.wait_for("Ready.")
            second.command.wait_for("tiny on second: serving")  # the standby
            second.command.wait_for("tiny on first: serving")
            printed = second.host.run(sys.executable, "-c", CLIENT, env=second.environment)
        assert IN_THE_REQUEST in printed and "Macs: first second" in printed
        copies = (macs.scratch / "second/cache").rglob("config.json")
        assert any(IN_THE_MODEL in path.read_text() for path in copies)
        token = (second.home / ".ray/auth_token").read_text()
        assert_nothing_shows(
            tmp_path / "capture", token, (folder / "model.safetensors").stat().st_size
        )

        # What one ingress has taken, the other finds.
        assert first.fetch(f"/v1/requests/{IN_THE_REQUEST}/stats")[1]["outcome"] == "finished"
        _, stored = second.fetch("/v1/responses", {"input": "Hello", "max_output_tokens": 16})
        assert first.fetch(f"/v1/responses/{stored['id']}") == [200, stored]
        assert first.fetch("/status")[1]["requests_by_outcome"]["finished"] == 2
        assert [second.fetch("/v1/models", key=key)[0] for key in ("anns-key", "no")] == [200, 401]

        # The processes whose tasks copied the model do not stay.
        wait_until(lambda: not any(mac.runs("ray::IDLE") for mac in macs.all), 90)

        requests = {
            "plain": completion("tiny"),
            "grammar": completion("tiny", guided_choice=["yes"]),
        }
        used = Counter(second.fetch("/v1/usage?since=2d")[1]["total"])
        assert used["requests"] == 2
        last = first.fetch(*completion("tiny"))[1]["usage"]
        with second.under_load(requests) as replies:
            first.kill()
            assert "Revoked" in second.run("keys", "revoke", "ann")
            wait_until(lambda: second.fetch("/v1/models", key="anns-key")[0] == 401)
            second.edit_config(lambda args: args["models"][0].update(aliases=["renamed"]))
            assert "Done." in second.run("reload")
            replies.append(second.fetch(*completion("renamed"))[1])
            macs.wait_until_settled([second])
        for own in (last, *(reply["usage"] for reply in replies)):
            used.update({name: (own | own["prompt_tokens_details"]).get(name, 1) for name in used})
        assert second.fetch("/v1/usage?since=2d")[1]["total"] == used
        assert second.fetch(f"/v1/responses/{stored['id']}") == [200, stored]
        assert macs.switch.own.run(sys.executable, "-c", RESOLVE).split() == [second.address]

        # Even a killed command leaves nothing behind.
        (supervisor,) = psutil.Process(second.command.process.pid).children()
        supervisor.kill()
        wait_until(lambda: not second.command.survivors())


def assert_nothing_shows(capture, token, model_bytes):
    flows = ipv4_payloads(capture)
    everything = b"".join(flows.values())
    assert len(everything) > model_bytes
    words = [token, IN_THE_MODEL, IN_THE_REQUEST, "ray.rpc", "PRI * HTTP/2.0", "HTTP/1."]
    assert [word for word in words if word.encode() in everything] == []
    streams = [data for flow, data in flows.items() if flow[0] == TCP]
    assert [data[:20] for data in streams if not data.startswith(TLS_STARTS)] == []
