"""The output parser: reasoning, text, tool calls and stop strings, in every family's format."""

import asyncio
import functools
import itertools
import json
import re

import pydantic_core
import pytest
from hypothesis import given
from hypothesis import strategies as st

from servicer.metrics.trace import ChoiceTrace
from servicer.processing.output_parsers.parts import (
    Arguments,
    CallStart,
    ParsedToolCall,
    Reasoning,
    Text,
    joined,
)
from servicer.processing.prompts import chat_prompt, text_prompt
from servicer.processing.structured_output.constraints import Schema
from servicer.protocol.backend import EngineOutput
from servicer.serving.choice import Choice
from tests.support.bodies import HELLO
from tests.support.conversations import calling, result
from tests.support.families import FAMILIES
from tests.support.model_cases import WEATHER_TOOL
from tests.support.text_models import family_model, parse_output, text_model
from tests.support.trained_model import CHAT_TEMPLATE, call_markup

PARIS, ROME = call_markup("get_weather", city="Paris"), call_markup("get_weather", city="Rome")
IN_PARIS, IN_ROME = ("get_weather", {"city": "Paris"}), ("get_weather", {"city": "Rome"})


async def read(output, *, model=None, cut_off=False, **options):
    model = model or text_model()
    prompt = await chat_prompt(model, HELLO, **{"tools": [WEATHER_TOOL], **options})
    return parse_output(prompt, model.tokenizer.encode(output), cut_off=cut_off)[0]


@pytest.mark.parametrize(
    ("output", "parts"),
    [
        ("  plain \n", [Text("  plain \n")]),
        ("<think>\nwhy\n</think>\n\n  so", [Reasoning("why"), Text("  so")]),
        ("<think>\n\n</think>\n\nso", [Text("so")]),
        ("<think>never closed", [Reasoning("never closed")]),
        ("the tag <think> is text here", [Text("the tag <think> is text here")]),
        ("<thin", [Text("<thin")]),
        (f"Let me see.\n{PARIS}\n{ROME}\n", [Text("Let me see."), IN_PARIS, IN_ROME]),
        (f"<think>why {PARIS}", [Reasoning("why"), IN_PARIS]),
        (PARIS.removesuffix("</tool_call>"), [IN_PARIS]),
        ("<tool_call>{broken}</tool_call>", [Text("<tool_call>{broken}</tool_call>")]),
        (call_markup("f", text="</tool_call>"), [("f", {"text": "</tool_call>"})]),
        ("a<|im_start|>b", [Text("ab")]),
        ("<think>I could use a <tool_call> tag.</think>5",
         [Reasoning("I could use a <tool_call> tag."), Text("5")]),
        (f"Use a <tool_call> tag: {PARIS}", [Text("Use a <tool_call> tag:"), IN_PARIS]),
        ('<tool_call>{"arguments": {"city": "Paris"}, "name": "get_weather"}', [IN_PARIS]),
        ('<tool_call>{"name": "f", "arguments": "{\\"a\\": 1}"}', [("f", {"a": 1})]),
        ('<tool_call>{"name": "f"}</tool_call>', [("f", {})]),
        ("<tool_call>{'name': 'f', 'arguments': {'a': True,}}", [("f", {"a": True})]),
        ('<tool_call>{"name": "get_weather", "arguments": {"city": 7}}',
         [("get_weather", {"city": "7"})]),
        ('<tool_call>{"name": "f", "arguments": {"a": "\\ud83d\\ude42\\ud83d\\d\n"}}',
         [("f", {"a": "🙂\ufffd\\d\n"})]),
        *(
            (f"a <tool_call>{call}</tool_call> b", [Text(f"a <tool_call>{call}</tool_call> b")])
            for call in [
                '{"name": "f", "city": "Paris"}',
                '{"name": "f", "arguments": {"a": NaN}}',
                '{"name": "f", "arguments": {"a": 1e999}}',
                '{"name": "f", "arguments": {"a": 1}}, "b": 2}}',
                '{"name": "f", "arguments": {"a": ' + "[" * 2000,
            ]
        ),
    ],
)  # fmt: skip
async def test_output_is_parsed_into_reasoning_text_and_tool_calls(output, parts):
    assert await read(output) == parts


async def test_a_call_that_is_cut_off_comes_as_text_without_streaming():
    assert await read(f"{PARIS}\n{ROME[:60]}", cut_off=True) == [IN_PARIS, Text(ROME[:60])]


