import asyncio
import functools
import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from servicer.backend import Update
from servicer.requests.choice import Choice
from servicer.requests.trace import ChoiceTrace
from servicer.text.parts import Reasoning, Text, ToolCall, joined
from servicer.text.prompts import chat_prompt, text_prompt
from tests.support.model_cases import WEATHER_TOOL
from tests.support.text_models import text_model, transcribe
from tests.support.trained_model import CHAT_TEMPLATE, MARKERS, call_markup

HELLO = [{"role": "user", "content": "hello"}]
PARIS, ROME = call_markup("get_weather", city="Paris"), call_markup("get_weather", city="Rome")
IN_PARIS, IN_ROME = ("get_weather", {"city": "Paris"}), ("get_weather", {"city": "Rome"})


async def read(output, *, model=None, cut_off=False, **options):
    model = model or text_model()
    prompt = await chat_prompt(model, HELLO, **{"tools": [WEATHER_TOOL], **options})
    return transcribe(prompt, model.tokenizer.encode(output), cut_off=cut_off)[0]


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
    ],
)
async def test_output_is_read_into_its_parts(output, parts):
    assert await read(output) == parts


async def test_a_call_that_is_cut_off_is_left_out():
    assert await read(f"{PARIS}\n{ROME[:30]}", cut_off=True) == [IN_PARIS]


async def test_only_the_first_call_counts_when_parallel_calls_are_off():
    assert await read(PARIS + ROME, parallel_tool_calls=False) == [IN_PARIS]


async def test_no_call_is_read_when_the_choice_is_none():
    assert await read(PARIS, tool_choice="none") == [Text(PARIS)]


async def test_markers_inside_a_json_answer_are_text():
    answer = '{"a": "<tool_call>"}'
    assert await read(answer, json_schema={"type": "object"}) == [Text(answer)]


async def test_a_template_may_open_the_thought_itself():
    model = text_model(CHAT_TEMPLATE + "<think>\n")
    assert await read("why\n</think>\n\nso", model=model) == [Reasoning("why"), Text("so")]


async def test_stop_strings_end_the_answer_but_not_a_thought_or_a_call():
    output = f"<think>\na\nb\n</think>\n\n{PARIS}one\ntwo"
    assert await read(output, stop=["\n"]) == [Reasoning("a\nb"), IN_PARIS, Text("one")]


@pytest.mark.parametrize(
    ("sign", "markers", "output"),
    [
        (
            "[TOOL_CALLS]",
            ("[TOOL_CALLS]",),
            '[TOOL_CALLS]get_weather[ARGS]{"city": "Paris"}[TOOL_CALLS]get_weather[ARGS]'
            '{"city": "Rome"}',
        ),
        (
            "<tool_call>\n<function=",
            MARKERS,
            "".join(
                f"<tool_call>\n<function=get_weather>\n<parameter=city>\n{city}\n</parameter>\n"
                "</function>\n</tool_call>\n"
                for city in ("Paris", "Rome")
            ),
        ),
        (
            "<|tool_call_start|>",
            ("<|tool_call_start|>", "<|tool_call_end|>"),
            '<|tool_call_start|>[get_weather(city="Paris"), get_weather(city="Rome")]'
            "<|tool_call_end|>",
        ),
    ],
    ids=["mistral", "qwen3_coder", "pythonic"],
)
async def test_other_families_are_read_by_their_own_parsers(sign, markers, output):
    model = text_model(f"{{# {sign} #}}{CHAT_TEMPLATE}", markers)
    assert await read(output, model=model) == [IN_PARIS, IN_ROME]


async def test_a_completion_shows_markup_as_it_is():
    model, output = text_model(), f" <think>a</think>{PARIS}"
    prompt = await text_prompt(model, "hello")
    assert transcribe(prompt, model.tokenizer.encode(output))[0] == [Text(output)]


FRAGMENTS = [
    *MARKERS,
    PARIS,
    ROME,
    "<tool",
    "</",
    "\n",
    " ",
    "the ",
    "END",
    "EN",
    "é",
    "日本",
    "🙂",
    '"',
]


@functools.cache
def prompt_with(stop):
    return asyncio.run(chat_prompt(text_model(), HELLO, tools=[WEATHER_TOOL], stop=stop))


def cut(sequence, places):
    edges = sorted({0, len(sequence), *(place % (len(sequence) + 1) for place in places)})
    return [sequence[start:end] for start, end in itertools.pairwise(edges)]


def follow(prompt, chunks, finish):
    choice = Choice(ChoiceTrace(0, 0, 1), prompt.transcriber())
    last = Update((2,), finish="stop") if finish == "stop" else Update(finish="length")
    parts = []
    for update in [*(Update(tuple(chunk)) for chunk in chunks), last]:
        delta = choice.read(update)
        parts += delta.parts
        if delta.finish:
            break
    said = [(p.name, p.arguments) if isinstance(p, ToolCall) else p for p in joined(parts)]
    return said, delta.finish.reason, delta.finish.stop_string


@settings(max_examples=400)
@given(
    output=st.lists(st.sampled_from(FRAGMENTS), max_size=12).map("".join),
    stop=st.sampled_from([(), ("END",), ("\n", "本🙂"), ("the END", "e E"), ("<tool",)]),
    finish=st.sampled_from(["stop", "length"]),
    text_cuts=st.lists(st.integers(0, 999), max_size=40),
    token_cuts=st.lists(st.integers(0, 999), max_size=10),
)
def test_how_the_output_is_split_into_tokens_and_chunks_changes_nothing(
    output, stop, finish, text_cuts, token_cuts
):
    prompt, encode = prompt_with(stop), text_model().tokenizer.encode
    whole = follow(prompt, [encode(output)], finish)
    tokens = [token for piece in cut(output, text_cuts) for token in encode(piece)]
    characters = [encode(character) for character in output]
    assert follow(prompt, cut(tokens, token_cuts), finish) == whole
    assert follow(prompt, characters, finish) == whole
    texts = [part.text for part in whole[0] if isinstance(part, Text)]
    assert not any(string in text for string in stop for text in texts)
