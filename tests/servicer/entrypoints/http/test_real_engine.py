"""The HTTP APIs over the real engine."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import mlx.core as mx
import mlx_lm
import pytest

from tests.support import model_cases
from tests.support.http_server import serving
from tests.support.tiny_models import EOS
from tests.support.trained_model import model_for_cases

SCHEMA = {
    "type": "object",
    "properties": {"sure": {"type": "boolean"}, "size": {"enum": ["small", "large"]}},
    "required": ["sure", "size"],
    "additionalProperties": False,
}
FORMAT = {"type": "json_schema", "json_schema": {"name": "order", "schema": SCHEMA}}


@pytest.fixture(scope="module")
def real(tiny_model):
    models = [
        {"model": model_for_cases(), "name": "qwen3"},
        {"model": str(tiny_model()), "name": "random"},
    ]
    with serving({"models": models}) as api:
        yield api


@pytest.mark.parametrize("case", model_cases.CASES)
def test_a_qwen3_passes_the_case(real, case):
    case(real.openai, "qwen3")


def test_a_qwen3_thinks_and_calls_a_tool_in_the_other_two_apis(real):
    function, question = model_cases.WEATHER_TOOL["function"], model_cases.WEATHER_QUESTION
    message = real.anthropic.messages.create(
        model="qwen3",
        max_tokens=1024,
        messages=[{"role": "user", "content": question}],
        tools=[{"name": function["name"], "input_schema": function["parameters"]}],
        thinking={"type": "adaptive"},
        extra_body={"temperature": 0},
    )
    assert [block.type for block in message.content] == ["thinking", "tool_use"]
    response = real.openai.responses.create(
        model="qwen3", input=question, tools=[{"type": "function", **function}], temperature=0
    )
    assert [item.type for item in response.output] == ["reasoning", "function_call"]


def test_a_schema_starts_after_the_thinking_and_leaves_the_rest_of_the_batch_free(real):
    def ask(options):
        reply = model_cases.ask(
            real.openai, "qwen3", model_cases.SUM_QUESTION, thinking=True, **options
        )
        return reply.choices[0].message

    with ThreadPoolExecutor() as pool:
        bound, free = pool.map(ask, [{"response_format": FORMAT}, {}])
    jsonschema.validate(json.loads(bound.content), SCHEMA)
    assert bound.reasoning_content
    assert "5" in free.content and not free.content.startswith("{")


def test_even_a_random_model_makes_a_required_call(real):
    tool = {"type": "function", "function": {"name": "order", "parameters": SCHEMA}}
    options = {"tools": [tool], "tool_choice": "required", "parallel_tool_calls": False}
    (choice,) = model_cases.ask(real.openai, "random", "hello", **options).choices
    assert choice.finish_reason == "tool_calls"
    jsonschema.validate(json.loads(choice.message.tool_calls[0].function.arguments), SCHEMA)


def test_echo_scores_a_prompt_as_one_forward_pass_does(real, tiny_model):
    model, tokenizer = mlx_lm.load(str(tiny_model()))
    text = "The capital of France is Paris"
    tokens = tokenizer.encode(text)
    logits = model(mx.array([tokens]))[0]
    logprobs = logits - mx.logsumexp(logits, axis=-1, keepdims=True)
    expected = [logprobs[position, token].item() for position, token in enumerate(tokens[1:])]

    body = {"model": "random", "prompt": [tokens], "echo": True, "logprobs": 1, "max_tokens": 0}
    (choice,) = real.http.post("/v1/completions", json=body).json()["choices"]
    table = choice["logprobs"]
    assert choice["text"] == "".join(table["tokens"]) == text
    assert table["token_logprobs"][0] is None
    assert table["token_logprobs"][1:] == pytest.approx(expected, abs=1e-3)
    assert table["text_offset"][-1] == len(text) - len(table["tokens"][-1])

    longer = real.http.post("/v1/completions", json={**body, "max_tokens": 1}).json()
    assert len(longer["choices"][0]["logprobs"]["token_logprobs"]) == len(tokens) + 1

    ended = real.http.post(
        "/v1/completions", json={**body, "max_tokens": 1, "logit_bias": {EOS: 100}}
    )
    scores = ended.json()["choices"][0]["logprobs"]["token_logprobs"]
    assert scores[1:] == pytest.approx([*expected, logprobs[-1, EOS].item()], abs=1e-3)


@pytest.mark.parametrize("min_tokens", [0, 1, 7])
def test_a_model_that_wants_to_stop_does_so_right_after_min_tokens(real, min_tokens):
    body = {"model": "random", "prompt": "a", "logit_bias": {EOS: 100}, "min_tokens": min_tokens}
    reply = real.http.post("/v1/completions", json=body).json()
    assert (reply["usage"]["completion_tokens"], reply["choices"][0]["finish_reason"]) == (
        min_tokens + 1,
        "stop",
    )


@pytest.mark.parametrize(
    ("constraint", "pattern"),
    [
        ({"regex": r"^\d{3}/[a-c]\n$"}, r"[0-9]{3}/[a-c]\n"),
        ({"guided_regex": "(yes|no)!"}, "(yes|no)!"),
        ({"structured_outputs": {"regex": "é{2}", "choice": None}}, "éé"),
        ({"guided_choice": ["a.b (c)", "日本 | \\d"]}, r"a\.b \(c\)|日本 \| \\d"),
        ({"structured_outputs": {"choice": ["up", "upper"]}}, "up|upper"),
        ({"structured_outputs": {"json": '{"enum": [1, 2]}'}}, "1|2"),
    ],
)
def test_a_regex_or_a_choice_binds_the_answer_on_every_api(real, constraint, pattern):
    params = {"model": "random", "extra_body": constraint}
    hello = [{"role": "user", "content": "hello"}]
    completion = real.http.post(
        "/v1/completions", json={"model": "random", "prompt": "a", **constraint}
    )
    answers = [
        completion.json()["choices"][0]["text"],
        real.openai.chat.completions.create(messages=hello, **params).choices[0].message.content,
        real.openai.responses.create(input=hello, **params).output_text,
        real.anthropic.messages.create(messages=hello, max_tokens=99, **params).content[0].text,
    ]
    assert all(re.fullmatch(pattern, answer) for answer in answers), answers


@pytest.mark.parametrize("output", [{}, {"format": {"type": "json_schema", "schema": SCHEMA}}])
def test_thinking_is_closed_at_its_budget_and_the_answer_follows(real, output):
    def ask(budget):
        return real.anthropic.messages.create(
            model="qwen3",
            max_tokens=1024,
            messages=[{"role": "user", "content": model_cases.SUM_QUESTION}],
            thinking={"type": "enabled", "budget_tokens": budget},
            output_config=output,
            extra_body={"temperature": 0},
        ).content

    (whole, _), (short, answer) = ask(1000), ask(5)
    assert whole.thinking.startswith(short.thinking)
    assert (
        0
        < len(real.tokenizer.encode(short.thinking))
        < 5
        < len(real.tokenizer.encode(whole.thinking))
    )
    assert answer.text
    if output:
        jsonschema.validate(json.loads(answer.text), SCHEMA)
