import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub
import pytest

from servicer.config import ModelConfig
from servicer.errors import UnavailableError
from servicer.models import source
from servicer.models.facts import read_facts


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


def test_a_folder_that_lacks_a_shard_is_not_complete(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model(), tmp_path / "model")
    (folder / "model.safetensors").rename(folder / "model-1.safetensors")
    index = {"weight_map": {"a": "model-1.safetensors", "b": "model-2.safetensors"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(UnavailableError, match="lacks some"):
        source.fetch(ModelConfig(model=str(folder)), weights=True)


@pytest.mark.parametrize(
    ("status", "code", "message"),
    [(403, "GatedRepo", "is gated"), (404, "RepoNotFound", "was not found")],
)
def test_the_hubs_refusal_is_explained(tmp_path, monkeypatch, status, code, message):
    class Refusing(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(status)
            self.send_header("X-Error-Code", code)
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Refusing) as hub:
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(
            huggingface_hub.constants, "ENDPOINT", f"http://127.0.0.1:{hub.server_port}"
        )
        with pytest.raises(UnavailableError, match=message):
            source.fetch(ModelConfig(model="someone/model"), weights=True)
        hub.shutdown()
