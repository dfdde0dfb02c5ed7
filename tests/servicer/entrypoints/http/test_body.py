"""Whatever a client sends, the answer is a reply or a 4xx."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from servicer.entrypoints.anthropic.messages import MessagesParameters
from servicer.entrypoints.openai.chat import ChatParameters
from servicer.entrypoints.openai.completions import CompletionParameters
from servicer.entrypoints.openai.responses.create import ResponsesParameters
from servicer.protocol import limits
from tests.support.model_cases import WEATHER_TOOL
from tests.support.mutations import NEW_CONNECTION, assert_a_reply_or_a_4xx_with_any_value_replaced

FUNCTION = WEATHER_TOOL["function"]
TEXT = {"type": "text", "text": "a"}
CALL = {"name": "get_weather", "arguments": "{}"}
CHAT = {
    "messages": [
        {"role": "user", "content": [TEXT], "name": "a"},
        {"role": "assistant", "reasoning": "a", "tool_calls": [{"id": "1", "function": CALL}]},
        {"role": "tool", "tool_call_id": "1", "content": "a"},
    ],
    "tools": [WEATHER_TOOL],
    "stop": ["z"],
    "logprobs": True,
    "logit_bias": {"5": 1},
    "chat_template_kwargs": {"enable_thinking": True},
    "response_format": {"type": "text"},
}
MESSAGES = {
    "system": [TEXT],
    "messages": [
        {"role": "assistant", "content": [{"type": "thinking", "thinking": "a"}]},
        {
            "role": "assistant",
            "content": [{"type": "tool_use", "id": "1", "name": "f", "input": {}}],
        },
        {
            "role": "user",
            "content": [
                {"type": "tool_result", "tool_use_id": "1", "content": [TEXT, {"type": "image"}]},
                {
                    "type": "document",
                    "title": "a",
                    "source": {"type": "text", "data": "a"},
                    "citations": {"enabled": True},
                },
                {"type": "search_result", "source": "a", "content": [TEXT]},
                {
                    "type": "tool_addition",
                    "tool": {"type": "tool_definition", "definition": {"name": "g"}},
                },
            ],
        },
    ],
    "tools": [{"name": "f", "input_schema": {}}],
    "tool_choice": {"type": "auto"},
    "thinking": {"type": "enabled"},
}
RESPONSES = {
    "input": [
        {"role": "user", "content": [TEXT]},
        {"type": "reasoning", "summary": [TEXT]},
        {"type": "function_call", "call_id": "1", **CALL},
        {"type": "function_call_output", "call_id": "1", "output": "a"},
        {"type": "custom_tool_call", "call_id": "2", "name": "c", "input": "a"},
        {"type": "custom_tool_call_output", "output": [{"type": "input_file", "file_data": "a"}]},
        {"type": "additional_tools", "tools": [{"type": "web_search"}]},
        {"type": "configuration_update", "reasoning": {"effort": "low"}},
        {"type": "compaction", "encrypted_content": "a"},
    ],
    "tools": [
        {"type": "function", **FUNCTION},
        {"type": "namespace", "name": "n", "tools": [FUNCTION]},
        {"type": "custom", "name": "c", "format": {"syntax": "lark", "definition": "a"}},
    ],
    "text": {"format": {"type": "text"}},
}
COMPLETION = {"prompt": ["a", [5, 6]], "stop": ["z"], "echo": True, "logprobs": 1}
ENDPOINTS = {
    "/v1/completions": (COMPLETION, CompletionParameters),
    "/v1/chat/completions": (CHAT, ChatParameters),
    "/v1/responses": (RESPONSES, ResponsesParameters),
    "/v1/messages": (MESSAGES, MessagesParameters),
    "/v1/messages/count_tokens": (MESSAGES, MessagesParameters),
}


@pytest.mark.parametrize("path", ENDPOINTS)
def test_a_request_with_any_one_value_replaced_gets_a_reply_or_a_4xx(api, path):
    api.script("one two")
    valid, parameters = ENDPOINTS[path]
    assert_a_reply_or_a_4xx_with_any_value_replaced(
        api, path, {**valid, "stream": False}, fields=parameters.model_fields
    )


def test_any_bytes_get_a_400(api):
    @given(st.binary(max_size=40))
    def check(content):
        assert (
            api.http.post(
                "/v1/chat/completions", content=content, headers=NEW_CONNECTION
            ).status_code
            == 400
        )

    check()


def test_half_a_surrogate_pair_and_a_byte_order_mark_are_accepted(api):
    api.script("a")
    content = b'\xef\xbb\xbf{"prompt": "\\ud83d \\ud83d\\ude42", "echo": true}'
    assert (
        api.http.post("/v1/completions", content=content).json()["choices"][0]["text"]
        == "\ufffd 🙂a"
    )


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (lambda: '{"a":' + "[" * 64 + "]" * 64 + "}", "limit is 64 levels"),
        (lambda: "[" * 100_000, "limit is 64 levels"),
        (lambda: '{"a":[' + "0," * limits.JSON_VALUES + "0]}", "Too many JSON values"),
        (lambda: '{"temperature": NaN}', "not a finite number"),
        (lambda: '{"temperature": 1e999}', "not a finite number"),
        (lambda: '{"seed": ' + "9" * 10_000 + "}", "not valid JSON"),
        (lambda: json.dumps({"prompt": ["a"] * 129}), "Too many prompts: 129; the limit is 128"),
        (lambda: json.dumps({"logit_bias": dict.fromkeys(range(1025))}), "Too many logit_bias"),
    ],
)
def test_past_a_limit_comes_a_400_that_names_it(api, content, complaint):
    response = api.http.post("/v1/completions", content=content())
    assert response.status_code == 400
    assert complaint in response.json()["error"]["message"]


@pytest.mark.parametrize("length_is_declared", [True, False])
def test_a_body_above_the_limit_is_a_413(api, length_is_declared):
    body = b" " * (limits.BODY_BYTES + 1)
    response = api.http.post("/v1/messages", content=body if length_is_declared else iter([body]))
    assert (response.status_code, response.json()["error"]["type"]) == (413, "request_too_large")
