"""Reading a model's facts from its configuration files."""

import json

import pytest

from servicer.models.facts import read_facts
from servicer.protocol.errors import UnavailableError

GEMMA_3_4B = {"hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 34}


def facts_of(folder, config, generation=None, **options):
    (folder / "config.json").write_text(json.dumps({"vocab_size": 100, **config}))
    if generation:
        (folder / "generation_config.json").write_text(json.dumps(generation))
    return read_facts(folder, **options)


@pytest.mark.parametrize(
    ("config", "cap", "expected"),
    [
        ({"n_positions": 1024}, None, 1024),
        ({"max_seq_len": 4096}, 100, 100),
        ({"max_position_embeddings": 64}, 100, 64),
        ({"max_position_embeddings": 77, "text_config": {"seq_length": 8192}}, None, 8192),
        ({}, None, 32_768),
    ],
)
def test_the_context_length_is_found_under_the_usual_keys(tmp_path, config, cap, expected):
    assert facts_of(tmp_path, config, max_context_length=cap).context_length == expected


def test_eos_is_the_union_and_unusable_defaults_are_dropped(tmp_path):
    generation = {"eos_token_id": [2, 3, 999], "temperature": 0.6, "top_p": 7}
    facts = facts_of(tmp_path, {"eos_token_id": 1}, generation, tokenizer_eos=[4])
    assert facts.eos_token_ids == {1, 2, 3, 4}
    assert facts.sampling.model_dump(exclude_none=True) == {"temperature": 0.6}


@pytest.mark.parametrize(
    ("config", "vocabulary", "context"),
    [
        ({"model_type": "gemma3", "text_config": GEMMA_3_4B}, 262_208, 131_072),
        ({"model_type": "gemma3_text", **GEMMA_3_4B}, 262_144, 131_072),
        ({"model_type": "llama", "vocab_size": 7, "max_position_embeddings": -1}, 7, 32_768),
    ],
)
def test_what_a_config_leaves_out_comes_from_the_libraries(tmp_path, config, vocabulary, context):
    (tmp_path / "config.json").write_text(json.dumps(config))
    facts = read_facts(tmp_path)
    assert (facts.vocab_size, facts.context_length) == (vocabulary, context)


def test_an_unknown_vocabulary_size_is_an_error(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "unheard_of"}')
    with pytest.raises(UnavailableError, match=r"no vocab_size.*unheard_of"):
        read_facts(tmp_path)
