"""Models that have a tokenizer and a template but no weights, for tests of text alone."""

import atexit
import functools
import json
import shutil
import tempfile
from pathlib import Path

from servicer.config import ModelConfig
from servicer.models.catalog import open_model
from servicer.text.parts import ToolCall, joined
from tests.support.tiny_models import EOS, VOCAB_SIZE, write_tokenizer
from tests.support.trained_model import CHAT_TEMPLATE, MARKERS

CONTEXT = 4096


@functools.cache
def text_model(template=CHAT_TEMPLATE, markers=MARKERS):
    """By default it has Qwen3's markup for thinking and tool calls."""
    folder = model_folder()
    write_tokenizer(folder, chat_template=template, markers=markers)
    return open_model(ModelConfig(model=str(folder), name="tiny"))


def model_folder():
    folder = Path(tempfile.mkdtemp(prefix="mlx-fleet-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    config = {
        "model_type": "qwen3",
        "vocab_size": VOCAB_SIZE,
        "max_position_embeddings": CONTEXT,
        "eos_token_id": EOS,
    }
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def transcribe(prompt, tokens, *, cut_off=False):
    """What the tokens say, with each tool call as its name and arguments, and the stop string."""
    transcriber = prompt.transcriber()
    parts = []
    for token in tokens:
        if transcriber.stop_string is None:
            parts += transcriber.feed(token)
    parts += transcriber.finish(cut_off=cut_off and transcriber.stop_string is None)
    return [
        (part.name, json.loads(part.arguments)) if isinstance(part, ToolCall) else part
        for part in joined(parts)
    ], transcriber.stop_string
