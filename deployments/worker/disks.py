"""Lists, fetches and deletes the models on a node's disk, for the `models` commands."""

import asyncio
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait

import ray

from deployments.ray.nodes import in_plain_words, result_on, run_on
from deployments.worker.model_distribution import obtain_files
from servicer.config import ModelConfig
from servicer.models.manifest import Manifest
from servicer.models.stored import StoredModel, remove, stored_models


def list_on(node: str, configs: Sequence[ModelConfig]) -> list[StoredModel]:
    return result_on(node, stored_models, configs)


def delete_on(node: str, stored: StoredModel) -> None:
    result_on(node, remove, stored)


def pull_on(node: str, config: ModelConfig, files: Manifest) -> Iterator[float]:
    """Get the files onto the node, and yield the progress from 0 to 1."""
    with in_plain_words():
        yield from map(ray.get, run_on(node, _pull, config, files))  # type: ignore[call-overload]


def _pull(config: ModelConfig, files: Manifest) -> Iterator[float]:
    """The Ray task of `pull_on`. It avoids `yield from`, which would pass on what Ray sends it."""
    latest = deque[float](maxlen=1)
    with ThreadPoolExecutor(1) as thread:
        pulling = thread.submit(asyncio.run, obtain_files(config, files, latest.append))
        while not wait([pulling], timeout=0.5).done:
            if latest:
                yield latest[-1]
        pulling.result()
