"""The served models, with what the fronts need of each: its facts and its tokenizer."""

import asyncio
import contextlib
import fnmatch
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from servicer import libraries
from servicer.config import ModelConfig
from servicer.models.encoder_tokenizer import EncoderTokenizer
from servicer.models.facts import ModelFacts, read_facts
from servicer.models.optics import NoSightError, Optics, open_optics
from servicer.models.source import fetch
from servicer.models.tasks import EncoderFacts, Task, read_encoder
from servicer.models.tokenizer import Tokenizer, load_tokenizer
from servicer.protocol.errors import FleetError, NotFoundError, PreconditionError, UnavailableError
from servicer.protocol.status import Health
from servicer.text.chat_format import ChatFormat, find_chat_format

RETRY_AFTER_S = 10


@dataclass(frozen=True)
class ServedModel:
    config: ModelConfig
    facts: ModelFacts
    # None for an encoder, and for a folder without tokenizer files, which serves token ids only.
    optional_tokenizer: Tokenizer | None
    # None for a model without a chat template.
    optional_chat: ChatFormat | None = None
    # Both are None for a model that generates.
    encoder: EncoderFacts | None = None
    encoder_tokenizer: EncoderTokenizer | None = None
    # None for a model that takes no images. If its checkpoint could, `blindness` says why not.
    optics: Optics | None = None
    blindness: str = ""
    image_hosts: Sequence[str] = ()

    @property
    def name(self) -> str:
        return self.config.name

    @property
    def task(self) -> Task:
        return self.encoder.task if self.encoder else "generate"

    @property
    def tokenizer(self) -> Tokenizer:
        if self.optional_tokenizer is None:
            raise PreconditionError(f"The model {self.name} has no tokenizer files.")
        return self.optional_tokenizer

    @property
    def chat(self) -> ChatFormat:
        if self.optional_chat is None:
            lack = "chat template" if self.optional_tokenizer else "tokenizer files"
            raise PreconditionError(f"The model has no {lack}. Send it a plain prompt.", "model")
        return self.optional_chat


def open_model(config: ModelConfig) -> ServedModel:
    """Fetch and read everything but the weights. This blocks."""
    folder = fetch(config, weights=False)
    with libraries.first_use:
        return _read_model(folder, config)


def _read_model(folder: Path, config: ModelConfig) -> ServedModel:
    if encoder := read_encoder(folder, config):
        facts = read_facts(folder, max_context_length=encoder.max_tokens)
        with _loading_tokenizer(config):
            own = EncoderTokenizer(folder, encoder, trust_remote_code=config.trust_remote_code)
        return ServedModel(config, facts, None, None, encoder, own)
    with _loading_tokenizer(config):
        tokenizer = load_tokenizer(folder, trust_remote_code=config.trust_remote_code)
    chat, eos = None, set[int | None](tokenizer.eos_token_ids if tokenizer else ())
    if tokenizer and tokenizer.wrapper.has_chat_template:
        chat = find_chat_format(tokenizer)
        chat.prompter.template.check_variables(config.chat_template_kwargs)
        eos.update(map(tokenizer.token_id, chat.format.stop_tokens))
    facts = read_facts(folder, tokenizer_eos=eos, max_context_length=config.max_context_length)
    try:
        return ServedModel(config, facts, tokenizer, chat, optics=open_optics(folder))
    except NoSightError as cause:
        return ServedModel(config, facts, tokenizer, chat, blindness=str(cause))


@contextlib.contextmanager
def _loading_tokenizer(config: ModelConfig) -> Iterator[None]:
    try:
        yield
    except FleetError:
        raise
    except Exception as error:
        raise UnavailableError(f"The tokenizer of {config.model} does not load: {error}") from error


class _Opening:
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


class Catalog:
    def __init__(self, configs: Sequence[ModelConfig]) -> None:
        self._openings: dict[str, _Opening] = {}
        self._next: dict[str, _Opening] = {}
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
            openings[config.name] = now or _Opening(config)
            if now and new is not now:
                following[config.name] = new or _Opening(config)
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
