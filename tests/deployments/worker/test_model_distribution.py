"""Where a model's files come from, with other nodes that answer on cue and no Hub."""

import asyncio
from contextlib import nullcontext

import pytest

from deployments.controller.resolver import SlowNodeError
from deployments.controller.runtime import Node
from deployments.worker import model_distribution
from deployments.worker.model_distribution import obtain_files, resolve_files, resolve_revision
from servicer.config import ModelConfig
from servicer.models import manifest
from servicer.models.manifest import LocalManifest
from servicer.protocol.errors import UnavailableError
from tests.support.adapters import write_adapter
from tests.support.drafter_pairs import write_qwen
from tests.support.pipelines import write_split_model
from tests.support.tiny_models import write_tiny_model
from tests.support.vlm_models import CONFIGS, write_vlm_model


class OtherNode:
    """The one other node, which has nothing that this one lacks."""

    is_slow = False

    async def run(self, node, function, *arguments):
        await asyncio.sleep(600 if self.is_slow else 0)
        return function(*arguments)


@pytest.fixture(autouse=True)
def other(monkeypatch, tmp_path):
    other = OtherNode()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr(model_distribution, "live_nodes", lambda: [Node("b", "studio", "", 0)])
    monkeypatch.setattr(model_distribution, "this_node_id", lambda: "a")
    monkeypatch.setattr(model_distribution, "run_on", other.run)
    monkeypatch.setattr(model_distribution, "cluster_lock", lambda name: nullcontext(True))
    monkeypatch.setattr(model_distribution, "ANSWER_TIMEOUT_S", 0.2)
    return other


async def test_a_node_that_is_slow_to_answer_is_named_and_the_hub_is_not_blamed(other):
    config = ModelConfig(model="test/only-on-the-studio")
    with pytest.raises(UnavailableError, match="cannot be downloaded") as answered:
        await resolve_revision(config, "code")
    assert not isinstance(answered.value, SlowNodeError)
    other.is_slow = True
    with pytest.raises(SlowNodeError, match=r"^studio did not say in time") as slow:
        await resolve_revision(config, "code")
    assert "Hub" not in str(slow.value)


async def test_a_slow_node_is_no_fault_of_an_adapter(other, tmp_path):
    base, gone = write_tiny_model(tmp_path / "model"), tmp_path / "only-on-the-studio"
    config = ModelConfig(model=str(base), adapters={"tuned": str(gone)})
    assert list((await resolve_revision(config, "code")).adapter_faults) == ["tuned"]
    other.is_slow = True
    with pytest.raises(SlowNodeError, match="only-on-the-studio"):
        await resolve_revision(config, "code")


async def test_a_worker_asks_a_slow_node_again_for_an_adapter(other, tmp_path, monkeypatch):
    base, folder = write_tiny_model(tmp_path / "model"), tmp_path / "tuned"
    write_adapter(folder, base)
    config = ModelConfig(model=str(base), adapters={"tuned": str(folder)})
    adapter = (await resolve_revision(config, "code")).adapters["tuned"]
    theirs, other.is_slow = folder.rename(tmp_path / "on the studio"), True
    with pytest.raises(SlowNodeError):
        await model_distribution.obtain_adapter(adapter)

    async def slow_once(node, function, *arguments):
        was_slow, other.is_slow = other.is_slow, False
        await asyncio.sleep(600 if was_slow else 0)
        return theirs if function is manifest.find_files else function(*arguments)

    monkeypatch.setattr(model_distribution, "run_on", slow_once)
    copy = await model_distribution.obtain_adapter(adapter)
    weights = "adapters.safetensors"
    assert (copy / weights).read_bytes() == (theirs / weights).read_bytes()


async def test_a_copy_that_stalls_is_told_from_one_that_is_wrong(other, tmp_path, monkeypatch):
    folder = write_tiny_model(tmp_path / "model")
    config = ModelConfig(model=str(folder))
    files = await resolve_files(config)
    with pytest.raises(UnavailableError, match="No such file") as wrong:
        await copy_from(tmp_path / "elsewhere", config, files, None)
    assert not isinstance(wrong.value, SlowNodeError)
    other.is_slow = True
    monkeypatch.setattr(model_distribution, "READ_TIMEOUT_S", 0.1)
    with pytest.raises(SlowNodeError, match="studio: TimeoutError"):
        await copy_from(folder, config, files, None)


