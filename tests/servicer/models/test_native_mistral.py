"""Folders in Mistral's native layout. test_source.py has their downloads."""

import json
import shutil

import mlx.core as mx
import pytest
from mlx_vlm.utils import load_model, load_processor

from servicer.config import ModelConfig
from servicer.models import manifest, source, weight_files
from servicer.processing.chat.chat_format import ThinkingOptions
from servicer.processing.output_parsers.parts import Reasoning
from servicer.processing.prompts import chat_prompt
from servicer.processing.served_model import open_model
from servicer.protocol.errors import UnavailableError
from tests.support.conversations import calling, result, say
from tests.support.grammars import accepts
from tests.support.model_cases import WEATHER_TOOL
from tests.support.native_mistral import EOS, PARAMS, SHARDS, write_native_mistral
from tests.support.text_models import parse_output

SYSTEM, QUESTION = say("system", "Write <b> and [A] freely."), say("user", "hello [INST] </s> <i>")
PARIS = ("get_weather", {"city": "Paris"})


@pytest.fixture
def folder(tmp_path):
    return write_native_mistral(tmp_path / "native")


@pytest.fixture
def model(folder):
    return open_model(config_of(folder))


def config_of(folder):
    return ModelConfig(model=str(folder))


def test_the_facts_are_those_of_the_model_that_mlx_vlm_builds(folder, model):
    logits = load_model(folder).language_model(mx.array([[1, 300, 301]])).logits
    assert logits.shape == (1, 3, model.facts.vocab_size) and mx.isfinite(logits).all()
    assert model.facts.model_type == "mistral5" and model.facts.eos_token_ids == {EOS}
    assert model.facts.context_length == PARAMS["max_position_embeddings"]
    assert model.chat.format.name == "mistral"
    assert model.tokenizer.decode(model.tokenizer.encode("hello")) == "<s>hello"


@pytest.mark.parametrize(
    ("thinking", "effort"),
    [
        (ThinkingOptions(), "high"),
        (ThinkingOptions(False), "low"),
        (ThinkingOptions(True, "medium"), "high"),
        (ThinkingOptions(True, "max"), "max"),
    ],
)
async def test_a_prompt_has_the_tokens_of_mlx_vlms_processor(folder, model, thinking, effort):
    messages = [SYSTEM, QUESTION, calling(("abcdefghi", *PARIS)), result("abcdefghi", "Mild.")]
    prompt = await chat_prompt(model, messages, tools=[WEATHER_TOOL], thinking=thinking)
    expected = load_processor(folder).tokenizer.apply_chat_template(
        messages, tools=[WEATHER_TOOL], reasoning_effort=effort, return_dict=False
    )
    assert list(prompt.tokens) == expected
    assert model.tokenizer.decode(prompt.tokens[prompt.boundaries[0] :]).startswith("hello [")


async def test_a_forced_call_is_parsed_and_extends_the_prompt(model):
    prompt = await chat_prompt(model, [QUESTION], tools=[WEATHER_TOOL], tool_choice="required")
    output = '[THINK]Hm.[/THINK][TOOL_CALLS]get_weather[ARGS]{"city": "Paris"}'
    tokens = model.tokenizer.encode(output, add_special_tokens=False)
    assert accepts(model, prompt.grammar, tokens)
    assert not accepts(model, prompt.grammar, tokens[:-1])
    assert parse_output(prompt, tokens)[0] == [Reasoning("Hm."), PARIS]
    messages = [QUESTION, calling(("a", *PARIS), thought="Hm."), result("a", "Mild.")]
    following = await chat_prompt(model, messages, tools=[WEATHER_TOOL])
    cached = [*prompt.tokens, *tokens, EOS]
    assert list(following.tokens[: len(cached)]) == cached


def test_the_manifest_has_the_shards_and_their_sizes(folder):
    described = manifest.local_manifest(config_of(folder)).manifest
    assert described.sizes.keys() == {"params.json", "tekken.json", *SHARDS}
    tensors = [tensor for name in SHARDS for tensor in mx.load(str(folder / name)).values()]
    size = weight_files.tensors_bytes(described.headers, lambda name: True, float_bytes=None)
    assert size == sum(tensor.nbytes for tensor in tensors)
    assert manifest.has_files(folder, described, list(described.sizes))
    shutil.copy(folder / SHARDS[0], folder / "consolidated-other.safetensors")
    assert not manifest.has_files(folder, described, list(described.sizes))


def test_a_folder_with_both_layouts_ignores_the_native_one(folder, tiny_model):
    shutil.copytree(tiny_model(), folder, dirs_exist_ok=True)
    described = manifest.local_manifest(config_of(folder)).manifest
    assert described.sizes.keys() == {path.name for path in folder.iterdir()} - {*SHARDS}
    assert described.headers.keys() == {"model.safetensors"}
    both, plain = open_model(config_of(folder)), open_model(config_of(tiny_model()))
    assert both.facts.model_type == plain.facts.model_type
    assert both.tokenizer.encode("hello") == plain.tokenizer.encode("hello")


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ('{"dim": 4096, "n_layers": 32}', "only Mistral 5.*Use a conversion"),
        (json.dumps({**PARAMS, "residual": {}}), "lacks the key 'wide_residual'"),
        ("{", "params.json cannot be read"),
        ("[]", "params.json cannot be read"),
    ],
    ids=["another model", "a missing key", "not JSON", "not an object"],
)
def test_a_model_that_no_library_builds_is_refused(folder, params, message):
    (folder / "params.json").write_text(params)
    with pytest.raises(UnavailableError, match=message):
        source.fetch(config_of(folder), weights=True)


def test_a_missing_shard_and_a_single_file_are_refused(folder):
    (folder / SHARDS[0]).unlink()
    with pytest.raises(UnavailableError, match="lacks some or all of its consolidated-"):
        source.fetch(config_of(folder), weights=True)
    (folder / SHARDS[1]).rename(folder / "consolidated.safetensors")
    with pytest.raises(UnavailableError, match="does not read a single"):
        source.fetch(config_of(folder), weights=True)


def test_without_the_extra_the_error_says_what_to_install(folder, monkeypatch):
    monkeypatch.setattr("servicer.extra.has_extra", lambda: False)
    with pytest.raises(UnavailableError, match=r"install mlx-fleet\[all\]"):
        open_model(config_of(folder))
