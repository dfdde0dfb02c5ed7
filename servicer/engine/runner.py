"""The loaded model: runs prefill, and makes decoders."""

import time

import mlx.core as mx
from mlx_lm.generate import PromptProcessingBatch
from mlx_lm.models.cache import make_prompt_cache

from servicer.config import ModelConfig
from servicer.engine import caches, device, sampling
from servicer.engine.caches import Cache
from servicer.engine.decoder import BatchDecoder, Decoder, SingleDecoder
from servicer.engine.loading import Weights
from servicer.engine.scheduler import MAX_CHUNK_TOKENS, PrefillPace
from servicer.engine.sequence import Sequence

WARM_UP_TOKENS = 32


class Runner:
    def __init__(self, weights: Weights, config: ModelConfig) -> None:
        """Warm the model up, and learn its speed and the shape of its cache."""
        self.weights = weights
        self._config = config
        cache = self.new_cache()
        self._forward(cache, [0, 0])
        started = time.monotonic()
        self._forward(cache, [0] * WARM_UP_TOKENS)
        self.pace = PrefillPace(WARM_UP_TOKENS / (time.monotonic() - started))
        self.cost = caches.measure_cost(cache)
        self.rewindable = caches.can_rewind(cache)
        self._batches = caches.can_batch(cache)
        self.max_batch_size = config.max_batch_size if self._batches else 1

    def new_cache(self) -> Cache:
        return list(make_prompt_cache(self.weights.model))

    def new_decoder(self) -> Decoder:
        model = self.weights.model
        decoder = (
            BatchDecoder(model, self.max_batch_size) if self._batches else SingleDecoder(model)
        )
        device.limit_memory(self._config.wired_memory, self.weights.nbytes)
        return decoder

    def prefill(self, members: dict[Sequence, int]) -> None:
        """Advance each sequence by its number of tokens, in one pass of the model."""
        chunk = list(members.items())
        inputs = [s.to_prefill[s.prefilled : s.prefilled + count].tolist() for s, count in chunk]
        if len(chunk) == 1:
            self._prefill_alone(chunk[0][0], inputs[0])
        else:
            batch = PromptProcessingBatch(
                self.weights.model,
                uids=list(range(len(chunk))),
                caches=[sequence.cache for sequence, _ in chunk],
                prefill_step_size=2 * MAX_CHUNK_TOKENS,
            )
            batch.prompt(inputs)
            for index, (sequence, _) in enumerate(chunk):
                sequence.cache = cache = batch.extract_cache(index)
                caches.trim_windows(cache)
                caches.evaluate(cache)
        for sequence, count in chunk:
            sequence.prefilled += count

    def _prefill_alone(self, sequence: Sequence, tokens: list[int]) -> None:
        assert sequence.cache is not None
        logits = self._forward(sequence.cache, tokens)
        if sequence.owes_prompt_logprobs:
            request, start = sequence.request, sequence.prefilled + 1
            if targets := request.prompt[start : start + len(tokens)]:
                sequence.prompt_logprobs += sampling.read_logprobs(
                    logits[0, : len(targets)], targets, request.prompt_logprobs or 0
                )

    def _forward(self, cache: Cache, tokens: list[int]) -> mx.array:
        """The logits stay lazy, and cost nothing unless they are read."""
        logits: mx.array = self.weights.model(mx.array([tokens]), cache=cache)
        caches.trim_windows(cache)
        caches.evaluate(cache)
        return logits
