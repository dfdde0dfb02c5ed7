"""Measures the CPU time of a long chat's first turn and of a further one, on the ingress.

Run `python -m benchmarks.tokenizing`. A turn is timed from its JSON body to its prefix keys:
parsing, the chat template, tokenizing, boundaries and validation. No server is started.
"""

import argparse
import asyncio
import json
import statistics
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics

from benchmarks.limits import Json, with_long_context
from servicer.auth import Identity
from servicer.config import CPU_MODEL, ModelConfig
from servicer.processing.prompts import chat_prompt
from servicer.processing.served_model import ServedModel, open_model
from servicer.protocol.prefix_keys import prefix_keys
from servicer.serving.call import Call, Options
from servicer.serving.validation import generate_requests

CHARACTERS = 800_000
FURTHER_TURNS = 5


def conversation(count: int, mention: str = "") -> list[Json]:
    """Python's manual as `count` messages. Each is numbered, so that no two are the same."""
    manual = "".join(topics.values())
    text = manual * (CHARACTERS // len(manual) + 1)
    size = CHARACTERS // count
    return [
        {
            "role": "assistant" if index % 2 else "user",
            "content": f"{index} {text[index * size : (index + 1) * size]}{mention}",
        }
        for index in range(count)
    ]


async def turn(model: ServedModel, messages: list[Json], cache_salt: str) -> tuple[int, float]:
    """Return a turn's prompt length and CPU seconds."""
    body = json.dumps(messages)
    start = time.process_time()
    prompt = await chat_prompt(model, json.loads(body), cache_salt=cache_salt)
    (request,) = generate_requests(Call(model, [prompt], Options()), Identity(), "interactive")
    prefix_keys(request.prompt, model.name, cache_salt)
    return len(request.prompt), time.process_time() - start


async def measure(model: ServedModel) -> None:
    cases = {
        "1 message": conversation(1),
        "201 messages": conversation(201),
        "2,001 messages": conversation(2001),
        "201 messages that each quote a special token": conversation(
            201, model.tokenizer.wrapper.eos_token
        ),
    }
    print("| Conversation | Tokens | First turn, ms | Further turn, ms |\n|---|--:|--:|--:|")
    for name, messages in cases.items():
        tokens, first = await turn(model, messages, name)
        further = []
        for number in range(FURTHER_TURNS):
            messages.append({"role": "assistant", "content": f"That is part {number}."})
            messages.append({"role": "user", "content": "And what comes next?"})
            further.append((await turn(model, messages, name))[1])
        median = statistics.median(further)
        print(f"| {name} | {tokens:,} | {1000 * first:,.0f} | {1000 * median:,.0f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=CPU_MODEL, help="whose tokenizer and template to use")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = with_long_context(arguments.model, Path(scratch, "model"))
        asyncio.run(measure(open_model(ModelConfig(model=folder, name="text"))))


if __name__ == "__main__":
    main()
