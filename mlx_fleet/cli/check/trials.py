"""What is tried on a model of each kind."""

import base64
import itertools
import json
import math
import secrets
import struct
import time
import zlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from mlx_fleet.cli.check.probe import Answer, Json, Probe, Verdict
from mlx_fleet.cli.terminal.display import duration, speed

Trial = Callable[[Probe], Verdict]

STREAMS, DECODED_TOKENS = 4, 48
WEATHER = {
    "name": "get_weather",
    "description": "Get the current weather in a city.",
    "parameters": {
        "type": "object",
        "properties": {"city": {"type": "string"}},
        "required": ["city"],
    },
}
TEXTS = [
    "A cat sleeps on the sofa.",
    "The tax return is due in April. " * 8,
    "A kitten naps on a couch.",
]


def trials_for(model: Json) -> dict[str, Trial]:
    """`model` is its entry in the status report."""
    if model.get("task") == "embed":
        return {"embeddings": embeddings}
    if model.get("task") == "rerank":
        return {"reranking": reranking}
    if model.get("task") and not model["format"]:
        return {"completion": completion}
    seeing: dict[str, Trial] = (
        {"image": image} if "image" in (model.get("input_modalities") or ()) else {}
    )
    texts = {"chat": chat, "thinking": thinking, "tool loop": tool_loop, "schema": schema}
    return {**texts, "cache": cache, "seed": seed, "speed": decoding, **seeing}


def chat(probe: Probe) -> Verdict:
    answer = probe.ask("What is the capital of France?")
    if "Paris" not in answer.text:
        return Verdict("fail", "it does not name the capital of France")
    return Verdict("ok") if answer.finish == "stop" else Verdict("warn", "it does not stop")


def completion(probe: Probe) -> Verdict:
    reply = probe.post("v1/completions", prompt="1, 2, 3, 4, 5, 6,", temperature=0, max_tokens=4)
    return (
        Verdict("ok") if "7" in reply["choices"][0]["text"] else Verdict("fail", "it cannot count")
    )


def thinking(probe: Probe) -> Verdict:
    answer = probe.ask("What is 2 + 3?", reasoning_effort="low")
    if "think>" in answer.text:
        return Verdict("fail", "the thought's markup is in the answer")
    if not answer.message.get("reasoning_content"):
        return Verdict("skip", "the model does not think")
    return Verdict("ok") if "5" in answer.text else Verdict("warn", "no right answer follows")


def tool_loop(probe: Probe) -> Verdict:
    question, tools = "What is the weather in Paris?", [{"type": "function", "function": WEATHER}]
    answer, faults = probe.ask(question, tools=tools), []
    if not answer.message.get("tool_calls"):
        faults.append("it calls only when forced")
        answer = probe.ask(question, tools=tools, tool_choice="required", parallel_tool_calls=False)
    if not (calls := answer.message.get("tool_calls")):
        is_cut = answer.finish == "length"
        return Verdict("warn" if is_cut else "fail", f"a forced call ends with {answer.finish}")
    if "Paris" not in str(json.loads(calls[0]["function"]["arguments"]).get("city")):
        faults.append("its call names another city")
    results = [{"role": "tool", "tool_call_id": c["id"], "content": "17 °C, sunny"} for c in calls]
    if "17" not in probe.ask(question, answer.message, *results, tools=tools, max_tokens=192).text:
        faults.append("it does not use the result")
    return Verdict("warn" if faults else "ok", "; ".join(faults))


def schema(probe: Probe) -> Verdict:
    cities = ["Lyon", "Paris"]
    fields = {"city": {"enum": cities}, "rank": {"type": "integer", "minimum": 1, "maximum": 9}}
    form = {
        "type": "object",
        "properties": fields,
        "required": [*fields],
        "additionalProperties": False,
    }
    asked = {"type": "json_schema", "json_schema": {"name": "city", "schema": form, "strict": True}}
    answer = probe.ask("Name a French city and its rank by size, as JSON.", response_format=asked)
    allowed = [{"city": city, "rank": rank} for city in cities for rank in range(1, 10)]
    if answer.finish != "stop":
        return Verdict("warn", f"it ends with {answer.finish}")
    return (
        Verdict("ok")
        if json.loads(answer.text) in allowed
        else Verdict("fail", "it is not followed")
    )


