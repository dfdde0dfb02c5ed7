"""Schemas that pydantic and zod generate, tested through the whole preparation of a prompt."""

import datetime
import decimal
import enum
import ipaddress
import json
import pathlib
import random
import uuid
from typing import Annotated, Any, Literal

import jsonschema
import pydantic
import pytest
from pydantic import BaseModel, Field

from servicer.processing.prompts import chat_prompt, text_prompt
from servicer.processing.structured_output.constraints import Schema
from tests.support.bodies import HELLO
from tests.support.families import FAMILIES
from tests.support.grammars import accepts, sample_output
from tests.support.text_models import family_model, parse_output, text_model


class Cat(BaseModel):
    kind: Literal["cat"]
    lives: int = Field(9, ge=1, le=9)


class Dog(BaseModel):
    kind: Literal["dog"]


class Tree(BaseModel):
    name: str
    parent: "Tree | None" = Field(None, description="The node above")
    kids: list["Tree"] = []


class Login(BaseModel, regex_engine="python-re"):
    password: str = Field(pattern=r"^(?=.*\d)\w{4,}$")


Colour = enum.Enum("Colour", {"RED": "red", "BLUE": "blue"})
Pet = Annotated[Cat | Dog, Field(discriminator="kind")]
PYDANTIC = {
    "set": (set[int], [1, 2]),
    "frozenset": (frozenset[Colour], ["red"]),
    "decimal": (Annotated[decimal.Decimal, Field(max_digits=5, decimal_places=2)], "1.25"),
    "path": (pathlib.Path, "a/b.txt"),
    "bytes": (bytes, "abc"),
    "secret": (pydantic.SecretStr, "abc"),
    "url": (pydantic.HttpUrl, "https://example.com/a"),
    "uuid": (pydantic.UUID4, str(uuid.UUID(int=1, version=4))),
    "datetime": (datetime.datetime, "2026-02-28T10:00:00Z"),
    "duration": (datetime.timedelta, "P3D"),
    "network": (ipaddress.IPv4Network, "127.0.0.0/8"),
    "json": (pydantic.Json[list[int]], "[1]"),
    "tuple": (tuple[int, str], [1, "a"]),
    "enum-keys": (dict[Colour, int], {"red": 1}),
    "pattern-keys": (dict[Annotated[str, Field(pattern="^x-")], int], {"x-a": 1}),
    "sized-dict": (Annotated[dict[str, Any], Field(min_length=1, max_length=3)], {"a": None}),
    "tagged": (Pet, {"kind": "cat", "lives": 3}),
    "tagged-list": (list[Pet] | None, [{"kind": "dog"}]),
    "tree": (Tree, {"name": "a", "parent": {"name": "b"}, "kids": []}),
    "look-ahead": (Login, {"password": "abc1"}),
    "bounded": (Annotated[float, Field(gt=0, le=1e308, multiple_of=0.5)], 1.5),
}
CASES = json.loads(pathlib.Path(__file__).with_name("zod_schemas.json").read_bytes())
for name, (kind, value) in PYDANTIC.items():
    whole = pydantic.create_model("Arguments", value=kind)
    whole.model_validate({"value": value})
    CASES[f"pydantic-{name}"] = (whole.model_json_schema(), {"value": value})
CASES["pydantic-root-tree"] = (Tree.model_json_schema(), PYDANTIC["tree"][1])
JSON_CHARACTERS = '"{}[],a1'


@pytest.mark.parametrize("name", CASES)
async def test_a_response_schema_allows_a_valid_value_and_enforces_every_unreported_keyword(name):
    schema, value = CASES[name]
    model = text_model()
    rng = random.Random(0)
    prompt = await text_prompt(model, "a", constraint=Schema(schema))
    assert accepts(model, prompt.grammar, json.dumps(value, ensure_ascii=False))
    assert not accepts(model, prompt.grammar, "[]")
    reported = {entry.what for entry in prompt.ignored}
    validator = jsonschema.validators.validator_for(schema)(schema)
    for _ in range(4):
        tokens = sample_output(model, prompt.grammar, rng, prefer=JSON_CHARACTERS, limit=150)
        # Python's `re` lacks the Unicode classes that the emoji schemas use.
        if tokens and "emoji" not in name:
            for error in validator.iter_errors(json.loads(model.tokenizer.decode(tokens))):
                # In binary floating point, 1.11 is no multiple of 0.01.
                assert {*error.absolute_schema_path} & {*reported, "multipleOf", "anyOf"}, error


@pytest.mark.parametrize("family", ["hermes", "qwen-xml", "gemma-4", "gpt-oss", "muse"])
async def test_all_the_schemas_work_together_as_tools_with_a_required_call(family):
    tools = [{"function": {"name": name, "parameters": case[0]}} for name, case in CASES.items()]
    model = family_model(family, context=100_000)
    rng = random.Random(0)
    prompt = await chat_prompt(model, HELLO, tools=tools, tool_choice="required")
    assert accepts(model, prompt.grammar, FAMILIES[family].write(("pydantic-set", {"value": [1]})))
    outputs = [
        sample_output(model, prompt.grammar, rng, prefer=JSON_CHARACTERS, limit=200)
        for _ in range(40)
    ]
    calls = [call for tokens in filter(None, outputs) for call in parse_output(prompt, tokens)[0]]
    assert calls and all(isinstance(call, tuple) and call[0] in CASES for call in calls)
