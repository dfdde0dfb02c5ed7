"""Checks what is to be embedded or reranked, and makes batches of like length from it."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from servicer.models.encoder_tokenizer import Encoded
from servicer.protocol import limits
from servicer.protocol.backend import Inputs
from servicer.protocol.errors import ContextLengthError, InvalidRequestError
from servicer.text.catalog import ServedModel
from servicer.text.prompts import Prompt

# A batch holds a row on one worker, and is done again if that is lost.
BATCH_TOKENS = 2048


@dataclass(frozen=True, slots=True)
class Batches:
    prompts: list[Prompt]
    # The index of each input, in the order in which the prompts have them.
    order: list[int]


def embedding_batches(model: ServedModel, given: object, truncate: bool | int) -> Batches:
    """From a text, token ids, or an array of either. A number is the length to cut to."""
    items: list[Any] = list(given) if isinstance(given, list | tuple) else [given]
    if items and type(items[0]) is int:
        items = [items]
    _require_some(items, "input")
    limit = model.facts.context_length
    most = limit if isinstance(truncate, bool) else min(truncate, limit)
    for index, item in enumerate(items):
        _require_input(item, f"input[{index}]", model)
    tokenizer = model.encoder_tokenizer
    assert tokenizer
    texts = tokenizer.texts([item for item in items if isinstance(item, str)], most)
    encoded = (
        next(texts) if isinstance(item, str) else tokenizer.cut(item, most) for item in items
    )
    return _batches(model, encoded, "input", may_cut=bool(truncate))


def rerank_batches(
    model: ServedModel, query: str, documents: Sequence[str], truncate: bool | int
) -> Batches:
    """A number is the length to cut each document to."""
    if not query.strip():
        raise InvalidRequestError("The query is empty.", "query")
    _require_some(documents, "documents")
    each = None if isinstance(truncate, bool) else truncate
    assert model.encoder_tokenizer
    pairs = model.encoder_tokenizer.pairs(query, documents, each)
    return _batches(model, pairs, "documents", may_cut=bool(truncate))


def _require_some(items: Sequence[object], param: str) -> None:
    if not items:
        raise InvalidRequestError(f"{param} is empty.", param)
    limits.require_at_most(len(items), limits.INPUTS, f"entries in {param}", param)


def _require_input(item: Any, place: str, model: ServedModel) -> None:
    is_ids = isinstance(item, list | tuple) and all(type(token) is int for token in item)
    if not (is_ids or isinstance(item, str)):
        raise InvalidRequestError(f"{place} must be a string or an array of token ids.", place)
    if not item:
        raise InvalidRequestError(f"{place} is empty.", place)
    size = model.facts.vocab_size
    for token in () if isinstance(item, str) else (min(item), max(item)):
        if not 0 <= token < size:
            raise InvalidRequestError(
                f"{place} has the token id {token}, outside the vocabulary (0 to {size - 1}). "
                "Send text. In LangChain, that takes check_embedding_ctx_length=False.",
                place,
            )


def _batches(
    model: ServedModel, encoded: Iterable[Encoded], param: str, *, may_cut: bool
) -> Batches:
    inputs, total, limit = list[Encoded](), 0, model.facts.context_length
    for index, own in enumerate(encoded):
        place = f"{param}[{index}]"
        if own.length > limit and not may_cut:
            count = f"{'' if own.is_counted else 'over '}{own.length}"
            beside = " with the query" * (param == "documents")
            raise ContextLengthError(
                f"{place} is too long: {count} tokens{beside}, and the model's maximum context "
                f"length is {limit} tokens. Shorten it, or set truncate to true.",
                place,
            )
        if not own.tokens:
            raise InvalidRequestError(f"{place} is empty.", place)
        inputs.append(own)
        total += len(own.tokens)
        limits.require_at_most(total, limits.INPUT_TOKENS, f"tokens up to {place}", param)
    order = sorted(range(len(inputs)), key=lambda index: -len(inputs[index].tokens))
    most = min(limits.SEQUENCES, model.config.max_batch_size + model.config.max_queued_requests)
    size = max(BATCH_TOKENS, -(-total // most))
    starts = itertools.accumulate((len(inputs[index].tokens) for index in order), initial=0)
    groups = itertools.groupby(zip(order, starts, strict=False), lambda pair: pair[1] // size)
    return Batches([_prompt([inputs[index] for index, _ in group]) for _, group in groups], order)


def _prompt(batch: list[Encoded]) -> Prompt:
    inputs = Inputs(tuple(len(own.tokens) for own in batch), tuple(own.first for own in batch))
    return Prompt([token for own in batch for token in own.tokens], inputs=inputs)
