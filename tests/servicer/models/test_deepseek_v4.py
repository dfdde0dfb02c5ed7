"""Checkpoints of DeepSeek V4 without a chat template, against mlx-vlm's encoder."""

import json

import pytest
from mlx_vlm.models.deepseek_v4.processing_deepseek_v4 import (
    DEFAULT_CHAT_TEMPLATE,
    encode_deepseek_v4_prompt,
)

from servicer.config import ModelConfig
from servicer.processing.prompts import chat_prompt
from servicer.processing.served_model import open_model
from servicer.protocol.errors import UnavailableError
from tests.support.conversations import Answer, Chat, Messages, Responses, calling, result, say
from tests.support.grammars import allows
from tests.support.http_server import scripted_api
from tests.support.text_models import model_folder
from tests.support.tiny_models import CHAT_TEMPLATE, write_tokenizer

END = "<｜end▁of▁sentence｜>"
MARKERS = ("<｜begin▁of▁sentence｜>", END, "<｜User｜>", "<｜Assistant｜>", "｜DSML｜")
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}, "days": {}}}
FUNCTION = {"name": "weather", "description": "Looks outside.", "parameters": PARAMETERS}
TOOLS = [{"type": "function", "function": FUNCTION}]
PARIS, ROME = ("weather", {"city": "Paris", "days": [1, 2]}), ("weather", {"city": "Rome"})
SYSTEM, QUESTION = say("system", "Be brief."), say("user", "Is it warm?")
CHAT = [SYSTEM, QUESTION, say("assistant", "Yes."), say("user", "Sure?")]
TURN = calling(("a", *PARIS), ("b", *ROME), text="I look.", thought="Hm.")
LOOP = [QUESTION, TURN, result("a", "Mild."), result("b", "Hot.")]
EVERY_API = pytest.mark.parametrize("conversation_type", [Chat, Messages, Responses])


def open_deepseek(template=None, model_type="deepseek_v4"):
    folder = model_folder(16_384)
    config = json.loads((folder / "config.json").read_text()) | {"model_type": model_type}
    (folder / "config.json").write_text(json.dumps(config))
    markers = (*MARKERS, "<think>", "</think>")
    write_tokenizer(folder, chat_template=template, markers=markers, special=True)
    return open_model(ModelConfig(model=str(folder), name="tiny"))


@pytest.fixture(scope="module")
def model():
    return open_deepseek()


@pytest.fixture(scope="module")
def api(model):
    with scripted_api(model) as api:
        yield api


def output_of(turn):
    """Return what the model writes for an assistant's turn, according to the encoder."""
    before = encode_deepseek_v4_prompt([QUESTION], TOOLS, True)
    return encode_deepseek_v4_prompt([QUESTION, turn], TOOLS, True)[len(before) : -len(END)]


@EVERY_API
@pytest.mark.parametrize("think", [True, False])
@pytest.mark.parametrize(
    ("messages", "tools"),
    [([QUESTION], []), (CHAT, []), (CHAT, TOOLS), (LOOP, TOOLS), ([*LOOP, QUESTION], TOOLS)],
)
def test_the_prompt_is_the_encoders(api, conversation_type, think, messages, tools):
    api.script("a")
    conversation_type(api, stream=False, tools=tools).add(*messages).ask(think=think)
    # The Messages API turns thinking on without naming an effort.
    effort = None if conversation_type is Messages else "medium"
    assert api.last_prompt == encode_deepseek_v4_prompt(messages, tools, think, effort)


@EVERY_API
@pytest.mark.parametrize("stream", [False, True])
def test_a_reply_is_parsed_and_the_next_prompt_extends_it(api, conversation_type, stream):
    conversation = conversation_type(api, stream=stream, tools=TOOLS).add(SYSTEM, QUESTION)
    api.script(output_of(TURN))
    answer = conversation.ask()
    assert answer == Answer("Hm.", "I look.", [PARIS, ROME], "tool_calls")
    cached = api.last_prompt + output_of(TURN)
    api.script("So.</think>Yes.")
    conversation.add(*(result(call_id, "Mild.") for call_id in answer.ids))
    assert conversation.ask() == Answer("So.", "Yes.")
    assert api.last_prompt.startswith(cached + END)


async def test_boundaries_follow_the_system_prompt_and_the_last_message(model):
    prompt = await chat_prompt(model, CHAT, tools=TOOLS)
    first, last = (model.tokenizer.decode(prompt.tokens[at:]) for at in prompt.boundaries)
    assert first.startswith("Is it warm?") and last == "<｜Assistant｜><think>"


@pytest.mark.parametrize("last", [say("system", "Hurry."), say("assistant", "Well.")])
async def test_the_reply_gets_its_header_after_any_message(model, last):
    text = model.tokenizer.decode((await chat_prompt(model, [QUESTION, last])).tokens)
    assert last["content"] in text and text.endswith("<｜Assistant｜><think>")


async def test_a_final_message_can_be_continued(model):
    prompt = await chat_prompt(model, CHAT[:3], continue_final_message=True)
    assert model.tokenizer.decode(prompt.tokens).endswith("</think>Yes.")


async def test_a_forced_call_is_in_the_encoders_syntax(model):
    allowed = await allows(model, tools=TOOLS, tool_choice="required")
    output = output_of(calling(("a", *PARIS), thought="Hm."))
    assert allowed(output) and not allowed(output.replace("tool_calls", "function_calls"))


@pytest.mark.parametrize(
    ("template", "model_type", "format", "ending"),
    [
        (DEFAULT_CHAT_TEMPLATE, "deepseek_v4", "deepseek-dsml", "<｜Assistant｜><think>"),
        (CHAT_TEMPLATE, "deepseek_v4", "fallback", "assistant\n"),
        (None, "deepseek_v41", "fallback", "<｜Assistant｜></think>"),
    ],
    ids=["placeholder", "own", "v4.1"],
)
async def test_the_checkpoint_decides_the_template(template, model_type, format, ending):
    model = open_deepseek(template, model_type)
    assert model.chat.format.name == format
    assert model.tokenizer.decode((await chat_prompt(model, [QUESTION])).tokens).endswith(ending)


def test_without_the_extra_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setattr("servicer.extra.has_extra", lambda: False)
    with pytest.raises(UnavailableError, match=r"no chat template.*install mlx-fleet\[all\]"):
        open_deepseek()
