"""One cluster of three nodes for every test here that needs Ray."""

import contextlib
import shutil
from pathlib import Path

import pytest

from servicer.config import CPU_MODEL, ModelConfig
from servicer.models.source import fetch
from tests.support.commands import invoke
from tests.support.fleet import running_fleet
from tests.support.mlx_engine_contract import KEY
from tests.support.trained_model import model_for_cases

ON_DEMAND = {"min_replicas": 0, "scale_up_delay_s": 0, "scale_down_delay_s": 4}
# The head offers 8 GiB and the others 20, so the first and the last two models fit anywhere.
MODELS = [
    {"model": "test/qwen3", "name": "qwen3", "memory": "1GiB", "max_replicas": 1},
    {
        "model": "test/tiny",
        "name": "tiny",
        "memory": "9GiB",
        "min_replicas": "all",
        "disk_cache_size": "20MB",
        # Its greedy streams must still be running when a fault strikes.
        "speculation": False,
    },
    {
        "model": "test/tiny",
        "name": "elastic",
        "memory": "8.1GiB",
        "target_requests_per_replica": 1,
        **ON_DEMAND,
    },
    {"model": "test/tiny", "name": "huge", "memory": "500GiB"},
    {"model": "test/smol", "name": "smol", "memory": "1GiB", "max_replicas": 1, **ON_DEMAND},
    {"model": "test/broken", "name": "broken", "nodes": ["head"], **ON_DEMAND},
]
_running = contextlib.ExitStack()


@pytest.fixture(scope="session")
def fleet_args():
    return {"models": MODELS, "api_keys": [KEY], "enable_request_statistics": True}


@pytest.fixture(scope="session")
def cluster(fleet_args, tiny_model, tmp_path_factory):
    broken = shutil.copytree(tiny_model(), tmp_path_factory.mktemp("broken") / "model")
    (broken / "model.safetensors").write_bytes(b"not weights")
    sources = {
        "qwen3": model_for_cases(),
        "tiny": tiny_model(),
        "smol": CPU_MODEL,
        "broken": broken,
    }
    folders = {n: fetch(ModelConfig(model=str(s)), weights=True) for n, s in sources.items()}
    with _running:
        fleet = _running.enter_context(running_fleet())
        # Only the head has the models, so every other node must copy them.
        for name, folder in folders.items():
            fleet.give_model("head", f"test/{name}", Path(folder))
        fleet.add_node("head", memory_gib=8)
        fleet.add_node("left", memory_gib=20)
        fleet.add_node("right", memory_gib=20)
        fleet.deploy(fleet_args)
        yield fleet


@pytest.hookimpl(trylast=True)
def pytest_runtest_teardown(item, nextitem):
    # Even an idle cluster slows the tests that follow.
    if "cluster" in item.fixturenames and nextitem and "cluster" not in nextitem.fixturenames:
        _running.close()


@pytest.fixture
def fleet(cluster):
    """The cluster, with "tiny" serving on both large nodes."""
    for node in filter(cluster.has_lost, ("left", "right")):
        cluster.add_node(node, memory_gib=20)
    cluster.wait_for("tiny", {"left", "right"})
    return cluster


@pytest.fixture
def reload(fleet, fleet_args):
    """Reloads the cluster's first config with other models beside "tiny" and "qwen3"."""
    kept = [model for model in fleet_args["models"] if model["name"] in ("tiny", "qwen3")]

    def reload(*models, dry_run=False, **args):
        path = fleet.write_config(reload.args(*models) | args)
        return invoke("reload", path, *(["--dry-run"] if dry_run else []))

    reload.args = lambda *models: {**fleet_args, "models": [*kept, *models]}
    return reload
