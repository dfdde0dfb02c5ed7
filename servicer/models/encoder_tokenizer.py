"""Tokenizes texts and query-document pairs for embedding and rerank models."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from servicer.models.tasks import EncoderFacts
from servicer.models.tokenizer import well_formed

# Encoding takes a hundred times a text's size in memory, so texts are encoded in groups of about
# this many characters.
GROUP_CHARACTERS = 1 << 18


@dataclass(frozen=True, slots=True)
class EncodedInput:
    """One tokenized input of an encoder, after truncation."""

    tokens: list[int]
    # The number of leading tokens that have the token type of a pair's first text.
    first_segment_length: int
    # The length before truncation. Of a text far beyond the limit only the beginning is counted,
    # and `is_length_exact` is then False.
    length: int
    is_length_exact: bool = True


class EncoderTokenizer:
    """The tokenizer of an embedding or rerank model. It is thread-safe."""

    def __init__(self, folder: Path, facts: EncoderFacts, *, trust_remote_code: bool) -> None:
        from tokenizers import normalizers
        from transformers import AutoTokenizer

        loaded: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
        self._facts = facts
        self._tokenizer = loaded.backend_tokenizer
        # A tokenizer.json may come with truncation and padding switched on.
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        if facts.lower_case:
            # Not str.lower, which would also change a special token that the text spells.
            steps = [normalizers.Lowercase(), self._tokenizer.normalizer]
            self._tokenizer.normalizer = normalizers.Sequence([s for s in steps if s is not None])
        sample = self._tokenizer.encode("a", "b" if facts.task == "rerank" else None)
        # The special tokens before the first text, after it, and after the second.
        self._special_tokens: list[list[int]] = [[], [], []]
        texts_begun = 0
        for token, text_index in zip(sample.ids, sample.sequence_ids, strict=True):
            if text_index is None:
                self._special_tokens[texts_begun].append(token)
            else:
                texts_begun = max(texts_begun, text_index + 1)
        self._has_token_types = any(sample.type_ids)

    def texts(self, texts: Sequence[str], max_tokens: int) -> Iterator[EncodedInput]:
        """Encode each text, truncated to `max_tokens` with its special tokens kept."""
        before, after, _ = self._special_tokens
        special_count = len(before + after)
        for text_tokens, is_whole in self._encode_plain(
            [self._facts.prefix + text for text in texts]
        ):
            tokens = before + text_tokens[: max(1, max_tokens - special_count)] + after
            yield EncodedInput(tokens, len(tokens), len(text_tokens) + special_count, is_whole)

    def are_own_ids(self, tokens: Sequence[int]) -> bool:
        """Whether this tokenizer's special tokens surround the ids. Another tokenizer's do not."""
        before, after, _ = self._special_tokens
        ends = [*tokens[: len(before)], *tokens[max(len(before), len(tokens) - len(after)) :]]
        return bool(ends) and ends == before + after

    def truncate(self, tokens: Sequence[int], max_tokens: int) -> EncodedInput:
        """Truncate a client's token ids. The closing special tokens stay: pooling may read them."""
        kept = list(tokens[:max_tokens])
        after = self._special_tokens[1]
        if after and len(tokens) > max_tokens > len(after) and list(tokens[-len(after) :]) == after:
            kept[-len(after) :] = after
        return EncodedInput(kept, max_tokens, len(tokens))

    def pairs(
        self, query: str, documents: Sequence[str], max_document_tokens: int | None
    ) -> Iterator[EncodedInput]:
        """Encode the query with each document. A pair that is too long loses from its longer text.

        Each document is first truncated to `max_document_tokens`.
        """
        before, between, after = self._special_tokens
        special_count = len(before + between + after)
        capacity = self._facts.max_tokens - special_count
        ((query_tokens, is_whole_query),) = self._encode_plain([self._facts.prefix + query])
        for all_tokens, is_whole in self._encode_plain(documents):
            document = all_tokens[:max_document_tokens]
            kept = document[: max(capacity - len(query_tokens), capacity // 2)]
            first = before + query_tokens[: capacity - len(kept)] + between
            tokens = first + kept + after
            yield EncodedInput(
                tokens,
                first_segment_length=len(first if self._has_token_types else tokens),
                length=len(query_tokens) + len(document) + special_count,
                is_length_exact=is_whole and is_whole_query,
            )

    def _encode_plain(self, texts: Sequence[str]) -> Iterator[tuple[list[int], bool]]:
        """Yield each text's tokens without special ones, and whether they cover the whole text."""
        group: list[str] = []
        size = 0
        for number, text in enumerate(texts, 1):
            group.append(well_formed(text))
            size += len(text)
            if size >= GROUP_CHARACTERS or number == len(texts):
                starts = [full_text[:GROUP_CHARACTERS] for full_text in group]
                encodings = self._tokenizer.encode_batch_fast(starts, add_special_tokens=False)
                for full_text, encoding in zip(group, encodings, strict=True):
                    is_cut = len(full_text) > GROUP_CHARACTERS
                    if (
                        is_cut and len(encoding) <= self._facts.max_tokens
                    ):  # it is mostly white space
                        encoding = self._tokenizer.encode(full_text, add_special_tokens=False)
                        is_cut = False
                    yield encoding.ids, not is_cut
                group = []
                size = 0
