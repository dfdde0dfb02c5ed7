"""Our formats against mlx-vlm's tool parsers."""

import json
import pkgutil

import pytest
from mlx_vlm.tools import parsers
from mlx_vlm.tools.registry import load_tool_module

from servicer.processing.formats.call_writer import write_calls
from servicer.processing.output_parsers.parts import Reasoning, Text
from servicer.processing.prompts import chat_prompt
from tests.support.bodies import HELLO
from tests.support.conversations import calling
from tests.support.families import FAMILIES, markers_in
from tests.support.grammars import allows
from tests.support.text_models import family_model, parse_output, text_model

# The test family that writes what each of mlx-vlm's parsers reads.
FAMILY_OF_PARSER = {
    "atem": "muse",
    "cohere2_moe": "cohere",
    "deepseek_v4": "deepseek-dsml",
    "ergo": "ergo",
    "gemma4": "gemma-4",
    "glm47": "glm",
    "harmony": "gpt-oss",
    "inkling": "inkling",
    "json_tools": "hermes",
    "kimi_k2": "kimi-k2",
    "longcat": "longcat",
    "minicpm5": "minicpm",
    "minimax_m2": "minimax",
    "minimax_m3": "minimax-m3",
    "mistral": "mistral-args",
    "pythonic": "lfm2",
    "qwen3_coder": "qwen-xml",
}
STOP = {"type": "object", "properties": {"zip": {"type": "string"}, "km": {"type": "number"}}}
PROPERTIES = {
    "city": {"type": "string"},
    "days": {"type": "integer"},
    "fast": {"type": "boolean"},
    "stops": {"type": "array", "items": STOP},
}
PARAMETERS = {"type": "object", "properties": PROPERTIES}
TOOLS = [{"type": "function", "function": {"name": "plan", "parameters": PARAMETERS}}]
STOPS = [{"zip": "75001", "km": 1.5}, {"zip": "a b", "km": 2}]
CALL = ("plan", {"city": "Saint-Étienne, Loire", "days": 3, "fast": True, "stops": STOPS})
M3 = "]<]minimax[>["


async def our_parts(family, output):
    model = family_model(family)
    prompt = await chat_prompt(model, HELLO, tools=TOOLS)
    return parse_output(prompt, model.tokenizer.encode(output))[0]


def their_calls(name, output):
    parser = load_tool_module(name)
    calls = []
    for text in output.split(parser.tool_call_start)[1:]:
        body = text.partition(parser.tool_call_end)[0] if parser.tool_call_end else text
        parsed = parser.parse_tool_call(body.strip(), TOOLS)
        calls += parsed if isinstance(parsed, list) else [parsed]
    return [
        (call["name"], json.loads(given) if isinstance(given := call["arguments"], str) else given)
        for call in calls
    ]


def test_every_parser_of_mlx_vlm_has_a_format():
    assert {module.name for module in pkgutil.iter_modules(parsers.__path__)} == {*FAMILY_OF_PARSER}


@pytest.mark.parametrize(("parser", "family"), FAMILY_OF_PARSER.items())
async def test_both_read_the_same_call(parser, family):
    output = FAMILIES[family].write(CALL)
    if parser == "deepseek_v4":
        output = output.replace("function_calls", "tool_calls")
    elif parser == "harmony":
        output = f"<|channel|>commentary to=functions.plan<|message|>{json.dumps(CALL[1])}"
    elif parser == "inkling":
        output = FAMILIES[family].header + output
    assert await our_parts(family, output) == their_calls(parser, output) == [CALL]


@pytest.mark.parametrize(
    ("parser", "output"),
    [
        ("cohere2_moe", '<|START_ACTION|>{"tool_name": "plan", "parameters": {"days": 1}}'),
        ("cohere2_moe", '<|START_ACTION|>[{"name": "plan"}, {"tool_name": "b"}]<|END_ACTION|>'),
        ("inkling", '<|message_model|><|content_invoke_tool_json|>{"args": {}, "name": "other"}'),
        (
            "minimax_m3",
            f'{M3}<tool_call>{M3}<invoke name="plan">\n{M3}<city>{M3}</city>\n{M3}<days>null'
            f"{M3}</days>{M3}<stops>\n {M3}<item>{M3}</item>\n{M3}</stops>\n{M3}</invoke>",
        ),
    ],
)
async def test_both_read_the_variants_that_no_template_writes(parser, output):
    calls = their_calls(parser, output)
    assert calls and await our_parts(FAMILY_OF_PARSER[parser], output) == calls


@pytest.mark.parametrize(
    ("family", "output", "parts"),
    [
        ("cohere", "<|START_THINKING|>a<|END_THINKING|><|START_TEXT|>b<|END_TEXT|>", "ab"),
        ("cohere", "<|START_RESPONSE|>b<|END_RESPONSE|>", "b"),
        ("minimax-m3", "</mm:think>b", "b"),
        ("inkling", "<|message_model|><|content_text|>b<|end_message|>", "b"),
    ],
)
async def test_the_markup_around_an_answer_is_dropped(family, output, parts):
    expected = [{"a": Reasoning, "b": Text}[letter](letter) for letter in parts]
    assert await our_parts(family, output) == expected


async def test_inkling_may_open_its_own_first_message_under_a_grammar():
    allowed = await allows(family_model("inkling"), tools=TOOLS, tool_choice="required")
    for thought in ("", "why"):
        assert allowed("<|message_model|>" + FAMILIES["inkling"].write(CALL, thought=thought))


@pytest.mark.parametrize("parser", ["cohere2_moe", "ergo", "inkling", "minimax_m3"])
def test_mlx_vlm_reads_the_calls_that_we_write(parser):
    name = FAMILY_OF_PARSER[parser]
    syntax = family_model(name).chat.renderer.behaviour.syntax
    written = write_calls(syntax, calling(("a", *CALL), ("b", *CALL))["tool_calls"])
    assert their_calls(parser, FAMILIES[name].header + written) == [CALL, CALL]


def test_inkling_is_detected_in_a_template_that_has_no_generation_prompt():
    template = FAMILIES["inkling"].template.replace("if add_generation_prompt", "if false")
    assert text_model(template, markers_in(template), special=True).chat.format.name == "inkling"
