"""One model on this machine, as the event loop sees it."""

import asyncio
import contextlib
import dataclasses
import functools
import importlib.metadata
import weakref
from collections import deque
from collections.abc import AsyncGenerator, Awaitable, Callable
from pathlib import Path
from typing import Any

from servicer.config import ModelConfig
from servicer.engine.core import EngineCore, PipelineSetup
from servicer.engine.core_thread import EngineCoreThread, call_soon
from servicer.engine.kv_transfer.loader import KVLoader
from servicer.engine.kv_transfer.store import TieredKVStore
from servicer.engine.model_runner import device
from servicer.engine.model_runner.grammar import compile_grammar
from servicer.engine.output_collector import HEARTBEAT_INTERVAL_S, OutputCollector
from servicer.engine.pooling_core import PoolingEngineCore
from servicer.engine.scheduler.sequence import Sequence
from servicer.machine import this_machine
from servicer.models.copies import content_version
from servicer.models.hub import Progress
from servicer.models.manifest import has_files
from servicer.models.source import download
from servicer.models.tokenizer import load_tokenizer
from servicer.processing.served_model import ServedModel, open_model
from servicer.protocol.backend import EngineOutput, GenerateRequest
from servicer.protocol.errors import FleetError, PreconditionError, UnavailableError
from servicer.protocol.images import with_image_hashes
from servicer.protocol.kv_transfer import KVPeer, Prefix
from servicer.protocol.prefix_keys import CachedPrefixes, Tokens, prefix_keys
from servicer.protocol.status import EngineLoad, WorkerState, WorkerStatus

Obtain = Callable[[ModelConfig, Progress], Awaitable[Path]]
# A prompt's tokens, its prefix keys, and its compiled grammar if it has one.
Prepared = tuple[Tokens, list[int], Any]

INLINE_TOKENS = 8192


