"""/v1/completions, through OpenAI's SDK."""

import openai
import pytest

from servicer.protocol.backend import EngineOutput, LogprobEntry
from tests.support.http_server import scripted_api
from tests.support.text_models import text_model

# OpenAI's SDK marks all of /v1/completions as deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated")


def complete(api, **options):
    return api.openai.completions.create(model="tiny", **{"prompt": "hello", **options})


@pytest.mark.parametrize(
    ("prompt", "prompts"),
    [("ab", ["ab"]), ([67, 68], ["ab"]), (["a", "b"], ["a", "b"]), ([[67], [68]], ["a", "b"])],
)
def test_each_form_of_prompt_is_echoed_for_each_of_its_choices(api, prompt, prompts):
    api.script(" world")
    reply = complete(api, prompt=prompt, n=2, echo=True)
    expected = [f"{text} world" for text in prompts for _ in range(2)]
    assert [(choice.index, choice.text) for choice in reply.choices] == list(enumerate(expected))


def test_a_stream_has_the_same_text_and_logprobs_as_a_whole_reply(api):
    api.script(EngineOutput(), " the 日本 is mild. END more", chunk=2)
    options = {"model": "tiny", "prompt": "a", "logprobs": 2, "stop": [". END"], "max_tokens": 99}
    (whole,) = api.openai.completions.create(**options).choices
    # The SDK's type for a chunk wrongly wants a finish reason in every one.
    lenient = openai.OpenAI(base_url=api.openai.base_url, api_key="unused")
    streamed = [chunk.choices[0] for chunk in lenient.completions.create(**options, stream=True)]
    assert "".join(choice.text for choice in streamed) == whole.text == " the 日本 is mild"
    assert streamed[-1].finish_reason == whole.finish_reason == "stop"
    for column, values in whole.logprobs.to_dict().items():
        assert [
            value for choice in streamed for value in getattr(choice.logprobs, column)
        ] == values
    for token, offset in zip(whole.logprobs.tokens, whole.logprobs.text_offset, strict=True):
        assert token.startswith("bytes:") or whole.text.startswith(token, offset)


@pytest.mark.parametrize("output", ["", " and", " and END more"])
def test_with_echo_every_counted_token_has_an_entry_whatever_ends_the_output(api, output):
    api.script(output)
    params = {"prompt": [70, 71, 72], "echo": True, "logprobs": 1, "stop": " END"}
    api.backend.script.insert(
        0, EngineOutput(prompt_logprobs=(LogprobEntry(71, -1), LogprobEntry(72, -2)))
    )
    whole = api.http.post("/v1/completions", json=params).json()
    table = whole["choices"][0]["logprobs"]
    assert {len(column) for column in table.values()} == {whole["usage"]["total_tokens"]}
    assert table["token_logprobs"][:3] == [None, -1, -2]
    *chunks, _ = api.events("/v1/completions", **params)
    assert [t for c in chunks for t in c["choices"][0]["logprobs"]["tokens"]] == table["tokens"]


@pytest.mark.parametrize(
    ("markers", "expected"),
    [
        (("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|fim_pad|>"), "{0}a{1}z{2}"),
        (("<fim_prefix>", "<fim_suffix>", "<fim_middle>", "<file_sep>"), "{0}a{1}z{2}"),
        (("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>", "<|EOT|>"), "{0}a{1}z{2}"),
        (("[PREFIX]", "[SUFFIX]", "[MIDDLE]"), "{1}z{0}a"),
    ],
)
def test_a_suffix_is_placed_by_the_tokenizers_own_markers(markers, expected):
    with scripted_api(text_model(markers=markers)) as api:
        api.script(f"middle{markers[-1]}the next file")
        (choice,) = complete(api, prompt="a", suffix="z").choices
        assert api.last_prompt == expected.format(*markers)
        assert (choice.text, choice.finish_reason) == ("middle", "stop")
        complete(api, prompt="", suffix=f"the marker {markers[1]}")
        assert api.backend.requests[-1].prompt.count(api.tokenizer.token_id(markers[1])) == 1
        assert f"the marker {markers[1]}" in api.last_prompt


def test_the_default_is_sixteen_tokens_as_at_openai(api):
    api.script("a b " * 20)
    reply = complete(api)
    assert (reply.usage.completion_tokens, reply.choices[0].finish_reason) == (16, "length")


@pytest.mark.parametrize(
    "options",
    [{"suffix": "a"}, {"best_of": 2}, {"prompt": ""}, {"prompt": [10**6]}, {"max_tokens": 0}],
)
def test_what_cannot_be_honoured_is_refused_by_name(api, options):
    with pytest.raises(openai.BadRequestError) as refusal:
        complete(api, **options)
    assert [refusal.value.param] == list(options)
