import asyncio
import os
import shutil
from pathlib import Path

import pytest

from servicer.config import ModelConfig
from servicer.models import copies, digests, manifest
from servicer.models.stored import remove, stored_models
from servicer.protocol.errors import UnavailableError
from tests.support.native_mistral import write_native_mistral
from tests.support.pipelines import LAYERS, parts_of, write_split_model


class Head:
    """A machine with a model folder that this one lacks."""

    def __init__(self, folder, config):
        self.offer = copies.local_model_files(config)
        self.folder = str(folder.rename(folder.with_name("elsewhere")))
        self.sent = 0
        self.drop_after = None

    async def read(self, name, offset):
        if self.drop_after is not None and self.sent >= self.drop_after:
            raise ConnectionError
        chunk = copies.read_chunk(self.folder, name, offset)
        self.sent += len(chunk)
        return chunk


@pytest.fixture
def config(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(copies, "CHUNK_BYTES", 50_000)
    monkeypatch.setattr(digests, "BLOCK_BYTES", 50_000)
    return ModelConfig(model=str(shutil.copytree(tiny_model(), tmp_path / "model")))


@pytest.fixture
def head(config):
    return Head(Path(config.model), config)


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


async def interrupted_copy(config, head):
    head.drop_after = 200_000
    with pytest.raises(ConnectionError):
        await copies.copy_model(config, head.offer, head.read, lambda progress: None)
    head.drop_after = None


async def test_an_interrupted_copy_is_never_offered_and_goes_on_where_it_stopped(config, head):
    await interrupted_copy(config, head)
    assert copies.local_model_files(config) is None
    progress = []
    folder = await copies.copy_model(config, head.offer, head.read, progress.append)
    assert contents(folder) == contents(head.folder)
    assert head.sent == sum(head.offer.sizes.values())
    assert progress == sorted(progress)
    assert progress[-1] == 1
    offer = copies.local_model_files(config)
    assert (offer.is_copy, offer.version) == (True, head.offer.version)


async def test_a_damaged_file_is_found_and_fetched_again(config, head, tmp_path):
    await interrupted_copy(config, head)
    (partial,) = (tmp_path / "cache").rglob("model.safetensors")
    partial.write_bytes(b"x" + partial.read_bytes()[1:])
    with pytest.raises(UnavailableError, match="wrong checksum"):
        await copies.copy_model(config, head.offer, head.read, lambda progress: None)
    folder = await copies.copy_model(config, head.offer, head.read, lambda progress: None)
    assert contents(folder) == contents(head.folder)


async def test_two_workers_on_one_machine_make_one_copy(config, head):
    copying = [copies.copy_model(config, head.offer, head.read, lambda p: None) for _ in range(2)]
    first, second = await asyncio.gather(*copying)
    assert contents(first) == contents(second) == contents(head.folder)
    assert head.sent == sum(head.offer.sizes.values())


def test_a_version_follows_the_content_and_not_the_time(config):
    weights, first = (
        Path(config.model) / "model.safetensors",
        copies.local_model_files(config).version,
    )
    os.utime(weights, (1, 1))
    assert copies.local_model_files(config).version == first
    weights.write_bytes(weights.read_bytes()[:-1] + b"x")
    assert copies.local_model_files(config).version != first


async def test_a_copy_of_release_0_1_is_kept_and_one_that_is_cut_off_is_replaced(config, head):
    old = shutil.copytree(head.folder, copies.copies_folder_of(config) / "0123456789abcdef")
    assert copies.local_model_files(config).version == head.offer.version
    assert await copies.copy_model(config, head.offer, head.read, print) == old
    assert head.sent == 0

    os.truncate(old / "model.safetensors", 100_000)
    assert copies.local_model_files(config) is None
    folder = await copies.copy_model(config, head.offer, head.read, lambda progress: None)
    assert (contents(folder), old.exists()) == (contents(head.folder), False)


async def test_a_copy_is_listed_by_its_models_name_and_can_be_removed(config, head):
    def listed():
        return [stored for stored in stored_models([]) if stored.model == config.model]

    await interrupted_copy(config, head)
    assert [stored.kind for stored in listed()] == ["partial copy"]
    await copies.copy_model(config, head.offer, head.read, lambda progress: None)
    (stored,) = listed()
    assert (stored.kind, stored.size) == ("copy", sum(head.offer.sizes.values()))
    remove(stored)
    assert (listed(), copies.local_model_files(config)) == ([], None)


async def test_a_shard_copies_only_its_own_files_and_a_whole_copy_goes_on_from_them(
    config, tmp_path
):
    config = ModelConfig(model=str(folder := write_split_model(tmp_path / "split", "plain")))
    part = parts_of(folder, [3, 4, LAYERS])[1]
    head = Head(folder, config)
    own = await copies.copy_model(config, head.offer, head.read, lambda _: None, part.files)
    assert [path.name[6:11] for path in own.glob("*.safetensors")] == ["00003"]
    assert manifest.find_files(config, part.manifest, part.files) == own
    assert copies.local_folder(config) is None

    other = part.manifest.model_copy(update={"digests": dict.fromkeys(part.files, "0")})
    assert not manifest.has_files(own, other, part.files)
    whole = await copies.copy_model(config, head.offer, head.read, lambda _: None)
    assert (contents(whole), head.sent) == (contents(head.folder), sum(head.offer.sizes.values()))


async def test_a_native_mistral_folder_is_copied_whole(config, tmp_path):
    native = config.model_copy(update={"model": str(write_native_mistral(tmp_path / "native"))})
    head = Head(Path(native.model), native)
    folder = await copies.copy_model(native, head.offer, head.read, lambda progress: None)
    assert contents(folder) == contents(head.folder)
    assert copies.local_model_files(native).version == head.offer.version
