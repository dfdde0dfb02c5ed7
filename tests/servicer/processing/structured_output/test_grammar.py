"""The grammar of a reply: schemas, regexes, forced tool calls and the reasoning budget."""

import random
import re

import jsonschema
import pytest

from servicer.metrics.trace import ChoiceTrace
from servicer.processing.chat.chat_format import ThinkingOptions
from servicer.processing.output_parsers.parts import Reasoning, Text, joined
from servicer.processing.prompts import chat_prompt
from servicer.processing.structured_output.constraints import Regex, Schema
from servicer.protocol.backend import EngineOutput
from servicer.serving.choice import Choice
from tests.support import tiny_models
from tests.support.bodies import HELLO
from tests.support.families import FAMILIES
from tests.support.grammars import allows, sample_output
from tests.support.model_cases import WEATHER_TOOL
from tests.support.text_models import family_model, parse_output, text_model
from tests.support.trained_model import CHAT_TEMPLATE, call_markup

SCHEMA = {
    "type": "object",
    "properties": {"size": {"$ref": "#/$defs/size"}},
    "required": ["size"],
    "additionalProperties": False,
    "$defs": {"size": {"enum": ["small", "large"]}},
}
ORDER_TOOL = {"type": "function", "function": {"name": "order", "parameters": SCHEMA}}
STRICT_TOOL = {"type": "function", "function": {**ORDER_TOOL["function"], "strict": True}}
REASONING = "<think>\nwhy {not} é\n</think>\n\n"
ANSWER, ORDER = '{"size": "small"}', call_markup("order", size="small")
WEATHER = call_markup("get_weather", city="Paris")


async def test_a_schema_constrains_the_answer_and_not_the_reasoning():
    allowed = await allows(text_model(), constraint=Schema(SCHEMA))
    assert all(map(allowed, [ANSWER, REASONING + ANSWER, '{"size":"large"}']))
    assert not any(map(allowed, ['{"size": "huge"}', REASONING, "Sure! " + ANSWER]))


async def test_ordinary_tokens_cannot_spell_the_reasoning_end_marker():
    model = text_model()
    segments = ["<think>a</th", f"ink>b</think>{ANSWER}"]
    allowed = await allows(model, constraint=Schema(SCHEMA))
    assert not allowed([token for segment in segments for token in model.tokenizer.encode(segment)])


async def test_the_grammar_follows_what_the_template_did_with_thinking():
    off = {"enable_thinking": False}
    closed = await allows(text_model(), constraint=Schema(SCHEMA), chat_template_kwargs=off)
    assert closed(ANSWER) and not closed(REASONING + ANSWER)
    opened = await allows(text_model(CHAT_TEMPLATE + "<think>\n"), constraint=Schema(SCHEMA))
    assert opened("why</think>" + ANSWER) and not opened(ANSWER)


async def test_required_allows_any_calls_and_a_named_function_allows_one():
    tools = [ORDER_TOOL, WEATHER_TOOL]
    required = await allows(text_model(), tools=tools, tool_choice="required")
    assert all(map(required, [ORDER, f"{REASONING}{WEATHER}\n{ORDER}"]))
    assert not any(map(required, ["No.", call_markup("other"), call_markup("order", size=1)]))
    choice = {"type": "function", "function": {"name": "order"}}
    named = await allows(text_model(), tools=tools, tool_choice=choice)
    assert named(ORDER) and not named(WEATHER) and not named(ORDER + ORDER)


async def test_a_strict_tool_constrains_a_call_in_the_fallback_format():
    allowed = await allows(text_model(tiny_models.CHAT_TEMPLATE, ()), tools=[STRICT_TOOL])
    assert all(map(allowed, ["Just <b>text</b>.", ORDER, f"I will order.\n{ORDER}"]))
    assert not allowed(call_markup("order", size="huge"))


async def test_with_a_schema_and_tools_the_reply_is_one_or_the_other():
    allowed = await allows(text_model(), constraint=Schema(SCHEMA), tools=[WEATHER_TOOL])
    assert allowed(ANSWER) and allowed(WEATHER) and not allowed("text")


