import dataclasses

from benchmarks.routing_simulation import POLICIES, p95_first_token_s
from deployments.router.policy import Candidate, cached_tokens, choose
from servicer.protocol.prefix_keys import prefix_keys

IDLE = Candidate(
    uncached_tokens=3000,
    queued_prefill_tokens=0,
    streams=0,
    max_batch_size=32,
    prefill_tokens_per_s=500,
    decode_tokens_per_s=40,
)


def changed(**fields):
    return dataclasses.replace(IDLE, **fields)


def test_a_conversation_stays_with_its_cache_until_that_worker_is_crowded():
    assert choose([IDLE, changed(uncached_tokens=50, streams=5)], 500) == 1
    assert choose([IDLE, changed(uncached_tokens=50, streams=20)], 500) == 0
    assert choose([IDLE, changed(uncached_tokens=50, queued_prefill_tokens=15_000)], 500) == 0


def test_a_slower_worker_gets_less_but_not_nothing():
    short = {"uncached_tokens": 20}
    workers = [changed(**short), changed(**short, prefill_tokens_per_s=250, decode_tokens_per_s=20)]
    for _ in range(30):
        best = choose(workers, 500)
        workers[best] = dataclasses.replace(workers[best], streams=workers[best].streams + 1)
    assert [worker.streams for worker in workers] == [20, 10]


def test_whole_blocks_match_in_what_is_stored_and_in_what_is_expected():
    first, second = (
        prefix_keys(range(64), "", ""),
        prefix_keys([*range(40), *range(100, 132)], "", ""),
    )
    assert cached_tokens(second, set(first), ()) == cached_tokens(second, (), [[9], first]) == 32
    assert cached_tokens(first, {first[2]}, [second]) == 48
    assert prefix_keys(range(70), "", "", known=second[:2]) == first


def test_with_64_mixed_workers_the_first_token_comes_sooner_than_with_simple_policies():
    p95 = {name: p95_first_token_s(name, conversations=150) for name in POLICIES}
    assert p95["mlx-fleet"] < min(p95["round robin"], p95["least loaded"])
