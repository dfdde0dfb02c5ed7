"""A load counts its steps, by which the controller tells a slow load from a hung one."""

import threading

import mlx.core as mx
from mlx_lm.models import llama

from servicer.config import ModelConfig
from servicer.engine.model_runner.loading import load_weights
from servicer.engine.model_runner.pooling import PoolingRunner
from servicer.processing.served_model import open_model
from servicer.protocol.progress import progress_steps
from tests.support.encoders import write_encoder
from tests.support.engines import collect, running_engine, token_request
from tests.support.pipelines import LAYERS, parts_of, write_split_model
from tests.support.vision_models import write_vision_model

MEMORY_LIMIT = 8 << 30


def tensor_names(folder):
    return [name for path in folder.glob("*.safetensors") for name in mx.load(str(path))]


def steps_of(function, *arguments, **options):
    before = progress_steps()
    function(*arguments, **options)
    return progress_steps() - before


def test_each_tensor_of_a_model_and_its_draft_model_is_a_step(tiny_model):
    folders = [tiny_model(), tiny_model("sliding")]
    config = ModelConfig(model=str(folders[0]), draft_model=str(folders[1]))
    tensors = len(tensor_names(folders[0])) + len(tensor_names(folders[1]))
    assert steps_of(load_weights, folders, config, MEMORY_LIMIT) == tensors


def test_each_tensor_of_a_vision_tower_is_a_step(tmp_path):
    folder = write_vision_model(tmp_path, "qwen3_vl")
    config = ModelConfig(model=str(folder))
    processor = open_model(config).vision_processor
    steps = steps_of(load_weights, [folder], config, MEMORY_LIMIT, vision_processor=processor)
    assert steps == len(tensor_names(folder))


def test_each_tensor_of_a_pipeline_rank_is_a_step(tmp_path):
    folder = write_split_model(tmp_path, "plain")
    last = parts_of(folder, (LAYERS - 1, LAYERS))[1]
    own = [name for name in tensor_names(folder) if f".layers.{LAYERS - 1}." in name]
    steps = steps_of(load_weights, [folder], ModelConfig(model=str(folder)), MEMORY_LIMIT, last)
    assert steps > len(own) > 0


def test_each_tensor_and_warm_up_pass_of_a_pooling_model_is_a_step(tmp_path):
    model = open_model(ModelConfig(model=str(write_encoder(tmp_path))))
    runner = PoolingRunner(tmp_path, model.config, model.encoder)
    assert steps_of(runner.read_weights) == len(tensor_names(tmp_path))
    assert steps_of(runner.warm_up, 8) == 2


async def test_the_count_rises_through_the_self_test_and_warm_up_and_then_stops(
    tiny_model, monkeypatch
):
    counts = []
    original = llama.Model.__call__

    def recording(model, *arguments, **options):
        if threading.current_thread().name == "mlx":
            counts.append(progress_steps())
        return original(model, *arguments, **options)

    monkeypatch.setattr(llama.Model, "__call__", recording)
    async with running_engine(tiny_model()) as engine:
        during_load = list(counts)
        loaded = progress_steps()
        await collect(engine, token_request([5, 6]))
        assert progress_steps() == loaded
    # Two passes may share a count: a step can both prefill and decode.
    assert len(during_load) > 20
    assert max(map(during_load.count, during_load)) <= 2