EVERY_FAMILY = pytest.mark.parametrize("name", FAMILIES)
ANY_MARKERS = pytest.mark.parametrize("markers", ["special", "added", "plain"])
RICH = {
    "type": "object",
    "properties": {
        "code": {"type": "string", "minLength": 2, "maxLength": 12},
        "count": {"anyOf": [{"type": "integer", "minimum": 3, "maximum": 9}, {"type": "null"}]},
        "-n": {"type": "boolean"},
        "note": {"type": ["string", "null"], "maxLength": 4},
        "size": {"$ref": "#/$defs/size"},
        "tree": {"$ref": "#/$defs/tree"},
        "zip": {"type": "string", "pattern": r"^\d{3}/[a-c]$"},
    },
    "required": ["code", "size"],
    "additionalProperties": False,
    "$defs": {
        "size": {"enum": ["small", "x large", 7]},
        "tree": {
            "type": "object",
            "properties": {
                "kids": {"type": "array", "items": {"$ref": "#/$defs/tree"}, "maxItems": 2},
                "leaf": {"type": "string", "maxLength": 2},
            },
            "additionalProperties": False,
        },
    },
}
RICH["properties"] = dict(sorted(RICH["properties"].items()))
VALID = {"-n": True, "code": ' "a"\n', "count": 5, "note": None, "size": "x large"}
VALID |= {"tree": {"kids": [{}, {"leaf": "é"}]}, "zip": "123/b"}
WRONG = [{"code": "a"}, {"count": 1}, {"size": "huge"}, {"zip": "12/b"}, {"zz": 1}, {"-n": 3}]


def strict(name, parameters):
    return {"function": {"name": name, "parameters": parameters, "strict": True}}


RICH_TOOLS = [strict("my.tool", RICH), strict("now", {"type": "object", "properties": {}})]


@EVERY_FAMILY
@ANY_MARKERS
@pytest.mark.parametrize("choice", ["required", "auto"])
async def test_calls_are_enforced_in_the_familys_own_syntax(name, markers, choice):
    family = FAMILIES[name]
    allowed = await allows(family_model(name, markers), tools=RICH_TOOLS, tool_choice=choice)
    minimal = {"code": "ab", "size": 7}
    thought = "why {not} é" if family.thought else ""
    calls = [("my.tool", VALID), ("now", {}), ("my.tool", minimal)]
    for call in calls:
        assert allowed(family.write(call, thought=thought)) and allowed(family.write(call))
    assert allowed(family.write(*calls)) or not family.parallel
    for arguments in [*({**VALID, **wrong} for wrong in WRONG), {"code": "ab"}]:
        assert not allowed(family.write(("my.tool", arguments)))
    for free in (family.write(text="Just <b>{text}</b>."), family.write(calls[0], text="I look.")):
        if name != "kimi-k3" and not (name == "llama-3" and markers == "plain"):
            assert allowed(free) == (choice == "auto")


@EVERY_FAMILY
async def test_a_schema_constrains_the_answer_in_every_family(name):
    family, model = FAMILIES[name], family_model(name)
    allowed = await allows(model, constraint=Schema(SCHEMA))
    output = family.write(text=ANSWER, thought="why" if family.thought else "")
    assert allowed(output) and not allowed(output.replace("small", "huge"))
    prompt = await chat_prompt(model, HELLO, constraint=Schema(SCHEMA))
    assert parse_output(prompt, model.tokenizer.encode(output))[0][-1] == Text(ANSWER)


@EVERY_FAMILY
@ANY_MARKERS
async def test_whatever_the_grammar_allows_is_parsed_as_a_valid_call(name, markers):
    model = family_model(name, markers)
    rng = random.Random(0)
    prompt = await chat_prompt(model, HELLO, tools=RICH_TOOLS, tool_choice="required")
    schemas = {tool["function"]["name"]: tool["function"]["parameters"] for tool in RICH_TOOLS}
    for _ in range(6):
        tokens = sample_output(model, prompt.grammar, rng)
        calls = parse_output(prompt, tokens)[0]
        assert calls and all(isinstance(c, tuple) for c in calls), model.tokenizer.decode(tokens)
        for called, arguments in calls:
            jsonschema.validate(arguments, schemas[called])


