"""What the gRPC front must do, with or without Ray.

A subclass provides the fixture `endpoint`: a server with `grpc_address` whose model "tiny" is the
plain tiny model, with request statistics on and the key KEY.
"""

import hashlib
import io
import math
import zipfile

import pytest
from grpc import StatusCode
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from servicer.entrypoints.grpc.messages import common_pb2, fleet_pb2, health_pb2
from servicer.entrypoints.grpc.messages import mlx_engine_pb2 as pb
from servicer.entrypoints.grpc.rpcs import RPCS
from tests.support.engines import random_prompt, reference
from tests.support.grpc_client import (
    complete,
    engine_stub,
    fails_with,
    generate_request,
    open_channel,
    rpc_named,
)
from tests.support.tiny_models import EOS, VOCAB_SIZE
from tests.support.waiting import wait_until

KEY = "a-test-key"
TINY = (("model", "tiny"),)
# Loopback is the only network here, and a forwarded caller does not get its trust.
UNTRUSTED = (*TINY, ("x-forwarded-for", "127.0.0.1"))
PROMPT = random_prompt(20, seed=5)
ENDLESS = {"max_tokens": 16_000, "ignore_eos": True}


class MlxEngineContract:
    @pytest.fixture
    def channel(self, endpoint):
        with open_channel(endpoint.grpc_address) as channel:
            yield channel

    @pytest.fixture
    def stub(self, channel):
        return engine_stub(channel)

    def test_both_modes_give_mlx_lms_tokens_and_logprobs(self, stub, tiny_model):
        tokens, rows = reference(tiny_model(), PROMPT, 30)
        params = {"temperature": 0, "max_tokens": 30, "logprobs": 2, "ignore_eos": True}
        whole = complete(stub, PROMPT, metadata=TINY, **params)
        *chunks, last = stub.Generate(
            generate_request(PROMPT, stream=True, **params), metadata=TINY
        )
        chunks = [response.chunk for response in chunks]

        expected = pytest.approx(rows[range(30), tokens], abs=1e-3)
        for result in (whole, last.complete):
            assert list(result.output_ids) == tokens
            assert (result.prompt_tokens, result.completion_tokens) == (20, 30)
            assert result.finish_reason == "length"
            assert list(result.output_logprobs.token_logprobs) == expected
            assert [top.token_ids[0] for top in result.output_logprobs.top_logprobs] == tokens
        assert [token for chunk in chunks for token in chunk.token_ids] == tokens
        assert [v for chunk in chunks for v in chunk.output_logprobs.token_logprobs] == expected
        for count, chunk in enumerate(chunks, 1):
            assert chunk.completion_tokens == sum(len(c.token_ids) for c in chunks[:count])

    def test_a_stop_token_is_reported_apart_from_the_output(self, stub):
        at_eos = complete(stub, "hello", metadata=TINY, logit_bias={EOS: 100})
        ignored = complete(
            stub, "hello", metadata=TINY, logit_bias={EOS: 100}, ignore_eos=True, max_tokens=2
        )
        own = complete(stub, "hello", metadata=TINY, logit_bias={9: 100}, stop_token_ids=[9])
        assert (at_eos.finish_reason, at_eos.matched_stop_token_id) == ("stop", EOS)
        assert (list(at_eos.output_ids), at_eos.completion_tokens) == ([], 1)
        assert (list(ignored.output_ids), ignored.finish_reason) == ([EOS, EOS], "length")
        assert not ignored.HasField("matched_stop_token_id")
        assert own.matched_stop_token_id == 9

    @pytest.mark.parametrize(
        ("prompt", "params", "cause"),
        [
            ([], {}, "empty"),
            ("", {}, "empty"),
            ([VOCAB_SIZE], {}, "outside the vocabulary"),
            ([1] * 16_384, {}, "16384 tokens > 16383"),
            ([1], {"logit_bias": {2**31 - 1: 1}}, "logit_bias"),
            ([1], {"logit_bias": {1: math.nan}}, "logit_bias"),
            ([1], {"stop_token_ids": [10**6]}, "stop_token_ids"),
            ([1], {"temperature": math.nan}, "temperature"),
            ([1], {"temperature": -1}, "temperature"),
            ([1], {"top_p": math.inf}, "top_p"),
            ([1], {"max_tokens": 0}, "max_tokens"),
            ([1], {"logprobs": 21}, "logprobs"),
        ],
        ids=lambda value: value if isinstance(value, str) else "",
    )
    def test_bad_input_is_refused_by_name(self, stub, prompt, params, cause):
        with fails_with(StatusCode.INVALID_ARGUMENT, cause):
            complete(stub, prompt, metadata=TINY, **params)

    @pytest.mark.parametrize(
        ("mebibytes", "cause"), [(6, "too long"), (17, "bytes in the message")]
    )
    def test_a_huge_message_gets_a_clear_refusal(self, stub, mebibytes, cause):
        with fails_with(StatusCode.INVALID_ARGUMENT, cause):
            complete(stub, "hello w " * (mebibytes << 17), metadata=TINY)

    def test_an_unknown_model_lists_the_served_ones(self, stub):
        with fails_with(StatusCode.NOT_FOUND, "tiny"):
            complete(stub, [1], metadata=[("model", "other")])

    def test_a_live_id_is_refused_and_abort_ends_its_stream(self, stub, channel):
        request = generate_request(PROMPT, stream=True, request_id="twice", **ENDLESS)
        responses = stub.Generate(request, metadata=TINY)
        received = list(next(responses).chunk.token_ids)
        with fails_with(StatusCode.ALREADY_EXISTS, "twice"):
            list(stub.Generate(request, metadata=TINY))
        stub.Abort(pb.AbortRequest(request_ids=["unknown", "twice"]))
        *chunks, last = responses
        received += [token for response in chunks for token in response.chunk.token_ids]
        assert (last.complete.finish_reason, list(last.complete.output_ids)) == ("abort", received)
        assert ("x-request-id", "twice") in responses.trailing_metadata()
        stats = rpc_named(channel, "GetRequestStats")(
            fleet_pb2.GetRequestStatsRequest(request_id="twice")
        )
        assert (stats.finish_reason, stats.completion_tokens) == ("abort", len(received))

    def test_a_deadline_stops_the_generation(self, stub, channel):
        with fails_with(StatusCode.DEADLINE_EXCEEDED):
            list(stub.Generate(generate_request(PROMPT, **ENDLESS), metadata=TINY, timeout=0.5))

        def idle():
            status = rpc_named(channel, "GetFleetStatus")(fleet_pb2.GetFleetStatusRequest()).status
            return not any(worker["load"]["running"] for worker in status["workers"])

        wait_until(lambda: not stub.GetServerInfo(pb.GetServerInfoRequest()).active_requests, 10)
        wait_until(idle, 10)

    def test_a_flush_empties_the_prefix_cache(self, stub, channel):
        prompt = random_prompt(64, seed=6)
        complete(stub, prompt, metadata=TINY, max_tokens=1)
        flushed = rpc_named(channel, "FlushCache")(fleet_pb2.FlushCacheRequest(model="tiny"))
        assert flushed.freed_bytes > 0
        assert complete(stub, prompt, metadata=TINY, max_tokens=1).cached_tokens == 0

    def test_the_facts_are_those_that_generation_uses(self, stub):
        info = stub.GetModelInfo(pb.GetModelInfoRequest(), metadata=TINY)
        assert (info.served_model_name, info.model_type) == ("tiny", "llama")
        assert (info.max_context_length, info.vocab_size) == (16_384, VOCAB_SIZE)
        assert list(info.eos_token_ids) == [EOS]
        assert stub.GetServerInfo(pb.GetServerInfoRequest()).server_type == "mlx-grpc"

    def test_the_tokenizer_bundle_has_its_checksum_on_the_last_chunk(self, stub, tiny_model):
        *chunks, last = stub.GetTokenizer(common_pb2.GetTokenizerRequest(), metadata=TINY)
        bundle = b"".join(chunk.data for chunk in (*chunks, last))
        assert last.sha256 == hashlib.sha256(bundle).hexdigest()
        archive = zipfile.ZipFile(io.BytesIO(bundle))
        assert archive.namelist() == ["config.json", "tokenizer.json", "tokenizer_config.json"]
        assert archive.read("tokenizer.json") == (tiny_model() / "tokenizer.json").read_bytes()

    def test_health_and_reflection(self, stub, channel):
        serving = health_pb2.HealthCheckResponse.SERVING
        request = health_pb2.HealthCheckRequest(service="mlx.grpc.engine.MlxEngine")
        assert rpc_named(channel, "Check")(request, metadata=TINY).status == serving
        watch = rpc_named(channel, "Watch")(request, metadata=TINY)
        assert next(watch).status == serving
        watch.cancel()
        assert stub.HealthCheck(pb.HealthCheckRequest(), metadata=TINY).healthy
        with fails_with(StatusCode.NOT_FOUND):
            rpc_named(channel, "Check")(health_pb2.HealthCheckRequest(service="other"))
        database = ProtoReflectionDescriptorDatabase(channel)
        assert {"mlx.grpc.engine.MlxEngine", "mlx_fleet.v1.Fleet"} <= set(database.get_services())
        assert database.FindFileContainingSymbol("mlx_fleet.v1.Fleet").package == "mlx_fleet.v1"

    @pytest.mark.parametrize("name", ["Embed", "SubscribeKvEvents"])
    def test_other_engines_rpcs_are_unimplemented(self, channel, name):
        with fails_with(StatusCode.UNIMPLEMENTED):
            channel.unary_unary(f"/mlx.grpc.engine.MlxEngine/{name}")(b"")

    @pytest.mark.parametrize("rpc", RPCS, ids=lambda rpc: rpc.name)
    def test_an_untrusted_caller_gets_only_health(self, channel, rpc):
        def first_reply(*metadata):
            request = iter([rpc.request_type()]) if rpc.streams_in else rpc.request_type()
            reply = rpc_named(channel, rpc.name)(request, metadata=(*UNTRUSTED, *metadata))
            if rpc.streams_out:
                first = next(reply)
                reply.cancel()
                return first
            return reply

        if rpc.name in ("Check", "Watch", "HealthCheck"):
            assert first_reply().ListFields()
            return
        for metadata in ((), (("authorization", "Bearer wrong"),)):
            with fails_with(StatusCode.UNAUTHENTICATED, "key"):
                first_reply(*metadata)

    @pytest.mark.parametrize("header", [("authorization", f"Bearer {KEY}"), ("x-api-key", KEY)])
    def test_a_key_lets_an_untrusted_caller_in(self, stub, header):
        assert complete(stub, [1], metadata=(*UNTRUSTED, header), max_tokens=1).completion_tokens
