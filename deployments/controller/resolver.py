"""Resolves each model's config to a revision, in the background."""

import asyncio
from collections.abc import Awaitable, Callable, Collection

from deployments.controller.observations import Resolution
from deployments.spec import ModelRevision
from servicer.config import ModelConfig
from servicer.protocol.errors import UnavailableError

RETRY_AFTER_S = 10.0


class SlowNodeError(UnavailableError):
    """A model was not found, and a node that has not answered may have it."""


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
                self.resolutions[config.name] = Resolution(await self._resolve(config))
                return
            except Exception as error:
                cause, is_transient = str(error) or repr(error), isinstance(error, SlowNodeError)
                self.resolutions[config.name] = Resolution(None, cause, is_transient)
            await asyncio.sleep(RETRY_AFTER_S)
