"""Validates embedding and rerank inputs, and groups them into batches of similar length."""

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from servicer.models.encoder_tokenizer import EncodedInput
from servicer.processing.ignored import Ignored
from servicer.processing.prompts import Prompt
from servicer.processing.served_model import ServedModel
from servicer.protocol import limits
from servicer.protocol.backend import PoolingInputs
from servicer.protocol.errors import ContextLengthError, InvalidRequestError

# The target size of a batch. A batch takes one sequence slot on one worker, and is run again if
# that worker is lost.
BATCH_TOKENS = 2048
_SEND_TEXT = "Send text. In LangChain, that takes check_embedding_ctx_length=False."

# Whether to truncate an input that is too long, or the length to truncate to. With None, the
# model's config or task decides.
Truncate = bool | int | None


@dataclass(frozen=True, slots=True)
class PoolingBatches:
    """The inputs of one pooling request, packed into one prompt per batch."""

    prompts: list[Prompt]
    # The request's index of each input, in the order in which the prompts hold the inputs.
    order: list[int]
    # The inputs that were truncated although the request did not ask for truncation.
    ignored: list[Ignored]


def embedding_batches(model: ServedModel, given: object, truncate: Truncate) -> PoolingBatches:
    """Batch the input of an embedding request: a text, token ids, or an array of either.

    An integer `truncate` is the length to truncate each input to.
    """
    items: list[Any] = list(given) if isinstance(given, list | tuple) else [given]
    if items and type(items[0]) is int:
        items = [items]
    _require_count(items, "input")
    limit = model.facts.context_length
    max_tokens = min(_requested_length(truncate) or limit, limit)
    for index, item in enumerate(items):
        _validate_input(item, f"input[{index}]", model)
    tokenizer = model.encoder_tokenizer
    assert tokenizer
    texts = tokenizer.texts([item for item in items if isinstance(item, str)], max_tokens)
    encoded = (
        next(texts) if isinstance(item, str) else tokenizer.truncate(item, max_tokens)
        for item in items
    )
    return _batches(model, encoded, "input", truncate)


def rerank_batches(
    model: ServedModel, query: str, documents: Sequence[str], truncate: Truncate
) -> PoolingBatches:
    """Batch the query-document pairs of a rerank request.

    An integer `truncate` is the length to truncate each document to.
    """
    if not query.strip():
        raise InvalidRequestError("The query is empty.", "query")
    _require_count(documents, "documents")
    assert model.encoder_tokenizer
    pairs = model.encoder_tokenizer.pairs(query, documents, _requested_length(truncate))
    return _batches(model, pairs, "documents", truncate)


def _requested_length(truncate: Truncate) -> int | None:
    return None if isinstance(truncate, bool) else truncate


def _may_truncate(model: ServedModel, truncate: Truncate) -> bool:
    """By default a reranker truncates, like Cohere's, and an embedder refuses, like OpenAI's."""
    if truncate is not None:
        return bool(truncate)
    if model.config.truncate is not None:
        return model.config.truncate
    return model.task == "rerank"


def _require_count(items: Sequence[object], param: str) -> None:
    if not items:
        raise InvalidRequestError(f"{param} is empty.", param)
    limits.require_at_most(len(items), limits.INPUTS, f"entries in {param}", param)


def _validate_input(item: Any, location: str, model: ServedModel) -> None:
    is_ids = isinstance(item, list | tuple) and all(type(token) is int for token in item)
    if not (is_ids or isinstance(item, str)):
        raise InvalidRequestError(
            f"{location} must be a string or an array of token ids.", location
        )
    if not item:
        raise InvalidRequestError(f"{location} is empty.", location)
    if isinstance(item, str):
        return
    size = model.facts.vocab_size
    for token in (min(item), max(item)):
        if not 0 <= token < size:
            raise InvalidRequestError(
                f"{location} has the token id {token}, outside the vocabulary (0 to {size - 1}). "
                + _SEND_TEXT,
                location,
            )
    assert model.encoder_tokenizer
    if not model.encoder_tokenizer.are_own_ids(item):
        raise InvalidRequestError(
            f"{location} lacks the special tokens that this model's tokenizer puts around a text, "
            f"so its ids may be another tokenizer's. {_SEND_TEXT}",
            location,
        )


def _batches(
    model: ServedModel, encoded: Iterable[EncodedInput], param: str, truncate: Truncate
) -> PoolingBatches:
    limit = model.facts.context_length
    may_truncate = _may_truncate(model, truncate)
    inputs: list[EncodedInput] = []
    ignored = []
    total = 0
    for index, item in enumerate(encoded):
        location = f"{param}[{index}]"
        if item.length > limit and not may_truncate:
            count = f"{'' if item.is_length_exact else 'over '}{item.length}"
            qualifier = " with the query" if param == "documents" else ""
            raise ContextLengthError(
                f"{location} is too long: {count} tokens{qualifier}, and the model's maximum "
                f"context length is {limit} tokens. Shorten it, or set truncate to true.",
                location,
            )
        if item.length > limit and truncate is None:
            ignored.append(Ignored(f"tokens beyond {limit}", location))
        if not item.tokens:
            raise InvalidRequestError(f"{location} is empty.", location)
        inputs.append(item)
        total += len(item.tokens)
        limits.require_at_most(total, limits.INPUT_TOKENS, f"tokens up to {location}", param)
    order = sorted(range(len(inputs)), key=lambda index: -len(inputs[index].tokens))
    max_batches = min(
        limits.SEQUENCES, model.config.max_batch_size + model.config.max_queued_requests
    )
    batch_tokens = max(BATCH_TOKENS, math.ceil(total / max_batches))
    starts = itertools.accumulate((len(inputs[index].tokens) for index in order), initial=0)
    groups = itertools.groupby(
        zip(order, starts, strict=False), lambda pair: pair[1] // batch_tokens
    )
    prompts = [_prompt([inputs[index] for index, _ in group]) for _, group in groups]
    return PoolingBatches(prompts, order, ignored)


def _prompt(batch: list[EncodedInput]) -> Prompt:
    inputs = PoolingInputs(
        tuple(len(item.tokens) for item in batch),
        tuple(item.first_segment_length for item in batch),
    )
    return Prompt([token for item in batch for token in item.tokens], inputs=inputs)
