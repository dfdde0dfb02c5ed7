"""The disk tier on the real engine. Whatever happens to its files, the output equals mlx-lm's."""

import asyncio
import functools
import json
import os
import resource
import shutil
import signal
import subprocess
import sys

import mlx.core as mx
import pytest

from servicer.engine.kv_transfer import disk, retention, store
from servicer.protocol.prefix_keys import prefix_keys
from tests.support.engines import (
    KINDS,
    collect,
    is_idle,
    random_prompt,
    reference,
    reference_model,
    running_engine,
    token_request,
)
from tests.support.tiny_models import write_tiny_model
from tests.support.waiting import until

PROMPT = random_prompt(300, seed=1)


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(store, "MAX_KV_CHUNK_TOKENS", 64)


def files():
    return sorted(disk.folder_of("tiny").glob("*"))


def on_disk():
    return sum(path.stat().st_size for path in files())


async def ask(engine, folder, prompt=PROMPT, **fields):
    output = await collect(engine, token_request(prompt, 4, logprobs=0, **fields))
    tokens, rows = reference(folder, prompt, 4)
    assert output.tokens == tokens
    assert [e.logprob for e in output.logprobs] == pytest.approx(rows.max(axis=-1), abs=1e-3)
    await engine.kv_store.finish_writing()
    return output


async def after_a_restart(folder, *prompts, size="1GB", **settings):
    """Run the prompts on a new engine, and return how many tokens of each were cached."""
    async with running_engine(folder, disk_cache_size=size, **settings) as engine:
        return [(await ask(engine, folder, prompt)).cached_tokens for prompt in prompts or [PROMPT]]


@pytest.mark.parametrize("kind", [*KINDS, "mamba"])
async def test_a_conversation_outlives_its_worker_and_writes_only_what_is_new(tiny_model, kind):
    folder = tiny_model(kind)
    async with running_engine(folder, disk_cache_size="1GB") as engine:
        reply = await ask(engine, folder, boundaries=(100, 297))
    first, turn = set(files()), (*PROMPT, *reply.tokens, *random_prompt(20, seed=2))
    async with running_engine(folder, disk_cache_size="1GB") as engine:
        keys = prefix_keys(turn, engine._config.cache_namespace, "")
        # Every whole block, or the last one before each state snapshot.
        assert engine.cached.keys == (set(keys[:18]) if kind == "plain" else {keys[5], keys[17]})
        cached = [(await ask(engine, folder, turn)).cached_tokens]
        new = [json.loads(path.open("rb").readline()) for path in set(files()) - first]
        assert engine.status().load.disk_cache_bytes == on_disk()
    cached += await after_a_restart(folder, (*PROMPT[:100], *random_prompt(20, seed=3)))
    assert cached == ([288, 96] if kind == "plain" else [303, 100])
    assert first < set(files())
    assert min(header["start"] for header in new) == 288
    assert {path.stat().st_mode & 0o777 for path in files()} == {0o600}
    assert disk.folder_of("tiny").stat().st_mode & 0o777 == 0o700


async def test_it_is_off_unless_sized_and_is_emptied_by_a_flush(tiny_model):
    assert (await after_a_restart(tiny_model(), size=0), files()) == ([0], [])
    async with running_engine(tiny_model(), disk_cache_size="1GB") as engine:
        await ask(engine, tiny_model())
        held = on_disk() + engine.status().load.prefix_cache_bytes
        assert (await engine.flush_cache(), files()) == (held, [])
        assert (await ask(engine, tiny_model())).cached_tokens == 0
    assert files()


@pytest.mark.parametrize("kind", ["sliding", "recurrent"])
async def test_a_client_that_leaves_after_one_token_does_not_stop_the_writer(
    tiny_model, kind, caplog
):
    folder = tiny_model(kind)
    async with running_engine(folder, disk_cache_size="1GB") as engine:
        for length in (1, 1, 1, 2, 16, 17):
            await collect(engine, token_request(PROMPT[-length:], 5000), leave_after=3)
            await until(lambda: is_idle(engine))
            await engine.kv_store.finish_writing()
        await ask(engine, folder)
    assert (await after_a_restart(folder), caplog.messages) == ([299], [])


def test_a_server_deletes_the_folders_of_its_removed_models_and_no_others():
    def models_on_disk():
        return [name for name in "abcd" if list(disk.folder_of(name).glob("*"))]

    for name in "abcd":
        disk.folder_of(name).mkdir(parents=True)
        (disk.folder_of(name) / "1.piece").write_text("12345")
    fleet = functools.partial(retention.sweep, "fleet", takes_unowned=True)
    other = functools.partial(retention.sweep, "other", takes_unowned=False)
    assert (other({"b": "", "c": ""}), models_on_disk()) == (0, ["a", "b", "c", "d"])
    # d has no owner, as in release 0.2.
    assert (fleet({"a": "", "b": ""}), models_on_disk()) == (5, ["a", "b", "c"])
    assert (other({"c": ""}), models_on_disk()) == (0, ["a", "b", "c"])
    assert (fleet({"a": ""}), models_on_disk()) == (5, ["a", "c"])
    assert len(list(disk.root_folder().iterdir())) == 4
    # A flush is applied once.
    assert (fleet({"a": "flush"}), models_on_disk()) == (5, ["c"])
    (disk.folder_of("a") / "2.piece").touch()
    other({"a": "", "c": ""})
    assert (fleet({"a": "flush"}), models_on_disk()) == (0, ["a", "c"])


