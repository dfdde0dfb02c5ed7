"""Finds the positions in a chat prompt at which later prompts are likely to diverge from it."""

import dataclasses
import itertools
from collections.abc import Iterable

from servicer.processing.chat.template import ChatTemplate, TemplateInput, unescaped

# No real message starts with this character, so a prompt with it diverges where the message starts.
_DIVERGING_MESSAGE = {"role": "user", "content": "\u2063"}


def find_boundaries(
    template: ChatTemplate, chat: TemplateInput, rendered: str, tokens: list[int]
) -> list[int]:
    """Return the token positions where the first user message starts and the last message ends."""
    tokenizer = template.tokenizer
    text = unescaped(rendered).encode()

    def shared_bytes(other: TemplateInput) -> int:
        return _common_prefix_length(text, unescaped(template.try_render(other)).encode())

    def count_offsets_below(limit: int, token_ids: Iterable[int]) -> int:
        lengths = map(len, map(tokenizer.token_bytes, token_ids))
        offsets = itertools.accumulate(lengths, initial=0)
        return sum(1 for _ in itertools.takewhile(lambda offset: offset < limit, offsets))

    closed = dataclasses.replace(chat, add_generation_prompt=False, continue_final_message=False)
    system = [message for message in chat.messages[:1] if message["role"] == "system"]
    positions = set()
    if system or chat.tools:
        preamble = shared_bytes(dataclasses.replace(closed, messages=[*system, _DIVERGING_MESSAGE]))
        positions.add(count_offsets_below(preamble + 1, tokens) - 1)
    if chat.add_generation_prompt:
        # Counted from the end, because a tokenizer may normalise the text that comes before.
        tail = len(text) - shared_bytes(closed)
        positions.add(len(tokens) - count_offsets_below(tail, reversed(tokens)))
    return sorted(position for position in positions if 0 < position < len(tokens))


def _common_prefix_length(a: bytes, b: bytes) -> int:
    low, high = 0, min(len(a), len(b))
    while low < high:
        middle = (low + high + 1) // 2
        if a[low:middle] == b[low:middle]:
            low = middle
        else:
            high = middle - 1
    return low