async def test_a_stop_string_does_not_hide_that_a_call_was_cut_off():
    prompt = await chat_prompt(text_model(), HELLO, tools=[WEATHER_TOOL], stop=["\n"])
    for length in (15, 60):
        tokens = text_model().tokenizer.encode(ROME[:length])
        assert run_choice(prompt, [tokens], "length") == ([Text(ROME[:length])], "length", None)


async def test_generation_stops_at_a_second_call_when_parallel_calls_are_off():
    model = text_model()
    prompt = await chat_prompt(model, HELLO, tools=[WEATHER_TOOL], parallel_tool_calls=False)
    tokens = model.tokenizer.encode(PARIS + ROME)
    delta = Choice(ChoiceTrace(0, 0, 1), prompt.output_parser(), 10**6).read(
        EngineOutput(tuple(tokens))
    )
    assert [part.arguments for part in delta.parts if isinstance(part, ParsedToolCall)] == [
        '{"city": "Paris"}'
    ]
    assert delta.finish.reason == "stop" and "Rome" not in model.tokenizer.decode(delta.tokens)


async def test_a_streamed_call_that_turns_out_malformed_is_left_open_and_comes_as_text():
    output = '<tool_call>{"name": "f", "arguments": {"a": 1 2}}</tool_call>'
    prompt = await chat_prompt(text_model(), HELLO, tools=[WEATHER_TOOL], stream_calls=True)
    parsed, _, _ = run_choice(prompt, [text_model().tokenizer.encode(output)], "stop")
    assert parsed == ["f", Arguments('{"a": 1'), Text(output)]


async def test_no_call_is_parsed_when_tool_choice_is_none():
    assert await read(PARIS, tool_choice="none") == [Text(PARIS)]


async def test_markers_inside_a_json_answer_are_text():
    answer = '{"a": "<tool_call>"}'
    assert await read(answer, constraint=Schema({"type": "object"})) == [Text(answer)]


async def test_a_template_may_open_the_reasoning_block_itself():
    model = text_model(CHAT_TEMPLATE + "<think>\n")
    assert await read("why\n</think>\n\nso", model=model) == [Reasoning("why"), Text("so")]


async def test_stop_strings_end_the_answer_but_not_reasoning_or_a_call():
    output = f"<think>\na\nb\n</think>\n\n{PARIS}one\ntwo"
    assert await read(output, stop=["\n"]) == [Reasoning("a\nb"), IN_PARIS, Text("one")]


_FINAL, _NEXT = "<|channel|>final<|message|>", "<|end|><|start|>assistant"
_CITY = '{"city": "Paris"}'
_XML = "<function=get_weather>\n<parameter=city>\nParis\n</parameter>\n</function>\n</tool_call>"


