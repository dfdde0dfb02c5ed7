"""Which schemas are enforced in part, which are refused, and the limits on compiling them."""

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
from tests.support.bodies import HELLO
from tests.support.grammars import accepts
from tests.support.text_models import family_model, text_model
from tests.support.trained_model import call_markup

TAGS = {"type": "object", "properties": {"tags": {"type": "array", "uniqueItems": True}}}


def forced_call_prompt(parameters, *, model=None, **more):
    tools = [{"function": {"name": "tag", "parameters": parameters, **more}}]
    return chat_prompt(model or text_model(), HELLO, tools=tools, tool_choice="required")


def schema_prompt(schema, **more):
    return text_prompt(text_model(), "a", constraint=Schema(schema, **more))


def uncached_schema():
    """Return a schema that is in no cache."""
    return {"const": os.urandom(8).hex()}


async def test_an_unenforceable_keyword_is_reported_and_the_rest_is_enforced():
    prompt = await forced_call_prompt(TAGS)
    assert describe_ignored(prompt.ignored) == ["uniqueItems (tool tag #/properties/tags)"]
    assert accepts(text_model(), prompt.grammar, call_markup("tag", tags=[1]))
    assert not accepts(text_model(), prompt.grammar, call_markup("tag", other=1))
    ignored = (await schema_prompt(TAGS)).ignored
    assert describe_ignored(ignored) == ["uniqueItems (json_schema #/properties/tags)"]


async def test_a_strict_schema_is_refused_with_its_owner_the_keyword_and_the_path():
    with pytest.raises(
        InvalidRequestError, match=r"tool 'tag'.* uniqueItems at #/properties/tags "
    ):
        await forced_call_prompt(TAGS, strict=True)
    with pytest.raises(
        InvalidRequestError, match=r"json_schema.* uniqueItems at #/properties/tags "
    ):
        await schema_prompt(TAGS, strict=True)


async def test_a_keyword_that_only_the_familys_syntax_cannot_express_is_reported_too():
    dated = {"properties": {"day": {"type": "string", "format": "date"}}}
    prompt = await forced_call_prompt(dated, model=family_model("qwen-xml"))
    assert describe_ignored(prompt.ignored) == ["format (tool tag)"]
    assert not (await forced_call_prompt(dated)).ignored


@pytest.mark.parametrize(
    "wrong",
    [{"type": "text"}, {"$ref": "#/nowhere"}, {"type": "integer", "minimum": 2, "maximum": 1}],
)
async def test_a_mistake_refuses_a_response_schema_but_not_a_tool(wrong):
    schema = {"type": "object", "properties": {"a": wrong}, "required": ["a"]}
    with pytest.raises(InvalidRequestError, match=r"is wrong: \S+ at #/properties/a "):
        await schema_prompt(schema)
    assert [entry.what for entry in (await forced_call_prompt(schema)).ignored] == [[*wrong][-1]]


async def test_a_schema_that_overflows_the_compilers_stack_is_only_refused():
    links = {f"d{i}": {"$ref": f"#/$defs/d{i + 1}"} for i in range(20_000)}
    schema = {"$ref": "#/$defs/d0", "$defs": {**links, "d20000": {}}}
    assert len(json.dumps(schema)) < limits.SCHEMA_BYTES
    with pytest.raises(InvalidRequestError, match="nest too deeply"):
        await schema_prompt(schema)


async def test_compiling_has_a_cpu_time_limit(monkeypatch):
    monkeypatch.setattr(limits, "SCHEMA_COMPILE_S", 0)
    with pytest.raises(InvalidRequestError, match="more than the limit of 0 s"):
        await schema_prompt(uncached_schema())


@pytest.mark.parametrize("signal_number", [signal.SIGSTOP, signal.SIGKILL])
async def test_a_stalled_or_killed_compiler_is_not_blamed_on_the_schema(monkeypatch, signal_number):
    def run_signalled(command, **options):
        program = f"import os; os.kill(os.getpid(), {signal_number:d})"
        return subprocess.run([sys.executable, "-c", program], **options)

    schema = uncached_schema()
    with monkeypatch.context() as patch:
        patch.setattr(spawning, "run", run_signalled)
        patch.setattr(limits, "SCHEMA_WAIT_S", 0.5)
        with pytest.raises(UnavailableError, match="too busy"):
            await schema_prompt(schema)
    assert accepts(text_model(), (await schema_prompt(schema)).grammar, json.dumps(schema["const"]))
