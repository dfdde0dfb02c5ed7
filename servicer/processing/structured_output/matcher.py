"""Creates llguidance matchers, with the same limits for checking a grammar and for enforcing it."""

from typing import Any

from llguidance import LLMatcher, LLParserLimits

from servicer.protocol import limits

# The parser holds about four items for each optional property that may come next.
_ITEMS = 10 * limits.SCHEMA_CHOICES
_LIMITS = LLParserLimits(
    max_items_in_row=_ITEMS,
    step_max_items=100 * _ITEMS,
    step_lexer_fuel=2_000_000,
    verbose_errors=False,
)


def new_matcher(vocabulary: Any, grammar: str) -> LLMatcher:
    return LLMatcher(vocabulary, grammar, log_level=0, limits=_LIMITS)
