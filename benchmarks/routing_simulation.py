"""Simulates 64 workers of mixed speed under the real routing function and two simple policies.

Run it with `python -m benchmarks.routing_simulation`. The speeds are invented.
"""

import heapq
import itertools
import random
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field

from deployments.router import policy as routing
from servicer.protocol.prefix_keys import BLOCK_TOKENS, prefix_keys

WORKERS = 64
TURNS = 5
OUTPUT_TOKENS = 150
NEW_CONVERSATIONS_PER_S = 4
CACHE_TOKENS = 60_000


@dataclass
class Worker:
    """Prefills one prompt at a time, and decodes more slowly as its batch grows."""

    speed: float
    prefill_free_at: float = 0.0
    ends: list[float] = field(default_factory=list)
    cache: OrderedDict[int, None] = field(default_factory=OrderedDict)

    def remember(self, keys: list[int]) -> None:
        for key in reversed(keys):
            self.cache[key] = None
            self.cache.move_to_end(key)
        while len(self.cache) * BLOCK_TOKENS > CACHE_TOKENS:
            self.cache.popitem(last=False)

    def candidate(self, now: float, keys: list[int], length: int) -> routing.Candidate:
        self.ends = [end for end in self.ends if end > now]
        return routing.Candidate(
            uncached_tokens=length - routing.cached_tokens(keys, self.cache, ()),
            queued_prefill_tokens=int(max(0.0, self.prefill_free_at - now) * 400 * self.speed),
            streams=len(self.ends),
            max_batch_size=32,
            prefill_tokens_per_s=400 * self.speed,
            decode_tokens_per_s=30 * self.speed / (1 + 0.1 * len(self.ends)),
        )


Policy = Callable[[list[routing.Candidate], int], int]

POLICIES: dict[str, Policy] = {
    "mlx-fleet": lambda candidates, number: routing.choose(candidates, OUTPUT_TOKENS),
    "round robin": lambda candidates, number: number % len(candidates),
    "least loaded": lambda candidates, number: min(
        range(len(candidates)), key=lambda i: (candidates[i].streams, (i - number) % WORKERS)
    ),
}


def p95_first_token_s(policy: str, *, conversations: int, seed: int = 0) -> float:
    chance = random.Random(seed)
    workers = [Worker(chance.choice([0.5, 1, 1, 2, 4])) for _ in range(WORKERS)]
    systems = [tuple(range(n * 10**6, n * 10**6 + chance.randrange(200, 2000))) for n in range(8)]
    gaps = (chance.expovariate(NEW_CONVERSATIONS_PER_S) for _ in range(conversations))
    arrivals = [
        (at, n, 0, chance.choice(systems)) for n, at in enumerate(itertools.accumulate(gaps))
    ]
    waits: list[float] = []
    while arrivals:
        now, conversation, turn, history = heapq.heappop(arrivals)
        # Every policy sees the same conversations.
        own = random.Random(f"{seed} {conversation} {turn}")
        prompt = history + (own.getrandbits(31),) * own.randrange(20, 600)
        keys = prefix_keys(prompt, "", "")
        candidates = [worker.candidate(now, keys, len(prompt)) for worker in workers]
        index = POLICIES[policy](candidates, len(waits))
        worker, chosen = workers[index], candidates[index]
        prefill_s = chosen.uncached_tokens / chosen.prefill_tokens_per_s
        worker.prefill_free_at = max(now, worker.prefill_free_at) + prefill_s
        waits.append(worker.prefill_free_at - now + 1 / chosen.decode_tokens_per_s)
        end = worker.prefill_free_at + OUTPUT_TOKENS / chosen.decode_tokens_per_s
        worker.ends.append(end)
        history = prompt + (0,) * OUTPUT_TOKENS
        worker.remember(prefix_keys(history, "", "", keys))
        if turn + 1 < TURNS:
            heapq.heappush(arrivals, (end + own.uniform(2, 20), conversation, turn + 1, history))
    return sorted(waits)[int(0.95 * len(waits))]


if __name__ == "__main__":
    for name in POLICIES:
        print(f"{name:14} p95 first token: {p95_first_token_s(name, conversations=2000):6.2f} s")