@pytest.mark.parametrize("markers", ["special", "plain"])
@pytest.mark.parametrize(
    ("family", "output", "parts"),
    [
        ("gpt-oss", f"{_FINAL}It is mild.<|return|>", [Text("It is mild.")]),
        ("gpt-oss", "It is mild.", [Text("It is mild.")]),
        ("gpt-oss", "<|channel|>final It is mild.", [Text("<|channel|>final It is mild.")]),
        ("gpt-oss", f"<|channel|>final <|constrain|>json<|message|>{_CITY}", [Text(_CITY)]),
        ("gpt-oss", f"{_FINAL}Write <|end|> there.", [Text("Write <|end|> there.")]),
        ("gpt-oss", f"<|channel|>analysis<|message|>a{_NEXT}<|channel|>", [Reasoning("a")]),
        *(
            ("gpt-oss", f"{header}<|message|>{_CITY}<|call|>", [IN_PARIS])
            for header in [
                "<|channel|>commentary to=functions.get_weather <|constrain|>json",
                "<|channel|>commentary to=functions.get_weather",
                "<|channel|>analysis to=functions.get_weather code",
                " to=functions.get_weather<|channel|>commentary <|constrain|>json",
                "<|channel|>commentary to=functions.get_weather<|channel|>commentary json",
            ]
        ),
        ("gpt-oss", "<|channel|>analysis to=python code<|message|>print(1)",
         [Text("<|channel|>analysis to=python code<|message|>print(1)")]),
        ("mistral-args", "[THINK]a[/THINK]b", [Reasoning("a"), Text("b")]),
        ("mistral-args", f'[TOOL_CALLS] [{{"name": "get_weather", "arguments": {_CITY}}}]',
         [IN_PARIS]),
        ("mistral-id", "[TOOL_CALLS]now[CALL_ID]abcdefgh0[ARGS]{}", [("now", {})]),
        ("llama-3", f'<|python_tag|>{{"name": "get_weather", "parameters": {_CITY}}}', [IN_PARIS]),
        ("llama-3", f'{{"type": "function", "name": "get_weather", "parameters": {_CITY}}}',
         [IN_PARIS]),
        ("llama-3", '[get_weather(city="Paris")]', [IN_PARIS]),
        *(
            ("llama-3", answer, [Text(answer)])
            for answer in [
                '{"name": "Ada", "parameters": {}}',
                '{"name": "get_weather", "description": "a"}',
                '{"name": "get_weather"}',
                f'Say {{"name": "get_weather", "parameters": {_CITY}}}',
            ]
        ),
        ("qwen-xml", _XML, [IN_PARIS]),
        ("qwen-xml", f"<tool_call>{_XML}".replace("\n", ""), [IN_PARIS]),
        ("qwen-xml", f"<tool_call>\n{_XML}\nDone.", [IN_PARIS, Text("Done.")]),
        ("qwen-xml", f"<think>\nwhy\n<tool_call>\n{_XML}", [Reasoning("why"), IN_PARIS]),
        ("qwen-xml", PARIS, [IN_PARIS]),
        ("glm", "<tool_call>now</tool_call>", [("now", {})]),
        ("glm", "Use a <tool_call> tag", [Text("Use a <tool_call> tag")]),
        ("lfm2", "<|tool_call_start|>[f(a='it's', b=(1, None))]<|tool_call_end|>",
         [("f", {"a": "it's", "b": [1, None]})]),
        ("granite-3", "<think>a</think><response>b</response>", [Reasoning("a"), Text("b")]),
        ("granite-3", "It ends in </response>.", [Text("It ends in </response>.")]),
        ("kimi-k3", '<|open|>tools<|sep|><|open|>call tool="get_weather" index="1"<|sep|>'
         f'<|open|>json type="object"<|sep|>{_CITY}<|close|>json<|sep|><|close|>call<|sep|>',
         [IN_PARIS]),
    ],
)  # fmt: skip
async def test_variants_that_models_write_but_their_templates_do_not_are_parsed(
    family, output, parts, markers
):
    assert await read(output, model=family_model(family, markers)) == parts


def one_parameter(schema):
    parameters = {"properties": {"a": schema}, "$defs": {"size": {"type": "integer"}}}
    return [{"function": {"name": "f", "parameters": parameters}}]


@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        ({"anyOf": [{"type": "integer"}, {"type": "null"}]}, "5", "5"),
        ({"anyOf": [{"type": "integer"}, {"type": "null"}]}, "None", "null"),
        ({"type": ["string", "null"]}, "123", '"123"'),
        ({"type": ["string", "null"]}, "null", "null"),
        ({"type": ["string", "integer"]}, "1.5", '"1.5"'),
        ({"type": ["string", "array"]}, "[1]", "[1]"),
        ({"type": ["string", "array"]}, "[see above]", '"[see above]"'),
        ({"type": "string"}, "null", '"null"'),
        ({"type": "string"}, '"a"', r'"\"a\""'),
        ({"type": "boolean"}, "True", "true"),
        ({"type": "number"}, "1.10", "1.10"),
        ({"type": "integer"}, "9007199254740993", "9007199254740993"),
        ({"type": "integer"}, "many", '"many"'),
        ({"type": "object"}, "{'b': False}", '{"b": false}'),
        ({"enum": ["1", "2"]}, "1", '"1"'),
        ({"$ref": "#/$defs/size"}, "3", "3"),
        ({"$ref": "#/properties/a"}, "3", "3"),
        ({}, "007", '"007"'),
        ({}, " 7", '" 7"'),
    ],
)
async def test_a_value_without_quotes_gets_the_schemas_type(schema, written, value):
    model, family = family_model("qwen-xml"), FAMILIES["qwen-xml"]
    prompt = await chat_prompt(model, HELLO, tools=one_parameter(schema))
    parsed, _, _ = run_choice(
        prompt, [model.tokenizer.encode(family.write(("f", {"a": written})))], "stop"
    )
    assert parsed[-1] == ("f", f'{{"a": {value}}}')


@pytest.mark.parametrize("family", [name for name in FAMILIES if "gemma" not in name])
async def test_an_argument_may_quote_a_whole_call(family):
    quoted = FAMILIES[family].write(("g", {"b": "1", "c": "2"})) + " is a call"
    call = ("f", {"a": quoted})
    options = {"model": family_model(family), "tools": one_parameter({"type": "string"})}
    assert await read(FAMILIES[family].write(call), **options) == [call]


