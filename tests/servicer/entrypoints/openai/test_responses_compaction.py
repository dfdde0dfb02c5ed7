"""Compaction in the Responses API: the trigger item and /v1/responses/compact."""

import openai
import pytest

from tests.support.conversations import say
from tests.support.text_models import CONTEXT

TRIGGER = {"type": "compaction_trigger"}
TOOLS = [{"type": "function", "name": "run", "parameters": {}, "strict": False}]


def step(command, result):
    return [
        {"type": "function_call", "call_id": "1", "name": "run", "arguments": f'"{command}"'},
        {"type": "function_call_output", "call_id": "1", "output": result},
    ]


TURN = [say("developer", "Be brief."), say("user", "Mend it."), *step("ls", "a.py")]


@pytest.mark.parametrize("stream", [False, True])
def test_a_summary_replaces_the_conversation(api, stream):
    api.script("<think>hm</think>a.py is broken")
    create = api.openai.responses.create
    done = create(input=[*TURN, TRIGGER], tools=TOOLS, tool_choice="required", stream=stream)
    if stream:
        events = list(done)
        done = events[-1].response
        assert [e.item for e in events if e.type == "response.output_item.done"] == done.output
    assert 'User: Mend it.\n\nCall: run "ls"\n\nResult: a.py' in api.last_prompt
    assert "Tools:" not in api.last_prompt
    (summary,) = done.output
    assert (done.status, summary.type) == ("completed", "compaction")

    create(input=[TURN[0], summary.to_dict(), say("user", "Go on.")])
    prompt = api.last_prompt
    assert "so far:\na.py is broken" in prompt and "Mend it" not in prompt
    create(input="Go on.", previous_response_id=done.id)
    assert api.last_prompt == prompt


def test_a_summary_that_a_client_stored_in_the_first_format_is_read(api):
    api.script("a")
    item = {"type": "compaction", "encrypted_content": "mlx-fleet summary 1:a.py is broken"}
    api.openai.responses.create(input=[item])
    assert "a.py is broken" in api.last_prompt


@pytest.mark.parametrize(
    ("steps", "kept"),
    [
        (step("cat", "top " + "x " * 100_000 + "end"), ["Mend it.", "Result: top", "x end"]),
        ([item for n in range(2000) for item in step("ls", f"file {n}")], ["Result: file 1999"]),
    ],
    ids=["one long step", "many steps"],
)
def test_a_conversation_that_has_outgrown_the_context_can_be_compacted(api, steps, kept):
    api.script("notes")
    assert api.http.post("/v1/responses", json={"input": TURN + steps}).status_code == 400
    response = api.http.post("/v1/responses", json={"input": [*TURN, *steps, TRIGGER]})
    assert "did not fit the context" in response.headers["x-mlx-fleet-ignored"]
    assert CONTEXT / 4 < response.json()["usage"]["input_tokens"] < CONTEXT * 0.8
    assert all(text in api.last_prompt for text in kept)


def test_without_a_whole_summary_the_conversation_stays(api):
    create = api.openai.responses.create
    api.script("a long summary that is cut off")
    cut = create(input=[*TURN, TRIGGER], max_output_tokens=3)
    assert (cut.status, cut.output) == ("incomplete", [])
    create(input="Go on.", previous_response_id=cut.id)
    assert "Mend it." in api.last_prompt
    api.script(" ")
    with pytest.raises(openai.InternalServerError, match="wrote no summary"):
        create(input=[*TURN, TRIGGER])


def test_the_trigger_comes_last(api):
    with pytest.raises(openai.BadRequestError, match="must be the last item"):
        api.openai.responses.create(input=[TRIGGER, *TURN])


@pytest.mark.parametrize("tools", ["run", ["run"], 3])
def test_malformed_tools_are_refused_although_a_summary_uses_none(api, tools):
    response = api.http.post("/v1/responses", json={"input": [*TURN, TRIGGER], "tools": tools})
    assert response.status_code == 400
    assert response.json()["error"]["param"].startswith("tools")


def test_the_compact_route_gives_an_output_from_which_the_conversation_goes_on(api):
    api.script("The notes.")
    history = [{"role": "developer", "content": "Rules."}, {"role": "user", "content": "Old."}]
    compacted = api.http.post("/v1/responses/compact", json={"input": history}).json()
    assert compacted["object"] == "response.compaction"
    assert "User: Old." in api.last_prompt
    going_on = [*compacted["output"], {"role": "user", "content": "New."}]
    api.http.post("/v1/responses", json={"input": going_on}).raise_for_status()
    shown = [text in api.last_prompt for text in ("Rules.", "The notes.", "New.", "Old.")]
    assert shown == [True, True, True, False]
    with openai.OpenAI(base_url=api.openai.base_url, api_key="unused") as client:
        assert client.responses.compact(model="tiny", input="Old.").output[-1].type == "compaction"
    cut = api.http.post("/v1/responses/compact", json={"input": history, "max_output_tokens": 1})
    assert cut.status_code == 400
