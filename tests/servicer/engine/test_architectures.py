"""Every architecture gives mlx-lm's logprobs, whichever paths it gets."""

import functools
import importlib
import json
import os
from pathlib import Path

import mlx.core as mx
import pytest
from mlx_lm.models import llama
from mlx_lm.models.cache import make_prompt_cache

from servicer.config import ModelConfig
from servicer.engine.model_runner import device
from servicer.engine.model_runner.fast_paths import run_self_test
from servicer.engine.model_runner.forward_context import ForwardContext
from servicer.engine.model_runner.loading import load_weights
from servicer.engine.model_runner.self_test import NOT_PROVEN
from servicer.engine.model_runner.splitting import build_stage, check_stage
from servicer.models.footprint import local_layer_sizes
from servicer.protocol.errors import UnavailableError
from tests.support.architectures import check, draft_wrongly
from tests.support.engines import (
    random_prompt,
    reference_model,
)
from tests.support.pipelines import running_pipeline
from tests.support.tiny_models import ARCHITECTURES, in_precision, make_model, save_model

FILE = os.environ.get("MLX_FLEET_ARCHITECTURES")
CONFIGS = {f"own-{kind}": make_model(kind)[1] for kind in ARCHITECTURES}
CONFIGS |= json.loads(Path(FILE).read_text()) if FILE else {}
MANUAL = (Path(__file__).parents[3] / "docs/model-support.md").read_text()
NEEDS_EACH_KIND = "Refused if a Mac would lack one kind of layer"
SPLITTING = (Path(__file__).parents[3] / "docs/splitting.md").read_text()


@pytest.fixture(autouse=True)
def wrong_drafts(monkeypatch):
    draft_wrongly(monkeypatch)


def write_model(folder, config, precision="float32"):
    """Save a model with random weights, and return its number of layers."""
    module = importlib.import_module(f"mlx_lm.models.{config['model_type']}")
    mx.random.seed(0)
    model = module.Model(module.ModelArgs.from_dict(json.loads(json.dumps(config))))
    save_model(folder, model, in_precision(model, config, precision))
    return len(model.layers)


def is_listed_as_unsplit(config, row="Refused"):
    (line,) = (line for line in SPLITTING.splitlines() if line.startswith(f"| {row} |"))
    return f"`{config['model_type']}`" in line


def assert_same_logits(folder, stages):
    tokens = mx.array([random_prompt(40, seed=1)])
    held = [stage.make_cache() for stage in stages]
    whole = reference_model(folder)
    cache = make_prompt_cache(whole)
    for inputs in mx.split(tokens, [25, 38, 39], axis=1):

        def later_stages(hidden, inputs=inputs):
            for stage, own in zip(stages[1:], held[1:], strict=True):
                hidden = stage.run_later(ForwardContext(inputs, own), hidden)
            return hidden

        logits = stages[0].run_first(ForwardContext(inputs, held[0]), later_stages)
        assert mx.allclose(logits, whole(inputs, cache=cache), atol=1e-5)


@pytest.mark.parametrize("name", CONFIGS)
def test_each_layer_on_a_rank_of_its_own_gives_the_same_logits_or_is_refused(name, tmp_path):
    count = write_model(tmp_path, config := CONFIGS[name])
    settings = ModelConfig(model=str(tmp_path))
    if is_listed_as_unsplit(config):
        with pytest.raises(UnavailableError, match=f"cannot be split.*in {config['model_type']},"):
            build_stage(tmp_path, settings, range(1), count)
        return
    assert len(local_layer_sizes(settings).per_layer) == count
    stages = [build_stage(tmp_path, settings, range(n, n + 1), count) for n in range(count)]
    if is_listed_as_unsplit(config, NEEDS_EACH_KIND):
        with pytest.raises(UnavailableError, match=f"cannot be split.*in {config['model_type']},"):
            [check_stage(stage, tmp_path, settings) for stage in stages]
        halves = range(count // 2), range(count // 2, count)
        stages = [build_stage(tmp_path, settings, layers, count) for layers in halves]
    for stage in stages:
        check_stage(stage, tmp_path, settings)
    assert_same_logits(tmp_path, stages)


def test_a_model_is_refused_for_its_wiring_and_not_its_name(tmp_path):
    if "gemma4" not in CONFIGS:
        pytest.skip("MLX_FLEET_ARCHITECTURES is not set")
    config = json.loads(json.dumps(CONFIGS["gemma4"]))
    # As in the large Gemma 4 models.
    config["text_config"] |= {"num_kv_shared_layers": 0, "hidden_size_per_layer_input": 0}
    count = write_model(tmp_path, config)
    settings = ModelConfig(model=str(tmp_path))
    assert_same_logits(
        tmp_path, [build_stage(tmp_path, settings, range(n, n + 1), count) for n in range(count)]
    )


@pytest.mark.long
@pytest.mark.parametrize("name", [n for n in CONFIGS if not is_listed_as_unsplit(CONFIGS[n])])
async def test_a_split_engine_gives_mlx_lms_logprobs_too(name, tmp_path):
    count = write_model(tmp_path, CONFIGS[name])
    ends = [count // 2] if is_listed_as_unsplit(CONFIGS[name], NEEDS_EACH_KIND) else [1, 2]
    cuts = [*(end for end in ends if end < count), count]
    await check(tmp_path, functools.partial(running_pipeline, cuts=cuts))


@pytest.mark.parametrize("name", CONFIGS)
async def test_logprobs_are_mlx_lms_alone_among_unlike_rows_and_from_the_cache(name, tmp_path):
    write_model(tmp_path, config := CONFIGS[name])
    assert_listed(config, await check(tmp_path))


def assert_listed(config, capabilities):
    path = "packed" if capabilities.packs else capabilities.decoding
    (row,) = (line for line in MANUAL.splitlines() if line.startswith(f"| {path.capitalize()} |"))
    assert f"`{config['model_type']}`" in row
    assert (capabilities.verifies, capabilities.portable) == (
        config["model_type"] != "llama4",
        True,
    )


@pytest.mark.parametrize("precision", ["bfloat16", pytest.param("4-bit", marks=pytest.mark.long)])
@pytest.mark.parametrize(
    "name",
    [n if n.startswith("own-") else pytest.param(n, marks=pytest.mark.long) for n in CONFIGS],
)
def test_the_self_test_finds_the_same_paths_at_a_macs_precision(
    name, precision, tmp_path, macs_precision
):
    if (name, precision) == ("afm7", "4-bit"):
        pytest.skip("mlx-lm cannot quantise it")
    write_model(tmp_path, config := CONFIGS[name], precision)
    settings = ModelConfig(model=str(tmp_path))
    weights = load_weights([tmp_path], settings, 8 << 30)
    assert not device.is_float32(weights.model.parameters())
    found = run_self_test(weights.model, settings, weights.proven, is_partial=False).capabilities
    assert_listed(config, found)
    assert (NOT_PROVEN in found.notes, found.rollbacks) == (False, weights.proven.rollbacks)


async def test_a_fast_path_that_is_silently_wrong_is_not_taken(tiny_model, monkeypatch):
    original = llama.Model.__call__

    def leaks_between_rows(model, inputs, cache=None):
        logits = original(model, inputs, cache=cache)
        return logits + 0.1 * (logits.mean(axis=0) - logits)

    monkeypatch.setattr(llama.Model, "__call__", leaks_between_rows)
    assert (await check(tiny_model())).decoding == "single"
