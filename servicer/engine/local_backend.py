"""The Backend of the standalone server: an engine for each model, in this process."""

import asyncio
from collections.abc import AsyncGenerator, Mapping

from servicer.config import ConfigError, FleetConfig
from servicer.engine.async_engine import AsyncEngine
from servicer.models.adapters import open_adapters
from servicer.models.footprint import footprint
from servicer.protocol.adapters import ResolvedAdapters, usable
from servicer.protocol.backend import EngineOutput, EngineRequest
from servicer.protocol.errors import FleetError, UnavailableError
from servicer.protocol.status import FleetStatus, Health


class LocalBackend:
    """Runs each model in an AsyncEngine, and divides the memory among them by their sizes."""

    def __init__(self, config: FleetConfig) -> None:
        models = self._models = config.models
        if split := next((model for model in models if model.shards not in ("auto", 1)), None):
            raise ConfigError(
                f"{split.name} has `shards: {split.shards}`, and the standalone server is one Mac. "
                "Use `mlx-fleet up`, or remove the key."
            )
        self._engines = {
            m.name: AsyncEngine(m, worker_id=f"local-{n}") for n, m in enumerate(models)
        }

    async def start(self) -> None:
        adapters = {m.name: await asyncio.to_thread(open_adapters, m) for m in self._models}
        if len(self._models) > 1:
            await asyncio.to_thread(self._divide_memory, adapters)
        for model, engine in self._engines.items():
            await engine.start()
            assert engine.adapters
            for name, adapter in adapters[model].items():
                if isinstance(adapter, str):
                    raise UnavailableError(f"{name}: {adapter}")
                try:
                    await engine.adapters.loaded(adapter)
                except FleetError as error:
                    raise UnavailableError(f"{name}: {error}") from None

    async def stop(self) -> None:
        await asyncio.gather(*(engine.stop() for engine in self._engines.values()))

    async def until_an_engine_dies(self) -> None:
        while True:
            for engine in self._engines.values():
                if engine.fault:
                    raise UnavailableError(f"The server cannot go on: {engine.fault}.")
            await asyncio.sleep(1)

    def generate(self, request: EngineRequest) -> AsyncGenerator[EngineOutput, None]:
        return self._engines[request.model].generate(request)

    def health(self, model: str) -> Health:
        status = self._engines[model].status()
        if status.state == "serving":
            return Health(True)
        return Health(False, status.detail or status.state, failed=status.state == "failed")

    def status(self) -> FleetStatus:
        return FleetStatus(workers=tuple(engine.status() for engine in self._engines.values()))

    async def flush_cache(self, model: str) -> int:
        return await self._engines[model].flush_cache()

    def _divide_memory(self, adapters: Mapping[str, ResolvedAdapters]) -> None:
        """Give each engine its share, before any has started. This blocks."""
        sizes = (footprint(model, usable(adapters[model.name])) for model in self._models)
        # A model of no known size cannot be loaded either.
        needs = [size.recommended if size else 1 for size in sizes]
        for engine, need in zip(self._engines.values(), needs, strict=True):
            engine.set_memory_limits(sum(engine.memory_held) * need // sum(needs))
