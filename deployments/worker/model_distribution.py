"""Gets a worker its model: from its own disk, from another node, or once from the Hub."""

import asyncio
import contextlib
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray

from deployments.controller.placement import ExtraUse
from deployments.nodes import Node, live_nodes, run_on, this_node_id
from servicer.config import ModelConfig
from servicer.models import (
    copies,
    footprint,
    image_processor,
    manifest,
    source,
    tasks,
    weight_files,
)
from servicer.models.copies import LocalModelFiles
from servicer.models.footprint import Footprint, LayerFootprint
from servicer.models.hub import Progress
from servicer.models.layers import ModelPartition
from servicer.models.manifest import Manifest
from servicer.protocol.errors import UnavailableError

ANSWER_TIMEOUT_S = 30
READ_TIMEOUT_S = 120
DIGEST_TIMEOUT_S = 900
WAIT_FOR_DOWNLOADER_S = 5

_weight_bytes = ray.remote(footprint.local_weight_bytes)
_offer = ray.remote(copies.local_model_files)
_read = ray.remote(copies.read_chunk)
_layer_sizes = ray.remote(footprint.local_layer_sizes)
_headers = ray.remote(weight_files.read_headers)


@dataclass(frozen=True, slots=True)
class Origin:
    """The one version of a model that a group runs, and the nodes that have all of it."""

    manifest: Manifest
    holders: list[tuple[Node, LocalModelFiles]]


def use_of_extra(config: ModelConfig) -> ExtraUse | None:
    """None while the model's small files cannot be had, which the catalog reports. This blocks."""
    with contextlib.suppress(UnavailableError):
        if tasks.task_of(folder := source.fetch(config, weights=False), config) != "generate":
            return "needed"
        return "wanted" if image_processor.supports_vision(folder) else "unused"
    return None


async def measure_footprint(config: ModelConfig) -> Footprint:
    """From this disk, the Hub or another node's disk. A size is never guessed."""
    if size := await asyncio.to_thread(footprint.footprint, config):
        return size
    return footprint.footprint_of(config, sum([await _weigh(part) for part in config.parts]))


async def measure_division(config: ModelConfig) -> LayerFootprint | None:
    """None when no disk and not the Hub tells the size of its layers."""
    weights = await asyncio.to_thread(footprint.known_layer_sizes, config)
    if weights is None:
        answers = await _ask(await _other_nodes(), _layer_sizes, config, ANSWER_TIMEOUT_S)
        if not answers:
            return None
        weights = answers[0][1]
    return footprint.layer_footprint_of(
        config, weights, await _weigh(config.draft) if config.draft else 0
    )


async def find_origin(config: ModelConfig) -> Origin:
    """An original comes before a copy, and the Hub last."""
    own = await asyncio.to_thread(copies.local_model_files, config)
    offers = [] if own and not own.is_copy else await _offers(config)
    if own:
        here = [node for node in await asyncio.to_thread(live_nodes) if node.id == this_node_id()]
        offers = sorted([(here[0], own), *offers], key=lambda pair: pair[1].is_copy)
    if not offers:
        if source.is_folder(config.model):
            raise UnavailableError(f"No Mac has the whole of the folder {config.model}.")
        return Origin(await asyncio.to_thread(manifest.from_hub, config), [])
    node, offer = offers[0]
    if offer is own:
        headers = await asyncio.to_thread(weight_files.read_headers, Path(offer.folder))
    else:
        reading = run_on(node.id, _headers, Path(offer.folder))
        headers = await asyncio.wait_for(reading, READ_TIMEOUT_S)
    found = Manifest(sizes=offer.sizes, digests=offer.digests, headers=headers)
    return Origin(found, [pair for pair in offers if pair[1].version == offer.version])


async def obtain_part(
    config: ModelConfig, part: ModelPartition, origin: Origin, report: Progress
) -> Path:
    """A folder with the files of those layers. It fetches no others."""
    names, commit = part.files, part.manifest.commit
    if folder := await asyncio.to_thread(manifest.find_files, config, part.manifest, names):
        return folder
    if commit:
        return await source.download_files(config.model, commit, names, report)
    return await _copy_from_any(config, origin.holders, report, names)