async def test_a_revision_is_its_files_content_and_no_other_files_stand_in_for_it(other, tmp_path):
    folder = write_tiny_model(tmp_path / "model")
    config = ModelConfig(model=str(folder))
    first = await resolve_revision(config, "code")
    (folder / "model.safetensors").touch()
    assert await resolve_revision(config, "code") == first
    assert await obtain_files(config, first.manifests[0], print) == folder

    with (folder / "model.safetensors").open("r+b") as weights:
        weights.seek(-4, 2)
        weights.write(b"\1\2\3\4")
    second = await resolve_revision(config, "code")
    assert first.id != second.id
    assert first.key != second.key
    with pytest.raises(UnavailableError, match="No Mac has the files"):
        await obtain_files(config, first.manifests[0], print)
    other.is_slow = True
    with pytest.raises(SlowNodeError, match="studio did not say"):
        await obtain_files(config, first.manifests[0], print)


async def test_a_revision_has_its_sizes_whole_and_by_layer(tmp_path):
    folder = write_split_model(tmp_path / "model", "plain")
    found = await resolve_revision(ModelConfig(model=str(folder), memory="21GiB"), "code")
    weights = sum(path.stat().st_size for path in folder.glob("*.safetensors"))
    sizes = found.layer_footprint.weights
    assert (found.footprint.minimum, len(sizes.per_layer)) == (21 << 30, 7)
    assert sum(sizes.per_layer) + sizes.other == pytest.approx(weights, rel=0.05)


async def test_a_revision_says_how_it_depends_on_the_extra(tmp_path):
    write_vlm_model(tmp_path / "needed", CONFIGS["deepseek_v4"])
    write_qwen(tmp_path / "wanted")
    write_qwen(tmp_path / "unused", has_head=False)
    for use in ("needed", "wanted", "unused"):
        revision = await resolve_revision(ModelConfig(model=str(tmp_path / use)), "code")
        assert revision.extra == use


async def test_the_newest_copy_stands_in_for_an_original_unless_a_node_is_silent(
    other, monkeypatch
):
    copies = iter([LocalManifest("older", 1), LocalManifest("newer", 2), LocalManifest("older", 1)])
    monkeypatch.setattr(manifest, "local_manifest", lambda config: next(copies))
    assert await resolve_files(ModelConfig(model="test/copied")) == "newer"
    other.is_slow = True
    with pytest.raises(SlowNodeError):
        await resolve_files(ModelConfig(model="test/copied"))


async def test_a_tokenizers_folder_outlasts_the_completion_of_its_copy(tmp_path):
    folder = write_tiny_model(tmp_path / "model")
    config = ModelConfig(model=str(folder))
    files, original = await resolve_files(config), folder.rename(tmp_path / "on another Mac")
    await copy_from(original, config, files, files.small_files)
    model = await model_distribution.open_revision(config, files)
    await copy_from(original, config, files, None)
    assert sorted(path.name for path in model.facts.folder.iterdir()) == sorted(files.small_files)


async def test_revisions_share_a_tokenizer_only_while_their_files_are_the_same(tmp_path):
    async def tokenizer(**settings):
        config = ModelConfig(model=str(tmp_path), **settings)
        model = await model_distribution.open_revision(config, await resolve_files(config))
        return model.tokenizer

    write_tiny_model(tmp_path)
    first = await tokenizer()
    assert await tokenizer(max_batch_size=2) is first
    assert await tokenizer(trust_remote_code=True) is not first
    (tmp_path / "chat_template.jinja").write_text("{{ messages[0].content }}!")
    assert (await tokenizer()).wrapper.chat_template == "{{ messages[0].content }}!"


async def test_a_split_model_is_resolved_from_a_ranks_files_when_no_mac_has_it_whole(tmp_path):
    folder = write_split_model(tmp_path / "model", "sliding")
    config = ModelConfig(model=str(folder))
    files, original = await resolve_files(config), folder.rename(tmp_path / "on the lost Mac")
    await copy_from(original, config, files, files.small_files)
    with pytest.raises(UnavailableError, match="does not exist"):
        await resolve_files(config)
    part = [*files.small_files, "model-00001-of-00005.safetensors"]
    await copy_from(original, config, files, part)
    assert await resolve_files(config) == files


async def copy_from(folder, config, files, names):
    holders = [(Node("b", "studio", "", 0), folder)]
    await model_distribution._copy_from_any(
        config, files, names or list(files.sizes), print, holders
    )
