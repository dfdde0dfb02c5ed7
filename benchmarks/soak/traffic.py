"""The soak's clients. Each first learns the answers of a quiet fleet, and then asks again."""

import contextlib
import itertools
import random
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

import grpc
import httpx
import numpy as np

from benchmarks.soak.books import ExpectedUsage, Outages
from tests.support.macs import KEY, Mac
from tests.support.streams import GREEDY, SCHEMA, SEEDED, Stream
from tests.support.tiny_models import CORPUS

# Sends some requests, and yields how each ended. A wrong answer or a failure raises.
Visit = Callable[[random.Random], Iterator[str]]

SEEDED_ENTRYPOINTS = ("grpc", "http", "chat")
# Its answers keep to three tokens, so that drafts are often right and often wrong.
REPETITIVE = {**SEEDED, "logit_bias": {7: 14, 8: 12, 9: 11}, "frequency_penalty": 0}
KINDS = [
    *((entrypoint, {"temperature": 0}) for entrypoint in ("messages", "responses", "ollama")),
    ("ollama", {"temperature": 0.75, "seed": 7}),
    *itertools.product(SEEDED_ENTRYPOINTS, (GREEDY, SEEDED, REPETITIVE)),
    *itertools.product(SEEDED_ENTRYPOINTS[1:], [SCHEMA]),
]
TURNS, FIRST_TURN_TOKENS, TURN_TOKENS = 6, 1500, 400
# The first ids are special tokens, and every model has the others.
TOKEN_IDS = range(20, 500)
ISOLATED = "prompts that were cached for their own key, and not for the other"
# A request that takes longer counts as hung. Background work may get only a twentieth of the time.
LONGEST_S = 180
CUT = "streams cut with their own endpoint"


class StreamCutError(Exception):
    """A request has failed while its own endpoint was a victim."""


