"""Runs a pipeline in one process, with a thread for each rank and queues as the channels."""

import contextlib
import itertools
import json
import pickle
import queue
import threading
from pathlib import Path

import mlx.core as mx
from mlx import nn
from mlx.utils import tree_flatten

from servicer.config import ModelConfig
from servicer.engine.async_engine import AsyncEngine
from servicer.engine.core import PipelineSetup
from servicer.engine.distributed.messages import PipelineMessage
from servicer.engine.distributed.worker import PipelineWorker
from servicer.models import copies, weight_files
from servicer.models.layers import ModelPartition
from servicer.models.manifest import Manifest
from servicer.protocol.pipeline import PipelineBrokenError
from tests.support.tiny_models import make_model, write_tokenizer

LAYERS = 7
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
# By name: the kind of tiny model, and the settings that differ from it.
SPLIT_MODELS = {
    "plain": ("plain", {"tie_word_embeddings": True}),
    "sliding": ("sliding", {"sliding_window_pattern": 3}),
    "recurrent": ("recurrent", {"full_attention_interval": 3, "mlp_only_layers": [*range(LAYERS)]}),
    "experts": (
        "qwen3",
        {"model_type": "qwen3_moe", "decoder_sparse_step": 1, "mlp_only_layers": [0], **EXPERTS}
        | {"norm_topk_prob": True},
    ),
    "4-bit": ("qwen3", {"quantization": {"group_size": 32, "bits": 4}}),
}


def write_split_model(folder, name, **overrides):
    """Save a model with its weights in five files, which begin and end in the middle of layers."""
    kind, settings = SPLIT_MODELS[name]
    model, config = make_model(kind, **{"num_hidden_layers": LAYERS, **settings, **overrides})
    if "quantization" in config:
        nn.quantize(model, **config["quantization"])
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    tensors = sorted(tree_flatten(model.parameters()), key=lambda pair: ".layers." in pair[0])
    for number in range(5):
        own = tensors[number * len(tensors) // 5 : (number + 1) * len(tensors) // 5]
        mx.save_safetensors(str(folder / f"model-{number + 1:05}-of-00005.safetensors"), dict(own))
    write_tokenizer(folder)
    return folder


def parts_of(folder, cuts):
    """Return each rank's partition. `cuts` has the end of each rank's layers."""
    offer = copies.local_model_files(ModelConfig(model=str(folder)))
    headers = weight_files.read_headers(Path(folder))
    manifest = Manifest(sizes=offer.sizes, digests=offer.digests, headers=headers)
    return [
        ModelPartition(manifest, range(*ends), cuts[-1]) for ends in itertools.pairwise((0, *cuts))
    ]


class QueueChannel:
    """A PipelineChannel over two queues. `sent` has the class name of each message sent."""

    def __init__(self, inbox, outbox):
        self.inbox = inbox
        self._outbox = outbox
        self.sent = []

    def send(self, message):
        assert isinstance(message, PipelineMessage)
        self.sent.append(type(message).__name__)
        self._outbox.put(pickle.dumps(message))

    def receive(self):
        if isinstance(message := self.inbox.get(), Exception):
            self.inbox.put(message)
            raise message
        return pickle.loads(message)


@contextlib.asynccontextmanager
async def running_pipeline(folder, cuts, *, speculation=False, memory_limits=None, **settings):
    """Start a pipeline, and yield rank 0's engine with every rank's channel in `channels`.

    The later ranks' threads are named "rank 1" and so on.
    """
    config = ModelConfig(model=str(folder), name="tiny", speculation=speculation, **settings)
    parts = parts_of(folder, cuts)
    boxes = [queue.SimpleQueue() for _ in cuts]
    channels = [QueueChannel(*pair) for pair in itertools.pairwise([*boxes, boxes[0]])]

    def break_channels(cause):
        for box in boxes:
            box.put(PipelineBrokenError(cause))

    def run_rank(number):
        try:
            PipelineWorker(channels[number], Path(folder), config, parts[number]).serve()
        except Exception as error:
            break_channels(str(error))
        finally:
            mx.clear_streams()

    numbers = range(1, len(cuts))
    threads = [threading.Thread(target=run_rank, args=(n,), name=f"rank {n}") for n in numbers]
    for thread in threads:
        thread.start()
    engine = AsyncEngine(config, worker_id="test")
    engine.channels = channels
    engine.set_memory_limits(*memory_limits or [8 << 30] * len(cuts))
    try:
        await engine.start(pipeline=PipelineSetup(parts[0], channels[0]))
        yield engine
    finally:
        await engine.stop()
        break_channels("the test is over")
        for thread in threads:
            thread.join()
