"""Models with a tokenizer and a chat template but no weights, for tests of text processing."""

import atexit
import functools
import json
import shutil
import tempfile
from pathlib import Path

from servicer.config import ModelConfig
from servicer.processing.output_parsers.parts import Arguments, CallStart, ParsedToolCall, joined
from servicer.processing.served_model import open_model
from tests.support.families import FAMILIES, markers_in
from tests.support.tiny_models import EOS, VOCAB_SIZE, write_tokenizer
from tests.support.trained_model import CHAT_TEMPLATE, MARKERS

CONTEXT = 4096


@functools.cache
def text_model(template=CHAT_TEMPLATE, markers=MARKERS, *, special=False, context=CONTEXT):
    """Open a model without weights. By default it has Qwen3's markup for reasoning and tools."""
    folder = model_folder(context)
    write_tokenizer(folder, chat_template=template, markers=markers, special=special)
    return open_model(ModelConfig(model=str(folder), name="tiny"))


def model_folder(context=CONTEXT):
    """Create a temporary model folder that holds only a config.json."""
    folder = Path(tempfile.mkdtemp(prefix="mlx-fleet-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    config = {
        "model_type": "qwen3",
        "vocab_size": VOCAB_SIZE,
        "max_position_embeddings": context,
        "eos_token_id": EOS,
    }
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def parse_output(prompt, tokens, *, cut_off=False):
    """Run the prompt's output parser over the tokens. Return the parts and the stop string.

    Each tool call is returned as its name and its arguments.
    """
    output_parser = prompt.output_parser()
    parts = []
    for token in tokens:
        if not output_parser.stopped:
            parts += output_parser.feed(token)
    parts += output_parser.finish(cut_off=cut_off and not output_parser.stopped)
    return [
        (part.name, json.loads(part.arguments)) if isinstance(part, ParsedToolCall) else part
        for part in joined(parts)
        if not isinstance(part, CallStart | Arguments)
    ], output_parser.stop_string


def family_model(name, markers="special", context=CONTEXT):
    """Open a model with a family's test template.

    `markers` says how its markers are tokenized: as "special" tokens, "added" tokens or "plain"
    text.
    """
    template = FAMILIES[name].template
    tokens = () if markers == "plain" else markers_in(template)
    return text_model(template, tokens, special=markers == "special", context=context)
