"""Lists, fetches and deletes the models on a node's disk, from any process of the cluster."""

import asyncio
import contextlib
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait

import ray

from deployments.nodes import run_on
from deployments.worker.model_distribution import obtain_model
from servicer.config import ModelConfig
from servicer.models.stored import StoredModel, remove, stored_models
from servicer.protocol.errors import UnavailableError

ANSWER_TIMEOUT_S = 60


def list_on(node: str, configs: Sequence[ModelConfig]) -> list[StoredModel]:
    with _in_plain_words():
        listing = run_on(node, ray.remote(stored_models), configs)
        return list(ray.get(listing, timeout=ANSWER_TIMEOUT_S))


def delete_on(node: str, stored: StoredModel) -> None:
    with _in_plain_words():
        ray.get(run_on(node, ray.remote(remove), stored), timeout=ANSWER_TIMEOUT_S)


def pull_on(node: str, config: ModelConfig) -> Iterator[float]:
    """Yield the progress, from 0 to 1, for as long as it takes."""
    with _in_plain_words():
        yield from map(ray.get, run_on(node, ray.remote(_pull), config))


def _pull(config: ModelConfig) -> Iterator[float]:
    """Ray sends a value into the generator at each step, which `yield from` would pass on."""
    latest = deque[float](maxlen=1)
    with ThreadPoolExecutor(1) as thread:
        pulling = thread.submit(asyncio.run, obtain_model(config, latest.append))
        while not wait([pulling], timeout=0.5).done:
            if latest:
                yield latest[-1]
        pulling.result()


@contextlib.contextmanager
def _in_plain_words() -> Iterator[None]:
    try:
        yield
    except ray.exceptions.RayError as error:
        raise UnavailableError(str(getattr(error, "cause", "It does not answer."))) from None
