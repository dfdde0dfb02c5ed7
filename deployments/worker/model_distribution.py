"""Resolves a model to the exact content of its files, and gets those files onto a node.

A node takes them from its own disk, from another node, or from the Hub, where only one downloads.
"""

import asyncio
import contextlib
import functools
import math
import shutil
import weakref
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

import ray

from deployments.controller.resolver import SlowNodeError
from deployments.controller.runtime import Node
from deployments.ray.nodes import cluster_lock, live_nodes, run_on, this_node_id
from deployments.spec import ExtraUse, ModelRevision
from servicer.config import ModelConfig
from servicer.machine import machine_name
from servicer.models import adapters, architecture, copies, drafters, footprint, manifest, source
from servicer.models.digests import cache_folder, short_hash
from servicer.models.facts import read_config
from servicer.models.hub import Progress
from servicer.models.manifest import Manifest
from servicer.models.tokenizer import Tokenizer
from servicer.processing.served_model import ServedModel, open_model
from servicer.protocol.adapters import Adapter, usable
from servicer.protocol.errors import UnavailableError
from servicer.protocol.progress import note_progress

T = TypeVar("T")

ANSWER_TIMEOUT_S = 30
READ_TIMEOUT_S = 120
# A node that has answered gets this long to hash files that it has not seen before.
DIGEST_TIMEOUT_S = 900
WAIT_FOR_DOWNLOADER_S = 5
ADAPTER_TRIES = 4
# A copy that no worker needs yet leaves this much of a disk free, or a tenth of a small one.
SPARE_DISK_BYTES = 20 << 30
# A read of another node's file ends so when that node is slow or lost, whatever the file is.
_NO_ANSWER = (
    TimeoutError,
    ray.exceptions.NodeDiedError,
    ray.exceptions.WorkerCrashedError,
    ray.exceptions.TaskUnschedulableError,
    ray.exceptions.ObjectLostError,
)

# By the files' digest and `trust_remote_code`. A tokenizer is large and slow to load, so a new
# setting or adapter keeps it, and models of the same files share it.
_tokenizers = weakref.WeakValueDictionary[tuple[str, bool], Tokenizer]()


async def resolve_revision(config: ModelConfig, code: str) -> ModelRevision:
    """Read the model's files as they are now. This raises if its tokenizer does not open."""
    manifests = tuple([await resolve_files(part) for part in config.parts])
    model = await open_revision(config, manifests[0])
    found = {name: await _resolve_adapter(config, name) for name in config.adapters}
    folder = model.facts.folder
    sizes = await asyncio.to_thread(footprint.measure, config, manifests, folder, usable(found))
    extra = await asyncio.to_thread(_use_of_the_extra, model, manifests[0])
    return ModelRevision(config, manifests, code, *sizes, extra, found)


async def _resolve_adapter(base: ModelConfig, name: str) -> Adapter | str:
    """The adapter's files as they are now, or why they cannot be served. The base serves anyway.

    A slow node is no fault of the adapter, whose requests must then wait and not be refused.
    """
    config = adapters.source_config(name, base.adapters[name])
    try:
        files = await resolve_files(config)
        folder = await _obtain_small_files(config, files)
        return await asyncio.to_thread(adapters.describe_adapter, base, name, folder, files)
    except SlowNodeError:
        raise
    except Exception as error:
        return str(error) or repr(error)


async def obtain_adapter(adapter: Adapter) -> Path:
    """The adapter's folder on this node. A request waits for it, so a slow node is asked again."""
    obtain = functools.partial(obtain_files, *adapters.files_of(adapter), lambda progress: None)
    for _ in range(ADAPTER_TRIES - 1):
        with contextlib.suppress(SlowNodeError):
            return await obtain()
    return await obtain()


def _use_of_the_extra(model: ServedModel, files: Manifest) -> ExtraUse:
    folder = model.facts.folder
    if model.task != "generate" or architecture.needs_mlx_vlm(read_config(folder)):
        return "needed"
    has_tower = model.vision_processor or model.vision_unsupported_reason
    may_have_drafter = model.config.draft_model or drafters.has_mtp_head(folder, files.headers)
    return "wanted" if has_tower or may_have_drafter else "unused"


async def resolve_files(config: ModelConfig) -> Manifest:
    """The files that a model's name stands for.

    They are this node's own, else another node's own, else the newest copy, else the Hub's.
    """
    own = await asyncio.to_thread(manifest.local_manifest, config)
    if own and own.copied_at is None:
        return own.manifest
    answers, silent = await _ask_other_nodes(manifest.local_manifest, config)
    found = [held for held in (own, *(answer for _, answer in answers)) if held]
    best = max(found, key=lambda held: held.copied_at or math.inf, default=None)
    if best and best.copied_at and silent:
        raise _slow_nodes(config, silent)  # it may have the original, and the copy be outdated
    if best:
        return best.manifest
    try:
        return await asyncio.to_thread(manifest.from_source, config)
    except UnavailableError:
        if silent:
            raise _slow_nodes(config, silent) from None
        # The ranks of a split model may have its files between them.
        if noted := await asyncio.to_thread(manifest.of_partial_copy, config):
            return noted
        if answers_of_ranks := (await _ask_other_nodes(manifest.of_partial_copy, config))[0]:
            return answers_of_ranks[0][1]
        raise


