"""/v1/responses, through OpenAI's SDK."""

import itertools
import json

import openai
import pytest

from servicer.protocol.backend import EngineOutput
from tests.support.http_server import scripted_api
from tests.support.model_cases import WEATHER_TOOL
from tests.support.text_models import family_model
from tests.support.trained_model import call_markup

TOOL = {"type": "function", **WEATHER_TOOL["function"], "strict": False}
GRAMMAR = {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"}
CUSTOM = {"type": "custom", "name": "apply_patch", "description": "Edits.", "format": GRAMMAR}
PATCH = '*** Begin Patch\n+\tsay("é \\n 🙂")\n*** End Patch\n'
THOUGHT = "<think>\nwhy not\n</think>"
OUTPUT = f"{THOUGHT}\n\nLet me see.\n{call_markup('get_weather', city='Paris')}"


@pytest.fixture(params=["whole", "streamed"])
def ask(request, api):
    def create(**options):
        options = {"model": "tiny", "input": "hello", **options}
        if request.param == "whole":
            return api.openai.responses.create(**options)
        with api.openai.responses.stream(**options) as stream:
            return list(stream)[-1].response

    return create


def test_reasoning_text_and_calls_are_items_that_can_be_sent_back(api, ask):
    api.script(EngineOutput(), OUTPUT)
    reply = ask(tools=[TOOL], instructions="Be brief.")
    reasoning, _, call = reply.output
    assert (reply.status, reply.output_text) == ("completed", "Let me see.")
    assert reasoning.content[0].text == "why not"
    assert (call.name, json.loads(call.arguments)) == ("get_weather", {"city": "Paris"})
    assert reply.usage.output_tokens_details.reasoning_tokens == len(api.tokenizer.encode(THOUGHT))
    assert "system\nBe brief." in api.last_prompt

    history = [
        {"role": "user", "content": [{"type": "input_text", "text": "hello"}]},
        *(item.to_dict() for item in reply.output),
        {"type": "function_call_output", "call_id": call.call_id, "output": "dry"},
    ]
    ask(tools=[TOOL], input=history)
    turn = (
        f"assistant\n{THOUGHT}\n\nLet me see.{call_markup('get_weather', city='Paris')}<|im_end|>"
    )
    assert f"{turn}\n<|im_start|>tool\ndry" in api.last_prompt


def test_a_function_in_a_namespace_is_called_by_both_names(api, ask):
    api.script(call_markup("sky__get_weather", city="Paris"))
    namespace = {"type": "namespace", "name": "sky", "description": "", "tools": [TOOL]}
    (call,) = ask(tools=[namespace]).output
    assert "Tools: sky__get_weather" in api.last_prompt
    assert (call.namespace, call.name) == ("sky", "get_weather")


@pytest.mark.parametrize("key", ["input", "patch"])
def test_a_custom_tool_takes_one_text_which_can_be_sent_back(api, ask, key):
    api.script(call_markup("apply_patch", **{key: PATCH}))
    (call,) = ask(tools=[CUSTOM]).output
    assert (call.type, call.name, call.input) == ("custom_tool_call", "apply_patch", PATCH)
    done = {"type": "custom_tool_call_output", "call_id": call.call_id, "output": "applied"}
    ask(tools=[CUSTOM], input=[{"role": "user", "content": "hello"}, call.to_dict(), done])
    written = api.last_prompt.partition("<tool_call>")[2].partition("</tool_call>")[0]
    assert json.loads(written) == {"name": "apply_patch", "arguments": {"input": PATCH}}
    assert "tool\napplied" in api.last_prompt


def test_a_custom_tools_input_streams_as_text_and_is_not_done_when_cut_off(api):
    api.script(call_markup("apply_patch", input=PATCH), chunk=1)
    params = {"input": "hello", "tools": [CUSTOM]}
    events = api.events("/v1/responses", **params)
    deltas = [e["delta"] for e in events if e["type"] == "response.custom_tool_call_input.delta"]
    assert "".join(deltas) == PATCH and len(deltas) > 10
    cut = api.events("/v1/responses", **params, max_output_tokens=60)
    assert not any(event["type"].endswith(".done") for event in cut)
    (call,) = cut[-1]["response"]["output"]
    assert call["status"] == "incomplete" and call["input"] and PATCH.startswith(call["input"])


def test_the_model_is_shown_a_custom_tools_grammar_and_can_be_made_to_call_it():
    with scripted_api(family_model("hermes")) as api:
        api.script("a")
        choice = {"type": "custom", "name": "apply_patch"}
        api.openai.responses.create(input="hello", tools=[CUSTOM], tool_choice=choice)
        assert "start: /.+/" in api.last_prompt
        assert "apply_patch" in api.backend.requests[0].grammar


def test_a_reply_that_is_cut_off_is_incomplete(api, ask):
    api.script("one two three")
    reply = ask(max_output_tokens=2)
    assert (reply.status, reply.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert reply.usage.output_tokens == 2


def test_events_come_in_openais_order_and_are_numbered(api):
    api.script(OUTPUT)
    events = api.events("/v1/responses", model="tiny", input="hello", tools=[TOOL])
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    kinds = [event["type"].removeprefix("response.") for event in events]

    def item(*inner):
        return "output_item.added", *inner, "output_item.done"

    def part(kind):
        return "content_part.added", f"{kind}.delta", f"{kind}.done", "content_part.done"

    assert kinds[1] == "in_progress"
    assert [kind for kind, _ in itertools.groupby(k for k in kinds if k != "in_progress")] == [
        "created",
        *item(*part("reasoning_text")),
        *item(*part("output_text")),
        *item("function_call_arguments.delta", "function_call_arguments.done"),
        "completed",
    ]


@pytest.mark.parametrize(
    "options",
    [
        {"tools": [TOOL], "tool_choice": {"type": "function", "name": "get_weather"}},
        {"text": {"format": {"type": "json_schema", "name": "a", "schema": TOOL["parameters"]}}},
    ],
)
def test_a_forced_call_or_a_format_becomes_a_grammar(api, options):
    api.script("a")
    api.openai.responses.create(model="tiny", input="hello", **options)
    assert '"city"' in api.backend.requests[0].grammar


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"conversation": "conv_1"}, "conversation is not supported"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "no images"),
        ({"tools": [{"type": "functoin", "name": "a"}]}, "functoin"),
        ({"truncation": "auto"}, "truncation"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(ask, options, complaint):
    with pytest.raises(openai.BadRequestError, match=complaint):
        ask(**options)


def test_input_tokens_counts_the_prompt_that_a_response_would_have(api):
    api.script("Yes.")
    first = api.openai.responses.create(model="tiny", input="One")
    params = {"model": "tiny", "input": "Two", "instructions": "Be brief."}
    params |= {"previous_response_id": first.id, "tools": [{"type": "function", "name": "look"}]}
    counted = api.openai.responses.input_tokens.count(**params).input_tokens
    reply = api.openai.post("/responses", body=params, cast_to=object)
    assert counted == reply["usage"]["input_tokens"] == len(api.backend.requests[-1].prompt)


def test_input_items_lists_a_stored_responses_input_in_pages(api):
    api.script("Yes.")
    first = api.openai.responses.create(model="tiny", input="One")
    second = api.openai.responses.create(model="tiny", input="Two", previous_response_id=first.id)
    for order, step in (("asc", 1), ("desc", -1)):
        items = api.openai.responses.input_items.list(second.id, order=order, limit=2)
        found = [(item.role, item.content[0].text) for item in items]
        assert found[::step] == [("user", "One"), ("assistant", "Yes."), ("user", "Two")]
    assert api.http.get("/v1/responses/resp_none/input_items").status_code == 404
    with pytest.raises(openai.BadRequestError, match="No input item has the id"):
        api.openai.responses.input_items.list(second.id, after="x")
