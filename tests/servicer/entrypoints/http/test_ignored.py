"""Input that a model cannot use is skipped and listed in a header, and never ends a chat."""

import base64

import pytest

from servicer.entrypoints.http.encoding import HEADER_BYTES, IGNORED_HEADER
from tests.support.conversations import say
from tests.support.http_server import scripted_api
from tests.support.text_models import text_model
from tests.support.trained_model import CHAT_TEMPLATE

CHAT, MESSAGES, RESPONSES = "/v1/chat/completions", "/v1/messages", "/v1/responses"
PNG = "data:image/png;base64,iVBORw0KGgo="
IMAGES = {
    CHAT: {"type": "image_url", "image_url": {"url": PNG}},
    MESSAGES: {
        "type": "image",
        "source": {"type": "base64", "media_type": "image/png", "data": "a"},
    },
    RESPONSES: {"type": "input_image", "image_url": PNG},
}
TOOLS = {
    CHAT: {"type": "function", "function": {"name": "look"}},
    MESSAGES: {"name": "look", "input_schema": {"type": "object"}},
    RESPONSES: {"type": "function", "name": "look"},
}
SEARCHES = {
    CHAT: {"type": "web_search"},
    MESSAGES: {"type": "web_search_20250305", "name": "web_search"},
    RESPONSES: {"type": "web_search_preview"},
}
NOTE = "[Image left out: this model reads only text.]"
EVERY_API = pytest.mark.parametrize("path", IMAGES)


def post(api, path, conversation=None, **body):
    api.script("a")
    key = "input" if path == RESPONSES else "messages"
    return api.http.post(path, json={key: conversation or [say("user", "hello")], **body})


def ignored(response):
    assert response.status_code == 200, response.text
    return response.headers.get(IGNORED_HEADER)


@EVERY_API
@pytest.mark.parametrize("stream", [False, True])
def test_an_image_is_refused_only_in_the_last_question_of_a_request_without_tools(
    api, path, stream
):
    question = say("user", [{"type": "text", "text": "See:"}, IMAGES[path]])
    location = f"{'input' if path == RESPONSES else 'messages'}[0].content[1]"
    refusal = post(api, path, [question], stream=stream)
    assert refusal.status_code == 400 and location in refusal.json()["error"]["message"]
    later = [question, say("assistant", "I cannot."), say("user", "Never mind.")]
    for conversation, more in [(later, {}), ([question], {"tools": [TOOLS[path]]})]:
        assert (
            ignored(post(api, path, conversation, stream=stream, **more)) == f"image ({location})"
        )
        assert f"user\nSee:\n{NOTE}<|im_end|>" in api.last_prompt


@EVERY_API
def test_a_tools_image_is_never_refused(api, path):
    shown = [IMAGES[path]]
    result = {
        CHAT: say("tool", shown, tool_call_id="1"),
        MESSAGES: say("user", [{"type": "tool_result", "tool_use_id": "1", "content": shown}]),
        RESPONSES: {"type": "function_call_output", "call_id": "1", "output": shown},
    }[path]
    assert ignored(post(api, path, [say("user", "Look."), result])).startswith("image (")
    assert NOTE in api.last_prompt


def test_documents_search_results_and_text_files_are_text_and_a_pdf_is_a_note(api):
    inner = [{"type": "text", "text": "third"}]
    blocks = [
        {
            "type": "document",
            "title": "T",
            "context": "C",
            "source": {"type": "text", "data": "first"},
        },
        {"type": "document", "source": {"type": "content", "content": "second"}},
        {"type": "search_result", "title": "R", "source": "wiki/a", "content": inner},
    ]
    assert ignored(post(api, MESSAGES, [say("user", blocks)])) is None
    assert "user\nT\nC\nfirst\nsecond\nR\nwiki/a\nthird<" in api.last_prompt

    pdf = {"type": "document", "source": {"type": "base64", "media_type": "application/pdf"}}
    cited = {**blocks[1], "citations": {"enabled": True}}
    named = ignored(post(api, MESSAGES, [say("user", [pdf, cited])], tools=[TOOLS[MESSAGES]]))
    assert named == "file (messages[0].content[0]), citations (messages[0].content[1])"

    data = (
        "data:text/csv;charset=utf-8;base64," + base64.b64encode("é,1".encode("utf-8-sig")).decode()
    )
    file = {"filename": "a.csv", "file_data": data}
    for path, part in [
        (CHAT, {"type": "file", "file": file}),
        (RESPONSES, {"type": "input_file", **file}),
    ]:
        assert ignored(post(api, path, [say("user", [part])])) is None
        assert "user\na.csv\né,1<" in api.last_prompt