async def _weigh(config: ModelConfig) -> int:
    if known := await asyncio.to_thread(footprint.known_weight_bytes, config):
        return known
    if weights := [size for _, size in await _holders(config)]:
        return max(weights)
    if source.is_folder(config.model):
        await asyncio.to_thread(source.fetch, config, weights=True)  # it names the fault
    raise UnavailableError(
        f"The size of {config.model} is unknown: no Mac has its weights, and the Hub lists none. "
        "Check the name and the connection, or set its `memory`."
    )


async def obtain_model(config: ModelConfig, report: Progress) -> Path:
    if original := await asyncio.to_thread(source.find_local, config, weights=True):
        return original
    while True:
        with _right_to_download(config) as entitled:
            # Asked while the right is held, so that a download which has just ended is seen.
            offers = await _offers(config)
            originals = [(node, offer) for node, offer in offers if not offer.is_copy]
            own = await asyncio.to_thread(copies.local_model_files, config)
            versions = {offer.version for _, offer in originals}
            if own and (own.version in versions or not versions):
                return Path(own.folder)
            if not offers and entitled:
                return await source.download(config, report)
        if offers:
            alike = [pair for pair in offers if pair[1].version in versions or not versions]
            return await _copy_from_any(config, alike, report)
        report(0.0)
        await asyncio.sleep(WAIT_FOR_DOWNLOADER_S)


async def obtain_other_original(failure: str, config: ModelConfig, report: Progress) -> Path:
    """For a node whose files did not load. A mere copy could be of an older model."""
    if originals := [pair for pair in await _offers(config) if not pair[1].is_copy]:
        own = await asyncio.to_thread(copies.local_model_files, config)
        if own and (others := [pair for pair in originals if pair[1].version != own.version]):
            return await _copy_from_any(config, others, report)
    raise UnavailableError(failure)


async def _ask(
    nodes: list[Node], task: Any, config: ModelConfig, timeout_s: float
) -> list[tuple[Node, Any]]:
    """A node that does not answer has nothing to say."""
    asks = [asyncio.wait_for(run_on(node.id, task, config), timeout_s) for node in nodes]
    answers = zip(nodes, await asyncio.gather(*asks, return_exceptions=True), strict=True)
    return [(node, said) for node, said in answers if said and not isinstance(said, BaseException)]


async def _holders(config: ModelConfig) -> list[tuple[Node, int]]:
    """The other nodes that have the weights, with their size."""
    return await _ask(await _other_nodes(), _weight_bytes, config, ANSWER_TIMEOUT_S)


async def _other_nodes() -> list[Node]:
    return [node for node in await asyncio.to_thread(live_nodes) if node.id != this_node_id()]


async def _offers(config: ModelConfig) -> list[tuple[Node, LocalModelFiles]]:
    """Originals first. Only a node that has just answered gets the time to read its files."""
    nodes = [node for node, _ in await _holders(config)]
    offers = await _ask(nodes, _offer, config, DIGEST_TIMEOUT_S)
    return sorted(offers, key=lambda pair: pair[1].is_copy)


async def _copy_from_any(
    config: ModelConfig,
    offers: list[tuple[Node, LocalModelFiles]],
    report: Progress,
    only: list[str] | None = None,
) -> Path:
    causes = []
    for node, offer in offers:
        try:
            read = functools.partial(_read_from, node, offer.folder)
            return await copies.copy_model(config, offer, read, report, only)
        except (UnavailableError, ray.exceptions.RayError, OSError) as error:
            last_line = str(error).strip().rpartition("\n")[2]
            causes.append(f"{node.hostname}: {last_line or type(error).__name__}")
    raise UnavailableError(f"The model {config.model} could not be copied. {' '.join(causes)}")


async def _read_from(node: Node, folder: str, name: str, offset: int) -> bytes:
    reading = run_on(node.id, _read, folder, name, offset)
    return bytes(await asyncio.wait_for(reading, READ_TIMEOUT_S))


@contextlib.contextmanager
def _right_to_download(config: ModelConfig) -> Iterator[bool]:
    """A lock for the whole cluster. Ray frees a placement group's name when its owner dies."""
    try:
        name = f"download {config.model} {config.revision}"
        claim = ray.util.placement_group([{"memory": 1}], name=name)
    except ray.exceptions.RaySystemError:
        yield False
        return
    try:
        yield True
    finally:
        ray.util.remove_placement_group(claim)