@pytest.mark.parametrize("name", ["qwen-xml", "glm", "gemma-4", "minimax"])
async def test_a_schema_that_the_familys_syntax_cannot_express_is_enforced_as_json(name):
    dated = {"properties": {"day": {"type": "string", "format": "date"}}, "required": ["day"]}
    model, tools = family_model(name), [strict("book", dated), RICH_TOOLS[1]]
    prompt = await chat_prompt(model, HELLO, tools=tools, tool_choice="required")
    rng = random.Random(0)
    outputs = [sample_output(model, prompt.grammar, rng) for _ in range(10)]
    calls = [call for tokens in outputs for call in parse_output(prompt, tokens)[0]]
    days = [arguments["day"] for called, arguments in calls if called == "book"]
    assert days and all(re.fullmatch(r"\d{4}-\d\d-\d\d", day) for day in days)
    allowed = await allows(model, tools=tools, tool_choice="required")
    assert allowed(FAMILIES[name].write(("now", {})))


async def test_gpt_oss_may_write_a_forced_call_as_it_was_trained_to():
    allowed = await allows(family_model("gpt-oss"), tools=[ORDER_TOOL], tool_choice="required")
    assert allowed(f"<|channel|>commentary to=functions.order <|constrain|>json<|message|>{ANSWER}")


async def test_a_regex_constrains_the_answer_and_not_the_reasoning():
    allowed = await allows(text_model(), constraint=Regex("a+/b"))
    assert allowed("aa/b") and allowed(REASONING + "a/b") and not allowed("a/bb")


@pytest.mark.parametrize("name", [name for name, family in FAMILIES.items() if family.thought])
@ANY_MARKERS
async def test_the_tokens_forced_at_the_reasoning_budget_suit_the_parser_and_the_grammar(
    name, markers
):
    family, model = FAMILIES[name], family_model(name, markers)
    options = {"constraint": Schema(SCHEMA), "thinking": ThinkingOptions(True, budget=60)}
    prompt = await chat_prompt(model, HELLO, **options)
    choice = Choice(ChoiceTrace(0, 0, 1), prompt.output_parser(0), 10**6)
    endless = model.tokenizer.encode(family.write(text="unsaid", thought="é" * 99))
    thought = choice.read(EngineOutput(tuple(endless)))
    assert choice.has_forced_tokens and {type(part) for part in thought.parts} == {Reasoning}
    assert re.fullmatch("é+", "".join(part.text for part in thought.parts).strip())
    # The closer wrote part of the markup between reasoning and answer. The model writes the rest.
    written = model.tokenizer.decode(choice.tokens).rpartition("é")[2].strip()
    rest = family.write(text=ANSWER, thought="é").rpartition("é")[2].strip().removeprefix(written)
    answer = choice.read(
        EngineOutput((*model.tokenizer.encode(rest), tiny_models.EOS), finish="stop")
    )
    assert joined(answer.parts) == [Text(ANSWER)]
    assert (await allows(model, **options))(choice.tokens[:-1])


async def test_a_second_reasoning_block_past_the_budget_leads_to_the_answer():
    model, thought = family_model("gpt-oss"), "<|channel|>analysis<|message|>" + "a " * 20
    prompt = await chat_prompt(
        model, HELLO, tools=[ORDER_TOOL], thinking=ThinkingOptions(budget=12)
    )
    choice = Choice(ChoiceTrace(0, 0, 1), prompt.output_parser(0), 10**6)
    for text, ending in [
        (thought, "<|end|>"),
        ("<|start|>assistant" + thought, "<|end|><|start|>assistant<|channel|>final<|message|>"),
    ]:
        choice.read(EngineOutput(tuple(model.tokenizer.encode(text))))
        assert model.tokenizer.decode(choice.tokens).endswith(ending)
