"""/v1/messages, through Anthropic's SDK."""

import itertools

import anthropic
import pytest

from servicer.entrypoints.anthropic.reply import reasoning_in_signature
from servicer.protocol.backend import EngineOutput, SequenceStart
from tests.support.model_cases import WEATHER_TOOL
from tests.support.text_models import CONTEXT
from tests.support.tiny_models import EOS
from tests.support.trained_model import call_markup

HELLO = {"model": "tiny", "max_tokens": 200, "messages": [{"role": "user", "content": "hello"}]}
TOOL = {"name": "get_weather", "input_schema": WEATHER_TOOL["function"]["parameters"]}
THINKING = {"type": "enabled", "budget_tokens": 1024}
OUTPUT = f"<think>\nwhy not\n</think>\n\nLet me see.\n{call_markup('get_weather', city='Paris')}"


@pytest.fixture(params=["whole", "streamed"])
def ask(request, api):
    def create(**options):
        if request.param == "whole":
            return api.anthropic.messages.create(**{**HELLO, **options})
        with api.anthropic.messages.stream(**{**HELLO, **options}) as stream:
            return stream.get_final_message()

    return create


def test_thinking_text_and_tool_use_are_blocks_that_can_be_sent_back(api, ask):
    api.script(EngineOutput(), OUTPUT)
    reply = ask(tools=[TOOL], thinking=THINKING)
    thinking, text, use = reply.content
    assert (thinking.thinking, text.text) == ("why not", "Let me see.")
    assert (use.name, use.input, reply.stop_reason) == (
        "get_weather",
        {"city": "Paris"},
        "tool_use",
    )

    result = {
        "type": "tool_result",
        "tool_use_id": use.id,
        "content": [{"type": "text", "text": "dry"}],
    }
    history = [
        *HELLO["messages"],
        {"role": "assistant", "content": [block.to_dict() for block in reply.content]},
        {"role": "user", "content": [result, {"type": "text", "text": "thanks"}]},
    ]
    ask(tools=[TOOL], messages=history)
    assert f"Let me see.{call_markup('get_weather', city='Paris')}" in api.last_prompt
    assert "tool\ndry<|im_end|>\n<|im_start|>user\nthanks" in api.last_prompt


@pytest.mark.parametrize(
    ("options", "ending"),
    [
        ({}, ("end_turn", None)),
        ({"max_tokens": 1}, ("max_tokens", None)),
        ({"stop_sequences": ["two"]}, ("stop_sequence", "two")),
    ],
)
def test_the_stop_reason_says_why(api, ask, options, ending):
    api.script("one two three")
    reply = ask(**options)
    assert (reply.stop_reason, reply.stop_sequence) == ending


def test_a_full_context_has_a_stop_reason_of_its_own(api, ask):
    api.script("\n" * 200)
    messages = [{"role": "user", "content": "\n" * (CONTEXT - 50)}]
    full = ask(messages=messages)
    assert full.stop_reason == "model_context_window_exceeded"
    assert full.usage.input_tokens + full.usage.output_tokens == CONTEXT
    assert ask(messages=messages, max_tokens=full.usage.output_tokens).stop_reason == "max_tokens"


def test_input_tokens_leave_out_the_cache_and_add_up_to_count_tokens(api, ask):
    api.script(
        EngineOutput(), EngineOutput((70, EOS), admission=SequenceStart("a", 5, 0), finish="stop")
    )
    params = {"system": [{"type": "text", "text": "Be brief."}], "tools": [TOOL]}
    usage = ask(**params).usage
    count = api.anthropic.messages.count_tokens(model="tiny", messages=HELLO["messages"], **params)
    assert (usage.cache_read_input_tokens, usage.output_tokens) == (5, 2)
    assert usage.input_tokens + 5 == count.input_tokens == len(api.backend.requests[0].prompt)


def test_a_prompt_that_the_model_cannot_hold_is_still_counted(api):
    messages = [{"role": "user", "content": "\n" * 100_000}]
    assert (
        api.anthropic.messages.count_tokens(model="tiny", messages=messages).input_tokens > 99_000
    )


def test_events_come_in_anthropics_order(api):
    api.script(EngineOutput(), OUTPUT)
    events = api.events("/v1/messages", **HELLO, tools=[TOOL], thinking=THINKING)
    kinds = [event.get("delta", {}).get("type") or event["type"] for event in events]
    assert [kind for kind, _ in itertools.groupby(kinds) if kind != "ping"] == [
        "message_start",
        *("content_block_start", "thinking_delta", "signature_delta", "content_block_stop"),
        *("content_block_start", "text_delta", "content_block_stop"),
        *("content_block_start", "input_json_delta", "content_block_stop"),
        "message_delta",
        "message_stop",
    ]


def test_reasoning_that_the_client_does_not_see_returns_in_its_signature(api, ask):
    api.script(OUTPUT)
    block = ask(thinking={"type": "adaptive", "display": "omitted"}).content[0]
    assert (block.thinking, reasoning_in_signature(block.signature)) == ("", "why not")
    assert reasoning_in_signature("RXJyb3I=") == reasoning_in_signature("unsigned:a") == ""


def test_a_deferred_tool_is_shown_once_a_search_has_named_it(api):
    api.script("a")
    tools = [{"name": "search", "input_schema": {}}, {**TOOL, "defer_loading": True}]
    api.anthropic.messages.create(**HELLO, tools=tools)
    assert "Tools: search<" in api.last_prompt
    found = [{"type": "tool_reference", "tool_name": "get_weather"}]
    result = {"type": "tool_result", "tool_use_id": "1", "content": found}
    messages = [{"role": "user", "content": [result]}]
    api.anthropic.messages.create(**{**HELLO, "messages": messages}, tools=tools)
    assert "Tools: search get_weather<" in api.last_prompt


def test_thinking_is_off_unless_asked_for(api):
    api.script("a")
    api.anthropic.messages.create(**HELLO)
    assert api.last_prompt.endswith("</think>\n\n")


def test_a_final_assistant_message_is_continued(api, ask):
    api.script(" Paris")
    reply = ask(messages=[*HELLO["messages"], {"role": "assistant", "content": "It is"}])
    assert api.last_prompt.endswith("assistant\nIt is")
    assert reply.content[0].text == " Paris"


@pytest.mark.parametrize(
    "options",
    [
        {"tools": [TOOL], "tool_choice": {"type": "any"}},
        {"tools": [TOOL], "tool_choice": {"type": "tool", "name": "get_weather"}},
        {"output_config": {"format": {"type": "json_schema", "schema": TOOL["input_schema"]}}},
    ],
)
def test_a_forced_call_or_a_format_becomes_a_grammar(api, options):
    api.script("a")
    api.anthropic.messages.create(**HELLO, **options)
    assert '"city"' in api.backend.requests[0].grammar


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "no images"),
        ({"tools": [{"type": "bash_20250124", "name": "bash"}]}, "bash_2025"),
        (
            {"messages": [{"role": "user", "content": "\n" * 5000}]},
            r"prompt is too long: \d+ tokens >",
        ),
    ],
)
def test_a_refusal_has_anthropics_shape(ask, options, complaint):
    with pytest.raises(anthropic.BadRequestError, match=complaint) as refusal:
        ask(**options)
    body = anthropic.types.ErrorResponse.model_validate(refusal.value.body)
    assert body.error.type == "invalid_request_error"
    assert body.request_id == refusal.value.request_id
