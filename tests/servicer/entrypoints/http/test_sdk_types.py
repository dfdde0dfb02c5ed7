"""Every field and item of the installed SDKs' request types is read, refused or a known hint.

A new release of an SDK fails these tests until someone has decided about what it adds.
"""

import collections.abc
import types
import typing

import pytest
import typing_extensions
from anthropic.types.beta import message_create_params as anthropic_params
from openai.types import completion_create_params, embedding_create_params
from openai.types.beta import response_create_params
from openai.types.chat import completion_create_params as chat_params

from servicer.entrypoints.anthropic.messages import MessagesParameters
from servicer.entrypoints.http.encoding import IGNORED_HEADER
from servicer.entrypoints.http.parameters import Fields
from servicer.entrypoints.openai.chat import ChatParameters
from servicer.entrypoints.openai.completions import CompletionParameters
from servicer.entrypoints.openai.embeddings import EmbeddingParameters
from servicer.entrypoints.openai.responses.create import ResponsesParameters
from tests.support.conversations import say

CHAT, MESSAGES, RESPONSES = "/v1/chat/completions", "/v1/messages", "/v1/responses"
WORD = "walrus"
REQUESTS = {
    chat_params.CompletionCreateParamsStreaming: ChatParameters,
    completion_create_params.CompletionCreateParamsStreaming: CompletionParameters,
    embedding_create_params.EmbeddingCreateParams: EmbeddingParameters,
    response_create_params.ResponseCreateParamsStreaming: ResponsesParameters,
    anthropic_params.MessageCreateParamsStreaming: MessagesParameters,
}
# None of these changes what the model reads. A reply's header names each.
HINTS = {
    "who asks and who pays": "user safety_identifier metadata user_profile_id workspace_id "
    "billing_policy access_programs fallback_credit_token",
    "where and how fast": "speed inference_geo storage_routing server_timeout_minutes "
    "prediction fallbacks resumption.type",
    "the vendor's cache": "cache_control prompt_cache_key prompt_cache_retention "
    "prompt_cache_options prompt_cache_options.mode "
    "prompt_cache_options.ttl",
    "hosted tools": "mcp_servers max_tool_calls multi_agent",
    "the reply's form": "stream_options stream_options.include_obfuscation betas "
    "reasoning.generate_summary",
    "effort": "reasoning.mode reasoning.experimental output_config.task_budget "
    "thinking.block_binding image",
}
# These hold no text for a model: listings of hosted tools, marks, media and encrypted data.
NAMED_ITEMS = {
    *("mcp_list_tools", "reasoning_deadline", "compaction", "mcp_tool_listing", "fallback"),
    *("redacted_thinking", "container_upload", "image", "document"),
}
# These items change the request's settings, and have tests of their own.
STEERING_ITEMS = {
    *("item_reference", "compaction_trigger", "configuration_update", "additional_tools"),
    *("tool_search_output", "tool_addition", "tool_removal"),
}


def members(annotation):
    """The TypedDicts that an annotation allows, also as entries of a list."""
    if typing_extensions.is_typeddict(annotation):
        return [annotation]
    return [member for inner in typing.get_args(annotation) for member in members(inner)]


def fields_of(kind):
    return typing_extensions.get_type_hints(kind)


def example(annotation, depth=0):
    """A value of the type, with WORD for every text."""
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if typing_extensions.is_typeddict(annotation):
        fields = fields_of(annotation).items() if depth < 4 else ()
        return {name: example(inner, depth + 1) for name, inner in fields}
    if origin is typing.Literal:
        return arguments[0]
    if origin in (typing.Union, types.UnionType):
        return example(arguments[0], depth)
    if origin in (dict, collections.abc.Mapping):
        return {WORD: WORD}
    if arguments:
        return [example(arguments[0], depth)]
    return {int: 1, float: 1, bool: False}.get(annotation, WORD)


def unread(kind, parameters):
    """The paths of an SDK type's fields that `parameters` neither reads nor refuses."""
    for name, annotation in fields_of(kind).items():
        own = parameters.model_fields.get(name)
        if own is None:
            if name not in getattr(parameters, "REFUSED", ()):
                yield name
        elif isinstance(own.annotation, type) and issubclass(own.annotation, Fields):
            for member in members(annotation):
                yield from (f"{name}.{path}" for path in unread(member, own.annotation))


def test_every_field_is_read_refused_or_a_hint():
    found = {path for kind, parameters in REQUESTS.items() for path in unread(kind, parameters)}
    assert found == set(" ".join(HINTS.values()).split())


def post(api, path, conversation, **body):
    api.script("a")
    return api.http.post(
        path, json={"input" if path == RESPONSES else "messages": conversation, **body}
    )


def in_history(path, item):
    middle = item
    if path == MESSAGES:
        middle = say("user" if item["type"] == "tool_result" else "assistant", [item])
    return [say("user", "Begin."), middle, say("user", "Go on.")]


def every_item():
    inputs = fields_of(response_create_params.ResponseCreateParamsStreaming)["input"]
    message = members(fields_of(anthropic_params.MessageCreateParamsStreaming)["messages"])[0]
    for path, annotation in ((RESPONSES, inputs), (MESSAGES, fields_of(message)["content"])):
        for kind in members(annotation):
            if (item := example(kind))["type"] not in STEERING_ITEMS:
                yield pytest.param(path, item, id=kind.__name__)


@pytest.mark.parametrize(("path", "item"), list(every_item()))
def test_every_item_of_an_earlier_turn_reaches_the_model_or_is_named(api, path, item):
    item.pop("tool_changes", None)
    reply = post(api, path, in_history(path, item))
    assert reply.status_code == 200, reply.text
    if item["type"] in ("reasoning", "thinking"):
        return  # the template decides whether to show an earlier turn's reasoning
    is_read = WORD in api.last_prompt or item["type"] in api.last_prompt
    assert is_read or (item["type"] in NAMED_ITEMS and IGNORED_HEADER in reply.headers)


