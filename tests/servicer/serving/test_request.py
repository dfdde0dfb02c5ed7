import asyncio
import json
import shutil

import httpx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from servicer.auth import AccessRule
from servicer.config import parse_config
from servicer.entrypoints import handle as handle_front
from servicer.keys import KEYS_VARIABLE
from servicer.processing.prompts import Prompt
from servicer.protocol import limits
from servicer.protocol.errors import (
    FleetError,
    InvalidRequestError,
    OverloadedError,
    UnavailableError,
)
from servicer.serving import request as request_module
from servicer.serving.call import Call, Options
from servicer.serving.service import Service
from tests.support.grpc_client import complete, engine_stub, open_channel
from tests.support.scripted import ScriptedBackend
from tests.support.standalone import running_standalone
from tests.support.waiting import until


def config_for(folder, **settings):
    return parse_config({"models": [{"model": str(folder), "name": "tiny", **settings}]})


@pytest.mark.parametrize(("defaults", "top_k"), [("model", 20), ("openai", 0)])
def test_every_front_resolves_defaults_field_by_field(tiny_model, tmp_path, defaults, top_k):
    folder = shutil.copytree(tiny_model(), tmp_path / "model")
    own = {"temperature": 0.6, "top_p": 0.95, "top_k": 20}
    (folder / "generation_config.json").write_text(json.dumps(own))
    preferred = {"temperature": 0.7, "top_p": 0.8, "presence_penalty": 1}
    config = config_for(folder, sampling_defaults=defaults, preferred_sampling_params=preferred)
    backend = ScriptedBackend([[5]])
    asked = {"temperature": 0, "min_p": 0.1, "max_tokens": 1, "seed": -3}
    with (
        running_standalone(config, backend) as server,
        open_channel(server.grpc_address) as channel,
    ):
        complete(engine_stub(channel), [1], **asked)
        body = {"prompt": [1], **asked}
        httpx.post(f"{server.url}/v1/completions", json=body, trust_env=False).raise_for_status()
        server.run(handle_front.generate(server.service, body))
    over_grpc, over_http, over_handle = (request.sampling for request in backend.requests)
    assert over_grpc == over_http == over_handle
    assert (over_grpc.temperature, over_grpc.top_p, over_grpc.top_k) == (0, 0.8, top_k)
    assert (over_grpc.min_p, over_grpc.presence_penalty, over_grpc.frequency_penalty) == (0.1, 1, 0)


async def test_a_full_queue_refuses_at_once_and_takes_more_when_a_request_leaves(tiny_model):
    config = config_for(tiny_model(), max_batch_size=2, max_queued_requests=1)
    service = Service(config, ScriptedBackend([asyncio.Event()]))
    model = await service.registry.get(None)
    with service.open("python") as first:
        first.start(Call(model, [Prompt([1])], n=3))
        with pytest.raises(OverloadedError, match="limit is 3"), service.open("python") as second:
            second.start(Call(model, [Prompt([1])]))
    with service.open("python") as third:
        third.start(Call(model, [Prompt([1])]))
        assert third.open_choices == 1


async def test_a_reader_far_behind_pauses_generation_and_loses_nothing(tiny_model, monkeypatch):
    monkeypatch.setattr(request_module, "MAX_UNREAD_WEIGHT", 20)
    backend = ScriptedBackend([[token] for token in range(3, 103)])
    service = Service(config_for(tiny_model()), backend)
    with service.open("python") as request:
        request.start(
            Call(await service.registry.get(None), [Prompt([1])], Options(max_tokens=100))
        )
        await until(lambda: backend.requests and not backend.generating)
        assert request.trace.usage().completion_tokens == 11
        tokens = [token async for delta in request for token in delta.tokens]
    assert tokens == list(range(3, 103))


async def test_a_reader_that_takes_nothing_is_dropped_and_one_that_waits_for_tokens_is_not(
    tiny_model, monkeypatch
):
    monkeypatch.setattr(limits, "STALLED_READER_S", 0.05)
    backend = ScriptedBackend([[3], go_on := asyncio.Event(), [4]])
    service = Service(config_for(tiny_model()), backend)
    call = Call(await service.registry.get(None), [Prompt([1])], Options(max_tokens=2))
    with service.open("python") as patient, service.open("python") as stalled:
        patient.start(call)
        assert (await anext(patient)).tokens == (3,)
        stalled.start(call)
        await until(lambda: (service.active_requests, backend.generating) == (1, 1))
        with pytest.raises(UnavailableError, match="took nothing"):
            await anext(stalled)
        go_on.set()
        assert (await anext(patient)).tokens == (4,)
    assert [service.monitor.outcomes[outcome] for outcome in ("finished", "failed")] == [1, 1]


def test_each_key_is_a_caller_on_every_network_front(tiny_model):
    config, backend = config_for(tiny_model()), ScriptedBackend([[5]])
    with running_standalone(config, backend) as server, open_channel(server.grpc_address) as grpc:
        for key in "aab":
            body, headers = {"prompt": [1], "max_tokens": 1}, {"x-api-key": key}
            httpx.post(f"{server.url}/v1/completions", json=body, headers=headers, trust_env=False)
        complete(engine_stub(grpc), [1], max_tokens=1)
    first, again, *others = (request.tenant for request in backend.requests)
    assert first == again
    assert len({first, *others, ""}) == 4


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=5), inner, max_size=3)
    ),
    max_leaves=5,
)


@pytest.fixture(scope="module")
def server(tiny_model):
    with running_standalone(config_for(tiny_model(), max_context_length=40)) as server:
        yield server


@given(
    start=st.sampled_from([{"prompt": "hi"}, {"messages": [{"role": "user", "content": "hi"}]}]),
    fields=st.dictionaries(
        st.sampled_from(list(handle_front.HandleRequest.model_fields)), JSON, max_size=2
    ),
)
def test_any_handle_request_gets_an_answer_or_a_refusal(server, start, fields):
    try:
        reply = server.run(
            handle_front.generate(server.service, {**start, "max_tokens": 2, **fields})
        )
    except FleetError as error:
        assert isinstance(error, InvalidRequestError) or error.param == "model"
    else:
        assert reply["finish_reason"] in ("stop", "length")


def test_keys_come_from_three_places_and_networks_from_the_config(tmp_path, monkeypatch):
    (tmp_path / "keys").write_bytes(b"\xef\xbb\xbffrom-file\r\n# a comment\r\n\r\n")
    monkeypatch.setenv(KEYS_VARIABLE, "from-env, another")
    args = {"api_keys": ["from-config"], "api_keys_file": str(tmp_path / "keys")}
    rule = AccessRule(
        parse_config({"models": ["auto"], "trusted_networks": ["192.0.2.0/28"], **args})
    )
    for key in ("from-config", "from-file", "from-env", "another"):
        assert rule.admits(address=None, keys=[key])
    for key in ("", "# a comment", "from-"):
        assert not rule.admits(address="192.0.2.99", keys=[key])
    for address in ("127.0.0.9", "::1", "::ffff:127.0.0.1", "192.0.2.7", "::ffff:192.0.2.7"):
        assert rule.admits(address=address, keys=[])
