"""Checks what is to be embedded or reranked, and makes batches of like length from it."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from servicer.models.encoder_tokenizer import Encoded
from servicer.processing.ignored import Ignored
from servicer.processing.prompts import Prompt
from servicer.processing.served_model import ServedModel
from servicer.protocol import limits
from servicer.protocol.backend import PoolingInputs
from servicer.protocol.errors import ContextLengthError, InvalidRequestError

# A batch holds a row on one worker, and is done again if that is lost.
BATCH_TOKENS = 2048
_SEND_TEXT = "Send text. In LangChain, that takes check_embedding_ctx_length=False."

# Whether to cut an input that is too long, or the length to cut to. None leaves it to the model.
Truncate = bool | int | None


@dataclass(frozen=True, slots=True)
class Batches:
    prompts: list[Prompt]
    # The index of each input, in the order in which the prompts have them.
    order: list[int]
    # The inputs that were cut though the request did not ask for it.
    ignored: list[Ignored]


def embedding_batches(model: ServedModel, given: object, truncate: Truncate) -> Batches:
    """From a text, token ids, or an array of either. A number is the length to cut to."""
    items: list[Any] = list(given) if isinstance(given, list | tuple) else [given]
    if items and type(items[0]) is int:
        items = [items]
    _require_some(items, "input")
    limit = model.facts.context_length
    most = min(_length_asked(truncate) or limit, limit)
    for index, item in enumerate(items):
        _require_input(item, f"input[{index}]", model)
    tokenizer = model.encoder_tokenizer
    assert tokenizer
    texts = tokenizer.texts([item for item in items if isinstance(item, str)], most)
    encoded = (
        next(texts) if isinstance(item, str) else tokenizer.cut(item, most) for item in items
    )
    return _batches(model, encoded, "input", truncate)


def rerank_batches(
    model: ServedModel, query: str, documents: Sequence[str], truncate: Truncate
) -> Batches:
    """A number is the length to cut each document to."""
    if not query.strip():
        raise InvalidRequestError("The query is empty.", "query")
    _require_some(documents, "documents")
    assert model.encoder_tokenizer
    pairs = model.encoder_tokenizer.pairs(query, documents, _length_asked(truncate))
    return _batches(model, pairs, "documents", truncate)


def _length_asked(truncate: Truncate) -> int | None:
    return None if isinstance(truncate, bool) else truncate


def _may_cut(model: ServedModel, truncate: Truncate) -> bool:
    """By default a reranker cuts, as Cohere's API does, and an embedder refuses, as OpenAI's."""
    choices = (truncate, model.config.truncate, model.task == "rerank")
    return bool(next(choice for choice in choices if choice is not None))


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
    if isinstance(item, str):
        return
    size = model.facts.vocab_size
    for token in (min(item), max(item)):
        if not 0 <= token < size:
            raise InvalidRequestError(
                f"{place} has the token id {token}, outside the vocabulary (0 to {size - 1}). "
                + _SEND_TEXT,
                place,
            )
    assert model.encoder_tokenizer
    if not model.encoder_tokenizer.are_own_ids(item):
        raise InvalidRequestError(
            f"{place} lacks the special tokens that this model's tokenizer puts around a text, so "
            f"its ids may be another tokenizer's. {_SEND_TEXT}",
            place,
        )


def _batches(
    model: ServedModel, encoded: Iterable[Encoded], param: str, truncate: Truncate
) -> Batches:
    inputs, total, limit = list[Encoded](), 0, model.facts.context_length
    may_cut, ignored = _may_cut(model, truncate), []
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
        if own.length > limit and truncate is None:
            ignored.append(Ignored(f"tokens beyond {limit}", place))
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
    prompts = [_prompt([inputs[index] for index, _ in group]) for _, group in groups]
    return Batches(prompts, order, ignored)


def _prompt(batch: list[Encoded]) -> Prompt:
    inputs = PoolingInputs(
        tuple(len(own.tokens) for own in batch), tuple(own.first for own in batch)
    )
    return Prompt([token for own in batch for token in own.tokens], inputs=inputs)
