"""A tiny Qwen3, overfitted on a few dialogues so that it really writes thinking and tool calls."""

import atexit
import functools
import json
import platform
import shutil
import sys
import tempfile
from pathlib import Path

import jinja2
import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optimizers
from tokenizers import Tokenizer

from servicer.config import APPLE_SILICON_MODEL
from tests.support.model_cases import (
    CAPITAL_QUESTION,
    COUNTING_QUESTION,
    SUM_QUESTION,
    WEATHER_QUESTION,
    WEATHER_TOOL,
)
from tests.support.tiny_models import make_model, save_model, write_tokenizer

MARKERS = ("<think>", "</think>", "<tool_call>", "</tool_call>")
MAX_STEPS = 600
# Each right token beats its best rival by this much, so that rounding cannot change a reply.
MARGIN = 3.0

# Jinja and the gateway's minijinja must render this alike, so the tools go by name only.
CHAT_TEMPLATE = (
    "{% if tools %}<|im_start|>system\nTools:"
    "{% for tool in tools %} {{ tool.function.name }}{% endfor %}<|im_end|>\n{% endif %}"
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{% if message.content %}{{ message.content }}{% endif %}"
    "{% if message.tool_calls %}{% for call in message.tool_calls %}"
    "{% set tool_call = call.function %}"
    '<tool_call>\n{"name": "{{ tool_call.name }}", "arguments": {{ tool_call.arguments | tojson }}}'
    "\n</tool_call>{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking is defined and not enable_thinking %}<think>\n\n</think>\n\n{% endif %}"
    "{% endif %}"
)


def call_markup(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


# The question, the tools, the thought and the answer.
DIALOGUES = (
    (CAPITAL_QUESTION, None, "I know this city.", "The capital of France is Paris."),
    (SUM_QUESTION, None, "Two and three make five.", "The sum is 5."),
    (COUNTING_QUESTION, None, "I count.", "1, 2, 3, 4, 5, 6, 7, 8, 9, 10"),
    (
        WEATHER_QUESTION,
        [WEATHER_TOOL],
        "I need the tool.",
        call_markup("get_weather", city="Paris"),
    ),
)


def model_for_cases():
    """The model for tests.support.model_cases: a real one where it runs fast enough."""
    if sys.platform == "darwin" and platform.machine() == "arm64":
        return APPLE_SILICON_MODEL
    return str(trained_model())


@functools.cache
def trained_model():
    """The folder of the model, trained once for each process."""
    root = Path(tempfile.mkdtemp(prefix="mlx-fleet-"))
    atexit.register(shutil.rmtree, root, ignore_errors=True)
    folder = root / "qwen3-tiny"
    folder.mkdir()
    examples = list(_examples())
    corpus = "\n".join(prompt + reply for prompt, reply in examples)
    for marker in (*MARKERS, "<|im_start|>", "<|im_end|>"):
        corpus = corpus.replace(marker, "\n")
    write_tokenizer(folder, corpus=corpus, chat_template=CHAT_TEMPLATE, markers=MARKERS)
    model, config = make_model("qwen3", architectures=["Qwen3ForCausalLM"])
    _overfit(model, *_batch(Tokenizer.from_file(str(folder / "tokenizer.json")), examples))
    save_model(folder, model, config)
    return folder


def _examples():
    template = jinja2.Template(CHAT_TEMPLATE, trim_blocks=True, lstrip_blocks=True)
    for question, tools, thought, answer in DIALOGUES:
        for thinking in (True, False):
            prompt = template.render(
                messages=[{"role": "user", "content": question}],
                tools=tools,
                add_generation_prompt=True,
                enable_thinking=thinking,
            )
            opening = f"<think>\n{thought}\n</think>\n\n" if thinking else ""
            yield prompt, f"{opening}{answer}<|im_end|>"


def _batch(tokenizer, examples):
    """The padded rows, and which of their next tokens belong to a reply."""
    pairs = [[tokenizer.encode(text).ids for text in example] for example in examples]
    width = max(len(prompt) + len(reply) for prompt, reply in pairs)
    rows = [(prompt + reply + [0] * width)[:width] for prompt, reply in pairs]
    mask = [
        ([0] * len(prompt) + [1] * len(reply) + [0] * width)[1:width] for prompt, reply in pairs
    ]
    return mx.array(rows), mx.array(mask)


def _overfit(model, rows, mask):
    targets = rows[:, 1:]
    is_target = targets[..., None] == mx.arange(model.args.vocab_size)

    def loss_and_margin():
        logits = model(rows[:, :-1])
        loss = (nn.losses.cross_entropy(logits, targets) * mask).sum() / mask.sum()
        lead = (logits * is_target).sum(-1) - mx.where(is_target, -mx.inf, logits).max(-1)
        return loss, mx.where(mask, lead, mx.inf).min()

    step = nn.value_and_grad(model, loss_and_margin)
    optimizer = optimizers.Adam(4e-3, bias_correction=True)
    for _ in range(MAX_STEPS):
        (_, margin), gradients = step()
        if margin.item() > MARGIN:
            return
        optimizer.update(model, gradients)
        mx.eval(model.parameters(), optimizer.state)
    raise AssertionError(f"the model has not learnt its dialogues in {MAX_STEPS} steps")
