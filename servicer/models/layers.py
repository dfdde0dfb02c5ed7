"""Which of a model's tensors and files belong to which layers."""

import contextlib
import json
import os
import re
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from servicer.models import weight_files
from servicer.models.architecture import Config, text_sections
from servicer.models.manifest import Manifest
from servicer.models.weight_files import Headers

COUNT_KEYS = ("num_hidden_layers", "num_layers", "n_layer", "n_layers")
_LAYER = re.compile(r"(?:^|\.)(?:layers|h|blocks)\.(\d+)\.")
# mlx-lm drops the layers that predict further tokens. They have this name, or a number too high.
_LOOKS_AHEAD = re.compile(r"(?:^|\.)mtp[._]")


@dataclass(frozen=True, slots=True)
class LayerSizes:
    """In memory. The rest is the embeddings and the output layer."""

    each: tuple[int, ...]
    rest: int


@dataclass(frozen=True, slots=True)
class ModelPartition:
    """The layers of a model that one Mac runs. The first part also has all that is in no layer."""

    manifest: Manifest
    layers: range
    count: int

    @property
    def files(self) -> list[str]:
        wanted = {*self.layers, *[None] * (self.layers.start == 0)}
        headers = self.manifest.headers
        needed = {file for file, _, layer in _tensors(headers, self.count) if layer in wanted}
        return [
            name
            for name in self.manifest.sizes
            if name in needed or not (name in headers or "/" in name)
        ]

    @contextlib.contextmanager
    def as_whole_folder(self, folder: Path) -> Iterator[Path]:
        """mlx-lm shapes a model by the names of all its tensors, so each other file is an outline.

        An outline is emptied afterward. To read a tensor from it is then an error, and not zeros.
        """
        own = self.files
        with tempfile.TemporaryDirectory() as name, contextlib.ExitStack() as outlines:
            whole = Path(name)
            for file in own:
                (whole / file).symlink_to((folder / file).resolve())
            for file in self.manifest.headers.keys() - own:
                weight_files.write_outline(whole / file, self.manifest.headers[file])
                outlines.callback(os.truncate, whole / file, 0)
            yield whole


def layer_sizes(folder: Path, headers: Headers, *, float_bytes: int | None) -> LayerSizes:
    """The folder has the model's config.json."""
    count = _stated_count(json.loads((folder / "config.json").read_bytes()))
    sizes: dict[int | None, int] = {None: 0}
    for file, name, layer in _tensors(headers, count):
        size = weight_files.tensor_bytes(headers[file][name], float_bytes)
        sizes[layer] = sizes.get(layer, 0) + size
    rest = sizes.pop(None)
    is_numbered = sizes.keys() == set(range(len(sizes)))
    return LayerSizes(tuple(sizes[layer] for layer in range(len(sizes) * is_numbered)), rest)


def _stated_count(config: Config) -> int | None:
    values = (part.get(key) for part in [*text_sections(config), config] for key in COUNT_KEYS)
    return next((value for value in values if isinstance(value, int)), None)


def _tensors(headers: Headers, count: int | None) -> Iterator[tuple[str, str, int | None]]:
    """The file, the name and the layer of each tensor that is loaded."""
    for file, tensors in headers.items():
        for name in filter(weight_files.is_of_language_model, tensors):
            layer = int(found[1]) if (found := _LAYER.search(name)) else None
            if not (_LOOKS_AHEAD.search(name) or (layer and count and layer >= count)):
                yield file, name, layer
