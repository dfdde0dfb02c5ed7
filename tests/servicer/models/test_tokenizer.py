"""Encoding and detokenization, with byte-level and SentencePiece tokenizers."""

import json

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from servicer.config import ModelConfig
from servicer.processing.output_parsers.parts import Text
from servicer.processing.prompts import chat_prompt, text_prompt
from servicer.processing.served_model import open_model
from tests.support.text_models import model_folder, parse_output, text_model


@pytest.fixture(scope="module")
def sentencepiece():
    """A model with a tokenizer like Llama 2's: BOS, a space before the text, and byte fallback."""
    names = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁abhi", "▁h"]
    vocabulary = {name: token for token, name in enumerate(names)}
    backend = tokenizers.Tokenizer(
        tokenizers.models.BPE(vocabulary, [("▁", "h")], byte_fallback=True)
    )
    backend.add_special_tokens(names[:3])
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", 1)]
    )
    folder = model_folder()
    backend.save(str(folder / "tokenizer.json"))
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": "<s>",
        "eos_token": "</s>",
        "chat_template": "{{ bos_token }}{% for m in messages %}[{{ m.content }}]{% endfor %}",
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return open_model(ModelConfig(model=str(folder)))


@given(st.lists(st.integers(0, 511), max_size=30))
def test_any_tokens_decode_as_they_do_in_transformers(tokens):
    tokenizer = text_model().tokenizer
    assert tokenizer.decode(tokens) == tokenizer.wrapper.decode(tokens)


def test_an_id_that_only_pads_the_vocabulary_has_no_bytes():
    assert text_model().tokenizer.token_bytes(100_000) == b""


def test_half_a_surrogate_pair_becomes_a_replacement_character():
    tokenizer = text_model().tokenizer
    assert tokenizer.decode(tokenizer.encode("a\ud83db")) == "a\ufffdb"


async def test_a_completion_keeps_its_leading_space_and_a_chat_drops_it(sentencepiece):
    tokens = sentencepiece.tokenizer.encode("hi 日本", add_special_tokens=False)
    completion = await text_prompt(sentencepiece, "a")
    chat = await chat_prompt(sentencepiece, [{"role": "user", "content": "a"}])
    assert parse_output(completion, tokens)[0] == [Text(" hi 日本")]
    assert parse_output(chat, tokens)[0] == [Text("hi 日本")]


async def test_a_prompt_has_one_bos_whoever_writes_it(sentencepiece):
    for prompt in (
        await text_prompt(sentencepiece, "hi"),
        await text_prompt(sentencepiece, "<s>hi"),
        await chat_prompt(sentencepiece, [{"role": "user", "content": "hi"}]),
    ):
        assert prompt.tokens[0] == 1
        assert prompt.tokens.count(1) == 1
