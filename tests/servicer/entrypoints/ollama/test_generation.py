"""/api/chat and /api/generate, through Ollama's SDK."""

import asyncio
import base64
import json
import threading

import ollama
import pytest

from servicer.entrypoints.http.encoding import IGNORED_HEADER
from servicer.protocol.backend import EngineOutput, SequenceStart
from servicer.protocol.errors import UnavailableError
from servicer.protocol.sampling import SamplingParams
from tests.support.bodies import HELLO
from tests.support.http_server import scripted_api, serving
from tests.support.model_cases import WEATHER_TOOL
from tests.support.mutations import assert_a_reply_or_a_4xx_with_any_value_replaced
from tests.support.scripted import ScriptedBackend
from tests.support.text_models import text_model
from tests.support.trained_model import call_markup
from tests.support.vision_models import picture, saved, write_vision_model

CITIES = ("Paris", "東京")


@pytest.fixture(params=["whole", "streamed"])
def chat(request, api):
    """A function that returns a reply's lines."""

    def lines(messages=HELLO, **fields):
        reply = api.ollama.chat("tiny:latest", messages, stream=request.param != "whole", **fields)
        return [reply] if request.param == "whole" else list(reply)

    return lines


def joined(lines, field):
    return "".join(line.message[field] or "" for line in lines if field in line.message)


def test_thinking_text_and_calls_each_have_their_field(api, chat):
    calls = "\n".join(call_markup("get_weather", city=city) for city in CITIES)
    api.script(f"<think>\nwhy\n</think>\n\nLet me see \u2028.\n{calls}")
    lines = chat(tools=[WEATHER_TOOL])
    assert (joined(lines, "thinking"), joined(lines, "content")) == ("why", "Let me see \u2028.")
    made = [call.function for line in lines for call in line.message.tool_calls or ()]
    assert [(f.name, f.arguments) for f in made] == [("get_weather", {"city": c}) for c in CITIES]
    assert [line.done for line in lines] == [False] * (len(lines) - 1) + [True]
    assert {line.model for line in lines} == {"tiny:latest"} and lines[-1].done_reason == "stop"
    assert lines[-1].prompt_eval_count == len(api.backend.requests[-1].prompt)


@pytest.mark.parametrize(
    "results",
    [
        [{"content": "sun"}, {"content": "noon"}],
        [{"content": "noon", "tool_name": "clock"}, {"content": "sun"}],
        [{"content": "noon", "tool_call_id": "b"}, {"content": "sun"}],
    ],
)
def test_a_result_finds_its_call_by_id_by_name_or_by_order(api, results):
    calls = [
        {"function": {"name": "get_weather", "arguments": {"city": "Paris"}}},
        {"id": "b", "function": {"name": "clock", "arguments": {}}},
    ]
    turn = {"role": "Assistant", "content": None, "thinking": "hm", "tool_calls": calls}
    messages = [*HELLO, turn, *({"role": "tool", "images": None, **r} for r in results)]
    api.script("a")
    body = {"messages": messages, "tools": [WEATHER_TOOL], "options": None}
    api.http.post("/api/chat", json=body).raise_for_status()
    prompt = api.last_prompt
    assert prompt.rindex("sun") < prompt.rindex("noon") and "hm" in prompt and '"Paris"' in prompt


def test_options_are_honoured_and_those_that_would_reload_the_model_are_named(api):
    api.script("one two STOP three")
    options = {"temperature": 0.5, "top_k": 7, "repeat_penalty": 1.5, "seed": 3, "stop": ["STOP"]}
    body = {"messages": HELLO, "stream": False, "keep_alive": "-1m"}
    response = api.http.post("/api/chat", json=body | {"options": options | {"num_ctx": 8}})
    assert response.json()["message"]["content"] == "one two "
    expected = SamplingParams(temperature=0.5, top_k=7, repetition_penalty=1.5, seed=3)
    assert api.backend.requests[-1].sampling == expected
    assert response.headers[IGNORED_HEADER] == "keep_alive, options.num_ctx"


@pytest.mark.parametrize(("limit", "reason"), [(2, "length"), (-1, "stop"), (-2, "stop")])
def test_num_predict_limits_the_output_unless_it_is_negative(api, chat, limit, reason):
    api.script("a b c d e f")
    last = chat(options={"num_predict": limit})[-1]
    assert last.done_reason == reason and (last.eval_count == 2) == (limit == 2)


@pytest.mark.parametrize(("think", "thinks"), [(None, True), (False, False), ("high", True)])
def test_a_model_that_can_think_does_unless_told_not_to(api, chat, think, thinks):
    api.script("a")
    chat(think=think)
    assert ("</think>" not in api.last_prompt) == thinks


def test_a_last_assistant_message_is_continued_and_logprobs_cover_the_text(api, chat):
    api.script(" Paris")
    lines = chat([*HELLO, {"role": "assistant", "content": "It is"}], logprobs=True, top_logprobs=2)
    entries = [entry for line in lines for entry in line.logprobs or ()]
    assert api.last_prompt.endswith("It is") and "".join(e.token for e in entries) == " Paris"
    assert {len(entry.top_logprobs) for entry in entries} == {2}


