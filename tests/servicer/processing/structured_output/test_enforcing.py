import json
import os
import signal
import subprocess
import sys

import pytest

from servicer import spawning
from servicer.processing.ignored import describe_ignored
from servicer.processing.prompts import chat_prompt, text_prompt
from servicer.processing.structured_output.constraints import Schema
from servicer.protocol import limits
from servicer.protocol.errors import InvalidRequestError, UnavailableError
from tests.support.grammars import HELLO, accepts
from tests.support.text_models import family_model, text_model
from tests.support.trained_model import call_markup

TAGS = {"type": "object", "properties": {"tags": {"type": "array", "uniqueItems": True}}}


def forced(parameters, *, model=None, **more):
    tools = [{"function": {"name": "tag", "parameters": parameters, **more}}]
    return chat_prompt(model or text_model(), HELLO, tools=tools, tool_choice="required")


def answer(schema, **more):
    return text_prompt(text_model(), "a", constraint=Schema(schema, **more))


def unseen():
    return {"const": os.urandom(8).hex()}


async def test_a_keyword_that_cannot_be_enforced_is_named_and_the_rest_binds():
    prompt = await forced(TAGS)
    assert describe_ignored(prompt.ignored) == ["uniqueItems (tool tag #/properties/tags)"]
    assert accepts(text_model(), prompt.grammar, call_markup("tag", tags=[1]))
    assert not accepts(text_model(), prompt.grammar, call_markup("tag", other=1))
    ignored = (await answer(TAGS)).ignored
    assert describe_ignored(ignored) == ["uniqueItems (json_schema #/properties/tags)"]


async def test_a_strict_schema_is_refused_with_its_owner_the_keyword_and_the_path():
    with pytest.raises(
        InvalidRequestError, match=r"tool 'tag'.* uniqueItems at #/properties/tags "
    ):
        await forced(TAGS, strict=True)
    with pytest.raises(
        InvalidRequestError, match=r"json_schema.* uniqueItems at #/properties/tags "
    ):
        await answer(TAGS, strict=True)


async def test_a_keyword_that_only_the_familys_syntax_cannot_say_is_named_too():
    dated = {"properties": {"day": {"type": "string", "format": "date"}}}
    prompt = await forced(dated, model=family_model("qwen-xml"))
    assert describe_ignored(prompt.ignored) == ["format (tool tag)"]
    assert not (await forced(dated)).ignored


@pytest.mark.parametrize(
    "wrong",
    [{"type": "text"}, {"$ref": "#/nowhere"}, {"type": "integer", "minimum": 2, "maximum": 1}],
)
async def test_a_mistake_refuses_a_response_schema_but_not_a_tool(wrong):
    schema = {"type": "object", "properties": {"a": wrong}, "required": ["a"]}
    with pytest.raises(InvalidRequestError, match=r"is wrong: \S+ at #/properties/a "):
        await answer(schema)
    assert [entry.what for entry in (await forced(schema)).ignored] == [[*wrong][-1]]


async def test_a_schema_that_overflows_the_compilers_stack_is_only_refused():
    links = {f"d{i}": {"$ref": f"#/$defs/d{i + 1}"} for i in range(20_000)}
    schema = {"$ref": "#/$defs/d0", "$defs": {**links, "d20000": {}}}
    assert len(json.dumps(schema)) < limits.SCHEMA_BYTES
    with pytest.raises(InvalidRequestError, match="nest too deeply"):
        await answer(schema)


async def test_compiling_has_a_limit_of_processor_time(monkeypatch):
    monkeypatch.setattr(limits, "SCHEMA_COMPILE_S", 0)
    with pytest.raises(InvalidRequestError, match="more than the limit of 0 s"):
        await answer(unseen())


@pytest.mark.parametrize("fate", [signal.SIGSTOP, signal.SIGKILL])
async def test_a_trial_that_the_machine_starves_is_not_held_against_the_schema(monkeypatch, fate):
    def starved(command, **options):
        program = f"import os; os.kill(os.getpid(), {fate:d})"
        return subprocess.run([sys.executable, "-c", program], **options)

    schema = unseen()
    with monkeypatch.context() as patch:
        patch.setattr(spawning, "run", starved)
        patch.setattr(limits, "SCHEMA_WAIT_S", 0.5)
        with pytest.raises(UnavailableError, match="too busy"):
            await answer(schema)
    assert accepts(text_model(), (await answer(schema)).grammar, json.dumps(schema["const"]))
