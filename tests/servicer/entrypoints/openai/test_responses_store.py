"""Stored responses: continuing from them, their privacy, and the store's limits."""

import asyncio

import openai
import pytest

from servicer.entrypoints.openai.responses import store as responses_store
from servicer.entrypoints.openai.responses.items import Item
from servicer.entrypoints.openai.responses.store import ResponseStore
from servicer.processing.chat.content import Content
from servicer.protocol import limits
from tests.support.conversations import say
from tests.support.http_server import scripted_api
from tests.support.model_cases import WEATHER_TOOL
from tests.support.trained_model import call_markup
from tests.support.waiting import wait_until

TOOLS = [{"type": "function", **WEATHER_TOOL["function"], "strict": False}]
OUTPUT = f"<think>\nwhy\n</think>\n\nLet me see.\n{call_markup('get_weather', city='Paris')}"


def create(api, output="a", **options):
    api.script(output)
    return api.openai.responses.create(**options)


@pytest.mark.parametrize("stream", [False, True])
def test_each_way_to_continue_makes_the_prompt_of_the_whole_conversation(api, stream):
    first = create(api, OUTPUT, input="hello", tools=TOOLS, instructions="Once.", stream=stream)
    first = list(first)[-1].response if stream else first
    result = {"type": "function_call_output", "call_id": first.output[2].call_id, "output": "dry"}
    hello, whole = say("user", "hello"), [item.to_dict() for item in first.output]
    create(api, input=[hello, *whole, result], tools=TOOLS)
    expected = api.last_prompt
    assert "why" in expected and "Once." not in expected
    references = [{"type": "item_reference", "id": item["id"]} for item in whole]
    bare_thought = {"type": "reasoning", "id": whole[0]["id"], "summary": []}
    for options in [
        {"previous_response_id": first.id, "input": [result]},
        {"input": [hello, *references, result]},
        {"input": [hello, bare_thought, {"id": whole[1]["id"]}, whole[2], result]},
    ]:
        create(api, tools=TOOLS, **options)
        assert api.last_prompt == expected
    assert api.openai.responses.retrieve(first.id).to_dict() == first.to_dict()


def test_a_conversation_outlives_the_deletion_of_its_beginning(api):
    first = create(api, "one", input="hello")
    second = create(api, "two", input="more", previous_response_id=first.id)
    assert second.previous_response_id == first.id
    api.openai.responses.delete(first.id)
    for gone in (api.openai.responses.retrieve, api.openai.responses.delete):
        with pytest.raises(openai.NotFoundError, match=f"Response with id '{first.id}' not found"):
            gone(first.id)
    create(api, input="last", previous_response_id=second.id)
    turns = [turn.partition("\n")[2].strip() for turn in api.last_prompt.split("<|im_start|>")]
    assert "".join(turns).split("<|im_end|>")[:5] == ["hello", "one", "more", "two", "last"]


def require_unknown(client, response):
    with pytest.raises(openai.BadRequestError) as refusal:
        client.responses.create(input="a", previous_response_id=response.id)
    error = refusal.value
    assert (error.code, error.param) == ("previous_response_not_found", "previous_response_id")
    with pytest.raises(openai.NotFoundError, match="Item with id"):
        client.responses.create(input=[{"type": "item_reference", "id": response.output[0].id}])
    for action in (client.responses.retrieve, client.responses.delete):
        with pytest.raises(openai.NotFoundError):
            action(response.id)


def test_an_unstored_or_expired_response_gets_openais_errors(api, monkeypatch):
    require_unknown(api.openai, create(api, input="hello", store=False))
    response = create(api, input="hello")
    monkeypatch.setattr(limits, "STORED_RESPONSE_S", 0)
    require_unknown(api.openai, response)


def test_a_response_is_private_to_its_key():
    with scripted_api(api_keys=["first", "second"]) as api:
        api.script("a")
        own = api.openai.with_options(api_key="first")
        response = own.responses.create(input="hello")
        require_unknown(api.openai.with_options(api_key="second"), response)
        require_unknown(api.openai, response)
        assert own.responses.retrieve(response.id).output_text == "a"


def test_a_request_id_that_comes_again_does_not_replace_a_response(api):
    same = {"input": "hello", "extra_headers": {"x-request-id": "job/7"}}
    replies = [create(api, text, **same) for text in ("one", "two")]
    assert [api.openai.responses.retrieve(r.id).output_text for r in replies] == ["one", "two"]


def test_what_a_stopped_stream_had_sent_can_be_referred_to(api):
    api.script("half an", asyncio.Event())
    with api.openai.responses.create(input="hi", stream=True) as events:
        item_id = next(e.item_id for e in events if e.type == "response.output_text.delta")
    wait_until(lambda: not api.service.active_requests)
    create(api, input=[say("user", "hi"), {"id": item_id}, say("user", "go on")])
    assert "assistant\nhalf" in api.last_prompt


def test_references_cannot_make_a_conversation_larger_than_a_body(api, monkeypatch):
    item_id = create(api, "a" * 500, input="hello").output[0].id
    monkeypatch.setattr(limits, "BODY_BYTES", 20_000)
    with pytest.raises(openai.BadRequestError, match="characters in the conversation"):
        create(api, input=[{"id": item_id}] * 100)


def item(number):
    return Item("user", f"msg_{number}", Content([f"{number:<10000}"]))


async def test_a_growing_conversation_is_held_once_and_wholly_freed():
    store = ResponseStore()
    for turn in range(1, 51):
        store.put("a", f"resp_{turn}", b"{}", map(item, range(turn)))
    assert 50 * 10_000 < store.nbytes < 50 * 13_000
    for turn in range(1, 51):
        store.delete("a", f"resp_{turn}")
    assert store.nbytes == 0 and store.items("a", ["msg_0"]) == {}


async def test_a_flood_stays_in_bounds_and_evicts_only_its_own_unused_responses(monkeypatch):
    monkeypatch.setattr(limits, "STORED_RESPONSES_BYTES", 100_000)
    store = ResponseStore()
    store.put("quiet", "old", b"{}", [item(0)])
    for number in range(50):
        store.put("loud", f"resp_{number}", b"{}", [item(number)])
        assert store.nbytes <= 100_000 and store.get("loud", "resp_0")
    assert store.get("quiet", "old") and store.get("loud", "resp_49")
    assert not store.get("loud", "resp_1")


async def test_an_idle_store_forgets(monkeypatch):
    monkeypatch.setattr(responses_store, "SWEEP_EVERY_S", 0)
    now = [0]
    store = ResponseStore(lambda: now[0])
    store.put("a", "resp_1", b"{}", [item(1)])
    for age_s, is_kept in [
        (limits.STORED_RESPONSE_S - 1, True),
        (limits.STORED_RESPONSE_S, False),
    ]:
        now[0] = age_s
        for _ in range(3):
            await asyncio.sleep(0)
        assert bool(store.nbytes) == is_kept
