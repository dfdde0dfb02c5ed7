import json

import pytest

from mlx_fleet.cli.config.config_file import Overrides, default_path, load_settings
from mlx_fleet.cli.config.model_list import add_entry, remove_entry
from mlx_fleet.cli.errors import CommandError

HEAD = "# ours\napplications:\n- args:\n    "
LAYOUTS = [
    default_path().read_text(),
    HEAD + "models:\n    - a/b  # fast\n\n    # keys\n    api_keys: [0123]\n",
    HEAD + "models:\n      -\n        model: a/b\n        aliases:\n        - é\n        nodes:",
    HEAD + "models: [a/b]  # fast\n",
    HEAD + "models:\n    - &one {model: a/b}\n    - {<<: *one, name: c}\n",
    json.dumps({"applications": [{"args": {"models": [{"model": "a/b"}]}}]}, indent=2),
]
NEW = {"model": "/my models/a: b #1", "name": "yes", "min_replicas": 0}


def names(path):
    return [model.name for model in load_settings(path, Overrides()).fleet.models]


@pytest.mark.parametrize("text", LAYOUTS, ids=range(len(LAYOUTS)))
@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")]
)
def test_adding_and_removing_gives_back_the_same_bytes(tmp_path, text, encoding, newline):
    (real := tmp_path / "real.yaml").write_text(text, encoding, newline=newline)
    real.chmod(0o640)
    (path := tmp_path / "link.yaml").symlink_to(real)
    before, old = path.read_bytes(), names(path)
    add_entry(path, NEW)
    assert names(path) == [*old, "yes"]
    assert load_settings(path, Overrides()).fleet.models[-1].model == NEW["model"]
    assert "\n" not in path.read_bytes().decode(encoding).replace(newline, "")
    remove_entry(path, len(old))
    assert real.read_bytes() == before and path.is_symlink()
    assert real.stat().st_mode & 0o777 == 0o640


@pytest.mark.parametrize(
    ("models", "left"),
    [
        (
            "\n    - a/b # old\n      # name: x\n    # next\n    - c/d\n",
            "\n    # next\n    - c/d\n",
        ),
        (" [a/b, c/d] # both\n", " [c/d] # both\n"),
    ],
)
def test_only_a_removed_entrys_own_comments_go_with_it(tmp_path, models, left):
    (path := tmp_path / "config.yaml").write_text(f"{HEAD}models:{models}")
    remove_entry(path, 0)
    assert path.read_text() == f"{HEAD}models:{left}"


def test_one_model_without_a_list_becomes_a_list(tmp_path):
    (path := tmp_path / "config.yaml").write_text(HEAD + "models: a/b  # fast\n")
    add_entry(path, {"model": "c/d"})
    assert names(path) == ["a/b", "c/d"] and "# fast" in path.read_text()


def test_an_edit_that_would_break_the_file_is_refused(tmp_path):
    (path := tmp_path / "config.yaml").write_text(LAYOUTS[4])
    with pytest.raises(CommandError, match="Edit `models`"):
        remove_entry(path, 0)
    assert path.read_text() == LAYOUTS[4]
