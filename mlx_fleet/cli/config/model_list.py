"""Adds a model to a config file's list, or removes one, and leaves every other byte as it is.

A YAML library that writes the whole file again would change its layout, and drop the comments that
follow a removed entry.
"""

import contextlib
import json
import re
import shutil
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import yaml
from yaml.nodes import CollectionNode, MappingNode, Node, SequenceNode

from mlx_fleet.cli.errors import CommandError
from servicer.config_values import as_list

Entry = Mapping[str, str | int]

_NO_WRAP = 1 << 30


def add_entry(path: Path, entry: Entry) -> None:
    _edit(path, lambda text, models: _added(text, models, entry), lambda m: [*m, entry])


def remove_entry(path: Path, index: int) -> None:
    _edit(
        path,
        lambda text, models: _removed(text, models, index),
        lambda entries: entries[:index] + entries[index + 1 :],
    )


def _edit(
    path: Path,
    change_text: Callable[[str, Node], str],
    change_entries: Callable[[list[Any]], list[Any]],
) -> None:
    """Change the text, and save it only if it then reads as the old config with the new entries."""
    content = path.read_bytes()
    encoding = yaml.reader.Reader(content).encoding
    text = content.decode(encoding)
    with contextlib.suppress(yaml.YAMLError, LookupError):
        application = _field(yaml.compose(text, yaml.BaseLoader), "applications").value[0]
        edited = change_text(text, _field(_field(application, "args"), "models"))
        before, after = (yaml.load(own, yaml.BaseLoader) for own in (text, edited))
        old, new = (own["applications"][0]["args"].pop("models") for own in (before, after))
        expected = yaml.load(yaml.safe_dump(change_entries(as_list(old))), yaml.BaseLoader)
        if (before, expected) == (after, new):
            _replace(path.resolve(), edited.encode(encoding))
            return
    raise CommandError(
        f"{path} has no list of models that this command can edit. Edit `models`, under the "
        "application's `args`, and run `mlx-fleet reload`."
    )


def _field(mapping: Node | None, name: str) -> Node:
    pairs: list[tuple[Node, Node]] = mapping.value if isinstance(mapping, MappingNode) else []
    return {str(key.value): value for key, value in pairs}[name]


def _added(text: str, models: Node, entry: Entry) -> str:
    start, in_json = models.start_mark.index, json.dumps(entry, ensure_ascii=False)
    if isinstance(models, SequenceNode) and not models.flow_style:
        indent = " " * _dash_column(text, models.value[-1])
        lines = yaml.safe_dump([entry], sort_keys=False, allow_unicode=True, width=_NO_WRAP)
        newline = "\r\n" if "\r\n" in text else "\n"
        end = _end_of_lines(text, models.value[-1], len(indent))
        return text[:end] + "".join(newline + indent + n for n in lines.splitlines()) + text[end:]
    if isinstance(models, SequenceNode):
        end = _end(models.value[-1])
        return f"{text[:end]}, {in_json}{text[end:]}"
    # One model, written without a list.
    return f"{text[:start]}[{text[start : _end(models)]}, {in_json}]{text[_end(models) :]}"


def _removed(text: str, models: Node, index: int) -> str:
    items = models.value
    item = items[index]
    if isinstance(models, SequenceNode) and not models.flow_style:
        start = text.rindex("\n", 0, _dash(text, item))
        start -= text[start - 1] == "\r"
        return text[:start] + text[_end_of_lines(text, item, _dash_column(text, item)) :]
    before = text[: item.start_mark.index]
    if index == len(items) - 1:
        return re.sub(r", ?\Z", "", before) + text[_end(item) :]
    return before + re.sub(r"\A\s*, ?", "", text[_end(item) :])


def _dash(text: str, item: Node) -> int:
    return text.rindex("-", 0, item.start_mark.index)


def _dash_column(text: str, item: Node) -> int:
    return _dash(text, item) - text.rindex("\n", 0, _dash(text, item)) - 1


def _end(node: Node) -> int:
    """Where a node's own text ends. A block's end mark lies beyond the comments after it."""
    while isinstance(node, CollectionNode) and not node.flow_style:
        node = node.value[-1][1] if isinstance(node, MappingNode) else node.value[-1]
    return int(node.end_mark.index)


def _end_of_lines(text: str, item: Node, dash_column: int) -> int:
    """The end of an entry's last line, with the comments that are indented as part of it."""
    rest = re.compile(rf"[^\r\n]*(\r?\n {{{dash_column + 1},}}#[^\r\n]*)*").match(text, _end(item))
    assert rest
    return rest.end()


def _replace(path: Path, content: bytes) -> None:
    with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
        file.write(content)
    shutil.copymode(path, file.name)
    Path(file.name).replace(path)