class Traffic:
    """The named keys send what is answered in full, so that their usage is known.

    The config's key sends the rest.
    """

    def __init__(self, macs: Sequence[Mac], keys: Mapping[str, str], outages: Outages) -> None:
        self.usage, self.slowest_s = ExpectedUsage(), 0.0
        self._macs, self._keys, self._outages = macs, keys, outages

    def learn_chats(self, model: str, lengths: Sequence[int], *marker: int) -> list[Stream]:
        """A `marker` is a token that the model needs in each prompt."""
        chance = random.Random(0)
        shared = _tokens(chance, 40)
        cases = [
            Stream(
                entrypoint,
                model,
                (*marker, *shared[: chance.choice((0, 40))], *_tokens(chance, length)),
                {**options, "max_tokens": chance.choice((16, 24, 48, 96))},
                key=KEY,
            )
            for entrypoint, options in KINDS
            for length in lengths
        ]
        return [case.run(self._macs[0]) for case in cases]

    def learn_conversations(self, model: str, count: int) -> list[list[Stream]]:
        def converse(number: int) -> list[Stream]:
            chance, turns = random.Random(number), []
            options = {**(SEEDED, REPETITIVE)[number % 2], "max_tokens": 64}
            history = _tokens(chance, FIRST_TURN_TOKENS - TURN_TOKENS)
            for _ in range(TURNS):
                history += _tokens(chance, TURN_TOKENS)
                turns.append(Stream("grpc", model, history, options, key=KEY).run(self._macs[0]))
                history += tuple(turns[-1].output)
            return turns

        with ThreadPoolExecutor(2) as pool:
            return list(pool.map(converse, range(count)))

    def warm_up(self, model: str) -> None:
        """Have each ingress and worker build what it builds once, for its first grammar."""
        chance, options = random.Random(1), {**SCHEMA, "max_tokens": 48}
        macs = [mac for mac in self._macs for _ in range(4)]
        streams = [Stream("http", model, _tokens(chance, 200), options, key=KEY) for _ in macs]
        with ThreadPoolExecutor(len(macs)) as pool:
            list(pool.map(Stream.run, streams, macs))

    def chats(self, model: str, cases: Sequence[Stream]) -> Visit:
        def visit(chance: random.Random) -> Iterator[str]:
            case, roll = chance.choice(cases), chance.random()
            if roll < 0.1:
                options = {**case.options, "temperature": -1}
                self._expect_refusal(chance, Stream(case.entrypoint, model, case.prompt, options))
                yield "invalid and refused"
            elif roll < 0.2:
                stream = Stream(case.entrypoint, model, case.prompt, case.options, key=KEY)
                with self._endpoint(chance, model) as mac:
                    stream.run(mac, leave_after=1)
                assert stream.output == case.output[: len(stream.output)], stream
                yield "abandoned"
            else:
                self._expect(chance, chance.choice([*self._keys]), model, case)
                yield from (f"exact chats with {model}", f"exact chats over {case.entrypoint}")

        return visit

    def conversations(self, model: str, cases: Sequence[Sequence[Stream]]) -> Visit:
        def visit(chance: random.Random) -> Iterator[str]:
            caller = chance.choice([*self._keys])
            for turn in chance.choice(cases):
                self._expect(chance, caller, model, turn)
                yield "exact turns of long conversations"

        return visit

    def secrets(self, model: str) -> Visit:
        """One key sends a new prompt twice, and the other must get none of it from the cache."""

        def visit(chance: random.Random) -> Iterator[str]:
            owner, other = chance.sample([*self._keys], 2)
            entrypoint, options = chance.choice(("grpc", "http")), {**GREEDY, "max_tokens": 4}
            # No other prompt of the run begins with this token.
            prompt = (next(first_tokens), *_tokens(chance, 600))
            case = Stream(entrypoint, model, prompt, options, usage=(len(prompt), 4))
            first = self._ask(chance, owner, model, case)
            is_cached = self._expect(chance, owner, model, first).cached_tokens
            stream = self._expect(chance, other, model, first)
            assert stream.cached_tokens == 0, f"{other} got {stream.cached_tokens} cached tokens"
            if is_cached:
                yield ISOLATED

        first_tokens = itertools.count(1000)
        return visit

    def embeddings(self, model: str) -> Visit:
        def embed(mac: Mac, inputs: list[str]) -> list[list[float]]:
            reply = http.post(f"{mac.url}/v1/embeddings", json={"model": model, "input": inputs})
            assert reply.is_success, reply.text
            return [entry["embedding"] for entry in reply.json()["data"]]

        def visit(chance: random.Random) -> Iterator[str]:
            inputs = chance.choices(texts, k=chance.choice((1, 10, 300)))
            with self._endpoint(chance, model) as mac:
                vectors = embed(mac, inputs)
            np.testing.assert_allclose(vectors, [alone[text] for text in inputs], atol=1e-5)
            yield "exact requests to embed"

        chance, words = random.Random(0), CORPUS.split()
        texts = [" ".join(chance.choices(words, k=chance.randint(1, 12))) for _ in range(100)]
        headers = {"x-api-key": KEY, "connection": "close"}
        http = httpx.Client(headers=headers, trust_env=False, timeout=200)
        alone = {text: embed(self._macs[0], [text])[0] for text in texts}
        return visit

    @contextlib.contextmanager
    def _endpoint(self, chance: random.Random, model: str) -> Iterator[Mac]:
        """A Mac that is no victim now. A request may fail only if it becomes one."""
        started = time.monotonic()
        is_down = self._outages.was_down_since
        mac = chance.choice([mac for mac in self._macs if not is_down(mac.name, started)])
        try:
            yield mac
        except Exception as error:
            if is_down(mac.name, started):
                raise StreamCutError from error
            error.add_note(f"{model} at {mac.name}, after {time.monotonic() - started:.0f} s")
            raise
        seconds = time.monotonic() - started
        if not is_down(mac.name, started):
            self.slowest_s = max(self.slowest_s, seconds)
            assert seconds < LONGEST_S, f"{model} at {mac.name} took {seconds:.0f} s"

    def _ask(self, chance: random.Random, caller: str, model: str, case: Stream) -> Stream:
        stream = Stream(case.entrypoint, model, case.prompt, case.options, key=self._keys[caller])
        try:
            with self._endpoint(chance, model) as mac:
                stream.run(mac)
                assert stream.usage, f"the stream of {model} ended early"
        except Exception:
            self.usage.add(caller, model, case.usage, was_cut=True)
            assert not case.output or stream.output == case.output[: len(stream.output)], stream
            raise
        self.usage.add(caller, model, stream.usage, was_cut=False)
        return stream

    def _expect(self, chance: random.Random, caller: str, model: str, case: Stream) -> Stream:
        stream = self._ask(chance, caller, model, case)
        assert stream.result == case.result, (
            f"{model} {stream.entrypoint}: {stream.result} != {case.result}"
        )
        return stream

    def _expect_refusal(self, chance: random.Random, stream: Stream) -> None:
        stream.key = KEY
        with self._endpoint(chance, stream.model) as mac:
            try:
                stream.run(mac)
            except httpx.HTTPStatusError as error:
                assert error.response.status_code == 400, error
                return
            except grpc.RpcError as error:
                assert error.code() == grpc.StatusCode.INVALID_ARGUMENT, error
                return
        raise AssertionError("a bad request was accepted")


def _tokens(chance: random.Random, count: int) -> tuple[int, ...]:
    return tuple(chance.choices(TOKEN_IDS, k=count))
