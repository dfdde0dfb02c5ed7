"""Joins a batcher to an encoder, in the place of a Loop. It lives on the MLX thread."""

import logging
import time
from pathlib import Path

from servicer.engine.model_runner import device
from servicer.engine.model_runner.pooling import PoolingRunner
from servicer.engine.scheduler.capabilities import KvCost, ModelCapabilities
from servicer.engine.scheduler.pooling import LEAST_PASS_TOKENS, PoolingScheduler
from servicer.engine.scheduler.sequence import Sequence, for_client
from servicer.models.footprint import PROCESS_BYTES, require_room
from servicer.processing.served_model import ServedModel
from servicer.protocol.prefix_keys import CachedPrefixes

logger = logging.getLogger(__name__)

MOST_PASS_TOKENS = 8192
# About what a token takes during a pass, for each number of its hidden state.
ACTIVATION_BYTES = 64


class PoolingEngineCore:
    note, takes_images = "", False
    capabilities = ModelCapabilities(KvCost(0), portable=False)

    def __init__(self, model: ServedModel, folder: Path, *, node: str, grant: int) -> None:
        config, facts = model.config, model.encoder
        assert facts
        self._node, self._encoder = node, PoolingRunner(folder, config, facts)
        self._token_bytes = ACTIVATION_BYTES * facts.width
        self.least: tuple[int, ...] = (self._encoder.nbytes + PROCESS_BYTES,)
        require_room(config.model, self._encoder.nbytes, grant)
        device.wire_memory(config.name, config.wired_memory, self._encoder.nbytes)
        self._encoder.read_weights()
        speed = self._encoder.warm_up(min(LEAST_PASS_TOKENS, facts.max_tokens))
        self.scheduler = PoolingScheduler(
            tokens_per_s=speed, pass_s=config.prefill_chunk_s, node=node
        )
        self.set_memory_limits((grant,))

    def add(self, sequence: Sequence, grammar: None = None) -> None:
        self.scheduler.add(sequence)

    def set_memory_limits(self, sizes: tuple[int, ...]) -> None:
        self.held = tuple(map(max, sizes, self.least))
        room = self.held[0] - self.least[0]
        self.scheduler.most_tokens = min(MOST_PASS_TOKENS, room // 2 // self._token_bytes)
        device.limit_pool(min(room // 2, MOST_PASS_TOKENS * self._token_bytes))

    def step(self) -> bool:
        if not (inputs := self.scheduler.schedule()):
            return False
        started = time.monotonic()
        try:
            vectors = self._encoder.run(inputs)
        except Exception as error:
            if device.is_fatal(error):
                raise
            logger.warning("A pass failed with %d inputs in it", len(inputs), exc_info=error)
            self.scheduler.fail(inputs, for_client(error, self._node))
        else:
            self.scheduler.update(inputs, vectors, time.monotonic() - started)
        return True

    def list_prefixes(self) -> CachedPrefixes:
        return CachedPrefixes()
