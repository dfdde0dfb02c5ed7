"""The requests that real clients send by default, each on the turn after a tool's result."""

import json

import pytest

from tests.support.conversations import say
from tests.support.http_server import serving, websocket_status
from tests.support.scripted import ScriptedBackend
from tests.support.text_models import text_model
from tests.support.trained_model import call_markup

PARAMETERS = {
    "$schema": "https://json-schema.org/draft/2020-12/schema",
    "type": "object",
    "properties": {"input": {"type": "string"}},
    "required": ["input"],
    "additionalProperties": False,
}
FUNCTION = {"type": "function", "name": "run", "description": "Runs.", "parameters": PARAMETERS}
LARK = {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"}
CUSTOM = {"type": "custom", "name": "run", "description": "Runs.", "format": LARK}
ARGUMENTS = json.dumps({"input": "ls"})
CALL = {"type": "function_call", "call_id": "c1", "name": "run", "arguments": ARGUMENTS}
SHOWN = [
    {"type": "input_text", "text": "a.png"},
    {"type": "input_image", "image_url": "data:image/png;base64,AAAA", "detail": "original"},
]
CACHED = {"cache_control": {"type": "ephemeral"}}


def message(role, text):
    return {"type": "message", "role": role, "content": [{"type": "input_text", "text": text}]}


def output(shown, kind="function_call_output"):
    return {"type": kind, "call_id": "c1", "output": shown}


CODEX = {
    "tool_choice": "auto",
    "parallel_tool_calls": False,
    "reasoning": {"effort": "low", "context": "all_turns"},
    "store": False,
    "include": ["reasoning.encrypted_content"],
    "prompt_cache_key": "1",
    "text": {"verbosity": "low"},
    "client_metadata": {"turn_id": "1"},
}
CODEX_TURN = [
    message("developer", "You are an agent."),
    message("user", "Look."),
    {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": None},
    {"type": "custom_tool_call", "call_id": "c1", "name": "run", "input": "ls"},
    output(SHOWN, "custom_tool_call_output"),
]
NAMESPACE = {"type": "namespace", "name": "functions", "description": "", "tools": [CUSTOM]}
REQUESTS = {
    "claude-code": (
        "messages",
        {
            "system": [{"type": "text", "text": "You are an agent.", **CACHED}],
            "messages": [
                say("user", "Look."),
                say("system", "# Environment", output_config={"effort": "medium"}),
                say(
                    "assistant",
                    [
                        {"type": "thinking", "thinking": "", "signature": "unsigned:aG0="},
                        {"type": "tool_use", "id": "c1", "name": "run", "input": {"input": "ls"}},
                    ],
                ),
                say(
                    "user",
                    [
                        {
                            "type": "tool_result",
                            "tool_use_id": "c1",
                            "content": [{"type": "text", "text": "a.png"}, {"type": "image"}],
                            **CACHED,
                        }
                    ],
                ),
            ],
            "tools": [
                {"name": "run", "input_schema": PARAMETERS},
                {"name": "later", "input_schema": PARAMETERS, "defer_loading": True},
            ],
            "metadata": {"user_id": "1"},
            "max_tokens": 128_000,
            "thinking": {"type": "adaptive", "display": "omitted"},
            "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
            "output_config": {"effort": "medium"},
        },
    ),
    "codex": (
        "responses",
        {
            **CODEX,
            "input": [
                {"type": "additional_tools", "role": "developer", "tools": [NAMESPACE]},
                *CODEX_TURN,
            ],
        },
    ),
    "codex-with-an-older-model": (
        "responses",
        {
            **CODEX,
            "input": CODEX_TURN,
            "tools": [CUSTOM, {"type": "tool_search"}, {"type": "web_search"}],
        },
    ),
    "agents-sdk": (
        "responses",
        {
            "instructions": "Be brief.",
            "input": [say("user", "Look."), {**CALL, "id": "fc_1"}, output("a.png")],
            "tools": [{**FUNCTION, "strict": True}, {"type": "web_search", "filters": None}],
            "include": [],
            "reasoning": {"effort": "none"},
            "text": {"verbosity": "low"},
        },
    ),
    "opencode": (
        "responses",
        {
            "input": [
                say("developer", "You are an agent."),
                message("user", "Look."),
                CALL,
                output(SHOWN),
            ],
            "tools": [{**FUNCTION, "strict": False}],
            "reasoning": {"effort": "medium", "summary": "auto"},
            "include": ["reasoning.encrypted_content"],
            "text": {"verbosity": "low"},
            "service_tier": "auto",
            "store": False,
        },
    ),
    "langchain": (
        "chat/completions",
        {
            "messages": [
                say("user", "Look."),
                say(
                    "assistant",
                    None,
                    tool_calls=[{"type": "function", "id": "c1", "function": CALL}],
                ),
                say("tool", "a.png", tool_call_id="c1"),
            ],
            "tools": [{"type": "function", "function": FUNCTION}],
        },
    ),
}


@pytest.fixture(scope="module")
def fleet():
    model = {"model": str(text_model().facts.folder), "aliases": ["*"]}
    with serving({"models": [model]}, ScriptedBackend()) as api:
        yield api


def assert_prompt_has_tool_call_and_result(fleet):
    prompt = fleet.last_prompt
    assert "Tools: run<" in prompt and call_markup("run", input="ls") in prompt
    assert "tool\na.png" in prompt


@pytest.mark.parametrize("client", REQUESTS)
def test_the_model_sees_the_tool_its_call_and_the_result(fleet, client):
    path, body = REQUESTS[client]
    fleet.script(call_markup("run", input="pwd"))
    events = json.dumps(fleet.events(f"/v1/{path}", model="a-vendors-model", **body))
    assert_prompt_has_tool_call_and_result(fleet)
    assert any(end in events for end in ('"tool_use"', '"tool_calls"', '"response.completed"'))


def test_the_vercel_sdk_names_the_earlier_step_by_its_ids(fleet):
    params = {"model": "gpt-5", "tools": [FUNCTION], "tool_choice": "auto"}
    fleet.script("<think>hm</think>" + call_markup("run", input="ls"))
    first = fleet.http.post("/v1/responses", json={**params, "input": "Look."}).json()
    references = [{"type": "item_reference", "id": item["id"]} for item in first["output"]]
    result = {**output("a.png"), "call_id": first["output"][-1]["call_id"]}
    fleet.events("/v1/responses", **params, input=[message("user", "Look."), *references, result])
    assert_prompt_has_tool_call_and_result(fleet)


def test_codexs_call_goes_back_with_its_namespace_and_later_items_change_the_settings(fleet):
    fleet.script(call_markup("run", input="pwd"))
    before = {"type": "additional_tools", "tools": [FUNCTION]}
    off = {"type": "configuration_update", "reasoning": {"effort": "none"}}
    items = [before, *REQUESTS["codex"][1]["input"], off]
    (call,) = fleet.openai.responses.create(input=items, reasoning={"effort": "high"}).output
    assert (call.type, call.namespace, call.name) == ("custom_tool_call", "functions", "run")
    assert fleet.last_prompt.endswith("</think>\n\n")


def test_codex_is_sent_from_a_websocket_to_http(fleet):
    assert websocket_status(fleet.server.url) == 426


def test_anthropics_blocks_add_and_remove_tools(fleet):
    fleet.script("a")
    changes = [
        {"type": "tool_addition", "tool": {"type": "tool_reference", "name": "later"}},
        {
            "type": "tool_addition",
            "tool": {"type": "tool_definition", "definition": {"name": "new"}},
        },
        {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "run"}},
    ]
    tools = REQUESTS["claude-code"][1]["tools"]
    fleet.events(
        "/v1/messages", messages=[say("user", "Look."), say("system", changes)], tools=tools
    )
    assert "Tools: later new<" in fleet.last_prompt
