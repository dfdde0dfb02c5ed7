"""Model checkpoints in their published layouts, and per-model defaults, on the real engine."""

import json
import shutil

import mlx.core as mx
import openai
import pytest

from tests.support.bodies import HELLO
from tests.support.engines import reference
from tests.support.http_server import serving
from tests.support.model_cases import CAPITAL_QUESTION
from tests.support.tiny_models import VOCAB_SIZE, write_tiny_model
from tests.support.trained_model import trained_model

PARTS_TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {% for part in m.content %}"
    "{% if part.type == 'text' %}{{ part.text }}{% endif %}{% endfor %};{% endfor %}assistant:"
)


def serve(folder, **keys):
    return serving({"models": [{"model": str(folder), "name": "m", **keys}]})


def edit(path, change):
    path.write_text(json.dumps(change(json.loads(path.read_text()))))


@pytest.mark.parametrize("difference", [-1, 0, 200])
def test_a_model_with_fewer_or_more_tokens_than_its_tokenizer_follows_a_schema(
    tmp_path, difference
):
    schema = {"type": "json_schema", "json_schema": {"name": "s", "schema": {"enum": ["yes"]}}}
    with serve(write_tiny_model(tmp_path, vocab_size=VOCAB_SIZE + difference)) as api:
        create = api.openai.chat.completions.create
        reply = create(model="m", messages=HELLO, response_format=schema, max_tokens=40, seed=0)
        assert json.loads(reply.choices[0].message.content) == "yes"
        free = api.openai.completions.create(
            model="m",
            prompt="a",
            max_tokens=40,
            seed=0,
            logprobs=5,
            extra_body={"ignore_eos": True},
        )
        assert len(free.choices[0].logprobs.tokens) == 40
        if difference < 0:
            with pytest.raises(openai.BadRequestError, match=f"{VOCAB_SIZE - 1}"):
                api.openai.completions.create(model="m", prompt=api.tokenizer.decode([511]))


@pytest.mark.parametrize(
    ("kind", "model_type", "inner", "head"),
    [
        ("sliding", "gemma3", "language_model.model.", "language_model."),
        ("plain", "idefics3", "model.text_model.", ""),
    ],
)
def test_a_vision_checkpoint_serves_the_text_of_its_language_model(
    tiny_model, tmp_path, kind, model_type, inner, head
):
    folder = shutil.copytree(tiny_model(kind), tmp_path / "model")
    whole = {"model_type": model_type, "vocab_size": VOCAB_SIZE, "vision_config": {}}
    edit(folder / "config.json", lambda config: {**whole, "text_config": config})
    edit(folder / "tokenizer_config.json", lambda config: {**config, "chat_template": None})
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": PARTS_TEMPLATE}))
    weights = {
        inner + name[6:] if name.startswith("model.") else head + name: tensor
        for name, tensor in mx.load(str(tiny_model(kind) / "model.safetensors")).items()
    }
    weights["vision_tower.patches.weight"] = mx.zeros((4, 4))
    mx.save_safetensors(str(folder / "model.safetensors"), weights)
    with serve(folder) as api:
        reply = api.openai.chat.completions.create(
            model="m", messages=HELLO, max_tokens=8, temperature=0
        )
        expected, _ = reference(tiny_model(kind), api.tokenizer.encode("user: hello;assistant:"), 8)
        assert reply.choices[0].message.content == api.tokenizer.decode(expected)


def test_a_models_template_variables_are_defaults_and_its_output_has_a_cap():
    def ask(**options):
        question = [{"role": "user", "content": CAPITAL_QUESTION}]
        return api.openai.chat.completions.create(
            model="m", messages=question, temperature=0, **options
        )

    def thought(**options):
        return ask(**options).choices[0].message.reasoning_content

    keys = {"chat_template_kwargs": {"enable_thinking": False}, "max_output_tokens": 5}
    with serve(trained_model(), **keys) as api:
        assert not thought()
        assert thought(reasoning_effort="high")
        assert thought(extra_body={"chat_template_kwargs": {"enable_thinking": True}})
        replies = [ask(), ask(max_tokens=500), ask(max_tokens=2)]
        assert [reply.usage.completion_tokens for reply in replies] == [5, 5, 2]
        assert {reply.choices[0].finish_reason for reply in replies} == {"length"}