@pytest.mark.parametrize(
    ("media_type", "data", "shown"),
    [
        ("application/yaml", "é: 1".encode(), "é: 1"),
        ("application/octet-stream", b"echo hi", "echo hi"),
        (None, b"[tool]", "[tool]"),
        ("text/plain; charset=utf-16", "é!".encode("utf-16"), "é!"),
        ("image/svg+xml", b"<svg/>", "<svg/>"),
        ("application/pdf", b"%PDF-1.4", None),
        ("application/zip", b"PK\3\4\0\0", None),
        ("application/json; charset=nothing", b"{}", None),
    ],
)
def test_a_file_is_text_if_its_bytes_are_and_otherwise_a_note(api, media_type, data, shown):
    head = f"data:{media_type};base64," if media_type else ""
    file = {"type": "input_file", "file_data": head + base64.b64encode(data).decode()}
    named = ignored(post(api, RESPONSES, [say("user", [file])], tools=[TOOLS[RESPONSES]]))
    assert named == (None if shown else "file (input[0].content[0])")
    assert f"user\n{shown or NOTE.replace('Image', 'File')}<" in api.last_prompt


def test_bytes_of_a_text_file_that_are_not_in_its_charset_are_named(api):
    data = "data:text/csv;base64," + base64.b64encode("Müller".encode("cp1252")).decode()
    reply = post(api, RESPONSES, [say("user", [{"type": "input_file", "file_data": data}])])
    assert ignored(reply) == "bytes that are not utf-8 (input[0].content[0])"


@EVERY_API
def test_a_hosted_tool_is_left_out_when_offered_and_refused_when_forced(api, path):
    search = SEARCHES[path]
    assert ignored(post(api, path, tools=[search, TOOLS[path]])) == f"{search['type']} (tools)"
    assert "Tools: look<" in api.last_prompt
    by_name = {"type": "tool", "name": "web_search"} if path == MESSAGES else search
    any_tool = {"type": "any"} if path == MESSAGES else "required"
    for tools, choice in [([search, TOOLS[path]], by_name), ([search], any_tool)]:
        refusal = post(api, path, tools=tools, tool_choice=choice)
        assert refusal.status_code == 400
        assert f"forces {search['type']}" in refusal.json()["error"]["message"]


def test_deferred_tools_are_shown_when_only_the_vendor_could_search_for_them(api):
    search = {"type": "tool_search_tool_regex_20251119", "name": "tool_search_tool_regex"}
    response = post(api, MESSAGES, tools=[search, {**TOOLS[MESSAGES], "defer_loading": True}])
    assert ignored(response) == "tool_search_tool_regex_20251119 (tools)"
    assert "Tools: look<" in api.last_prompt


@pytest.mark.parametrize(
    ("path", "body", "named"),
    [
        (CHAT, {"temperature": 0, "store": False, "user": None, "verbosity": "medium"}, None),
        (
            CHAT,
            {"verbosity": "low", "service_tier": "scale"},
            "service_tier (the tiers are default and flex), verbosity",
        ),
        (CHAT, {"add_special_tokens": False, "top_a": 0, "x": []}, "add_special_tokens, top_a"),
        (CHAT, {"echo": False, "use_beam_search": False}, None),
        (CHAT, {"reasoning": {"exclude": False}, "store": True}, "reasoning.exclude, store"),
        (MESSAGES, {"output_config": {"task_budget": {"total": 9}}}, "output_config.task_budget"),
        (CHAT, {"web_search_options": {}}, "web_search_options"),
        (RESPONSES, {"text": {"verbosity": "high"}}, "text.verbosity"),
        (RESPONSES, {"reasoning": {"summary": "auto"}}, "reasoning.summary"),
        (MESSAGES, {"mcp_servers": [{"name": "a"}]}, "mcp_servers"),
        (
            MESSAGES + "/count_tokens",
            {"tools": [SEARCHES[MESSAGES]]},
            "web_search_20250305 (tools)",
        ),
        (
            "/v1/completions",
            {"prompt": "a", "guided_json": {"not": {}}},
            "not (guided_json #), messages",
        ),
    ],
)
def test_a_hint_is_named_and_no_error(api, path, body, named):
    assert ignored(post(api, path, **body)) == named


def test_a_model_that_cannot_stop_thinking_says_so():
    with scripted_api(text_model(CHAT_TEMPLATE + "<think>\n")) as api:
        assert "always thinks" in ignored(post(api, CHAT, reasoning_effort="none"))
        assert ignored(post(api, MESSAGES)) is None


def test_the_header_stays_one_short_line_whatever_the_client_names_things(api):
    assert (
        ignored(post(api, CHAT, **{"a\r\nset-cookie: é, b": 1}))
        == "a%0D%0Aset-cookie%3A %C3%A9%2C b"
    )
    screenshots = [say("user", [IMAGES[CHAT]] * 50), say("user", "So?")]
    many = ignored(post(api, CHAT, screenshots, **{f"{'é' * 50}{n}": 1 for n in range(999)}))
    assert "; and 47 more), " in many and many.endswith(" more")
    assert len(many) < HEADER_BYTES + 20
