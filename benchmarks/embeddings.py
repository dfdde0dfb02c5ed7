"""Embedding 1,000 texts through Ray and HTTP, against a bare loop over length-sorted batches.

Run it with `python -m benchmarks.embeddings`.
"""

import argparse
import random
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import openai

from benchmarks.peers.rounds import rotated
from servicer.config import ModelConfig
from servicer.models.source import fetch
from tests.support.downloads import EMBEDDER, download
from tests.support.fleet import running_fleet
from tests.support.tiny_models import CORPUS
from tests.support.waiting import wait_until

TEXTS, BARE_BATCH, LONGEST_WORDS = 1000, 32, 200
Embed = Callable[[list[str]], np.ndarray]


def mixed_texts(seed: int) -> list[str]:
    chance, words = random.Random(seed), CORPUS.split()
    lengths = (round(4 * (LONGEST_WORDS / 4) ** chance.random()) for _ in range(TEXTS))
    return [" ".join(chance.choices(words, k=length)) for length in lengths]


def bare_loop(folder: Path) -> Embed:
    import mlx.core as mx
    from mlx_vlm.embedding_loader import load_embedding_model
    from transformers import AutoTokenizer

    model, tokenizer = load_embedding_model(folder), AutoTokenizer.from_pretrained(folder)

    def embed(texts: list[str]) -> np.ndarray:
        tokens = tokenizer(texts)["input_ids"]
        order, vectors = np.argsort([len(own) for own in tokens]), []
        for start in range(0, len(order), BARE_BATCH):
            rows = [tokens[index] for index in order[start : start + BARE_BATCH]]
            batch = tokenizer.pad({"input_ids": rows}, return_tensors="np")
            output = model(mx.array(batch["input_ids"]), mx.array(batch["attention_mask"]))
            vectors.append(np.array(output.text_embeds))
        return np.concatenate(vectors)[np.argsort(order)]

    return embed


def over_http(url: str, at_a_time: int) -> Embed:
    client = openai.OpenAI(base_url=f"{url}/v1", api_key="unused")

    def embed(texts: list[str]) -> np.ndarray:
        parts = (texts[start : start + at_a_time] for start in range(0, len(texts), at_a_time))
        replies = [client.embeddings.create(model="embedder", input=part) for part in parts]
        return np.array([entry.embedding for reply in replies for entry in reply.data])

    return embed


def compare(contenders: dict[str, Embed], rounds: int) -> None:
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    for embed in contenders.values():
        embed(mixed_texts(-1)[:100])
    for number in range(rounds):
        texts, vectors = mixed_texts(number), []
        for name in rotated(list(contenders), number):
            started = time.monotonic()
            vectors.append(contenders[name](texts))
            seconds[name].append(time.monotonic() - started)
        assert np.ptp(vectors, axis=0).max() < 1e-3
    for name, own in seconds.items():
        median, bare = statistics.median(own), statistics.median(seconds["bare loop"])
        print(
            f"{name}: {median:.1f} s ({min(own):.1f} to {max(own):.1f}), speed {bare / median:.2f}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.embeddings", description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="default: 3")
    rounds = parser.parse_args().rounds
    download(EMBEDDER)
    folder = fetch(ModelConfig(model=EMBEDDER), weights=True)
    bare = bare_loop(folder)
    # An empty value leaves the BLAS all the cores, as the bare loop has them.
    with running_fleet(OPENBLAS_NUM_THREADS="") as fleet:
        fleet.add_node("head", memory_gib=8)
        fleet.deploy({"models": [{"model": str(folder), "name": "embedder"}]})
        wait_until(lambda: fleet.serving("embedder"), 300)
        requests = {"one request": TEXTS, "requests of 100": 100}
        compare(
            {"bare loop": bare} | {n: over_http(fleet.url, k) for n, k in requests.items()}, rounds
        )


if __name__ == "__main__":
    main()
