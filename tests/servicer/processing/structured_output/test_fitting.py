"""Fitting a JSON schema to llguidance removes only the keywords that cannot be enforced."""

import copy
import json
import random

import jsonschema
import pytest

from servicer.processing.structured_output.constraints import Schema
from servicer.processing.structured_output.grammar import text_grammar
from servicer.processing.structured_output.schema_fitting import fit
from servicer.processing.structured_output.schema_reading import as_arguments, pointer
from servicer.protocol import limits
from tests.support.grammars import accepts, sample_output
from tests.support.text_models import text_model

TEXT, NUMBER = {"type": "string"}, {"type": "integer"}
NODE = {"type": "object", "properties": {"next": {"$ref": "#/$defs/node", "type": "object"}}}


def fitted(schema):
    """Return the fitted schema's grammar, and the JSON pointer of each removed keyword."""
    result, removed = fit(json.loads(json.dumps(schema)))
    return text_grammar(text_model(), Schema(result)), [pointer((*path, k)) for path, k in removed]


def object_with(**properties):
    return {"type": "object", "properties": properties}


@pytest.mark.parametrize(
    ("schema", "removed", "valid", "invalid"),
    [
        (
            object_with(a={**TEXT, "pattern": "^(?!x)", "maxLength": 2}),
            ["#/properties/a/pattern"],
            {"a": "ab"},
            {"a": "abc"},
        ),
        (
            object_with(uniqueItems={**TEXT, "format": "path"}),
            ["#/properties/uniqueItems/format"],
            {},
            [],
        ),
        ({"oneOf": [object_with(a=TEXT), object_with(b=TEXT)]}, ["#/oneOf"], {"a": ""}, 1),
        ({"oneOf": [TEXT, NUMBER]}, [], 1, None),
        ({"type": "array", "uniqueItems": False, "$schema": "x"}, [], [1, 1], {}),
        ({**TEXT, "$defs": {"unused": {"not": TEXT}}}, [], "", 1),
        (
            {"$defs": {"node": NODE}, "$ref": "#/$defs/node"},
            ["#/$defs/node/properties/next/type"],
            {"next": {"next": {}}},
            {"next": 1},
        ),
        (
            {
                "patternProperties": {"^(?=x)": TEXT},
                "additionalProperties": False,
                "type": "object",
            },
            ["#/patternProperties"],
            {"x": ""},
            1,
        ),
        (
            object_with(
                a={"oneOf": [object_with(b=NUMBER), object_with()]},
                c={"$ref": "#/properties/a/oneOf/0"},
            ),
            ["#/properties/a/oneOf"],
            {"c": {"b": 1}},
            {"c": {"b": ""}},
        ),
        (
            {
                **object_with(a=TEXT),
                "patternProperties": {"^a$": {"maxLength": 1}},
                "additionalProperties": False,
            },
            [],
            {"a": "b"},
            {"a": "bb"},
        ),
        (
            {**object_with(a={"$ref": "#/$defs/b"}), "$defs": {"b": {"$ref": "#/$defs/b"}}},
            ["#/$defs/b/$ref"],
            {"a": 1},
            1,
        ),
        (object_with(**{f"a{n}": NUMBER for n in range(700)}), [], {"a5": 1}, {"a5": ""}),
        (
            object_with(**{f"a{n}": NUMBER for n in range(limits.SCHEMA_CHOICES + 1)}),
            ["#/properties"],
            {"a5": 1},
            1,
        ),
    ],
)
def test_only_what_cannot_be_enforced_is_removed(schema, removed, valid, invalid):
    grammar, pointers = fitted(schema)
    model = text_model()
    rng = random.Random(0)
    assert pointers == removed
    assert accepts(model, grammar, json.dumps(valid))
    assert not accepts(model, grammar, json.dumps(invalid))
    for _ in range(8):
        sample_output(model, grammar, rng, prefer='"{},a', limit=20)


@pytest.mark.parametrize(
    ("parameters", "valid"),
    [
        ({**object_with(host=TEXT), "required": ["port"]}, {"port": 1}),
        ({**object_with(), "minProperties": 1}, {"a": 1}),
        (
            {**object_with(a=TEXT), "required": ["a"], "dependencies": {"a": ["b"]}},
            {"a": "", "b": 1},
        ),
        (
            {"$ref": "#/$defs/a", "$defs": {"a": object_with(b={"$ref": "#/$defs/a"})}},
            {"b": {"b": {}}},
        ),
    ],
)
def test_closing_a_tools_parameters_leaves_them_satisfiable(parameters, valid):
    jsonschema.Draft7Validator(parameters).validate(valid)
    assert accepts(text_model(), fitted(as_arguments(parameters))[0], json.dumps(valid))


def random_value(rng, depth=2):
    kind = rng.randrange(6 if depth else 4)
    if kind == 4:
        return [random_value(rng, depth - 1) for _ in range(rng.randrange(3))]
    if kind == 5:
        return {key: random_value(rng, depth - 1) for key in rng.sample("abx", rng.randrange(4))}
    return rng.choice([[None, True], [0, 1, 7], ["", "a", "ab", "xa"], [1.5]][kind])


def random_schema(rng, depth=2):
    def inner():
        return random_schema(rng, depth - 1)

    def child():
        return {"$ref": "#", **inner()} if rng.random() < 0.1 else inner()

    plain = {
        "type": ["object", "object", "array", "string", ["integer", "null"]],
        "required": [["a"], ["x"], ["a", "b"]],
        "pattern": ["^a", "^(?!a)", r"\bx", "^a$"],
        "format": ["path"],
        "enum": [[1, "a"], [None, {"a": 1}]],
        "dependentRequired": [{"a": ["b"]}],
        "uniqueItems": [True, False],
        "additionalProperties": [False],
        **{
            key: [1, 2]
            for key in ("minimum", "maxLength", "minItems", "minProperties", "maxProperties")
        },
    }
    nested = {
        "properties": lambda: {key: child() for key in rng.sample("abx", 2)},
        "patternProperties": lambda: {rng.choice(["^a$", "^(a|b)$", "^x", "(?!a)"]): inner()},
        "prefixItems": lambda: [child()],
        **dict.fromkeys(("items", "additionalProperties"), child),
        **dict.fromkeys(("not", "propertyNames", "contains"), inner),
        **dict.fromkeys(("anyOf", "oneOf", "allOf"), lambda: [inner(), inner()]),
    }
    schema = {key: copy.deepcopy(rng.choice(plain[key])) for key in rng.sample([*plain], 2)}
    return schema | {key: nested[key]() for key in rng.sample([*nested], 2 if depth else 0)}


@pytest.mark.parametrize("seed", range(150))
def test_a_fitted_schema_keeps_every_valid_value_and_never_fails_during_generation(seed):
    rng = random.Random(seed)
    model = text_model()
    schema = random_schema(rng)
    result, removed = fit(copy.deepcopy(schema))
    before, after = map(jsonschema.Draft202012Validator, (schema, result))
    for value in filter(before.is_valid, (random_value(rng) for _ in range(60))):
        assert after.is_valid(value), value
    grammar = text_grammar(model, Schema(result))
    for _ in range(6):
        tokens = sample_output(model, grammar, rng, prefer='"{}[],abx1', limit=40)
        if tokens and not removed:
            assert before.is_valid(json.loads(model.tokenizer.decode(tokens)))
