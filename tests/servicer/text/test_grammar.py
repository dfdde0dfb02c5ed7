import json
import random

import jsonschema
import pytest
from llguidance import LLMatcher

from servicer import limits
from servicer.errors import InvalidRequestError
from servicer.text.grammar import grammar_vocabulary
from servicer.text.parts import Text
from servicer.text.prompts import chat_prompt, text_prompt
from tests.support import tiny_models
from tests.support.model_cases import WEATHER_TOOL
from tests.support.text_models import text_model, transcribe
from tests.support.trained_model import CHAT_TEMPLATE, call_markup

HELLO = [{"role": "user", "content": "hello"}]
SCHEMA = {
    "type": "object",
    "properties": {"size": {"$ref": "#/$defs/size"}},
    "required": ["size"],
    "additionalProperties": False,
    "$defs": {"size": {"enum": ["small", "large"]}},
}
ORDER_TOOL = {"type": "function", "function": {"name": "order", "parameters": SCHEMA}}
STRICT_TOOL = {"type": "function", "function": {**ORDER_TOOL["function"], "strict": True}}
THOUGHT = "<think>\nwhy {not} é\n</think>\n\n"
ANSWER, ORDER = '{"size": "small"}', call_markup("order", size="small")
WEATHER = call_markup("get_weather", city="Paris")
FAMILIES = {
    "qwen3": (),
    "no markup": (tiny_models.CHAT_TEMPLATE, ()),
    "mistral": ("{# [TOOL_CALLS] #}" + CHAT_TEMPLATE, ("[TOOL_CALLS]",)),
}


async def allows(model, **options):
    prompt = await chat_prompt(model, HELLO, **options)

    def check(output):
        matcher = LLMatcher(grammar_vocabulary(model), prompt.grammar, log_level=0)
        tokens = model.tokenizer.encode(output) if isinstance(output, str) else output
        return matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()

    return check


async def test_a_schema_binds_the_answer_and_not_the_thinking():
    allowed = await allows(text_model(), json_schema=SCHEMA)
    assert all(map(allowed, [ANSWER, THOUGHT + ANSWER, '{"size":"large"}']))
    assert not any(map(allowed, ['{"size": "huge"}', THOUGHT, "Sure! " + ANSWER]))


async def test_ordinary_tokens_cannot_spell_the_end_of_a_thought():
    model = text_model()
    pieces = ["<think>a</th", f"ink>b</think>{ANSWER}"]
    allowed = await allows(model, json_schema=SCHEMA)
    assert not allowed([token for piece in pieces for token in model.tokenizer.encode(piece)])


async def test_the_grammar_follows_what_the_template_did_with_thinking():
    off = {"enable_thinking": False}
    closed = await allows(text_model(), json_schema=SCHEMA, chat_template_kwargs=off)
    assert closed(ANSWER) and not closed(THOUGHT + ANSWER)
    opened = await allows(text_model(CHAT_TEMPLATE + "<think>\n"), json_schema=SCHEMA)
    assert opened("why</think>" + ANSWER) and not opened(ANSWER)


async def test_required_allows_any_calls_and_a_named_function_allows_one():
    tools = [ORDER_TOOL, WEATHER_TOOL]
    required = await allows(text_model(), tools=tools, tool_choice="required")
    assert all(map(required, [ORDER, f"{THOUGHT}{WEATHER}\n{ORDER}"]))
    assert not any(map(required, ["No.", call_markup("other"), call_markup("order", size=1)]))
    choice = {"type": "function", "function": {"name": "order"}}
    named = await allows(text_model(), tools=tools, tool_choice=choice)
    assert named(ORDER) and not named(WEATHER) and not named(ORDER + ORDER)


@pytest.mark.parametrize("family", ["qwen3", "no markup"])
async def test_a_strict_tool_binds_a_call_that_the_model_is_free_to_make(family):
    allowed = await allows(text_model(*FAMILIES[family]), tools=[STRICT_TOOL])
    assert all(map(allowed, ["Just <b>text</b>.", ORDER, f"I will order.\n{ORDER}"]))
    assert not allowed(call_markup("order", size="huge"))


async def test_with_a_schema_and_tools_the_reply_is_one_or_the_other():
    allowed = await allows(text_model(), json_schema=SCHEMA, tools=[WEATHER_TOOL])
    assert allowed(ANSWER) and allowed(WEATHER) and not allowed("text")


@pytest.mark.parametrize("family", FAMILIES)
async def test_whatever_the_grammar_allows_is_read_as_a_valid_call(family):
    model, pick = text_model(*FAMILIES[family]), random.Random(0)
    prompt = await chat_prompt(
        model,
        HELLO,
        tools=[ORDER_TOOL],
        tool_choice="required",
        chat_template_kwargs={"enable_thinking": False},
    )
    for _ in range(10):
        matcher, tokens = LLMatcher(grammar_vocabulary(model), prompt.grammar), []
        while tokens[-1:] != [tiny_models.EOS]:
            tokens.append(pick.choice([t for t, b in enumerate(matcher.compute_logit_bias()) if b]))
            assert matcher.consume_token(tokens[-1])
        calls = transcribe(prompt, tokens[:-1])[0]
        assert calls and not any(isinstance(call, Text) for call in calls)
        for name, arguments in calls:
            assert name == "order"
            jsonschema.validate(arguments, SCHEMA)


async def test_a_keyword_that_cannot_be_enforced_is_refused_only_in_a_strict_tool():
    parameters = {"properties": {"tags": {"type": "array", "uniqueItems": True}}}
    function = {"name": "tag", "parameters": parameters}
    allowed = await allows(text_model(), tools=[{"function": function}], tool_choice="required")
    assert allowed(call_markup("tag", tags=[1])) and not allowed(call_markup("tag", other=1))
    with pytest.raises(InvalidRequestError, match="uniqueItems"):
        await allows(text_model(), tools=[{"function": {**function, "strict": True}}])


async def test_a_schema_that_overflows_the_compilers_stack_is_only_refused():
    links = {f"d{i}": {"$ref": f"#/$defs/d{i + 1}"} for i in range(20_000)}
    schema = {"$ref": "#/$defs/d0", "$defs": {**links, "d20000": {}}}
    assert len(json.dumps(schema)) < limits.SCHEMA_BYTES
    with pytest.raises(InvalidRequestError, match="does not compile"):
        await text_prompt(text_model(), "a", json_schema=schema)


async def test_compiling_has_a_time_limit(monkeypatch):
    monkeypatch.setattr(limits, "SCHEMA_COMPILE_S", 0)
    with pytest.raises(InvalidRequestError, match="more than the limit of 0 s"):
        await text_prompt(text_model(), "a", json_schema={"const": "never compiled before"})
