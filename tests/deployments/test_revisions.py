"""Changes of a model's files and settings on the real cluster."""

import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

import mlx_fleet
from mlx_fleet.cli.errors import CommandError
from tests.support.engines import reference
from tests.support.streams import GREEDY
from tests.support.tiny_models import write_tiny_model
from tests.support.waiting import wait_until

PROMPT = [5, 6, 7]
ON_LEFT = {"name": "own", "nodes": ["left"], "memory": "1GiB", "speculation": False}


@pytest.fixture(scope="module", autouse=True)
def first_config_afterwards(cluster, fleet_args):
    yield
    cluster.deploy(fleet_args)
    names = [model["name"] for model in fleet_args["models"]]
    wait_until(lambda: [model["name"] for model in cluster.status()["models"]] == names)


@pytest.fixture
def weights(tmp_path):
    """Two models of one shape, each with its greedy answer."""
    folders = [write_tiny_model(tmp_path / str(seed), seed=seed) for seed in (1, 2)]
    answers = [reference(folder, PROMPT, 12)[0] for folder in folders]
    assert answers[0] != answers[1]
    return list(zip(folders, answers, strict=True))


def answer(fleet):
    return fleet.client.generate(PROMPT, model="own", max_tokens=12, **GREEDY)


def revision_of(fleet):
    return next(model for model in fleet.status()["models"] if model["name"] == "own")["revision"]


@pytest.mark.long
def test_two_macs_that_have_different_commits_give_one_answer(fleet, reload, weights):
    for node, (folder, _) in zip(("left", "right"), weights, strict=True):
        fleet.give_model(node, "test/commits", folder, commit=folder.name * 40)
    reload({**ON_LEFT, "model": "test/commits", "nodes": ["left", "right"], "min_replicas": 2})
    answers = set()
    for home, away in (("left", "right"), ("right", "left")):
        fleet.wait_for("own", {"left", "right"})
        with fleet.served_only_by("own", home, freeze=away):
            answers.add(tuple(answer(fleet).token_ids))
    assert answers in ({tuple(own)} for _, own in weights)


@pytest.mark.long
def test_new_weights_in_the_same_folder_are_rolled_out_and_a_paused_stream_ends_on_the_old(
    fleet, reload, weights, tmp_path
):
    (old, old_answer), (new, new_answer) = weights
    model = {**ON_LEFT, "model": str(folder := shutil.copytree(old, tmp_path / "served"))}
    reload(model)
    assert answer(fleet).token_ids == old_answer
    assert "unchanged" in reload(model, dry_run=True)

    body = {"model": "own", "prompt": PROMPT, "n": 16, "max_tokens": 1500, **GREEDY}
    body |= {"logprobs": 20, "stream": True}
    url, texts = f"{fleet.url}/v1/completions", [""] * 16
    expected = fleet.client.generate(PROMPT, model="own", max_tokens=1500, **GREEDY).text
    start = fleet.status()["generated_tokens"]
    with (
        httpx.stream("POST", url, json=body, trust_env=False, timeout=120) as paused,
        ThreadPoolExecutor(1) as pool,
    ):
        fleet.wait_until_paused("own")
        assert fleet.status()["generated_tokens"] - start < 16 * 1500
        shutil.copy(new / "model.safetensors", folder)
        assert "own: its files have changed" in reload(model, dry_run=True)
        before = revision_of(fleet)
        reloading = pool.submit(reload, model)
        wait_until(lambda: answer(fleet).token_ids == new_answer)
        for line in paused.iter_lines():
            if line.startswith("data: {"):
                for choice in json.loads(line.removeprefix("data: "))["choices"]:
                    texts[choice["index"]] += choice["text"]
        assert "Done." in reloading.result()
    assert texts == [expected] * 16
    after = revision_of(fleet)
    assert before["serving"] == before["wanted"] != after["serving"] == after["wanted"]


@pytest.mark.long
def test_a_longer_context_is_refused_or_answered_in_full_while_it_is_rolled_out(fleet, reload):
    model, over = {**ON_LEFT, "model": "test/tiny"}, threading.Event()
    reload({**model, "max_context_length": 64})

    def keep_asking():
        seen = []
        while not (over.is_set() and seen[-1]):
            try:
                output = fleet.client.generate([5] * 100, model="own", max_tokens=8, **GREEDY)
                seen.append(len(output.token_ids))
            except mlx_fleet.ContextLengthError:
                seen.append(0)
            over.wait(0.1)
        return seen

    with ThreadPoolExecutor(1) as pool:
        asking = pool.submit(keep_asking)
        try:
            reload({**model, "max_context_length": 200})
        finally:
            over.set()
    assert asking.result() == sorted(asking.result())
    assert set(asking.result()) == {0, 8}


@pytest.mark.long
def test_a_failed_swap_shows_in_the_status_and_the_dry_run_and_a_hung_load_holds_up_no_reload(
    fleet, reload, weights, tmp_path
):
    (good, good_answer), (spoilt, _) = weights
    reload({**ON_LEFT, "model": str(good)})
    serving = revision_of(fleet)["serving"]
    absent = {**ON_LEFT, "model": str(tmp_path / "absent")}
    assert "absent does not exist" in reload(absent, dry_run=True)

    config = json.loads((spoilt / "config.json").read_text())
    (spoilt / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 9}))
    model = {**ON_LEFT, "model": str(spoilt)}
    with pytest.raises(CommandError, match="own did not follow it"):
        reload(model)
    shown = revision_of(fleet)
    assert serving == shown["serving"] != shown["wanted"]
    assert "left failed: mlx-lm cannot load" in shown["reason"]
    planned = reload(model, dry_run=True)
    assert f"(revision {serving} -> {shown['wanted']})" in planned
    assert "unchanged" not in planned
    assert answer(fleet).token_ids == good_answer

    (spoilt / "config.json").write_text(json.dumps(config | {"model_file": "hang.py"}))
    (spoilt / "hang.py").write_text("import threading\nthreading.Event().wait()\n")
    hung = {**ON_LEFT, "name": "hung", "model": str(spoilt), "trust_remote_code": True}
    fleet.deploy(reload.args(hung))
    wait_until(lambda: fleet.workers("hung"))
    assert "own on left: serving" in reload(hung, {**ON_LEFT, "model": "test/tiny"})
    assert fleet.workers("hung")["left"]["state"] == "loading"
    reload()
