"""Times chats beside a background job that fills every row, and that job alone, through Ray."""

import argparse
import random
import statistics
import tempfile
import time
import uuid
from collections import defaultdict
from pathlib import Path

from benchmarks.peers.calls import Call, Endpoint
from benchmarks.peers.contenders import Model, mlx_fleet
from benchmarks.peers.preparation import prepare_model
from benchmarks.peers.prompts import Messages, Prompts, end_tokens, load_tokenizer
from servicer.config import ModelConfig

ROWS = ModelConfig.model_fields["max_batch_size"].default
JOB_REQUESTS, JOB_PROMPT, JOB_OUTPUT = 2 * ROWS, 32, 24
CHAT_PROMPT, CHAT_OUTPUT, IDLE_CHATS = 200, 32, 3
# The time between two chats, so that each arrives at a random point of the job's step.
PAUSE_S = (0.5, 2.0)

Samples = defaultdict[str, list[float]]


def start_job(endpoint: Endpoint, job: list[Messages], tier: str) -> list[Call]:
    """Send every request at once. A new salt keeps an earlier run's cache from helping."""
    fields = {"service_tier": tier, "cache_salt": uuid.uuid4().hex}
    calls = [Call(endpoint, messages, JOB_OUTPUT, **fields) for messages in job]
    for call in calls:
        call.send()
    return calls


def finish_job(calls: list[Call]) -> tuple[float, list[str]]:
    """The job's seconds and its answers."""
    for call in calls:
        call.finish()
    return max(call.ended_at for call in calls) - calls[0].sent_at, [call.text for call in calls]


def chat(endpoint: Endpoint, prompts: Prompts, samples: Samples, label: str) -> None:
    call = Call(endpoint, prompts.conversation(CHAT_PROMPT), CHAT_OUTPUT)
    call.send()
    call.finish()
    samples[f"first token, {label}"].append(call.first_token_s)
    decoding_s = call.text_times[-1] - call.text_times[0]
    samples[f"decode, {label}"].append((CHAT_OUTPUT - 1) / decoding_s)


def measure(endpoint: Endpoint, prompts: Prompts, chance: random.Random, samples: Samples) -> None:
    """One round, on a worker that has seen no interactive request yet."""
    job = [prompts.conversation(JOB_PROMPT) for _ in range(JOB_REQUESTS)]
    finish_job(start_job(endpoint, job[:4], "flex"))  # to warm up
    alone_s, alone = finish_job(start_job(endpoint, job, "flex"))
    full_s, expected = finish_job(start_job(endpoint, job, "default"))
    short_s, short = finish_job(start_job(endpoint, job, "flex"))
    samples["job, nobody there"].append(full_s / alone_s)
    samples["job, just after a chat"].append(full_s / short_s)

    def idle_chats() -> None:
        for _ in range(IDLE_CHATS):
            time.sleep(chance.uniform(*PAUSE_S))
            chat(endpoint, prompts, samples, "idle")

    idle_chats()
    calls = start_job(endpoint, job, "flex")
    calls[ROWS - 1].wait_for_text()
    while time.sleep(chance.uniform(*PAUSE_S)) or sum(call.is_open for call in calls) >= ROWS:
        chat(endpoint, prompts, samples, "beside the job")
    _, paused = finish_job(calls)
    idle_chats()
    for answers in (alone, short, paused):
        samples["same"] += [a == b for a, b in zip(answers, expected, strict=True)]


def report(samples: Samples) -> None:
    def spread(name: str) -> str:
        own = samples[name]
        return f"{statistics.median(own):.2f} ({min(own):.2f}–{max(own):.2f}, n={len(own)})"

    print("| Measure | Idle | Beside the job | Ratio |\n|---|---|---|---|")
    for name in ("first token", "decode"):
        idle, beside = f"{name}, idle", f"{name}, beside the job"
        ratio = statistics.median(samples[beside]) / statistics.median(samples[idle])
        print(f"| {name} | {spread(idle)} | {spread(beside)} | {ratio:.2f} |")
    for name in ("job, nobody there", "job, just after a chat"):
        print(f"The speed of the {name}, over its speed as interactive work: {spread(name)}")
    print(f"Unchanged answers: {sum(samples['same']):.0f} of {len(samples['same'])}")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.priorities", description=__doc__)
    parser.add_argument("--model", default="auto")
    parser.add_argument("--rounds", type=int, default=3, help="default: 3")
    options = parser.parse_args()
    folder = prepare_model(ModelConfig(model=options.model))
    tokenizer, samples = load_tokenizer(folder), Samples(list)
    model = Model(folder, end_tokens(folder, tokenizer))
    with tempfile.TemporaryDirectory() as scratch:
        for number in range(options.rounds):
            with mlx_fleet(model, Path(scratch, "log")) as endpoint:
                measure(endpoint, Prompts(tokenizer, str(number)), random.Random(number), samples)
    report(samples)


if __name__ == "__main__":
    main()