async def test_a_name_may_hold_any_character():
    call = ("my tool: é", {"a b": "c"})
    tools = [{"function": {"name": call[0], "parameters": {"properties": {"a b": {}}}}}]
    for name, family in FAMILIES.items():
        assert await read(family.write(call), model=family_model(name), tools=tools) == [call], name


async def test_a_call_keeps_the_models_own_id_unless_the_conversation_has_it():
    model, output = family_model("mistral-id"), FAMILIES["mistral-id"].write(IN_PARIS)

    async def id_after(messages):
        output_parser = (await chat_prompt(model, messages, tools=[WEATHER_TOOL])).output_parser()
        return [p for t in model.tokenizer.encode(output) for p in output_parser.feed(t)][-1].id

    assert await id_after(HELLO) == "abcdefgh0"
    again = [*HELLO, calling(("abcdefgh0", *IN_PARIS)), result("abcdefgh0", "mild")]
    assert (await id_after(again)).startswith("call_")


async def test_white_space_that_the_template_would_not_put_back_is_kept():
    output = FAMILIES["kimi-k2"].write(IN_PARIS, thought="\nwhy\n", text="\nso\n")
    parts = await read(output, model=family_model("kimi-k2"))
    assert parts == [Reasoning("\nwhy\n"), Text("\nso\n"), IN_PARIS]


async def test_a_completion_shows_markup_as_it_is():
    model, output = text_model(), f" <think>a</think>{PARIS}"
    prompt = await text_prompt(model, "hello")
    assert parse_output(prompt, model.tokenizer.encode(output))[0] == [Text(output)]


WORDS = ["<tool", "</", "\n", " ", "the ", "END", "EN", "é", "日本", "🙂", *"\"'\\{}[],"]


def fragments(name):
    """Return building blocks for random output: a call, its halves, the markers and odd words."""
    family = FAMILIES[name]
    call = family.write(("get_weather", {"city": "Paris", "days": [1, True]}))
    markup = re.findall(r"<[^<>]+>|\[/?[A-Z_]+\]", family.write(IN_ROME, thought="a", text="b"))
    halves = [call.partition("Paris")[0], call.partition("Paris")[2], family.answer]
    return [call, *halves, *(family.thought or ()), *dict.fromkeys(markup), *WORDS]


@functools.cache
def prompt_with(name, markers, *, stop=(), stream=True):
    parameters = {"properties": {"city": {"type": "string"}, "days": {"type": "array"}}}
    weather = {"function": {"name": "get_weather", "parameters": parameters}}
    tools = [weather, *one_parameter({"type": "string"})]
    model = family_model(name, markers)
    return asyncio.run(chat_prompt(model, HELLO, tools=tools, stop=stop, stream_calls=stream))


def split_at(sequence, positions):
    edges = sorted({0, len(sequence), *(position % (len(sequence) + 1) for position in positions)})
    return [sequence[start:end] for start, end in itertools.pairwise(edges)]


def run_choice(prompt, chunks, finish):
    """Feed token chunks to a Choice. Return its parts, its finish reason and its stop string.

    A CallStart becomes the tool's name, and a complete call becomes its name and arguments.
    """
    choice = Choice(ChoiceTrace(0, 0, 1), prompt.output_parser(), 10**6)
    last = EngineOutput((2,), finish="stop") if finish == "stop" else EngineOutput(finish="length")
    parts = []
    for engine_output in [*(EngineOutput(tuple(chunk)) for chunk in chunks), last]:
        delta = choice.read(engine_output)
        parts += delta.parts
        if delta.finish:
            break
    parsed = [without_id(part) for part in joined(parts)]
    return parsed, delta.finish.reason, delta.finish.stop_string


def without_id(part):
    if isinstance(part, ParsedToolCall):
        return part.name, part.arguments
    if isinstance(part, CallStart):
        return part.name
    return part


