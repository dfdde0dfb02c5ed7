"""Mixed requests over every front, while the fleet is broken and changed.

Run it with `python -m benchmarks.soak [--minutes 20]`. It exits with 1 if anything went wrong.
"""

import argparse
import contextlib
import itertools
import shutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks.soak import upsets
from benchmarks.soak.run import Gauge, metric, process_gauges, soak
from benchmarks.soak.traffic import Traffic
from mlx_fleet.cli.node.ray_node import DEFAULTS
from servicer.config import CPU_MODEL, ModelConfig
from servicer.models.source import fetch
from tests.support.commands import invoke
from tests.support.downloads import download
from tests.support.encoders import write_encoder
from tests.support.fleet import Fleet, running_fleet
from tests.support.tiny_models import write_tiny_model
from tests.support.waiting import wait_until

NODES = ("head", "left", "right")
VOCAB_SIZE = 49_152
# The conversations take 16 MB, so both caches keep evicting.
CONVERSATIONS, MEMORY_CACHE_MB, DISK_CACHE_MB = 8, 4, 6
CACHES = {"prefix_cache_size": f"{MEMORY_CACHE_MB}MB", "disk_cache_size": f"{DISK_CACHE_MB}MB"}
# Freed buffers would hide a leak, or seem one: on a large grant, MLX's pool and glibc keep 400 MB.
SMALL_POOL, PROMPT_FREEING = {"kv_cache_budget": "200MB"}, {"MALLOC_MMAP_THRESHOLD_": str(1 << 20)}
# The same weights with nothing clever. It gives the right answers, and then leaves the config.
PLAIN = {"name": "plain", "nodes": "head", "speculation": False, "prefix_cache_size": 0}
REPLICAS = {"tiny": 3, "split": 1, "reloaded": 1, "embedder": 2}
# The soak proves nothing about a feature whose metric stays at 0.
EVIDENCE = {
    "streams moved": ("failovers_total", {}),
    "tokens guessed right": ("spec_accepted_tokens_total", {}),
    "tokens from a cache": ("cached_tokens_total", {}),
    "tokens from disk": ("restored_tokens_total", {"source": "disk"}),
}


def give_models(fleet: Fleet) -> None:
    """Random weights, with SmolLM2's tokenizer. The other nodes copy them from the head."""
    source = fetch(ModelConfig(model=CPU_MODEL), weights=False)
    tiny = write_tiny_model(fleet.scratch / "tiny", vocab_size=VOCAB_SIZE, hidden_size=32)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(source / name, tiny / name)
    fleet.give_model("head", "test/tiny", tiny)
    fleet.give_model("head", "test/embedder", write_encoder(fleet.scratch / "embedder"))


def config(fleet: Fleet, *others: dict[str, Any], batch_size: int = 32) -> dict[str, Any]:
    models = [
        {"name": "tiny", **CACHES, **SMALL_POOL},
        {"name": "split", "shards": 2},
        {"name": "reloaded", "max_batch_size": batch_size, **CACHES},
        {"name": "embedder", "model": "test/embedder"},
    ]
    for model in models:
        model["min_replicas"] = model["max_replicas"] = REPLICAS[model["name"]]
    return {
        "models": [{"model": "test/tiny", **model} for model in (*models, *others)],
        "api_keys_file": str(fleet.scratch / "keys.txt"),
        "enable_request_statistics": True,
    }


def settle(fleet: Fleet) -> None:
    def is_whole() -> bool:
        found = sorted((worker["model"], worker["state"]) for worker in fleet.status()["workers"])
        return found == sorted((m, "serving") for m, n in REPLICAS.items() for _ in range(n))

    wait_until(is_whole, 240)


