"""Caches the tokens of chat prompts, so that a further turn tokenizes little but its new text.

A Hugging Face fast tokenizer first splits a text at its added tokens, and then normalises and
tokenizes each part by itself. So a prompt can be cut into segments at special tokens without
changing its tokens. Neighbouring segments both include the special token between them. That keeps
its effect on either side: the white space that it strips, and that the text after it is not the
start of the prompt, where SentencePiece would add a space.
"""

import hashlib
import re
import threading
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from cachetools import LRUCache

from servicer.models.tokenizer import SLICE_CHARACTERS, Tokenizer, well_formed
from servicer.protocol import limits

CACHE_BYTES = 32 * limits.MIB
# What an entry takes besides its tokens: its key, and the bookkeeping of the LRU cache.
ENTRY_BYTES = 512
# A segment ends with the first special token after this many characters.
SEGMENT_CHARACTERS = 4096


class TokenCache:
    """A thread-safe LRU cache of the tokens of prompt segments, for one tokenizer."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        separators = _separators(tokenizer.wrapper._tokenizer)
        self._separator = re.compile("|".join(map(re.escape, separators)) or "(?!)")
        self._tokens = LRUCache[bytes, Sequence[int]](
            CACHE_BYTES, getsizeof=lambda tokens: 4 * len(tokens) + ENTRY_BYTES
        )
        self._lock = threading.Lock()

    def encode(self, text: str, cache_salt: str) -> list[int]:
        """Return the same tokens as `Tokenizer.encode(text, add_special_tokens=False)`."""
        tokens: list[int] = []
        for segment in self._segments(text):
            # A segment's first token is the last token of the segment before it.
            tokens[-1:] = self._encode_cached(segment, cache_salt)
        return tokens

    def estimate_length(
        self, text: str, cache_salt: str, *, give_up_at: float = float("inf")
    ) -> int:
        """Like `Tokenizer.estimate_length`, but with the cache."""
        count = 0
        for index, segment in enumerate(self._segments(text)):
            if index:
                count -= 1
            for start in range(0, len(segment), SLICE_CHARACTERS):
                text_slice = segment[start : start + SLICE_CHARACTERS]
                count += len(self._encode_cached(text_slice, cache_salt))
                if count >= give_up_at:
                    return count
        return count

    def _segments(self, text: str) -> Iterator[str]:
        """Cut a text into overlapping segments. Appending to the text changes only the last."""
        start = 0
        while separator := self._separator.search(text, start + SEGMENT_CHARACTERS):
            yield text[start : separator.end()]
            start = separator.start()
        yield text[start:]

    def _encode_cached(self, text: str, cache_salt: str) -> Sequence[int]:
        # Without the salt, a fast reply would tell one caller that another had sent the same text.
        key = hashlib.sha256(f"{cache_salt!a}{well_formed(text)}".encode()).digest()
        with self._lock:
            tokens = self._tokens.get(key)
        if tokens is None:
            tokens = array("i", self.tokenizer.encode(text, add_special_tokens=False))
            if self._tokens.getsizeof(tokens) <= self._tokens.maxsize:
                with self._lock:
                    self._tokens[key] = tokens
        return tokens


@dataclass(frozen=True, slots=True)
class CachingTokenizer:
    """A Hugging Face tokenizer whose `encode` uses a TokenCache, for `encode_marked_chat`."""

    cache: TokenCache
    cache_salt: str

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        assert not add_special_tokens
        return self.cache.encode(text, self.cache_salt)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.cache.tokenizer.wrapper._tokenizer, name)


def _separators(tokenizer: Any) -> list[str]:
    """Return the special tokens at which a Hugging Face tokenizer splits, whatever surrounds them.

    There are none if the tokenizer is written in Python, or has its own way to encode.
    """
    from transformers import PreTrainedTokenizerFast

    is_standard = all(
        getattr(type(tokenizer), method, None) is getattr(PreTrainedTokenizerFast, method)
        for method in ("encode", "_encode_plus")
    )
    if not is_standard or tokenizer.split_special_tokens:
        return []
    # The others are looked for later, in the normalised text between these.
    added = [
        token
        for token in tokenizer.backend_tokenizer.get_added_tokens_decoder().values()
        if not token.normalized
    ]
    contents = "\0".join(token.content for token in added)
    endings = {token.content[start:] for token in added for start in range(1, len(token.content))}

    def can_be_overlapped(text: str) -> bool:
        """Whether an added token, or the white space that one strips, can take a part of `text`."""
        return (
            text != text.strip()
            or contents.count(text) > 1
            or any(text[:end] in endings for end in range(1, len(text)))
        )

    return [
        token.content
        for token in added
        if token.special and not token.single_word and not can_be_overlapped(token.content)
    ]