class AsyncEngine:
    def __init__(self, config: ModelConfig, *, worker_id: str) -> None:
        self._config = config
        self._worker_id = worker_id
        self._memory_limits: tuple[int, ...] = (device.working_set_bytes(),)
        self._memory_limits_at_start: tuple[int, ...] = ()
        self._machine = this_machine()
        self._state: WorkerState = "loading"
        self._detail = ""
        self._progress: float | None = None
        self._model: ServedModel | None = None
        self._thread: EngineCoreThread | None = None
        # None until the model is loaded, and for one whose states cannot leave the engine.
        self.kv_store: TieredKVStore | None = None
        self._fetcher: KVLoader | None = None
        self._post: deque[tuple[OutputCollector, EngineOutput | FleetError]] = deque()
        self._delivery_due = False
        # By prompt_id, for as long as a choice of that prompt runs.
        self._prepared = weakref.WeakValueDictionary[str, asyncio.Future[Prepared]]()

    async def start(self, obtain: Obtain = download, group: PipelineSetup | None = None) -> None:
        """Fetch, load and warm up the model. After a failure this may be called again."""
        config, thread = self._config, None
        try:
            folders = [await obtain(part, self._note_download) for part in config.parts]
            self._state, self._detail, self._progress = "loading", "", None
            model = await asyncio.to_thread(_open, config, folders)
            files = await asyncio.to_thread(_version, config, folders[0], group)
            memory_limits = self._memory_limits_at_start = self._memory_limits
            node = self._machine.name
            thread = EngineCoreThread(
                lambda: (
                    PoolingEngineCore(model, folders[0], node=node, grant=memory_limits[0])
                    if model.encoder
                    else EngineCore(
                        model, folders, node=node, memory_limits=memory_limits, group=group
                    )
                )
            )
            await asyncio.wrap_future(thread.loaded)
            if not files or files != await asyncio.to_thread(_version, config, folders[0], group):
                raise UnavailableError(f"The files of {config.model} changed while it was loading.")
            if thread.capabilities.portable:
                await self._open_kv_store(thread, _fingerprint(config, files))
        except Exception as error:
            if thread:
                await asyncio.to_thread(thread.stop)
            self._state, self._detail, self._progress = "failed", str(error), None
            raise UnavailableError(self._detail) from error
        self._model, self._thread, self._state = model, thread, "serving"
        self._detail = " ".join(filter(None, (thread.note, self._detail)))
        if self._memory_limits != memory_limits:
            thread.call(lambda loop: loop.set_memory_limits(self._memory_limits))

    async def _open_kv_store(self, thread: EngineCoreThread, fingerprint: str) -> None:
        kv_store = self.kv_store = await asyncio.to_thread(
            TieredKVStore, self._config, fingerprint, thread
        )
        self._fetcher, self._detail = KVLoader(kv_store, thread), kv_store.note
        kv_store.start_writing()

    def set_memory_limits(self, *sizes: int) -> None:
        """Set the memory that each shard may use. At first it is all that the device recommends."""
        changed, self._memory_limits = sizes != self._memory_limits, sizes
        if changed and self._thread:
            self._thread.call(lambda loop: loop.set_memory_limits(sizes))

    @property
    def held(self) -> tuple[int, ...]:
        earlier = self._thread.held if self._thread else self._memory_limits_at_start
        return tuple(map(max, self._memory_limits, earlier or self._memory_limits))

    @property
    def least(self) -> tuple[int, ...]:
        return self._thread.least if self._thread else ()

    async def stop(self) -> None:
        if self.kv_store:
            await self.kv_store.finish_writing()
        if self._thread:
            await asyncio.to_thread(self._thread.stop)

    async def abandon(self, cause: str) -> None:
        """Its streams end with this cause, and it frees its memory."""
        if self._thread:
            await asyncio.to_thread(self._thread.stop, cause)

    @property
    def fault(self) -> str | None:
        """Why an engine that once served no longer can."""
        return self._thread.fault if self._thread else None

    def status(self) -> WorkerStatus:
        fault, load = self.fault, self._thread.load if self._thread else EngineLoad()
        if self.kv_store and (fetcher := self._fetcher):
            load = dataclasses.replace(
                load,
                disk_cache_bytes=self.kv_store.disk.cache.nbytes if self.kv_store.disk else 0,
                tokens_from_disk=fetcher.tokens_from_disk,
                tokens_from_workers=fetcher.tokens_from_workers,
            )
        return WorkerStatus(
            worker_id=self._worker_id,
            model=self._config.name,
            machine=self._machine,
            state="failed" if fault else self._state,
            detail=fault or self._detail,
            progress=self._progress,
            load=load,
            memory_limit_bytes=sum(self.held),
            takes_images=bool(self._thread and self._thread.takes_images),
        )

    async def generate(
        self,
        request: GenerateRequest,
        kv_peer: KVPeer | None = None,
        must_leave: Callable[[], bool] = bool,
    ) -> AsyncGenerator[EngineOutput, None]:
        """`donor` may have its opening. Once it `must_leave`, it ends with a ReleasedError."""
        thread = self._serving_thread()
        if request.images and not thread.takes_images:
            raise PreconditionError(f"On {self._machine.name}: {thread.note}")
        preparing = self._prepared.get(request.prompt_id)
        if preparing is None:
            preparing = asyncio.ensure_future(self._prepare(request))
            if request.prompt_id:
                self._prepared[request.prompt_id] = preparing
        while not (await asyncio.wait([preparing], timeout=HEARTBEAT_INTERVAL_S))[0]:
            yield EngineOutput()
        prompt, keys, grammar = preparing.result()
        collector = OutputCollector()
        send = functools.partial(self._send, asyncio.get_running_loop(), collector)
        sequence = Sequence(request, prompt, keys, send)
        with contextlib.ExitStack() as stack:
            stack.callback(setattr, sequence, "over", True)
            has_connector = kv_peer or (self.kv_store and self.kv_store.disk)
            if self._fetcher and has_connector and request.prompt_logprobs is None:
                tokens, salt = sequence.to_prefill, request.cache_salt
                prefix = Prefix(
                    tokens, prefix_keys(tokens, self._config.cache_namespace, salt, keys), salt
                )
                finding = asyncio.create_task(
                    self._fetcher.find(prefix, sequence.reply_start, kv_peer)
                )
                stack.callback(finding.cancel)
                while not (await asyncio.wait([finding], timeout=HEARTBEAT_INTERVAL_S))[0]:
                    yield EngineOutput()
                stack.enter_context(self._fetcher.supplying(sequence, finding.result()))
            thread.call(lambda loop: loop.add(sequence, grammar))
            while True:
                update = await collector.take()
                yield update
                if update.finish:
                    return
                sequence.leaving = must_leave()
                if not update.tokens:
                    self._serving_thread()

    async def flush_cache(self) -> int:
        if self._thread is None:
            return 0
        flushing = asyncio.wrap_future(self._thread.call(lambda loop: loop.scheduler.flush_cache()))
        while not (await asyncio.wait([flushing], timeout=HEARTBEAT_INTERVAL_S))[0]:
            self._serving_thread()
        return flushing.result() + (await self.kv_store.flush() if self.kv_store else 0)

    @property
    def cached(self) -> CachedPrefixes:
        if self.kv_store:
            return self.kv_store.listed
        return self._thread.cached if self._thread else CachedPrefixes()

    def _serving_thread(self) -> EngineCoreThread:
        if self._thread is None or self._thread.fault:
            status = self.status()
            cause = status.detail or f"it is still {status.state}"
            raise UnavailableError(f"The model {status.model} is not available: {cause}")
        return self._thread

    def _note_download(self, progress: float) -> None:
        self._state, self._progress = "downloading", progress

    async def _prepare(self, request: GenerateRequest) -> Prepared:
        def prepare() -> Prepared:
            prompt = with_image_hashes(request.prompt, request.images)
            grammar = request.grammar and compile_grammar(self._grammar_tokenizer, request.grammar)
            keys = prefix_keys(prompt, self._config.cache_namespace, request.cache_salt)
            return prompt, keys, grammar or None

        is_quick = not request.grammar and len(request.prompt) < INLINE_TOKENS
        return prepare() if is_quick else await asyncio.to_thread(prepare)

    @functools.cached_property
    def _grammar_tokenizer(self) -> Any:
        assert self._model is not None
        facts = self._model.facts
        return self._model.tokenizer.grammar_tokenizer(facts.vocab_size, facts.eos_token_ids)

    def _send(
        self,
        events: asyncio.AbstractEventLoop,
        collector: OutputCollector,
        item: EngineOutput | FleetError,
    ) -> None:
        """Runs on the MLX thread. The rows of one step share one wake-up of the event loop."""
        self._post.append((collector, item))
        if not self._delivery_due:
            self._delivery_due = True
            call_soon(events, self._deliver)

    def _deliver(self) -> None:
        self._delivery_due = False
        while self._post:
            collector, item = self._post.popleft()
            collector.put(item)


def _open(config: ModelConfig, folders: list[Path]) -> ServedModel:
    model = open_model(config.model_copy(update={"model": str(folders[0])}))
    for folder in folders[1:]:
        theirs = load_tokenizer(folder, trust_remote_code=config.trust_remote_code)
        if not (theirs and model.optional_tokenizer and theirs.spells_like(model.tokenizer)):
            raise UnavailableError(
                f"The draft model {config.draft_model} does not have the tokenizer of "
                f"{config.model}. Choose a small model of the same family."
            )
    return model


def _version(config: ModelConfig, folder: Path, group: PipelineSetup | None) -> str:
    """A shard has only some of the files. Empty if those are not the manifest's."""
    if group is None:
        return content_version(folder, config)
    return group.part.manifest.version * has_files(folder, group.part.manifest, group.part.files)


def _fingerprint(config: ModelConfig, files: str) -> str:
    """Engines with the same one compute the same states, but for rounding."""
    code = importlib.metadata.version("mlx-lm")
    return f"{files} {code} {device.dtype_for(config.dtype)} {config.kv_cache_bits}"