def prefetch(revision: ModelRevision) -> None:
    """Get a revision's files onto this node, unless that would nearly fill its disk."""
    models = zip(revision.config.parts, revision.manifests, strict=True)
    for part, files in (*models, *map(adapters.files_of, usable(revision.adapters))):
        if manifest.find_files(part, files, list(files.sizes)):
            continue
        cache_folder().mkdir(parents=True, exist_ok=True)
        disk = shutil.disk_usage(cache_folder())
        if disk.free - sum(files.sizes.values()) < min(SPARE_DISK_BYTES, disk.total // 10):
            raise UnavailableError(f"The disk of {machine_name()} has too little room.")
        asyncio.run(obtain_files(part, files, lambda progress: None))


async def open_revision(config: ModelConfig, files: Manifest) -> ServedModel:
    """Open the tokenizer and the other small files of a revision. No weights are fetched."""
    folder = await _obtain_small_files(config, files)
    local = config.model_copy(update={"model": str(folder)})
    key = files.version, config.trust_remote_code
    model = await asyncio.to_thread(open_model, local, _tokenizers.get(key))
    if model.optional_tokenizer:
        _tokenizers[key] = model.optional_tokenizer
    return replace(model, config=config, manifest=files)


async def _obtain_small_files(config: ModelConfig, files: Manifest) -> Path:
    """A folder that stays where it is, though a worker here may complete the copy at any time."""
    while True:
        folder = await obtain_files(config, files, lambda progress: None, files.small_files)
        if folder != copies.partial_folder(config, files.version):
            return folder
        try:
            return await asyncio.to_thread(
                copies.keep_small_files, config, folder, files.small_files
            )
        except FileNotFoundError:
            if folder.exists():
                raise


async def obtain_files(
    config: ModelConfig, files: Manifest, report: Progress, names: list[str] | None = None
) -> Path:
    """A folder on this node with exactly those files of the manifest, or with all of them."""
    wanted = list(files.sizes) if names is None else names

    def on_progress(progress: float) -> None:
        note_progress()
        report(progress)

    while not (folder := await asyncio.to_thread(manifest.find_files, config, files, wanted)):
        lock = f"download {config.model} {files.version} {short_hash(str(wanted))}"
        async with cluster_lock(lock) as may_download:
            # Asked while the lock is held, so that a download which has just ended is seen.
            holders, silent = await _ask_other_nodes(manifest.find_files, config, files, wanted)
            if not holders and may_download:
                return await _download(config, files, wanted, on_progress, silent)
        if holders:
            return await _copy_from_any(config, files, wanted, on_progress, holders)
        on_progress(0.0)
        await asyncio.sleep(WAIT_FOR_DOWNLOADER_S)
    return folder


async def _download(
    config: ModelConfig, files: Manifest, names: list[str], report: Progress, silent: list[str]
) -> Path:
    try:
        if files.commit:
            folder = await source.download_files(config.model, files.commit, names, report)
            if await asyncio.to_thread(manifest.has_files, folder, files, names):
                return folder
        raise UnavailableError(f"No Mac has the files that {config.model} had when it was read.")
    except UnavailableError:
        if silent:
            raise _slow_nodes(config, silent) from None
        raise


def _slow_nodes(config: ModelConfig, names: list[str]) -> SlowNodeError:
    return SlowNodeError(
        f"{' and '.join(names)} did not say in time whether it has {config.model}. "
        "It will be asked again."
    )


async def _ask_other_nodes(
    function: Callable[..., T | None], *args: object
) -> tuple[list[tuple[Node, T]], list[str]]:
    """The answers that are not None, and the names of the nodes that gave no answer."""

    async def ask(node: Node) -> T | None:
        # A new process imports a task's module first, and this one's is small.
        await asyncio.wait_for(run_on(node.id, machine_name), ANSWER_TIMEOUT_S)
        return await asyncio.wait_for(run_on(node.id, function, *args), DIGEST_TIMEOUT_S)

    nodes = [node for node in await asyncio.to_thread(live_nodes) if node.id != this_node_id()]
    asking = asyncio.gather(*map(ask, nodes), return_exceptions=True)
    while not (await asyncio.wait([asking], timeout=1))[0]:
        note_progress()  # these calls have deadlines of their own
    answers, silent = [], []
    for node, answer in zip(nodes, asking.result(), strict=True):
        if isinstance(answer, BaseException):
            silent.append(node.name)
        elif answer is not None:
            answers.append((node, answer))
    return answers, silent


async def _copy_from_any(
    config: ModelConfig,
    files: Manifest,
    names: list[str],
    report: Progress,
    holders: list[tuple[Node, Path]],
) -> Path:
    async def read(node: Node, folder: Path, name: str, offset: int) -> bytes:
        reading = run_on(node.id, copies.read_chunk, str(folder), name, offset)
        return await asyncio.wait_for(reading, READ_TIMEOUT_S)

    causes, kind = [], UnavailableError
    for node, folder in holders:
        try:
            theirs = copies.LocalModelFiles(str(folder), files.sizes, files.digests, is_copy=False)
            reader = functools.partial(read, node, folder)
            copy = await copies.copy_model(config, theirs, reader, report, names)
            if copy.suffix == copies.PARTIAL and {*names} - {*files.small_files}:
                await asyncio.to_thread(manifest.note_partial_copy, config, files)
            return copy
        except (UnavailableError, ray.exceptions.RayError, OSError) as error:
            last_line = str(error).strip().rpartition("\n")[2]
            causes.append(f"{node.name}: {last_line or type(error).__name__}")
            if isinstance(error, _NO_ANSWER):
                kind = SlowNodeError
    raise kind(f"The model {config.model} could not be copied. {' '.join(causes)}")
