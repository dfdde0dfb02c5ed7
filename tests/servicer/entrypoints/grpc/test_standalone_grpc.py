"""The gRPC entrypoint on the standalone server."""

import os
import shutil
from types import SimpleNamespace

import grpc
import pytest
from hypothesis import given
from hypothesis import strategies as st

from servicer.config import parse_config
from servicer.entrypoints.grpc.bundle import build_bundle
from servicer.entrypoints.grpc.caller import Caller
from servicer.entrypoints.grpc.messages import health_pb2
from servicer.protocol.errors import PreconditionError
from servicer.protocol.status import Health
from tests.support.grpc_client import complete, engine_stub, open_channel, rpc_named
from tests.support.mlx_engine_contract import KEY, MlxEngineContract
from tests.support.scripted import ScriptedBackend
from tests.support.standalone import running_standalone

INT32 = st.integers(-(2**31), 2**31 - 1) | st.integers(-1, 30)
UINT32 = st.integers(0, 2**32 - 1) | st.integers(0, 511)
FLOAT = st.floats(width=32) | st.floats(0, 1, width=32)
FLOAT_FIELDS = "temperature top_p min_p repetition_penalty frequency_penalty presence_penalty"


def config_for(folder):
    # A tiny model repeats itself, so speculative decoding would finish the streams that must stay
    # open.
    models = [{"model": str(folder), "name": "tiny", "speculation": False}]
    return parse_config({"models": models, "api_keys": [KEY], "enable_request_statistics": True})


@pytest.fixture(scope="module")
def endpoint(tiny_model):
    with running_standalone(config_for(tiny_model())) as server:
        yield server


class TestStandalone(MlxEngineContract):
    """The MlxEngine contract, against the standalone server."""


@given(
    prompt=st.text(max_size=20) | st.lists(UINT32, max_size=4) | st.just([5, 6]),
    max_tokens=st.integers(0, 3),
    params=st.lists(
        st.tuples(st.sampled_from(FLOAT_FIELDS.split()), FLOAT)
        | st.tuples(st.sampled_from(["top_k", "logprobs"]), UINT32.map(lambda n: n >> 1))
        | st.tuples(st.just("seed"), INT32)
        | st.tuples(st.just("stop_token_ids"), st.lists(UINT32, max_size=2))
        | st.tuples(st.just("logit_bias"), st.dictionaries(INT32, FLOAT, max_size=2)),
        max_size=3,
    ),
)
def test_any_request_gets_an_answer_or_invalid_argument(endpoint, prompt, max_tokens, params):
    with open_channel(endpoint.grpc_address) as channel:
        try:
            result = complete(engine_stub(channel), prompt, max_tokens=max_tokens, **dict(params))
        except grpc.RpcError as error:
            assert error.code() == grpc.StatusCode.INVALID_ARGUMENT, error.details()
        else:
            assert 1 <= result.completion_tokens <= max_tokens
    assert endpoint.service.backend.health("tiny").serving


def test_watch_follows_the_backend(tiny_model):
    backend, states = ScriptedBackend(), health_pb2.HealthCheckResponse
    with (
        running_standalone(config_for(tiny_model()), backend) as server,
        open_channel(server.grpc_address) as channel,
    ):
        watch = rpc_named(channel, "Watch")(health_pb2.HealthCheckRequest())
        assert next(watch).status == states.SERVING
        backend.model_health = Health(False, "stuck")
        assert next(watch).status == states.NOT_SERVING


def test_health_follows_an_alias_as_requests_do(tiny_model):
    config = parse_config({"models": [{"model": str(tiny_model()), "aliases": ["gpt-*"]}]})
    states = health_pb2.HealthCheckResponse
    with (
        running_standalone(config, ScriptedBackend()) as server,
        open_channel(server.grpc_address) as channel,
    ):
        check = rpc_named(channel, "Check")
        for name, expected in (("gpt-5", states.SERVING), ("other", states.NOT_SERVING)):
            reply = check(health_pb2.HealthCheckRequest(), metadata=[("model", name)])
            assert reply.status == expected


def test_the_bundle_does_not_depend_on_file_times_or_modes(tiny_model, tmp_path):
    copy = shutil.copytree(tiny_model(), tmp_path / "copy")
    for path in copy.iterdir():
        os.utime(path, (1e9, 1e9))
        path.chmod(0o600)
    assert build_bundle(copy) == build_bundle(tiny_model())
    (copy / "tokenizer.json").unlink()
    with pytest.raises(PreconditionError, match="no tokenizer files"):
        build_bundle(copy)


@pytest.mark.parametrize(
    ("peer", "address"),
    [
        ("ipv4:127.0.0.9:5000", "127.0.0.9"),
        ("ipv6:%5B::1%5D:5000", "::1"),
        ("ipv6:[::ffff:127.0.0.1]:5000", "::ffff:127.0.0.1"),
    ],
)
def test_a_peers_address_is_read_in_each_form(peer, address):
    context = SimpleNamespace(peer=lambda: peer, invocation_metadata=list)
    assert Caller(context).address == address
