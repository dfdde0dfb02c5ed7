"""Named API keys: the keys file, hashed keys, and a key's rights on each entrypoint."""

import asyncio
import json

import grpc
import pytest

from servicer import keys
from servicer.auth import AccessRule
from servicer.config import parse_config
from servicer.entrypoints.grpc.messages import fleet_pb2, mlx_engine_pb2
from tests.support.grpc_client import engine_stub, open_channel, rpc_named
from tests.support.http_server import scripted_api
from tests.support.waiting import wait_until


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("sesame", ("sesame", "")),
        ("  sesame  # Ann Lee ", ("sesame", "Ann Lee")),
        ("sesame\t#ci # nightly", ("sesame", "ci # nightly")),
        ("ses#ame #", ("ses#ame", "")),
        ("sesame\N{NO-BREAK SPACE}# Zoë\x1b[31m", ("sesame", "Zoë [31m")),
        ("  # sesame", ("", "sesame")),
    ],
)
def test_a_line_has_a_key_and_a_name(line, expected):
    assert keys.read_line(line) == expected


def test_the_file_is_read_again_and_lets_nobody_in_while_it_is_gone(tmp_path, monkeypatch):
    monkeypatch.setattr(keys, "REREAD_AFTER_S", -1)
    (path := tmp_path / "keys").write_text("one # ann\ntwo\n")
    rule = AccessRule(
        parse_config({"models": "auto", "api_keys_file": str(path), "api_keys": "one"})
    )

    def admitted():
        return [key for key in ("one", "two", "three") if rule.admits(address=None, keys=[key])]

    assert (admitted(), rule.identify(address=None, keys=["one"]).name) == (["one", "two"], "ann")
    path.write_text("three # bo\r\n", "utf-8-sig")
    assert admitted() == ["one", "three"]
    path.unlink()
    assert admitted() == ["one"]


def test_what_ray_is_given_holds_no_key_and_lets_in_the_same_callers():
    args = keys.shareable_args(parse_config({"models": "auto", "api_keys": ["ses,ame", "7"]}))
    assert "ses,ame" not in json.dumps(args)
    assert keys.shareable_args(parse_config(args)) == args
    rule = AccessRule(parse_config(args))
    offered = ["ses,ame", "7", args["api_keys"][0]]
    assert [rule.admits(address=None, keys=[key]) for key in offered] == [True, True, False]


def test_a_named_key_sees_and_aborts_only_its_own_requests_and_is_counted_by_name(tmp_path):
    (tmp_path / "keys").write_text("key-1 # ann\nkey-2 # ann\nkey-3 # bo\nkey-4\n")
    settings = {"api_keys_file": str(tmp_path / "keys"), "enable_request_statistics": True}
    with scripted_api(**settings) as api, open_channel(api.server.grpc_address) as channel:

        def get(path, key):
            return api.http.get(path, headers={"x-api-key": key})

        def over_grpc(key):
            return {"metadata": [("x-api-key", key)]}

        api.script("a")
        for key in ("key-1", "key-2", "key-3"):
            api.http.post("/v1/completions", json={"prompt": [1]}, headers={"x-api-key": key})
        first, second, third = (request.tenant for request in api.backend.requests)
        assert first == second != third

        api.script("a", asyncio.Event())
        headers = {"x-api-key": "key-1", "x-request-id": "id"}
        body = {"prompt": "a", "stream": True}
        with api.http.stream("POST", "/v1/completions", json=body, headers=headers):
            for key, sees in {"key-2": True, "key-3": False, "key-4": True}.items():
                assert get("/v1/requests/id/stats", key).is_success == sees
                assert ("'id'" in str(get("/status", key).json()["recent_requests"])) == sees
                assert ("'id'" in str(get("/v1/requests", key).json()["data"][0].values())) == sees
            ask, wanted = rpc_named(channel, "GetRequestStats"), fleet_pb2.GetRequestStatsRequest
            assert ask(wanted(request_id="id"), **over_grpc("key-2")).caller == "ann"
            with pytest.raises(grpc.RpcError, match="NOT_FOUND"):
                ask(wanted(request_id="id"), **over_grpc("key-3"))
            abort = mlx_engine_pb2.AbortRequest(request_ids=["id"])
            engine_stub(channel).Abort(abort, **over_grpc("key-3"))
            assert get("/v1/requests/id/stats", "key-1").json()["finish_reason"] is None
            engine_stub(channel).Abort(abort, **over_grpc("key-2"))
            wait_until(lambda: not api.service.active_requests)

        shown = get("/metrics", "key-4").text + get("/status", "key-4").text
        assert 'mlx_fleet_caller_requests_total{caller="ann",outcome="finished"} 2.0' in shown
        assert 'mlx_fleet_caller_tokens_total{caller="bo",kind="prompt"} 1.0' in shown
        assert "key-" not in shown
