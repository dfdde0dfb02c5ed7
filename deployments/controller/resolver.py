"""Resolves each model's config to a revision, in the background."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Collection
from dataclasses import replace

from deployments.controller.observations import Resolution
from deployments.spec import ModelRevision
from servicer.config import ModelConfig
from servicer.protocol.adapters import usable
from servicer.protocol.errors import UnavailableError

RETRY_AFTER_S = 10.0


class SlowNodeError(UnavailableError):
    """A model's files were not obtained, and a node that has not answered may have them."""


class RevisionResolver:
    """Keeps the latest resolution of each model. One that fails is tried until it succeeds."""

    def __init__(self, resolve: Callable[[ModelConfig], Awaitable[ModelRevision]]) -> None:
        self.resolutions: dict[str, Resolution] = {}
        self._resolve = resolve
        self._tasks: dict[str, asyncio.Task[None]] = {}

    def start(self, config: ModelConfig, *, quietly: bool = False) -> None:
        """Resolve the model anew. `quietly` leaves the last result in place until the next."""
        last = self.resolutions.get(config.name) if quietly else None
        self.settle(config.name, last or Resolution())
        self._tasks[config.name] = asyncio.create_task(self._run(config))

    def settle(self, name: str, resolution: Resolution) -> None:
        """Set a model's resolution, and end any attempt that is under way."""
        self.resolutions[name] = resolution
        if name in self._tasks:
            self._tasks.pop(name).cancel()

    def keep_only(self, names: Collection[str]) -> None:
        for name in self.resolutions.keys() - names:
            self.settle(name, Resolution())
            del self.resolutions[name]

    async def _run(self, config: ModelConfig) -> None:
        while True:
            try:
                revision = await self._resolve(config)
                break
            except Exception as error:
                cause, is_transient = str(error) or repr(error), isinstance(error, SlowNodeError)
                self.resolutions[config.name] = Resolution(None, cause, is_transient)
            await asyncio.sleep(RETRY_AFTER_S)
        self.resolutions[config.name] = Resolution(revision)
        while revision.adapter_faults:
            await asyncio.sleep(RETRY_AFTER_S)
            with contextlib.suppress(Exception):  # the base serves as it was resolved
                revision = _with_mended_adapters(revision, await self._resolve(config))
                self.resolutions[config.name] = Resolution(revision)


def _with_mended_adapters(revision: ModelRevision, latest: ModelRevision) -> ModelRevision:
    """Take the adapters that had faults from `latest`. Other new files wait for a reload."""
    adapters = {**latest.adapters, **{own.name: own for own in usable(revision.adapters)}}
    # The latest footprint counts the mended adapters.
    return replace(latest if latest.id == revision.id else revision, adapters=adapters)
