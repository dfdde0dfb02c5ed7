"""/v1/chat/completions, through OpenAI's SDK."""

import json

import openai
import pytest

from servicer.protocol.backend import EngineOutput, SequenceStart
from servicer.protocol.sampling import SamplingParams
from tests.support.model_cases import WEATHER_TOOL
from tests.support.tiny_models import EOS
from tests.support.trained_model import call_markup

HELLO = {"model": "tiny", "messages": [{"role": "user", "content": "hello"}]}
CALLS = "\n".join(call_markup("get_weather", city=city) for city in ("Paris", "東京"))


@pytest.fixture(params=["whole", "streamed"])
def ask(request, api):
    def complete(**options):
        if request.param == "whole":
            return api.openai.chat.completions.create(**HELLO, **options)
        state = openai.lib.streaming.chat.ChatCompletionStreamState()
        for chunk in api.openai.chat.completions.create(
            **HELLO, **options, stream=True, stream_options={"include_usage": True}
        ):
            state.handle_chunk(chunk)
        return state.current_completion_snapshot

    return complete


def test_text_in_any_script_arrives_intact(api, ask):
    text = "naïve 日本語 🙂 مرحبا \u2028 end"
    api.script(text, chunk=1)
    (choice,) = ask().choices
    assert (choice.message.content, choice.finish_reason) == (text, "stop")


def test_reasoning_text_and_parallel_calls_each_have_their_field(api, ask):
    api.script(f"<think>\nwhy\n</think>\n\nLet me see.\n{CALLS}")
    (choice,) = ask(tools=[WEATHER_TOOL]).choices
    message = choice.message
    assert (message.reasoning_content, message.content) == ("why", "Let me see.")
    cities = [json.loads(call.function.arguments)["city"] for call in message.tool_calls]
    assert cities == ["Paris", "東京"]
    assert len({call.id for call in message.tool_calls}) == 2
    assert choice.finish_reason == "tool_calls"


def test_a_call_that_is_cut_off_finishes_with_length(api, ask):
    api.script(CALLS)
    (choice,) = ask(tools=[WEATHER_TOOL], max_tokens=500, max_completion_tokens=9).choices
    assert choice.finish_reason == "length"
    assert not choice.message.tool_calls
    assert choice.message.content == api.tokenizer.decode(api.tokenizer.encode(CALLS)[:9])


def test_usage_counts_the_prompt_once_and_every_choice(api, ask):
    api.script("one two")
    api.backend.script = [
        EngineOutput((70, 71, EOS), admission=SequenceStart("a", 4, 0), finish="stop")
    ]
    reply = ask(n=3)
    assert [choice.index for choice in reply.choices] == [0, 1, 2]
    assert reply.usage.prompt_tokens == len(api.backend.requests[0].prompt)
    assert reply.usage.completion_tokens == 9
    assert reply.usage.prompt_tokens_details.cached_tokens == 4


def test_usage_counts_the_reasoning_of_every_choice(api, ask):
    api.script("<think>\nwhy not\n</think>\n\nso")
    reasoning_tokens = len(api.tokenizer.encode("<think>\nwhy not\n</think>"))
    assert ask(n=2).usage.completion_tokens_details.reasoning_tokens == 2 * reasoning_tokens


def test_stop_strings_wait_for_min_tokens(api, ask):
    api.script("a\nb\nc\nd")
    assert ask(stop="\n", extra_body={"min_tokens": 2}).choices[0].message.content == "a\nb"
    assert ask(stop="\n", extra_body={"min_tokens": 1}).choices[0].message.content == "a"


def test_logprobs_spell_the_content_in_bytes_and_leave_out_the_stop_string(api, ask):
    api.script("é日本 and\nEND more", chunk=1)
    (choice,) = ask(logprobs=True, top_logprobs=2, stop="\nEND").choices
    entries = choice.logprobs.content
    assert choice.message.content == "é日本 and"
    assert bytes(byte for entry in entries for byte in entry.bytes).decode() == "é日本 and"
    assert {len(entry.top_logprobs) for entry in entries} == {2}


def test_the_stream_helper_of_the_sdk_gives_the_reply(api):
    api.script(EngineOutput(), "<think>why</think>so")
    with api.openai.chat.completions.stream(**HELLO) as stream:
        assert stream.get_final_completion().choices[0].message.content == "so"


def test_a_stream_has_one_id_starts_with_a_role_and_has_no_usage_unless_asked(api):
    api.script("one two three")
    *chunks, done = api.events("/v1/chat/completions", **HELLO, stop=None, stream_options=None)
    assert chunks[0]["choices"][0]["delta"]["role"] == "assistant"
    assert len({chunk["id"] for chunk in chunks}) == 1
    assert not any("usage" in chunk for chunk in chunks)
    assert done == "[DONE]"


def test_sampling_parameters_reach_the_backend(api):
    api.script("a")
    standard = {"temperature": 0.5, "top_p": 0.9, "seed": 7, "presence_penalty": 1}
    extra = {"top_k": 5, "min_p": 0.1, "repetition_penalty": 1.1}
    api.openai.chat.completions.create(
        **HELLO,
        **standard,
        max_tokens=2,
        logit_bias={"9": -5},
        extra_body={**extra, "ignore_eos": True, "stop_token_ids": [30]},
    )
    (request,) = api.backend.requests
    assert request.sampling == SamplingParams(**standard, **extra, logit_bias={9: -5})
    assert request.stop_token_ids == {30}