@pytest.mark.parametrize(
    ("path", "body", "named"),
    [
        (MESSAGES, {"thread": {"type": "continue", "previous_message_id": "m"}}, "thread"),
        (MESSAGES, {"compaction": {"type": "summarize"}}, "compaction"),
        (MESSAGES, {"resumption": {"type": "enabled", "token": "t"}}, "resumption.token"),
        (MESSAGES, {"context_management": {"edits": [{"type": "compact_20260112"}]}}, "edits[0]"),
        (RESPONSES, {"background_options": {"continuation_id": "c"}}, "background_options"),
        (CHAT, {"messages": [say("user", [{"type": "", "text": "a"}])]}, "content[0].type"),
    ],
)
def test_what_would_change_the_prompt_and_cannot_be_honoured_is_refused(api, path, body, named):
    reply = post(api, path, [say("user", "hello")], **body)
    assert (reply.status_code, named in reply.json()["error"]["message"]) == (400, True)


def test_the_record_of_a_built_in_tool_keeps_all_that_it_found(api):
    paths = "\n".join(f"src/file{number}.py" for number in range(150))
    output = {"id": 42, "stdout": paths, "image_url": "data:image/png;base64,AAAA"}
    item = {"type": "shell_call_output", "call_id": "c1", "status": "incomplete", "output": output}
    reply = post(api, RESPONSES, in_history(RESPONSES, item), tools=[{"name": "f"}])
    assert reply.headers[IGNORED_HEADER] == "image (input[1])"
    assert all(text in api.last_prompt for text in ('"id": 42', "file149.py", "incomplete"))


def test_a_deferred_tool_can_be_forced(api):
    tools, choice = [{"name": "f", "defer_loading": True}], {"type": "tool", "name": "f"}
    post(api, MESSAGES, [say("user", "hi")], tools=tools, tool_choice=choice).raise_for_status()
    assert "Tools: f<" in api.last_prompt


def test_a_message_from_another_agent_is_read(api):
    task = [{"type": "input_text", "text": "Count the files."}]
    item = {"type": "agent_message", "author": "/root", "recipient": "/root/a", "content": task}
    assert post(api, RESPONSES, [item]).status_code == 200
    assert "user\nMessage from /root to /root/a:\nCount the files.<" in api.last_prompt


def test_a_compaction_block_replaces_what_came_before_it(api):
    summary = {"type": "compaction", "content": "The notes."}
    turn = say("assistant", [summary, {"type": "text", "text": "Then this."}])
    post(api, MESSAGES, [say("user", "Old."), turn, say("user", "New.")], system="Rules.")
    assert "Old." not in api.last_prompt
    assert all(text in api.last_prompt for text in ("Rules.", "The notes.", "Then this."))


def test_a_system_message_is_cleared_when_it_asks_to_be(api):
    conversation = [
        say("user", "One."),
        {**say("system", "Hush."), "clear_at": "next_user_message"},
    ]
    post(api, MESSAGES, conversation)
    assert "Hush." in api.last_prompt
    post(api, MESSAGES, [*conversation, say("assistant", "Yes."), say("user", "Two.")])
    assert "Hush." not in api.last_prompt


def test_a_tools_examples_and_output_schema_are_shown(api, monkeypatch):
    shown = []
    renderer = api.service.registry.opened("tiny").chat.renderer
    prompt = renderer.prompt
    monkeypatch.setattr(renderer, "prompt", lambda chat: shown.append(chat) or prompt(chat))
    hello = [say("user", "hello")]
    post(api, MESSAGES, hello, tools=[{"name": "f", "input_examples": [{"a": WORD}]}])
    post(api, RESPONSES, hello, tools=[{"name": "f", "output_schema": {"title": WORD}}])
    assert [WORD in chat.tools[0]["function"]["description"] for chat in shown] == [True, True]


@pytest.mark.parametrize(
    ("path", "body", "kept"),
    [
        (CHAT, {}, ["one", "two"]),
        (MESSAGES, {"context_management": {"edits": [{"type": "clear_thinking_1"}]}}, ["two"]),
        (
            MESSAGES,
            {"context_management": {"edits": [{"type": "clear_thinking_1", "keep": "all"}]}},
            ["one", "two"],
        ),
        (RESPONSES, {}, ["one", "two"]),
        (RESPONSES, {"reasoning": {"context": "current_turn"}}, []),
    ],
)
def test_the_template_gets_the_earlier_reasoning_that_is_asked_for(
    api, monkeypatch, path, body, kept
):
    def turn(thought):
        if path == RESPONSES:
            content = [{"type": "reasoning_text", "text": thought}]
            return [{"type": "reasoning", "content": content}, say("assistant", "Yes.")]
        part = {"type": "reasoning", "text": thought}
        if path == MESSAGES:
            part = {"type": "thinking", "thinking": thought}
        return [say("assistant", [part, {"type": "text", "text": "Yes."}])]

    shown = []
    renderer = api.service.registry.opened("tiny").chat.renderer
    prompt = renderer.prompt
    monkeypatch.setattr(renderer, "prompt", lambda chat: shown.append(chat) or prompt(chat))
    ask = say("user", "And?")
    reply = post(api, path, [ask, *turn("one"), ask, *turn("two"), ask], **body)
    assert (reply.status_code, reply.headers.get(IGNORED_HEADER)) == (200, None)
    turns = [message for message in shown[0].messages if message["role"] == "assistant"]
    assert [message["content"] for message in turns] == ["Yes."] * 2
    assert [t["reasoning_content"] for t in turns if "reasoning_content" in t] == kept
