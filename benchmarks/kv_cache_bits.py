"""What a quantised KV cache costs in perplexity and speed, and what it saves.

Run it with `python -m benchmarks.kv_cache_bits [MODEL]`.
"""

import asyncio
import math
import statistics
import sys
import time
from pydoc_data.topics import topics

from servicer.config import ModelConfig
from servicer.models.source import fetch
from servicer.processing.served_model import open_model
from tests.support.engines import collect, running_engine, token_request

PASSAGES, PASSAGE_TOKENS, DECODED_TOKENS = 8, 1024, 32


async def measure(folder: str, passages: list[list[int]], bits: int | None) -> str:
    async with running_engine(folder, kv_cache_bits=bits) as engine:
        logprobs = []
        for passage in passages:
            output = await collect(engine, token_request(passage, 0, prompt_logprobs=0))
            logprobs += [entry.logprob for entry in output.prompt_logprobs]
        started = time.perf_counter()
        await collect(engine, token_request(passages[-1], DECODED_TOKENS))
        speed = DECODED_TOKENS / (time.perf_counter() - started)
        load = engine.status().load
    perplexity = math.exp(-statistics.fmean(logprobs))
    token_bytes = load.kv_budget_bytes / load.kv_capacity_tokens
    return f"| {bits or 'Off'} | {perplexity:.3f} | {token_bytes:,.0f} | {speed:.1f} |"


def main() -> None:
    config = ModelConfig(model=sys.argv[1] if sys.argv[1:] else "auto")
    folder, tokenizer = str(fetch(config, weights=True)), open_model(config).tokenizer
    # Python's own manual is on every machine.
    texts = (tokenizer.encode(topics[name]) for name in sorted(topics))
    passages = [text[:PASSAGE_TOKENS] for text in texts if len(text) >= PASSAGE_TOKENS][:PASSAGES]
    print("| Bits | Perplexity | Bytes for a token | Tokens a second |\n|---|---|---|---|")
    for bits in (None, 8, 4):
        print(asyncio.run(measure(folder, passages, bits)), flush=True)


if __name__ == "__main__":
    main()
