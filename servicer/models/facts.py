"""Reads a model's vocabulary size, context length and defaults from its configuration files."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from servicer.config import SamplingDefaults
from servicer.models import native_mistral
from servicer.models.architecture import mlx_lm_defaults, text_sections, transformers_defaults
from servicer.protocol.errors import UnavailableError

CONTEXT_KEYS = (
    "max_position_embeddings",
    "max_sequence_length",
    "max_seq_len",
    "seq_length",
    "n_positions",
    "n_ctx",
    "context_length",
    "model_max_length",
)
VOCABULARY_KEYS = ("vocab_size", "padded_vocab_size")
# For models that state no limit, as recurrent ones often do.
FALLBACK_CONTEXT_LENGTH = 32_768


@dataclass(frozen=True, slots=True)
class ModelFacts:
    """What the server needs to know from a model's config.json and generation_config.json."""

    folder: Path
    model_type: str
    architectures: tuple[str, ...]
    vocab_size: int
    context_length: int
    eos_token_ids: frozenset[int]
    bos_token_id: int | None
    pad_token_id: int | None
    # From generation_config.json.
    sampling: SamplingDefaults


def read_facts(
    folder: Path, *, tokenizer_eos: Iterable[int | None] = (), max_context_length: int | None = None
) -> ModelFacts:
    """Read a model's facts. `tokenizer_eos` adds EOS ids; `max_context_length` caps the context."""
    config = read_config(folder)
    generation_path = folder / "generation_config.json"
    generation = read_json(generation_path) if generation_path.exists() else {}
    sections = [*text_sections(config), config]

    vocab_size = _first_number(sections, VOCABULARY_KEYS)
    stated_length = _first_number(sections, CONTEXT_KEYS)
    if not (vocab_size and stated_length):
        # Prefer mlx-lm's vocabulary size, because mlx-lm builds the model. Prefer transformers'
        # context length, because mlx-lm's is often a placeholder.
        from_mlx_lm, from_transformers = mlx_lm_defaults(config), transformers_defaults(config)
        vocab_size = vocab_size or _first_number([*from_mlx_lm, from_transformers], VOCABULARY_KEYS)
        stated_length = stated_length or _first_number(
            [from_transformers, *from_mlx_lm], CONTEXT_KEYS
        )
    if not vocab_size:
        raise UnavailableError(
            f"{folder / 'config.json'} gives no vocab_size, and no library has one for its "
            f"model_type, {config.get('model_type')!r}."
        )
    lengths = [length for length in (stated_length, max_context_length) if length]
    eos: set[Any] = set(tokenizer_eos)
    for section in (*sections, generation):
        value = section.get("eos_token_id")
        eos.update(value if isinstance(value, list) else [value])
    return ModelFacts(
        folder=folder,
        model_type=str(config.get("model_type", "")),
        architectures=tuple(config.get("architectures") or ()),
        vocab_size=vocab_size,
        context_length=min(lengths, default=FALLBACK_CONTEXT_LENGTH),
        eos_token_ids=frozenset(i for i in eos if isinstance(i, int) and 0 <= i < vocab_size),
        bos_token_id=_first_number([*sections, generation], ("bos_token_id",)),
        pad_token_id=_first_number([*sections, generation], ("pad_token_id",)),
        sampling=_sampling_defaults(generation),
    )


def read_config(folder: Path) -> dict[str, Any]:
    """Return a model's config.json, or its equivalent for a folder in Mistral's native layout.

    Raise UnavailableError if it cannot be read, or if no library can build the native model.
    """
    if native_mistral.is_native(folder):
        return native_mistral.translated_config(folder)
    return dict(read_json(folder / "config.json"))


def read_json(path: Path, kind: type = dict) -> Any:
    """Read a JSON file that holds a `kind`, or raise UnavailableError."""
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UnavailableError(f"{path} cannot be read: {error}") from None
    if not isinstance(content, kind):
        raise UnavailableError(
            f"{path} does not hold a JSON {'object' if kind is dict else 'array'}."
        )
    return content


def _first_number(sections: list[dict[str, Any]], keys: tuple[str, ...]) -> int | None:
    values = (section.get(key) for section in sections for key in keys)
    return next((value for value in values if isinstance(value, int) and value >= 0), None)


def _sampling_defaults(generation: Mapping[str, Any]) -> SamplingDefaults:
    """Return the model's sampling defaults, without any value that is invalid in a request."""
    values = {name: generation.get(name) for name in SamplingDefaults.model_fields}
    try:
        return SamplingDefaults.model_validate(values)
    except ValidationError as error:
        invalid = {detail["loc"][0] for detail in error.errors()}
        return SamplingDefaults.model_validate(
            {k: v for k, v in values.items() if k not in invalid}
        )
