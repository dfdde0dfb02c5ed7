"""Keeps a sequence within an llguidance grammar."""

from collections.abc import Sequence
from typing import Any

import llguidance
import numpy as np
from numpy.typing import NDArray

from servicer.processing.structured_output.matcher import new_matcher
from servicer.protocol.errors import InvalidRequestError


def compile_grammar(tokenizer: Any, grammar: str) -> llguidance.LLMatcher:
    """This can be slow, so it does not belong on the MLX thread."""
    matcher = new_matcher(tokenizer, grammar)
    _raise_on_error(matcher)
    return matcher


class GrammarCursor:
    def __init__(self, start: llguidance.LLMatcher, output: Sequence[int]) -> None:
        self._matcher = start.deep_copy()
        self._matcher.consume_tokens(list(output))

    def advance(self, token: int) -> None:
        self._matcher.consume_token(token)

    def allowed(self, width: int) -> NDArray[np.uint8]:
        """Which of `width` logits may come next. llguidance's own MLX kernel needs Metal."""
        bitmask = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        _raise_on_error(self._matcher)
        # The tokenizer may have more tokens than the model, or fewer.
        return np.unpackbits(bitmask, count=width, bitorder="little")


def _raise_on_error(matcher: llguidance.LLMatcher) -> None:
    if matcher.is_error():
        cause = matcher.get_error().partition("\n")[0][:300]
        raise InvalidRequestError(f"The output's grammar cannot be followed: {cause}")
