"""Short ways to call MlxEngine."""

import contextlib

import grpc
import pytest
from smg_grpc_proto.generated import mlx_engine_pb2 as pb
from smg_grpc_proto.generated import mlx_engine_pb2_grpc

from servicer.entrypoints.grpc.rpcs import RPCS


def open_channel(address):
    return grpc.insecure_channel(address, options=[("grpc.enable_http_proxy", 0)])


def engine_stub(channel):
    return mlx_engine_pb2_grpc.MlxEngineStub(channel)


def rpc_named(channel, name):
    rpc = next(rpc for rpc in RPCS if rpc.name == name)
    shape = "_".join("stream" if flag else "unary" for flag in (rpc.streams_in, rpc.streams_out))
    return getattr(channel, shape)(
        f"/{rpc.service}/{rpc.name}",
        rpc.request_type.SerializeToString,
        rpc.response_type.FromString,
    )


def generate_request(prompt, *, stream=False, request_id="", **params):
    given = {"text": prompt} if isinstance(prompt, str) else {"tokenized": {"input_ids": prompt}}
    return pb.GenerateRequest(request_id=request_id, stream=stream, sampling_params=params, **given)


def complete(stub, prompt, *, metadata=(), **params):
    (response,) = stub.Generate(generate_request(prompt, **params), metadata=metadata)
    return response.complete


@contextlib.contextmanager
def fails_with(code, text=""):
    with pytest.raises(grpc.RpcError) as caught:
        yield
    assert caught.value.code() == code, caught.value.details()
    assert text in caught.value.details()
    assert "Traceback" not in caught.value.details()
