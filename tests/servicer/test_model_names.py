import pytest

from servicer.config import parse_config
from servicer.model_names import ModelNames
from servicer.protocol.errors import NotFoundError

MODELS = [
    {"model": "org/Qwen3-8B", "name": "chat", "aliases": ["gpt-*-mini", "llama3.2:latest"]},
    {"model": "one/Twin"},
    {"model": "two/Twin"},
    {"model": "/models/Own Tune/"},
    {"model": "/secret/place", "name": "hidden", "aliases": ["twin-2"]},
]


def names(*more):
    return ModelNames(parse_config({"models": [*MODELS, *more]}).models)


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("chat:latest", "chat"),
        ("Chat", "chat"),
        ("org/Qwen3-8B", "chat"),
        ("qwen3-8b:latest", "chat"),
        ("llama3.2", "chat"),
        ("gpt-5-mini:latest", "chat"),
        ("two/Twin:latest", "two/Twin"),
        ("Own Tune", "/models/Own Tune"),
        ("twin-2:latest", "hidden"),
    ],
)
def test_a_name_as_people_type_it_finds_its_model_even_beside_a_catch_all(typed, meant):
    assert names().resolve(typed) == meant
    assert names({"model": "a/rest", "aliases": "*"}).resolve(typed) == meant


def test_a_form_that_two_models_share_is_refused_with_both_unless_one_is_named_so():
    with pytest.raises(NotFoundError, match="could mean one/Twin or two/Twin"):
        names().resolve("Twin")
    assert names({"model": "a/b", "name": "Twin"}).resolve("Twin") == "Twin"


@pytest.mark.parametrize("typed", ["/secret/place", "place", "chat:8b", ":latest"])
def test_another_tag_and_the_folder_of_a_named_model_mean_nothing(typed):
    with pytest.raises(NotFoundError, match="is not served"):
        names().resolve(typed)


def test_a_command_takes_no_pattern_for_a_name():
    assert names().find("gpt-5-mini") is None