@pytest.mark.parametrize(
    ("options", "thinks"),
    [
        ({}, True),
        ({"reasoning_effort": "high"}, True),
        ({"reasoning_effort": "none"}, False),
        ({"extra_body": {"chat_template_kwargs": {"enable_thinking": False}}}, False),
        ({"extra_body": {"reasoning": {"effort": "none"}}}, False),
        ({"extra_body": {"reasoning": {"effort": "low"}}}, True),
        ({"extra_body": {"reasoning": {"enabled": False}}}, False),
        ({"extra_body": {"thinking": {"type": "disabled"}}}, False),
        ({"extra_body": {"enable_thinking": False}}, False),
        ({"extra_body": {"enable_thinking": False}, "reasoning_effort": "high"}, False),
        ({"extra_body": {"enable_thinking": True}, "reasoning_effort": "none"}, True),
    ],
)
def test_thinking_can_be_turned_off(api, options, thinks):
    api.script("a")
    api.openai.chat.completions.create(**HELLO, **options)
    assert ("</think>" not in api.last_prompt) == thinks


@pytest.mark.parametrize(
    ("options", "param"),
    [
        ({"functions": [{"name": "f"}]}, "functions"),
        ({"modalities": ["text", "audio"]}, "modalities.1"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"logprobs": True, "top_logprobs": 25}, "top_logprobs"),
        ({"max_completion_tokens": 0}, "max_completion_tokens"),
        ({"extra_body": {"prompt_logprobs": 0}}, "prompt_logprobs"),
        ({"temperature": -1}, "temperature"),
        ({"logit_bias": {"99999": 1}}, "logit_bias"),
        ({"n": 1000}, "n"),
        ({"extra_body": {"min_tokens": -1}}, "min_tokens"),
        ({"extra_body": {"min_tokens": 5}, "max_tokens": 4}, "min_tokens"),
        ({"extra_body": {"min_tokens": 5, "regex": "a"}}, "min_tokens"),
        ({"extra_body": {"regex": "(?=a)"}}, "regex"),
        ({"extra_body": {"regex": r"[^\s\S]"}}, "regex"),
        ({"extra_body": {"guided_choice": []}}, "guided_choice"),
        ({"extra_body": {"guided_choice": ["a", 1]}}, "guided_choice[1]"),
        ({"extra_body": {"guided_json": "{"}}, "guided_json"),
        ({"extra_body": {"guided_regex": "a", "guided_choice": ["a"]}}, "guided_regex"),
        ({"extra_body": {"structured_outputs": {"grammar": "a"}}}, "structured_outputs"),
        ({"extra_body": {"guided_grammar": "a"}}, "guided_grammar"),
        ({"response_format": {"type": "yaml"}}, "response_format.type"),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "x"}}}},
            "json_schema",
        ),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name_before_the_stream(api, options, param):
    with pytest.raises(openai.BadRequestError) as refusal:
        api.openai.chat.completions.create(**HELLO, **options, stream=True)
    assert refusal.value.param == param


def test_reasoning_content_is_none_for_the_sdk_when_there_is_no_reasoning(api):
    api.script("Hello.")
    params = {"model": "tiny", "messages": [{"role": "user", "content": "Hi"}]}
    assert api.openai.chat.completions.create(**params).choices[0].message.reasoning_content is None
    chunks = api.openai.chat.completions.create(**params, stream=True)
    assert {chunk.choices[0].delta.reasoning_content for chunk in chunks} == {None}


@pytest.mark.parametrize("between", ["", "\n", ", "])
@pytest.mark.parametrize("chunk", [1, 100])
def test_two_objects_between_one_pair_of_markers_are_two_calls(api, between, chunk):
    calls = [f'{{"name": "{name}", "arguments": {{"n": 1}}}}' for name in "ab"]
    api.script(f"<tool_call>\n{between.join(calls)}\n</tool_call>", chunk=chunk)
    tools = [{"type": "function", "function": {"name": name}} for name in "ab"]
    params = {"model": "tiny", "messages": [{"role": "user", "content": "Hi"}], "tools": tools}
    message = api.openai.chat.completions.create(**params).choices[0].message
    found = [(call.function.name, call.function.arguments) for call in message.tool_calls]
    assert (message.content, found) == (None, [("a", '{"n": 1}'), ("b", '{"n": 1}')])


@pytest.mark.parametrize("mode", ["auto", "required"])
@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/responses"])
def test_allowed_tools_are_the_only_ones_shown_and_the_only_ones_that_the_grammar_has(
    api, path, mode
):
    def ask(*allowed):
        def tools_named(names):
            flat = [{"type": "function", "name": name} for name in names]
            return [{"type": "function", "function": f} for f in flat] if "chat" in path else flat

        subset = {"mode": mode, "tools": tools_named(allowed)}
        choice = {
            "type": "allowed_tools",
            **({"allowed_tools": subset} if "chat" in path else subset),
        }
        body = {"messages" if "chat" in path else "input": [{"role": "user", "content": "Hi"}]}
        api.script("a")
        return api.http.post(
            path, json={**body, "tools": tools_named(["look", "burn"]), "tool_choice": choice}
        )

    assert ask("look").status_code == 200
    grammar = api.backend.requests[-1].grammar
    assert ("Tools: look<" in api.last_prompt, "look" in grammar, "burn" in grammar) == (
        True,
        True,
        False,
    )
    assert "not among the tools" in ask("other").json()["error"]["message"]
