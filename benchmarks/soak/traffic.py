"""The soak's clients. Each kind first learns the right answers, and then asks again and again."""

import dataclasses
import itertools
import random
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import grpc
import httpx
import numpy as np

import mlx_fleet
from tests.support.fleet import Fleet
from tests.support.streams import GREEDY, SCHEMA, SEEDED, Stream
from tests.support.tiny_models import CORPUS

# Sends some requests, and yields how each ended. A wrong answer raises.
Visit = Callable[[random.Random], Iterator[str]]

SEEDED_FRONTS = ("grpc", "http", "chat", "handle")
# Its answers keep to three tokens, so that guesses are often right and often wrong.
GUESSABLE = {**SEEDED, "logit_bias": {7: 14, 8: 12, 9: 11}, "frequency_penalty": 0}
TURNS, FIRST_TURN_TOKENS, TURN_TOKENS = 6, 1500, 400


@dataclasses.dataclass
class Traffic:
    fleet: Fleet
    vocab_size: int
    # With a key, requests arrive as if forwarded, and only the key lets them in.
    key: str | None = None

    def learn_chats(self, model: str) -> list[Stream]:
        chance = random.Random(0)
        kinds = [(entrypoint, {"temperature": 0}) for entrypoint in ("messages", "responses")]
        kinds += itertools.product(SEEDED_FRONTS, (GREEDY, SEEDED, GUESSABLE))
        kinds += itertools.product(SEEDED_FRONTS[1:], [SCHEMA])
        shared = self._tokens(chance, 40)
        cases = [
            Stream(
                entrypoint,
                model,
                shared[: chance.choice((0, 40))] + self._tokens(chance, length),
                {**options, "max_tokens": chance.choice((16, 24, 48, 96))},
            )
            for entrypoint, options in kinds
            for length in (2, 20, 60)
        ]
        with ThreadPoolExecutor(4) as pool:
            return list(pool.map(lambda case: case.run(self.fleet), cases))

    def learn_conversations(self, model: str, count: int) -> list[list[Stream]]:
        def converse(number: int) -> list[Stream]:
            chance, turns = random.Random(number), []
            entrypoint, options = chance.choice(("grpc", "handle")), (SEEDED, GUESSABLE)[number % 2]
            history = self._tokens(chance, FIRST_TURN_TOKENS - TURN_TOKENS)
            for _ in range(TURNS):
                history += self._tokens(chance, TURN_TOKENS)
                turn = Stream(entrypoint, model, history, {**options, "max_tokens": 64})
                turns.append(turn.run(self.fleet))
                history += tuple(turn.output)
            return turns

        with ThreadPoolExecutor(2) as pool:
            return list(pool.map(converse, range(count)))

    def chats(self, model: str, cases: Sequence[Stream]) -> Visit:
        def visit(chance: random.Random) -> Iterator[str]:
            case, roll = chance.choice(cases), chance.random()
            stream = self._again(case, model)
            if roll < 0.1:
                stream.options = {**case.options, "temperature": -1}
                yield self._refusal(stream)
            elif roll < 0.2:
                stream.run(self.fleet, leave_after=1)
                assert stream.output == case.output[: len(stream.output)]
                yield "abandoned"
            else:
                self._expect(stream, case)
                yield f"exact chats with {model}"

        return visit

    def conversations(self, model: str, cases: Sequence[Sequence[Stream]]) -> Visit:
        def visit(chance: random.Random) -> Iterator[str]:
            for turn in chance.choice(cases):
                self._expect(self._again(turn, model), turn)
                yield f"exact long turns with {model}"

        return visit

    def embeddings(self, model: str) -> Visit:
        chance, words = random.Random(0), CORPUS.split()
        texts = [" ".join(chance.choices(words, k=chance.randint(1, 12))) for _ in range(200)]
        alone = {text: self.fleet.client.embed([text], model=model).vectors[0] for text in texts}
        http = httpx.Client(base_url=self.fleet.url, trust_env=False, timeout=200)

        def visit(chance: random.Random) -> Iterator[str]:
            inputs = chance.choices(texts, k=chance.choice((1, 10, 300)))
            if chance.random() < 0.5:
                vectors = self.fleet.client.embed(inputs, model=model).vectors
            else:
                reply = http.post("/v1/embeddings", json={"model": model, "input": inputs})
                assert reply.is_success, reply.text
                vectors = [entry["embedding"] for entry in reply.json()["data"]]
            np.testing.assert_allclose(vectors, [alone[text] for text in inputs], atol=1e-5)
            yield "exact embeddings"

        return visit

    def _tokens(self, chance: random.Random, count: int) -> tuple[int, ...]:
        # The first ids are special tokens.
        return tuple(chance.choices(range(20, self.vocab_size), k=count))

    def _again(self, case: Stream, model: str) -> Stream:
        return Stream(case.entrypoint, model, case.prompt, case.options, key=self.key)

    def _expect(self, stream: Stream, case: Stream) -> None:
        result = stream.run(self.fleet).result
        assert result == case.result, (
            f"{stream.model} {stream.entrypoint}: {result} != {case.result}"
        )

    def _refusal(self, stream: Stream) -> str:
        try:
            stream.run(self.fleet)
        except httpx.HTTPStatusError as error:
            assert error.response.status_code == 400, error
        except grpc.RpcError as error:
            assert error.code() == grpc.StatusCode.INVALID_ARGUMENT, error
        except mlx_fleet.InvalidRequestError:
            pass
        else:
            raise AssertionError("a bad request was accepted")
        return "refused"
