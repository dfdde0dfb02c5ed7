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
from tests.support.grammars import accepts, walk
from tests.support.text_models import text_model

TEXT, NUMBER = {"type": "string"}, {"type": "integer"}
NODE = {"type": "object", "properties": {"next": {"$ref": "#/$defs/node", "type": "object"}}}


def fitted(schema):
    """The grammar, and where each keyword stood that is out."""
    result, out = fit(json.loads(json.dumps(schema)))
    return text_grammar(text_model(), Schema(result)), [pointer((*path, k)) for path, k in out]


def holding(**properties):
    return {"type": "object", "properties": properties}


@pytest.mark.parametrize(
    ("schema", "out", "valid", "invalid"),
    [
        (
            holding(a={**TEXT, "pattern": "^(?!x)", "maxLength": 2}),
            ["#/properties/a/pattern"],
            {"a": "ab"},
            {"a": "abc"},
        ),
        (
            holding(uniqueItems={**TEXT, "format": "path"}),
            ["#/properties/uniqueItems/format"],
            {},
            [],
        ),
        ({"oneOf": [holding(a=TEXT), holding(b=TEXT)]}, ["#/oneOf"], {"a": ""}, 1),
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
            holding(
                a={"oneOf": [holding(b=NUMBER), holding()]}, c={"$ref": "#/properties/a/oneOf/0"}
            ),
            ["#/properties/a/oneOf"],
            {"c": {"b": 1}},
            {"c": {"b": ""}},
        ),
        (
            {
                **holding(a=TEXT),
                "patternProperties": {"^a$": {"maxLength": 1}},
                "additionalProperties": False,
            },
            [],
            {"a": "b"},
            {"a": "bb"},
        ),
        (
            {**holding(a={"$ref": "#/$defs/b"}), "$defs": {"b": {"$ref": "#/$defs/b"}}},
            ["#/$defs/b/$ref"],
            {"a": 1},
            1,
        ),
        (holding(**{f"a{n}": NUMBER for n in range(700)}), [], {"a5": 1}, {"a5": ""}),
        (
            holding(**{f"a{n}": NUMBER for n in range(limits.SCHEMA_CHOICES + 1)}),
            ["#/properties"],
            {"a5": 1},
            1,
        ),
    ],
)
def test_only_what_cannot_be_enforced_is_taken_out(schema, out, valid, invalid):
    (grammar, taken), model, pick = fitted(schema), text_model(), random.Random(0)
    assert taken == out
    assert accepts(model, grammar, json.dumps(valid))
    assert not accepts(model, grammar, json.dumps(invalid))
    for _ in range(8):
        walk(model, grammar, pick, prefer='"{},a', limit=20)


@pytest.mark.parametrize(
    ("parameters", "valid"),
    [
        ({**holding(host=TEXT), "required": ["port"]}, {"port": 1}),
        ({**holding(), "minProperties": 1}, {"a": 1}),
        ({**holding(a=TEXT), "required": ["a"], "dependencies": {"a": ["b"]}}, {"a": "", "b": 1}),
        ({"$ref": "#/$defs/a", "$defs": {"a": holding(b={"$ref": "#/$defs/a"})}}, {"b": {"b": {}}}),
    ],
)
def test_closing_a_tools_parameters_leaves_them_satisfiable(parameters, valid):
    jsonschema.Draft7Validator(parameters).validate(valid)
    assert accepts(text_model(), fitted(as_arguments(parameters))[0], json.dumps(valid))


def any_value(pick, depth=2):
    kind = pick.randrange(6 if depth else 4)
    if kind == 4:
        return [any_value(pick, depth - 1) for _ in range(pick.randrange(3))]
    if kind == 5:
        return {key: any_value(pick, depth - 1) for key in pick.sample("abx", pick.randrange(4))}
    return pick.choice([[None, True], [0, 1, 7], ["", "a", "ab", "xa"], [1.5]][kind])


def any_schema(pick, depth=2):
    def inner():
        return any_schema(pick, depth - 1)

    def child():
        return {"$ref": "#", **inner()} if pick.random() < 0.1 else inner()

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
        "properties": lambda: {key: child() for key in pick.sample("abx", 2)},
        "patternProperties": lambda: {pick.choice(["^a$", "^(a|b)$", "^x", "(?!a)"]): inner()},
        "prefixItems": lambda: [child()],
        **dict.fromkeys(("items", "additionalProperties"), child),
        **dict.fromkeys(("not", "propertyNames", "contains"), inner),
        **dict.fromkeys(("anyOf", "oneOf", "allOf"), lambda: [inner(), inner()]),
    }
    schema = {key: copy.deepcopy(pick.choice(plain[key])) for key in pick.sample([*plain], 2)}
    return schema | {key: nested[key]() for key in pick.sample([*nested], 2 * bool(depth))}


@pytest.mark.parametrize("seed", range(150))
def test_a_fitted_schema_keeps_every_valid_value_and_never_fails_in_an_answer(seed):
    pick, model = random.Random(seed), text_model()
    schema = any_schema(pick)
    result, out = fit(copy.deepcopy(schema))
    before, after = map(jsonschema.Draft202012Validator, (schema, result))
    for value in filter(before.is_valid, (any_value(pick) for _ in range(60))):
        assert after.is_valid(value), value
    grammar = text_grammar(model, Schema(result))
    for _ in range(6):
        tokens = walk(model, grammar, pick, prefer='"{}[],abx1', limit=40)
        if tokens and not out:
            assert before.is_valid(json.loads(model.tokenizer.decode(tokens)))
