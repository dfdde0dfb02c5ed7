"""Keeps a sequence within an llguidance grammar."""

from collections.abc import Sequence
from typing import Any

import llguidance
import llguidance.numpy
import numpy as np
from numpy.typing import NDArray

from servicer.errors import InvalidRequestError


def compile_grammar(tokenizer: Any, grammar: str) -> llguidance.LLMatcher:
    """This can be slow, so it does not belong on the MLX thread."""
    matcher = llguidance.LLMatcher(tokenizer, grammar, log_level=0)
    _raise_on_error(matcher)
    return matcher


class GrammarCursor:
    def __init__(self, start: llguidance.LLMatcher, output: Sequence[int], vocab_size: int) -> None:
        self._matcher = start.deep_copy()
        self._bitmask = llguidance.numpy.allocate_token_bitmask(1, vocab_size)
        self._matcher.consume_tokens(list(output))

    def advance(self, token: int) -> None:
        self._matcher.consume_token(token)

    def allowed(self, width: int) -> NDArray[np.uint8]:
        """Which of `width` logits may come next. llguidance's own MLX kernel needs Metal."""
        llguidance.numpy.fill_next_token_bitmask(self._matcher, self._bitmask)
        _raise_on_error(self._matcher)
        return np.unpackbits(self._bitmask.view(np.uint8), count=width, bitorder="little")


def _raise_on_error(matcher: llguidance.LLMatcher) -> None:
    if matcher.is_error():
        cause = matcher.get_error().partition("\n")[0][:300]
        raise InvalidRequestError(f"The output's grammar cannot be followed: {cause}")