async def test_the_least_recently_used_goes_first_and_from_its_end(tiny_model):
    # A prompt takes 147,456 bytes and its headers, so two and a half fit.
    folder, (old, used, new) = tiny_model(), (random_prompt(300, seed) for seed in range(3))
    await after_a_restart(folder, used, old, used, new, size=390_000)
    assert on_disk() <= 390_000
    assert await after_a_restart(folder, used, new, old) == [288, 288, 128]
    assert await after_a_restart(folder, old, size=100_000) == [192]
    assert on_disk() <= 100_000


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2 + 500] ^= 1
    path.write_bytes(content)


def swap_headers(path):
    other = next(p for p in files() if b'"start":128,' in p.read_bytes())
    path.write_bytes(path.open("rb").readline() + other.read_bytes().partition(b"\n")[2])


DAMAGES = {
    "a flipped bit": flip_a_bit,
    "cut off": lambda path: os.truncate(path, path.stat().st_size - 40),
    "empty": lambda path: path.write_bytes(b""),
    "another's content": swap_headers,
    "another format": lambda path: path.write_bytes(path.read_bytes().replace(b'at":1', b'at":2')),
    "a folder": lambda path: (path.unlink(), path.mkdir()),
}


@pytest.mark.parametrize("kind", ["plain", "recurrent"])
async def test_a_damaged_file_costs_a_recomputation_and_is_written_again(tiny_model, kind):
    folder = tiny_model(kind)
    async with running_engine(folder, disk_cache_size="1GB") as engine:
        await ask(engine, folder)
        for name, damage in DAMAGES.items():
            second = next(p for p in files() if p.is_file() and b'"start":64,' in p.read_bytes())
            damage(second)
            for expected in [64, 288] if kind == "plain" else [0, 299]:
                await asyncio.wrap_future(
                    engine._thread.call(lambda core: core.scheduler.flush_cache())
                )
                assert (await ask(engine, folder)).cached_tokens == expected, name


async def test_other_weights_or_settings_under_the_same_name_hit_nothing(tmp_path):
    folder = write_tiny_model(tmp_path / "model")
    assert [await after_a_restart(folder) for _ in range(2)] == [[0], [288]]
    weights = mx.load(str(path := folder / "model.safetensors"))
    weights["model.layers.0.self_attn.k_proj.weight"] *= -1
    mx.eval(weights)
    mx.save_safetensors(str(path), weights)
    reference_model.cache_clear()
    assert await after_a_restart(folder) == [0]
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({**config, "rope_theta": 500}))
    reference_model.cache_clear()
    assert await after_a_restart(folder) == [0]


async def test_a_full_disk_or_a_lost_folder_fails_no_request(tiny_model, monkeypatch, caplog):
    folder, limits = tiny_model(), resource.getrlimit(resource.RLIMIT_FSIZE)
    write = disk.chunk_file.write

    def write_until_full(*arguments):
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
        try:
            return write(*arguments)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    async with running_engine(folder, disk_cache_size="1GB") as engine:
        with monkeypatch.context() as patch:
            patch.setattr(disk.chunk_file, "write", write_until_full)
            await ask(engine, folder)
            patch.setattr(disk, "MIN_FREE_BYTES", 1 << 60)
            await ask(engine, folder, PROMPT[:20])
        assert (files(), caplog.text.count("cannot be written")) == ([], 1)
        assert "cannot be written: The disk is nearly full" in engine.status().detail
        shutil.rmtree(disk.folder_of("tiny"))
        await ask(engine, folder)
        assert "disk" not in engine.status().detail
    assert await after_a_restart(folder) == [288]


KILLED_WHILE_WRITING = """
import asyncio, os, signal, sys
from pathlib import Path
from servicer.engine.kv_transfer import store
from tests.support.engines import collect, random_prompt, running_engine, token_request

def rename(path, target, whole=Path.rename):
    if b'"start":128,' in path.read_bytes():
        os.truncate(path, 20_000)
        os.kill(os.getpid(), signal.SIGKILL)
    return whole(path, target)

async def main():
    async with running_engine(Path(sys.argv[1]), disk_cache_size="1GB") as engine:
        await collect(engine, token_request(random_prompt(300, seed=1)))

store.MAX_KV_CHUNK_TOKENS, Path.rename = 64, rename
asyncio.run(main())
"""


async def test_a_worker_that_is_killed_while_it_writes_leaves_its_complete_kv_chunks(tiny_model):
    command = [sys.executable, "-c", KILLED_WHILE_WRITING, tiny_model()]
    killed = await asyncio.to_thread(subprocess.run, command, check=False)
    assert killed.returncode == -signal.SIGKILL
    assert sorted(path.suffix for path in files()) == [".partial", ".piece", ".piece"]
    assert await after_a_restart(tiny_model()) == [128]


@pytest.mark.parametrize(("kind", "cached"), [("plain", 288), ("sliding", 299), ("recurrent", 299)])
async def test_the_disk_gives_kv_cache_only_for_the_same_cache_salt(tiny_model, kind, cached):
    folder = tiny_model(kind)
    async with running_engine(folder, disk_cache_size="1GB") as engine:
        await ask(engine, folder, cache_salt="ann")
    async with running_engine(folder, disk_cache_size="1GB") as engine:
        outputs = [await ask(engine, folder, cache_salt=salt) for salt in ("", "bob", "ann")]
    assert [output.cached_tokens for output in outputs] == [0, 0, cached]


def test_without_a_cache_salt_the_keys_are_those_that_release_0_2_wrote():
    assert prefix_keys(range(32), "org/model main auto", "") == [
        17844271650803655119,
        5521661191220965745,
    ]
