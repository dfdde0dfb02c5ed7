"""The served models by name and alias, each opened in the background."""

import asyncio
import fnmatch
import re
import time
from collections.abc import Mapping, Sequence

from servicer.config import ModelConfig
from servicer.processing.served_model import ServedModel, open_model
from servicer.protocol.errors import NotFoundError, UnavailableError
from servicer.protocol.status import Health

RETRY_AFTER_S = 10


class _Entry:
    """Opens a model in the background, and again when it is asked for some time after a failure."""

    def __init__(self, config: ModelConfig) -> None:
        self.config = config
        self.model: ServedModel | None = None
        self.fault = ""
        self._failed_at = 0.0
        self._task = asyncio.create_task(self._open())

    def task(self) -> asyncio.Task[None]:
        if self.fault and self._task.done() and time.monotonic() > self._failed_at + RETRY_AFTER_S:
            self._task = asyncio.create_task(self._open())
        return self._task

    async def _open(self) -> None:
        try:
            self.model, self.fault = await asyncio.to_thread(open_model, self.config), ""
        except Exception as error:
            self.fault, self._failed_at = str(error) or type(error).__name__, time.monotonic()


class ModelRegistry:
    def __init__(self, configs: Sequence[ModelConfig]) -> None:
        self._openings: dict[str, _Entry] = {}
        self._next: dict[str, _Entry] = {}
        self.update(configs)

    @property
    def names(self) -> list[str]:
        return list(self._openings)

    def update(self, configs: Sequence[ModelConfig]) -> None:
        """Names and aliases change at once. A model that is open stays as it is until `switch`."""
        openings, following = {}, {}
        for config in configs:
            now, waiting = self._openings.get(config.name), self._next.get(config.name)
            new = next((o for o in (now, waiting) if o and o.config == config), None)
            openings[config.name] = now or _Entry(config)
            if now and new is not now:
                following[config.name] = new or _Entry(config)
        self._openings, self._next = openings, following
        aliases = [(alias, config.name) for config in configs for alias in config.aliases]
        # An exact alias comes first, and then the pattern that spells out the most.
        aliases.sort(key=lambda pair: ("*" in pair[0], -len(pair[0].replace("*", ""))))
        self._aliases = [(_pattern(alias), name) for alias, name in aliases]

    def can_switch(self, name: str) -> bool:
        """A model that works is not given up for one that does not."""
        if following := self._next.get(name):
            following.task()
        return not following or bool(following.model or self._openings[name].fault)

    def fault_of_next(self, name: str) -> str:
        return self._next[name].fault if name in self._next else ""

    def in_use(self, name: str) -> ModelConfig:
        return self._openings[name].config

    def switch(self, name: str) -> None:
        self._openings[name] = self._next.pop(name, self._openings[name])

    def require_model(self, fields: object) -> None:
        """A wrong model comes first: mending any other fault of a request would not help."""
        if isinstance(fields, Mapping) and isinstance(name := fields.get("model"), str):
            self.resolve(name)

    def resolve(self, name: str | None) -> str:
        """The served name that `name` means. No name means the first model."""
        if not name:
            return self.names[0]
        if name in self._openings:
            return name
        for pattern, served in self._aliases:
            if pattern.match(name):
                return served
        raise NotFoundError(
            f"The model {name[:200]!r} is not served. Served models: {', '.join(self.names)}. "
            "To accept other names, list them in a model's aliases, where * matches anything.",
            "model",
        )

    async def get(self, name: str | None) -> ServedModel:
        opening = self._openings[self.resolve(name)]
        if not (task := opening.task()).done():
            await asyncio.shield(task)
        if opening.model is None:
            raise UnavailableError(opening.fault)
        return opening.model

    def opened(self, name: str) -> ServedModel | None:
        """The model if its files have been read, for a caller that must not wait."""
        return self._openings[name].model

    def health(self, name: str) -> Health:
        (opening := self._openings[name]).task()
        if opening.fault:
            return Health(False, opening.fault, failed=True)
        return Health(True) if opening.model else Health(False, "reading the model's tokenizer")


def _pattern(alias: str) -> re.Pattern[str]:
    """Only * is special: Claude Code's names have brackets."""
    return re.compile(fnmatch.translate(re.sub(r"[\[?]", r"[\g<0>]", alias)))