@pytest.mark.parametrize("name", FAMILIES)
@given(
    data=st.data(),
    markers=st.sampled_from(["added", "plain"]),
    stream=st.booleans(),
    stop=st.sampled_from([(), ("END",), ("\n", "本🙂"), ("the END", "e E"), ("<tool",)]),
    finish=st.sampled_from(["stop", "length"]),
    text_cuts=st.lists(st.integers(0, 999), max_size=40),
    token_cuts=st.lists(st.integers(0, 999), max_size=10),
)
def test_how_the_output_is_split_into_tokens_and_chunks_changes_nothing(
    name, data, markers, stream, stop, finish, text_cuts, token_cuts
):
    output = "".join(data.draw(st.lists(st.sampled_from(fragments(name)), max_size=12)))
    prompt = prompt_with(name, markers, stop=stop, stream=stream)
    encode = family_model(name, markers).tokenizer.encode
    whole = run_choice(prompt, [encode(output)], finish)
    tokens = [token for segment in split_at(output, text_cuts) for token in encode(segment)]
    characters = [encode(character) for character in output]
    assert run_choice(prompt, split_at(tokens, token_cuts), finish) == whole
    assert run_choice(prompt, characters, finish) == whole
    # In a call's header, a word is read as the name of the call's channel.
    in_a_header = re.search(r"<\|channel\|>(?:(?!<\|message).)*日本.* to=", output)
    if not (stop or stream or in_a_header):
        assert visible_text(whole).count("日本") == output.count("日本")


def visible_text(outcome):
    """Return the parts as text, without the names and fragments that a complete call repeats."""
    return repr([part for part in outcome[0] if not isinstance(part, str | Arguments)])


@pytest.mark.parametrize("rest", ["<|message|>", "<|channel|>final<|message|>"])
def test_text_in_the_place_of_a_channels_name_is_not_lost(rest):
    tokens = family_model("gpt-oss", "added").tokenizer.encode(f"<|channel|>日本{rest}Paris")
    parsed = visible_text(run_choice(prompt_with("gpt-oss", "added"), [tokens], "stop"))
    assert "日本" in parsed and "Paris" in parsed


@given(st.lists(st.sampled_from(WORDS)).map("".join), st.sampled_from(["END", "本🙂", "e E", "\n"]))
def test_text_ends_before_the_first_stop_string(output, stop):
    prompt = prompt_with("hermes", "added", stop=(stop,))
    parsed, _, matched = run_choice(
        prompt, [family_model("hermes", "added").tokenizer.encode(output)], "stop"
    )
    assert "".join(part.text for part in parsed) == output.partition(stop)[0]
    assert matched == (stop if stop in output else None)


def is_ambiguous(name, text):
    """Whether a family without escapes would take part of this text for the end of the value."""
    if FAMILIES[name].escapes:
        return False
    if "gemma" in name:
        return re.search(r'(<\|"\|>|<escape>)\s*[,:=)\]}]', text)
    after = FAMILIES[name].write(("f", {"a": "\0"})).partition("\0")[2]
    end = re.search(r"<[^<>]+>", after)[0]
    return re.search(rf"{re.escape(end)}[^<]*<", text)


@pytest.mark.parametrize("name", FAMILIES)
@given(data=st.data(), markers=st.sampled_from(["special", "plain"]), stream=st.booleans())
def test_arguments_with_any_text_in_them_survive_a_round_trip(name, data, markers, stream):
    segments = st.lists(st.sampled_from(fragments(name)) | st.text(max_size=5), max_size=6)
    text = data.draw(segments.map("".join).filter(lambda text: not is_ambiguous(name, text)))
    calls = [("f", {"a": text}), ("get_weather", {"city": text, "days": [1, None]})]
    calls = calls if FAMILIES[name].parallel else calls[:1]
    tokens = family_model(name, markers).tokenizer.encode(FAMILIES[name].write(*calls))
    parsed, _, _ = run_choice(prompt_with(name, markers, stream=stream), [tokens], "stop")
    assert [(call[0], json.loads(call[1])) for call in parsed[2::3]] == calls
    assert [part.text for part in parsed[1::3]] == [call[1] for call in parsed[2::3]]


@pytest.mark.parametrize("name", FAMILIES)
def test_a_call_cut_off_at_any_point_keeps_its_text_and_is_not_valid_json(name):
    arguments = {"city": "日本 " * 3, "days": ["日本", 12]}
    output = FAMILIES[name].write(("get_weather", arguments))
    encode = family_model(name).tokenizer.encode
    for length in range(len(output)):
        for stream in (False, True):
            prompt = prompt_with(name, "special", stream=stream)
            parsed, _, _ = run_choice(prompt, [encode(output[:length])], "length")
            written = "".join(part.text for part in parsed if isinstance(part, Text | Arguments))
            assert written.count("日") == output[:length].count("日")
            calls = [json.loads(part[1]) for part in parsed if isinstance(part, tuple)]
            assert calls in ([], [arguments])
            if calls:
                continue
            for part in parsed:
                if isinstance(part, Arguments):
                    pydantic_core.from_json(part.text, allow_partial=True)
                    with pytest.raises(json.JSONDecodeError):
                        json.loads(part.text)
