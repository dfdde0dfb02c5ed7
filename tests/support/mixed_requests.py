"""Requests of every kind, many of whose tokens can be guessed."""

import dataclasses

import llguidance

from servicer.protocol.sampling import SamplingParams
from tests.support.engines import GREEDY, random_prompt, token_request
from tests.support.tiny_models import EOS

FEW = {7: 12.0, 8: 11.0, 9: 10.0}
SAMPLINGS = [
    GREEDY,
    SamplingParams(0, logit_bias=FEW),
    SamplingParams(0.3, logit_bias=FEW),
    SamplingParams(0.9, 0.95, 50, 0.01, 1.2, 0.3, 0.2, FEW),
    SamplingParams(1),
]
SCHEMA = {"type": "array", "items": {"enum": ["a", "bb"]}, "minItems": 6, "maxItems": 6}
GRAMMAR = llguidance.LLMatcher.grammar_from_json_schema(SCHEMA, {"whitespace_flexible": False})


def random_request(chance):
    prompt = random_prompt(chance.choice([1, 7, 40]), chance.random())
    prompt += tuple(chance.choices(list(FEW), k=chance.choice([0, 30])))
    sampling = dataclasses.replace(chance.choice(SAMPLINGS), seed=chance.randrange(99))
    extras = [
        {},
        {"logprobs": 2},
        {"grammar": GRAMMAR, "stop_token_ids": frozenset({EOS})},
        {"stop_token_ids": frozenset({9}), "min_tokens": 15},
        {"resumed": (7, 8, 7, 8)},
    ]
    return token_request(prompt, chance.choice([6, 30, 50]), sampling, **chance.choice(extras))
