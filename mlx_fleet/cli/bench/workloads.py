"""The work of `mlx-fleet bench`, and how it is timed."""

import contextlib
import random
import time
from dataclasses import dataclass

from servicer.engine.contenders import Contender
from servicer.processing.served_model import ServedModel

STREAMS = (1, 8, 32)
SHORT_TOKENS = (16, 48)
# The long prompts are as long as this many seconds of prefill allow, within these bounds.
PREFILL_S, LONG_TOKENS = 10, (256, 2048)
# Decoding is timed for this many tokens a stream, or for this long if that comes first.
DECODED_TOKENS, DECODE_S = 80, 5.0

# A plain completion, so that it needs no chat template.
COPYING = """def summarise(orders, tax_rate):
    totals = {}
    for order in orders:
        price = order["unit_price"] * order["quantity"]
        totals[order["customer"]] = totals.get(order["customer"], 0) + price
    ranked = sorted(totals.items(), key=lambda pair: pair[1], reverse=True)
    return [(customer, round(total * (1 + tax_rate), 2)) for customer, total in ranked]


# The same function, renamed.
def rank_customers("""
PROSE = "The lighthouse keeper had not seen a ship for three winters, until"


@dataclass(frozen=True)
class Workload:
    """Some streams that decode together."""

    title: str
    prompts: list[list[int]]
    temperature: float = 0.0
    # Whether the prompts follow the long prefix.
    after_prefix: bool = False

    def tokens_per_s(self, contender: Contender) -> float:
        """The speed of all streams together, from when each has had its first token."""
        steps = contender.generate(self.prompts, self.temperature, after_prefix=self.after_prefix)
        with contextlib.closing(steps):
            waiting = set(range(len(self.prompts)))
            while waiting:
                waiting.difference_update(next(steps))
            started, count = time.perf_counter(), 0
            for rows in steps:
                count += len(rows)
                elapsed_s = time.perf_counter() - started
                if count >= DECODED_TOKENS * len(self.prompts) or (count and elapsed_s > DECODE_S):
                    break
        return count / elapsed_s


def long_prefix(model: ServedModel, prefill_tokens_per_s: float) -> list[int]:
    least, most = LONG_TOKENS
    length = min(max(least, int(PREFILL_S * prefill_tokens_per_s)), most)
    return _random_tokens(model, min(length, model.facts.context_length // 2), "prefix")


def plain_workloads(model: ServedModel, prefix_tokens: int) -> list[Workload]:
    """Random tokens, for the engine without speculation."""

    def prompts(streams: int, seed: str) -> list[list[int]]:
        lengths = random.Random(streams).choices(range(*SHORT_TOKENS), k=streams)
        return [
            _random_tokens(model, n, f"{seed} {streams} {row}") for row, n in enumerate(lengths)
        ]

    long = f"prompts of {prefix_tokens:,} tokens"
    return [
        *(Workload(f"{_streams(n)}, short prompts", prompts(n, "short")) for n in STREAMS),
        Workload(f"{_streams(8)}, short prompts, sampled", prompts(8, "sampled"), temperature=1),
        *(
            Workload(f"{_streams(n)}, {long}", prompts(n, "long"), after_prefix=True)
            for n in STREAMS
        ),
    ]


def speculation_workloads(model: ServedModel) -> list[Workload]:
    """Text that speculation should speed up, and text on which it must not lose."""
    if model.optional_tokenizer is None:
        return []
    copying, prose = (model.tokenizer.encode(text) for text in (COPYING, PROSE))
    return [
        Workload("Speculation: copy a function", [copying]),
        Workload("Speculation: sampled prose", [prose], temperature=1),
    ]


def _streams(count: int) -> str:
    return "1 stream" if count == 1 else f"{count} streams"


def _random_tokens(model: ServedModel, count: int, seed: str) -> list[int]:
    """Ids from the vocabulary's middle, where there are no special tokens."""
    size = model.facts.vocab_size
    return random.Random(seed).choices(range(size // 8, size // 2), k=count)