def cache(probe: Probe) -> Verdict:
    facts = " ".join(f"Shelf {number} holds {number * 7 % 23} books." for number in range(60))
    question = f"Stock list {secrets.token_hex(4)}. {facts} Which shelf is empty?"
    cold, warm = (probe.ask(question, max_tokens=1) for _ in range(2))
    tokens, cached = (
        warm.usage["prompt_tokens"],
        warm.usage["prompt_tokens_details"]["cached_tokens"],
    )
    detail = (
        f"{cached:,} of {tokens:,} tokens cached; first token in {duration(cold.seconds)} "
        f"({speed(tokens / cold.seconds)} tokens/s), then {duration(warm.seconds)}"
    )
    if cold.message != warm.message:
        return Verdict("warn", f"another token comes from the cache; {detail}")
    return Verdict("ok" if cached > 0.9 * tokens else "warn", detail)


def seed(probe: Probe) -> Verdict:
    """In half precision, a near tie may fall the other way in a batch."""
    alone, (batched, *others) = _story(probe, 0), _stories(probe)
    first, second, *rest = (
        str(own.message.get("reasoning_content") or "") + own.text
        for own in (alone, batched, *others)
    )
    if first == second:
        return Verdict("warn", "other seeds give the same") if first in rest else Verdict("ok")
    same = len(list(itertools.takewhile(bool, map(str.__eq__, first, second))))
    return Verdict("warn", f"in a batch it parts after {same} of {len(first)} characters")


def decoding(probe: Probe) -> Verdict:
    alone, started = _story(probe, 0), time.monotonic()
    tokens = sum(answer.usage["completion_tokens"] for answer in _stories(probe))
    together = tokens / (time.monotonic() - started)
    one = alone.usage["completion_tokens"] / alone.seconds
    return Verdict("ok", f"{speed(one)} tokens/s alone, {speed(together)} in {STREAMS} streams")


def image(probe: Probe) -> Verdict:
    question = {"type": "text", "text": "What colour is this image? Answer in one word."}
    for name, colour in {"red": b"\xff\0\0", "blue": b"\0\0\xff"}.items():
        answer = probe.ask(
            [{"type": "image_url", "image_url": {"url": _plain_png(colour)}}, question]
        )
        if name not in answer.text.lower():
            return Verdict("fail", f"it does not see {name}")
    return Verdict("ok", f"an answer in {duration(answer.seconds)}")


def embeddings(probe: Probe) -> Verdict:
    def embed(texts: list[str]) -> list[list[float]]:
        return [entry["embedding"] for entry in probe.post("v1/embeddings", input=texts)["data"]]

    (cat, tax, kitten), (alone,) = embed(TEXTS), embed(TEXTS[:1])
    if math.dist(cat, kitten) >= math.dist(cat, tax):
        return Verdict("fail", "like texts are not the nearest")
    apart = math.dist(cat, alone) / math.hypot(*cat)
    return Verdict("ok" if apart < 0.05 else "fail", f"alone and in a batch {apart:.0e} apart")


def reranking(probe: Probe) -> Verdict:
    reply = probe.post("v1/rerank", query="When must I file my taxes?", documents=TEXTS)
    if reply["results"][0]["index"] != 1:
        return Verdict("fail", "the answer is not ranked first")
    return Verdict("ok")


def _story(probe: Probe, number: int) -> Answer:
    settings = {"temperature": 1, "seed": number, "ignore_eos": True, "max_tokens": DECODED_TOKENS}
    return probe.ask("Tell a story." + " Make it long." * number, **settings)


def _stories(probe: Probe) -> list[Answer]:
    with ThreadPoolExecutor(STREAMS) as threads:
        return list(threads.map(_story, [probe] * STREAMS, range(STREAMS)))


def _plain_png(colour: bytes) -> str:
    """The Mac that runs the check may have no library for images."""
    width, height = 256, 64
    chunks = {
        b"IHDR": struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0),
        b"IDAT": zlib.compress((b"\0" + colour * width) * height),
        b"IEND": b"",
    }
    parts = (len(d).to_bytes(4) + k + d + zlib.crc32(k + d).to_bytes(4) for k, d in chunks.items())
    return (
        "data:image/png;base64," + base64.b64encode(b"\x89PNG\r\n\x1a\n" + b"".join(parts)).decode()
    )