def test_the_timings_are_the_requests_own(api):
    go_on = asyncio.Event()
    admitted = EngineOutput(admission=SequenceStart("node-1", cached_tokens=0, queued_s=0.01))
    api.script(admitted, "a", go_on, "b")
    stream = api.ollama.generate("tiny", "hello", stream=True)
    next(line for line in stream if line.response)
    threading.Event().wait(0.2)
    api.server.loop.call_soon_threadsafe(go_on.set)
    *_, last = stream
    assert last.load_duration == 10**7 and last.total_duration > last.eval_duration >= 2 * 10**8


def test_a_stream_is_the_default_its_heartbeats_are_whole_lines_and_a_fault_ends_it(api):
    api.script(EngineOutput(), "a", UnavailableError("The Mac has gone."))
    response = api.http.post("/api/chat", json={"messages": HELLO})
    assert response.headers["content-type"] == "application/x-ndjson"
    heartbeat, *_, error = map(json.loads, response.text.splitlines())
    assert heartbeat.keys() == {"model", "created_at", "message", "done"}
    assert (heartbeat["message"]["content"], error) == ("", {"error": "The Mac has gone."})


def test_generate_uses_the_template_unless_raw_and_goes_on_from_its_context(api):
    api.script("Hi.")
    first = api.ollama.generate("tiny", "hello", system="Be brief.")
    earlier = api.last_prompt
    assert first.response == "Hi." and "system\nBe brief." in earlier
    api.ollama.generate("tiny", "again", context=first.context)
    assert api.last_prompt.startswith(f"{earlier}Hi.") and "user\nagain" in api.last_prompt
    raw = api.ollama.generate("tiny", "<think>plain", raw=True)
    assert (api.last_prompt, raw.context) == ("<think>plain", None)


def test_a_code_model_offers_and_fills_in_the_middle():
    markers = ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>")
    with scripted_api(text_model(markers=markers)) as api:
        shown = api.ollama.show("tiny")
        assert ".Suffix" in shown.template and "insert" in shown.capabilities
        api.script("middle")
        assert api.ollama.generate("tiny", "a", suffix="z").response == "middle"
        assert api.last_prompt == "{}a{}z{}".format(*markers)


def test_a_model_without_reasoning_refuses_think():
    with scripted_api(text_model("{{ messages[0].content }}", ())) as api:
        assert "thinking" not in api.ollama.show("tiny").capabilities
        with pytest.raises(ollama.ResponseError, match="does not support thinking"):
            api.ollama.chat("tiny", HELLO, think=True)


def test_images_reach_the_model_from_both_routes(tmp_path):
    config = {"models": [{"model": str(write_vision_model(tmp_path, "qwen3_vl")), "name": "eye"}]}
    with serving(config, ScriptedBackend()) as api:
        api.script("a")
        image = saved(picture(1))
        api.ollama.chat("eye", [{**HELLO[0], "images": [image]}])
        reply = api.ollama.generate("eye", "hello", images=[base64.b64encode(image).decode()])
        first, second = api.backend.requests
        assert len(first.images) == 1 and first.prompt == second.prompt and reply.context is None
        assert "vision" in api.ollama.show("eye").capabilities


@pytest.mark.parametrize("path", ["/api/chat", "/api/generate"])
@pytest.mark.parametrize(
    ("keep_alive", "reason"), [(None, "load"), ("5m", "load"), (0, "unload"), ("0s", "unload")]
)
def test_a_request_without_input_loads_the_model_and_never_unloads_it(
    api, path, keep_alive, reason
):
    api.script("a")
    response = api.http.post(path, json={"model": "tiny", "keep_alive": keep_alive})
    assert (response.json()["done"], response.json()["done_reason"]) == (True, reason)
    assert len(api.backend.requests) == (reason == "load")
    assert (IGNORED_HEADER in response.headers) == (keep_alive is not None)
    stats = f"/v1/requests/{response.headers['x-request-id']}/stats"
    assert api.http.get(stats).json()["outcome"] == "finished"


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"template": "{{ .Prompt }}"}, "template is not supported"),
        ({"format": "yaml"}, "format cannot be 'yaml'"),
        ({"raw": True, "system": "a"}, "system needs a chat template"),
        ({"context": [10**9]}, "outside the vocabulary"),
        ({"options": {"temperature": "hot"}}, "options.temperature"),
    ],
)
def test_what_cannot_be_honoured_is_refused_in_ollamas_form(api, fields, cause):
    response = api.http.post("/api/generate", json={"prompt": "a", **fields})
    assert response.status_code == 400 and cause in response.json()["error"]


def test_no_value_in_a_request_causes_a_server_error(api):
    api.script("a")
    call = {"id": "a", "function": {"name": "get_weather", "arguments": {"city": "a"}}}
    turn = {"role": "assistant", "content": "a", "thinking": "a", "tool_calls": [call]}
    result = {"role": "tool", "content": "a", "tool_name": "get_weather", "tool_call_id": "a"}
    shared = {"stream": False, "options": {"stop": ["z"], "seed": 1, "num_predict": 9}}
    fields = ["format", "think", "keep_alive", "top_logprobs", "images", "suffix", "raw"]
    for path, valid in {
        "/api/chat": {"messages": [*HELLO, turn, result]},
        "/api/generate": {"prompt": "a", "system": "a", "context": [5]},
    }.items():
        assert_a_reply_or_a_4xx_with_any_value_replaced(api, path, shared | valid, fields=fields)
