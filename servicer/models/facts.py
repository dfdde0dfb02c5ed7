"""What a model's configuration files say about it."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from servicer.config import SamplingDefaults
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
    config = read_json(folder / "config.json")
    generation_path = folder / "generation_config.json"
    generation = read_json(generation_path) if generation_path.exists() else {}
    sections = [*text_sections(config), config]

    vocab_size = _first_number(sections, VOCABULARY_KEYS)
    stated = _first_number(sections, CONTEXT_KEYS)
    if not (vocab_size and stated):
        # mlx-lm's vocabulary is the one that gets built, but its lengths are often placeholders.
        built, published = mlx_lm_defaults(config), transformers_defaults(config)
        vocab_size = vocab_size or _first_number([*built, published], VOCABULARY_KEYS)
        stated = stated or _first_number([published, *built], CONTEXT_KEYS)
    if not vocab_size:
        raise UnavailableError(
            f"{folder / 'config.json'} gives no vocab_size, and no library has one for its "
            f"model_type, {config.get('model_type')!r}."
        )
    lengths = [length for length in (stated, max_context_length) if length]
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


def read_json(path: Path, kind: type = dict) -> Any:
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
    """The model's own defaults, less any that a request could not ask for."""
    values = {name: generation.get(name) for name in SamplingDefaults.model_fields}
    try:
        return SamplingDefaults.model_validate(values)
    except ValidationError as error:
        wrong = {fault["loc"][0] for fault in error.errors()}
        return SamplingDefaults.model_validate({k: v for k, v in values.items() if k not in wrong})