def plan_upsets(fleet: Fleet, keys: upsets.KeyChanges) -> dict[str, Callable[[], object]]:
    victims, sizes, ends = (itertools.cycle(c) for c in (NODES[1:], (16, 32), (-1, 0)))

    def members() -> list[str]:
        (group,) = fleet.workers("split").values()
        return [shard["machine"]["name"] for shard in group["shards"]]

    def a_member() -> str:
        return next(name for name in members()[::-1] if name != "head")

    def kill_shard() -> None:
        end = next(ends)
        upsets.kill_process(fleet, members()[end], "PipelineRank" if end else "worker-split")

    def kill_embedder() -> None:
        upsets.kill_process(fleet, max(fleet.serving("embedder")), "worker-embedder")

    def reload() -> None:
        invoke("reload", fleet.write_config(config(fleet, batch_size=next(sizes))))

    return {
        "freeze a node": lambda: upsets.freeze_node(fleet, a_member()),
        "kill a worker": lambda: upsets.kill_process(fleet, next(victims), "worker-tiny"),
        "reload": reload,
        "kill a node": lambda: upsets.kill_node(fleet, a_member()),
        "change a key": keys.change,
        "drain a node": lambda: upsets.drain(a_member()),
        "kill an embedder": kill_embedder,
        "freeze a worker": lambda: upsets.freeze_process(fleet, next(victims), "worker-tiny"),
        "kill a shard": kill_shard,
    }


def megabytes(folder: Path) -> float:
    total = 0
    with contextlib.suppress(FileNotFoundError):
        for path in folder.rglob("*"):
            with contextlib.suppress(FileNotFoundError):
                total += path.stat().st_size if path.is_file() else 0
    return total / 1e6


def plan_gauges(fleet: Fleet) -> dict[str, Gauge]:
    gauges = {}
    for title in ("ServeController", "ProxyActor", "ingress", "worker-tiny"):
        gauges |= process_gauges(title, fleet.process("head", title))
    caches = [fleet.scratch / node / "cache/mlx-fleet" for node in NODES]

    def fullest() -> float:
        return max(megabytes(own) for cache in caches for own in cache.glob("prompts/*"))

    def rest() -> float:
        return max(megabytes(cache) - megabytes(cache / "prompts") for cache in caches)

    return gauges | {
        "the fullest disk cache, MB": Gauge(fullest, bound=DISK_CACHE_MB),
        "a node's other files, MB": Gauge(rest, factor=1.1),
        "the head's processes": Gauge(lambda: len(fleet.processes("head")), slack=3),
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.soak", description=__doc__)
    parser.add_argument("--minutes", type=float, default=20)
    minutes = parser.parse_args().minutes
    download(CPU_MODEL)
    own = {
        name: value for name, value in DEFAULTS.items() if "ROTATION" in name or "health" in name
    }
    with running_fleet(**own, **PROMPT_FREEING) as fleet:
        give_models(fleet)
        (fleet.scratch / "keys.txt").touch()
        for node in NODES:
            fleet.add_node(node, memory_gib=upsets.NODE_MEMORY_GIB)
        fleet.deploy(config(fleet, PLAIN))
        wait_until(lambda: all(map(fleet.serving, ("plain", *REPLICAS))), 300)
        traffic = Traffic(fleet, VOCAB_SIZE)
        chats = traffic.learn_chats("plain")
        conversations = traffic.learn_conversations("plain", CONVERSATIONS)
        clients = [
            *(traffic.chats(model, chats) for model in ("tiny",) * 3 + ("split", "reloaded")),
            *(traffic.conversations(model, conversations) for model in ("tiny", "reloaded")),
            traffic.embeddings("embedder"),
        ]
        invoke("reload", fleet.write_config(config(fleet)))
        settle(fleet)
        keys, gauges = upsets.KeyChanges(traffic), plan_gauges(fleet)
        keys.change()
        counts, problems = soak(
            fleet,
            clients=clients,
            upsets=plan_upsets(fleet, keys),
            settle=lambda: settle(fleet),
            gauges=gauges,
            seconds=60 * minutes,
            calm_s=8,
        )
        seen = {what: metric(fleet, name, **labels) for what, (name, labels) in EVIDENCE.items()}
        problems += [f"no {what}" for what, count in seen.items() if not count]
        seen["Ray's logs, MB"] = megabytes(fleet.scratch / "ray/session_latest/logs")
    for name, count in (*sorted(counts.items()), *seen.items()):
        print(f"{name}: {count:,.0f}")
    print(*(f"{name}: {gauge}" for name, gauge in gauges.items()), sep="\n")
    print(*problems[:20], f"{len(problems)} problems", sep="\n")
    sys.exit(bool(problems))


if __name__ == "__main__":
    main()
