"""Runs a split model in one process: a thread for each shard, and queues for the ring."""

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
from servicer.engine.distributed.worker import PipelineWorker
from servicer.models import copies, weight_files
from servicer.models.layers import ModelPartition
from servicer.models.manifest import Manifest
from servicer.protocol.pipeline import PipelineBrokenError
from tests.support.tiny_models import make_model, write_tokenizer

LAYERS = 7
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
# By name: the kind of tiny model, and what differs from it.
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
    """Its weights are in five files, which begin and end in the middle of layers."""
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
    """`cuts` has the end of each shard's layers."""
    offer = copies.local_model_files(ModelConfig(model=str(folder)))
    headers = weight_files.read_headers(Path(folder))
    manifest = Manifest(sizes=offer.sizes, digests=offer.digests, headers=headers)
    return [
        ModelPartition(manifest, range(*ends), cuts[-1]) for ends in itertools.pairwise((0, *cuts))
    ]


class QueueRing:
    def __init__(self, inbox, outbox):
        self.inbox, self._outbox = inbox, outbox
        self.sent = []

    def send(self, message):
        self.sent.append(type(message).__name__)
        self._outbox.put(pickle.dumps(message))

    def receive(self):
        if isinstance(message := self.inbox.get(), Exception):
            self.inbox.put(message)
            raise message
        return pickle.loads(message)


@contextlib.asynccontextmanager
async def running_group(folder, cuts, *, speculation=False, memory_limits=None, **settings):
    """The engine has the `rings` of its shards. Their threads are named "shard 1" and so on."""
    config = ModelConfig(model=str(folder), name="tiny", speculation=speculation, **settings)
    parts, boxes = parts_of(folder, cuts), [queue.SimpleQueue() for _ in cuts]
    rings = [QueueRing(*pair) for pair in itertools.pairwise([*boxes, boxes[0]])]

    def break_ring(cause):
        for box in boxes:
            box.put(PipelineBrokenError(cause))

    def follow(number):
        try:
            PipelineWorker(rings[number], Path(folder), config, parts[number]).serve()
        except Exception as error:
            break_ring(str(error))
        finally:
            mx.clear_streams()

    numbers = range(1, len(cuts))
    threads = [threading.Thread(target=follow, args=(n,), name=f"shard {n}") for n in numbers]
    for thread in threads:
        thread.start()
    engine = AsyncEngine(config, worker_id="test")
    engine.rings = rings
    engine.set_memory_limits(*memory_limits or [8 << 30] * len(cuts))
    try:
        await engine.start(group=PipelineSetup(parts[0], rings[0]))
        yield engine
    finally:
        await engine.stop()
        break_ring("the test is over")
        for thread in threads:
            thread.join()
