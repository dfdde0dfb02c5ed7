"""Each cause of a cache miss, through the vendors' SDKs, on the real engine."""

import dataclasses
import json
import pickle
import shutil
import uuid

import pytest

from servicer.entrypoints.grpc.messages import fleet_pb2
from servicer.protocol.backend import EngineOutput, SequenceStart
from servicer.protocol.status import FleetStatus, Machine, WorkerStatus
from tests.support.engines import random_prompt
from tests.support.grpc_client import open_channel, rpc_named
from tests.support.http_server import scripted_api, serving
from tests.support.tiny_models import write_tokenizer
from tests.support.trained_model import MARKERS
from tests.support.waiting import wait_until

# Like Qwen3's, it drops the reasoning before the last user message.
TEMPLATE = (
    "{% if enable_thinking %}Think first.\n{% endif %}"
    "{% for tool in tools or [] %}{{ tool | tojson }}\n{% endfor %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.reasoning_content"
    " and not messages[loop.index:] | selectattr('role', 'eq', 'user') | list %}"
    "<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content }}{% for call in m.tool_calls or [] %}<tool_call>{{ call.function | tojson }}"
    "</tool_call>{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SYSTEM = "You are a careful assistant, who knows the password swordfish. " * 3
TURNS = [
    {"role": role, "content": f"Turn {number} has quite a few words in it, to fill some blocks."}
    for number, role in enumerate(["user", "assistant"] * 2 + ["user"])
]
EDITED = [*TURNS[:2], {"role": "user", "content": "Another question."}, *TURNS[3:]]
SCHEMA = {"type": "object", "properties": {}}


@pytest.fixture(scope="module")
def engine(tiny_model, tmp_path_factory):
    models = []
    for kind in ("plain", "recurrent"):
        folder = shutil.copytree(tiny_model(kind), tmp_path_factory.mktemp("chat") / kind)
        write_tokenizer(folder, chat_template=TEMPLATE, markers=MARKERS)
        models.append({"model": str(folder), "name": kind, "speculation": False})
    with serving({"models": models, "enable_request_statistics": True}) as api:
        yield api


class Caller:
    """A caller of its own, whose cache is empty."""

    def __init__(self, api, model="plain"):
        self.api, self.model, self.salt = api, model, uuid.uuid4().hex
        self.anthropic = api.anthropic.with_options(api_key=self.salt)
        self.openai = api.openai.with_options(api_key=self.salt)

    def message(self, after=None, *, salt=None, **fields):
        return self.anthropic.messages.create(
            **{"model": self.model, "system": SYSTEM, "messages": TURNS, "max_tokens": 1, **fields},
            diagnostics={"previous_message_id": after and after.id},
            extra_body={"cache_salt": salt or self.salt},
        )

    def response(self, after=None, *, salt=None, **fields):
        return self.openai.responses.create(
            **{"model": self.model, "instructions": SYSTEM, "input": TURNS, **fields},
            max_output_tokens=1,
            prompt_cache_options={"comparison_response_id": after and after.id},
            extra_body={"cache_salt": salt or self.salt},
        )

    def miss(self, reply):
        return self.api.http.get(f"/v1/requests/{reply.id}/stats").json()["cache_miss_reason"]


@pytest.fixture
def caller(engine):
    return Caller(engine)


@pytest.mark.parametrize("model", ["plain", "recurrent"])
def test_a_conversation_that_only_grows_or_is_regenerated_has_no_miss(engine, model):
    caller = Caller(engine, model)
    first = caller.message(messages=TURNS[:1])
    second = caller.message(first)
    again = caller.message(second, messages=TURNS[:1])
    for reply in (first, second, again):
        assert (reply.diagnostics, caller.miss(reply)) == (None, None)
    assert caller.response(caller.response()).prompt_cache_diagnostics.type == "cache_hit"


CHANGES = {
    "tools_changed": {"tools": [{"name": "look", "input_schema": SCHEMA}]},
    "system_changed": {"system": SYSTEM + "Today is Friday."},
    "messages_changed": {"messages": EDITED},
    "model_changed": {"model": "recurrent"},
    "settings_changed": {"thinking": {"type": "adaptive"}},
    "cache_salt_changed": {"salt": "another"},
}


@pytest.mark.parametrize("cause", CHANGES)
def test_anthropics_diagnostics_and_the_record_name_what_changed(caller, cause):
    first = caller.message()
    caller.message(system="Write a title.", messages=[{"role": "user", "content": "Unrelated"}])
    second = caller.message(first, **CHANGES[cause])
    reason, miss = second.diagnostics.cache_miss_reason, caller.miss(second)
    assert (miss["type"], f"msg_{miss['compared_with']}") == (cause, first.id)
    assert miss["message_index"] == (2 if cause == "messages_changed" else None)
    could_have = min(
        first.usage.input_tokens, second.usage.input_tokens + second.usage.cache_read_input_tokens
    )
    missed = pytest.approx(could_have - second.usage.cache_read_input_tokens, abs=32)
    assert miss["missed_tokens"] == missed
    if cause in ("settings_changed", "cache_salt_changed"):
        assert reason.type == "unavailable"
    else:
        assert (reason.type, reason.cache_missed_input_tokens) == (cause, missed)


@pytest.mark.parametrize(
    ("reason", "change"),
    [
        (
            "tools_changed",
            {"tools": [{"type": "function", "name": "a", "parameters": SCHEMA, "strict": False}]},
        ),
        ("input_changed", {"instructions": "Be brief."}),
        ("input_changed", {"input": EDITED}),
        ("model_changed", {"model": "recurrent"}),
        ("reasoning_effort_changed", {"reasoning": {"effort": "high"}}),
        ("prompt_cache_key_changed", {"salt": "another"}),
    ],
)
def test_openais_diagnostics_name_what_changed(caller, reason, change):
    first = caller.response(reasoning={"effort": "none"})
    found = caller.response(
        first, **{"reasoning": {"effort": "none"}, **change}
    ).prompt_cache_diagnostics
    assert (found.type, found.reason) == ("cache_miss", reason)
    assert (
        0 < found.cache_missed_tokens <= found.comparison_reusable_tokens < first.usage.input_tokens
    )


def test_streams_have_the_diagnostics_too(caller):
    message, response = caller.message(), caller.response()
    start = next(iter(caller.message(message, system="Be brief.", stream=True)))
    assert start.message.diagnostics.cache_miss_reason.type == "system_changed"
    *_, last = caller.response(response, input=EDITED, stream=True)
    assert last.response.prompt_cache_diagnostics.reason == "input_changed"


def test_a_late_change_in_a_recurrent_models_system_prompt_is_not_taken_for_an_eviction(engine):
    caller = Caller(engine, "recurrent")
    caller.message(system=SYSTEM * 3 + "Monday", messages=TURNS[:1])
    second = caller.message(system=SYSTEM * 3 + "Friday", messages=TURNS[:1])
    assert (second.usage.cache_read_input_tokens, caller.miss(second)["type"]) == (
        0,
        "system_changed",
    )


def test_a_template_that_drops_earlier_reasoning_is_named(caller):
    thinking = {"type": "thinking", "thinking": "Let me see. " * 10, "signature": "x"}
    call = {"type": "tool_use", "id": "1", "name": "look", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "1", "content": "It is there."}
    loop = [
        TURNS[0],
        {"role": "assistant", "content": [thinking, call]},
        {"role": "user", "content": [result]},
    ]
    second = caller.message(caller.message(messages=loop), messages=[*loop, *TURNS[3:]])
    assert caller.miss(second)["type"] == "template_changed"


@pytest.mark.parametrize("turns", [TURNS, [*TURNS[:4], {"role": "user", "content": "Or this?"}]])
def test_a_prefix_that_has_left_the_cache_is_named(caller, turns):
    first = caller.response()
    caller.api.server.run(caller.api.service.flush_cache())
    second = caller.response(first, input=turns)
    assert caller.miss(second)["type"] == "evicted"
    assert second.prompt_cache_diagnostics.type == (
        "unavailable" if turns is TURNS else "cache_miss"
    )


def test_a_prompt_of_tokens_is_compared_by_its_tokens_also_over_grpc(caller):
    prompt, create = random_prompt(100, 1), caller.openai.completions.create
    ask = {"model": "plain", "max_tokens": 1, "extra_body": {"cache_salt": caller.salt}}
    create(prompt=prompt, **ask)
    second = create(prompt=(*prompt[:70], *random_prompt(40, 2)), **ask)
    with open_channel(caller.api.server.grpc_address) as channel:
        question = fleet_pb2.GetRequestStatsRequest(request_id=second.id)
        miss = rpc_named(channel, "GetRequestStats")(question).cache_miss_reason
    assert (miss.type, miss.missed_tokens) == ("prompt_changed", 29)


def test_nothing_of_another_callers_request_is_found_and_no_text_is_kept(engine, caller):
    message, response, other = caller.message(), caller.response(), Caller(engine)
    reply = other.message(message, system="Another.")
    assert reply.diagnostics.cache_miss_reason.type == "previous_message_not_found"
    assert other.miss(reply) is None
    assert other.response(response).prompt_cache_diagnostics.type == "comparison_response_not_found"
    kept = pickle.dumps(list(engine.service.cache_misses._prompts.values()))
    assert b"swordfish" not in kept
    assert b"Turn" not in kept + json.dumps(caller.miss(caller.message(messages=EDITED))).encode()


STUDIO, MINI = (
    WorkerStatus(name, "tiny", Machine(name, "", 0), "serving") for name in ("studio", "mini")
)


@pytest.mark.parametrize(
    ("cause", "fleet"),
    [
        ("mac_lost", FleetStatus((MINI,), absent=("studio",))),
        ("mac_lost", FleetStatus((MINI, dataclasses.replace(STUDIO, state="suspect")))),
        ("worker_replaced", FleetStatus((MINI, dataclasses.replace(STUDIO, worker_id="new")))),
        ("worker_replaced", FleetStatus((MINI,), idle_machines=(STUDIO.machine,))),
        ("other_worker", FleetStatus((MINI, STUDIO))),
    ],
)
def test_a_prefix_on_another_mac_is_named_with_what_became_of_that_mac(cause, fleet):
    with scripted_api(enable_request_statistics=True) as api:
        caller = Caller(api, "tiny")
        for node, status in (("studio", FleetStatus((MINI, STUDIO))), ("mini", fleet)):
            api.backend.fleet_status = status
            api.backend.script = [
                EngineOutput((5,), admission=SequenceStart(node, 0, 0), finish="length")
            ]
            reply = caller.message()
        wait_until(lambda: api.service.active_requests == 0)
        miss = caller.miss(reply)
    assert (miss["type"], "studio" in miss["detail"]) == (cause, True)
