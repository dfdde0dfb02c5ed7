"""Hashes of a chat's parts, with which a cache miss can be explained without keeping any text."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from servicer.processing.chat.template import TemplateInput, replace_image_markers

# The key under which an API that translates its messages gives each one's index in the request.
SOURCE_INDEX = "source_index"


class MessageDigest(NamedTuple):
    """One message: a hash of all of it, its role, and its index in the request."""

    hash: int
    role: str
    position: int


@dataclass(frozen=True, slots=True)
class ChatDigest:
    """The hashes of what a chat template was given. A part that is absent is None."""

    tools: int | None
    # The system and developer messages with which the chat begins.
    system: int | None
    messages: tuple[MessageDigest, ...]
    # The template's variables, among which are the thinking settings.
    settings: int

    @property
    def parts(self) -> frozenset[int]:
        hashes = self.tools, self.system, *(message.hash for message in self.messages)
        return frozenset(part for part in hashes if part is not None)


def digest_chat(chat: TemplateInput, images: Mapping[int, bytes]) -> ChatDigest:
    """Hash a chat's parts. `images` has the hash of each image, by its number."""
    hashes = {number: digest.hex() for number, digest in images.items()}
    messages = [
        {**message, "content": replace_image_markers(message["content"], hashes)}
        if images
        else message
        for message in chat.messages
    ]
    others = (n for n, m in enumerate(messages) if m["role"] not in ("system", "developer"))
    first = next(others, len(messages))
    pairs = zip(messages[first:], chat.positions[first:], strict=True)
    return ChatDigest(
        _hash(chat.tools) if chat.tools else None,
        _hash(messages[:first]) if first else None,
        tuple(MessageDigest(_hash(message), message["role"], at) for message, at in pairs),
        _hash(sorted(chat.variables.items())),
    )


def _hash(value: object) -> int:
    text = json.dumps(value, default=repr)
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest())
