"""Finds the places in a chat prompt where later prompts are likely to branch off."""

import bisect
import dataclasses
import itertools
from collections.abc import Iterable

from servicer.processing.chat.template import Chat, Template, unshielded

# No real message starts with this character, so a prompt differs from there on.
_OTHER_QUESTION = {"role": "user", "content": "\u2063"}


def find_boundaries(template: Template, chat: Chat, rendered: str, tokens: list[int]) -> list[int]:
    """Where the first question starts, and where the last message ends."""
    tokenizer, text = template.tokenizer, unshielded(rendered).encode()

    def shared_bytes(other: Chat) -> int:
        return _common_length(text, unshielded(template.try_render(other)).encode())

    def offsets(order: Iterable[int]) -> list[int]:
        return list(itertools.accumulate(map(len, map(tokenizer.token_bytes, order)), initial=0))

    closed = dataclasses.replace(chat, add_generation_prompt=False, continue_final_message=False)
    system = [message for message in chat.messages[:1] if message["role"] == "system"]
    places = set()
    if system or chat.tools:
        preamble = shared_bytes(dataclasses.replace(closed, messages=[*system, _OTHER_QUESTION]))
        places.add(bisect.bisect_right(offsets(tokens), preamble) - 1)
    if chat.add_generation_prompt:
        # Counted from the end, because a tokenizer may normalise the text that comes before.
        tail = len(text) - shared_bytes(closed)
        places.add(len(tokens) - bisect.bisect_left(offsets(reversed(tokens)), tail))
    return sorted(place for place in places if 0 < place < len(tokens))


def _common_length(a: bytes, b: bytes) -> int:
    low, high = 0, min(len(a), len(b))
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if a[low:middle] == b[low:middle] else (low, middle - 1)
    return low
