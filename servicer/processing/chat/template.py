"""Runs a model's chat template, and keeps a client's text from being taken for markup."""

import inspect
import itertools
import re
import secrets
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from servicer.models.tokenizer import Tokenizer, well_formed
from servicer.processing.chat.token_cache import CachingTokenizer, TokenCache
from servicer.processing.fields import Json
from servicer.protocol.errors import InvalidRequestError

# The next three are Unicode noncharacters, which are reserved for a program's internal use.
# Put inside a marker that occurs in a client's text, so that it is not recognised as a marker.
ESCAPE = "\ufdd0"
# Put on both sides of a TextInsertion's index, before the name of the call that the text precedes.
INSERT = "\ufdd1"
# The content of a message that exists only to satisfy the template. It is removed after rendering.
FILLER = "\ufdd2"
_RESERVED_CHARACTERS = re.compile(f"[{ESCAPE}{INSERT}{FILLER}]")
# An image's marker is random, so no client can write it, and alphanumeric, so no template alters
# it.
_MARKER_PREFIX = f"image{secrets.token_hex(12)}n"
_IMAGE_MARKER = re.compile(rf"({_MARKER_PREFIX}(\d+)x)")


def image_marker(number: int) -> str:
    """Return the text that stands for the image with this index until the prompt is rendered."""
    return f"{_MARKER_PREFIX}{number}x"


def replace_image_markers(text: str, notes: Mapping[int, str]) -> str:
    """Replace the marker of each image that has a note with that note."""
    return _IMAGE_MARKER.sub(lambda match: notes.get(int(match[2]), match[0]), text)


@dataclass(frozen=True, slots=True)
class TextInsertion:
    """Text to put before a turn's tool calls after rendering, if the template would misplace it.

    Some templates drop such text, and some move it.
    """

    text: str
    # The marker with which the calls begin.
    before: str


@dataclass(frozen=True, slots=True)
class TemplateInput:
    """The input of one rendering of a chat template."""

    messages: list[Json]
    tools: Sequence[Json] = ()
    variables: Mapping[str, Any] = field(default_factory=dict)
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    inserts: Sequence[TextInsertion] = ()
    # The text that replaces each image's marker, and the text that the template itself writes for
    # an image.
    images: Sequence[str] = ()
    image_placeholder: str = ""
    # The index in the request of each message, as they were before any repair for the template.
    positions: Sequence[int] = ()


class ChatTemplate:
    """A model's chat template: renders a conversation to text, and encodes that text."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self.token_cache = TokenCache(tokenizer)
        wrapper = tokenizer.wrapper
        self._wrapper = wrapper
        sources = wrapper.chat_template or ""
        # Some models have one template for chat and another for tools.
        self.source = "\n".join(sources.values()) if isinstance(sources, dict) else str(sources)
        arguments = inspect.signature(wrapper._tokenizer.apply_chat_template).parameters
        self._reserved = {*arguments, "self", "messages", "conversations"} - {"thinking"}
        special = tokenizer.special_tokens.values()
        self._escaped_token = _any_of(token[0] + ESCAPE + token[1:] for token in special)
        self._filler = re.compile(FILLER)
        hello = [{"role": "user", "content": "probehello"}]
        # The template of a vision model may show only content that is a list of parts.
        self._wants_parts = False
        if "probehello" not in self.try_render(TemplateInput(hello)):
            self._wants_parts = "probehello" in self.try_render(
                TemplateInput(list(map(_with_content_parts, hello)))
            )
        without_header = TemplateInput(hello, add_generation_prompt=False)
        if self.try_render(TemplateInput(hello)) == self.try_render(without_header):
            # An assistant turn has no header in this template, so a filler turn can be removed
            # whole, with its EOS.
            self._filler = re.compile(f"{FILLER}({re.escape(wrapper.eos_token or '')})?")

    def check_variables(self, variables: Iterable[str]) -> None:
        """Refuse variables that would override an argument of `apply_chat_template`."""
        if reserved := self._reserved.intersection(variables):
            raise InvalidRequestError(
                f"chat_template_kwargs cannot set {min(reserved)}.", "chat_template_kwargs"
            )

    def render(self, chat: TemplateInput) -> str:
        """Return the prompt text. It still has the ESCAPE characters, which `encode` removes."""
        options = {"continue_final_message": True} if chat.continue_final_message else {}
        messages = chat.messages
        if chat.images and self._writes_images(chat.image_placeholder):
            messages = list(map(_with_image_parts, messages))
        try:
            rendered = self._wrapper.apply_chat_template(
                list(map(_with_content_parts, messages)) if self._wants_parts else messages,
                tools=list(chat.tools) or None,
                add_generation_prompt=chat.add_generation_prompt,
                tokenize=False,
                **options,
                **chat.variables,
            )
            rendered = self._filler.sub("", _with_inserts(well_formed(rendered), chat.inserts))
            return _with_images(rendered, chat) if chat.images else rendered
        except Exception as error:  # a template is a program, and can raise anything
            raise InvalidRequestError(
                f"The model's chat template refuses this conversation: {error!s:.300}", "messages"
            ) from None

    def try_render(self, chat: TemplateInput) -> str:
        """Like `render`, but return "" if the template refuses the conversation."""
        try:
            return self.render(chat)
        except InvalidRequestError:
            return ""

    def order_of_images(self, chat: TemplateInput) -> list[int]:
        """Return the images' indexes in prompt order. A template may move or repeat a message."""
        markers = [image_marker(number) for number in range(len(chat.images))]
        return [
            int(n) for _, n in _IMAGE_MARKER.findall(self.render(replace(chat, images=markers)))
        ]

    def _writes_images(self, placeholder: str) -> bool:
        parts = [{"type": "image"}, {"type": "text", "text": "probehello"}]
        rendered = self.try_render(TemplateInput([{"role": "user", "content": parts}]))
        return rendered.count(placeholder) == 1 and "probehello" in rendered

    def encode(self, rendered: str, cache_salt: str) -> list[int]:
        """Tokenize a rendered prompt. A special token in the client's text is encoded as text."""
        from transformers.utils.chat_template_utils import encode_marked_chat, mark_control_tokens

        whole = re.compile(".+", re.DOTALL)
        marked, count = self._escaped_token.subn(
            lambda token: mark_control_tokens(unescaped(token[0]), whole), rendered
        )
        if count:
            tokenizer = CachingTokenizer(self.token_cache, cache_salt)
            try:
                return list(encode_marked_chat(tokenizer, unescaped(marked)))
            except (NotImplementedError, TypeError, ValueError):
                # This tokenizer cannot encode the token as text, so a zero-width space breaks the
                # token up.
                rendered = self._escaped_token.sub(
                    lambda token: token[0].replace(ESCAPE, "\N{ZERO WIDTH SPACE}"), rendered
                )
        # The template writes BOS itself if the model wants one.
        return self.token_cache.encode(unescaped(rendered), cache_salt)


class MarkerEscaper:
    """Puts ESCAPE inside each marker that occurs in a string or in nested JSON.

    Otherwise a template may cut a message at a marker that the message only mentions, or refuse it.
    """

    def __init__(self, markers: Iterable[str]) -> None:
        self._marker = _any_of(markers)

    def __call__(self, value: Any) -> Any:
        if isinstance(value, str):
            text = value if value.isascii() else _RESERVED_CHARACTERS.sub("\ufffd", value)
            while self._marker.search(text):  # again only where two markers overlap
                text = self._marker.sub(lambda found: found[0][0] + ESCAPE + found[0][1:], text)
            return text
        if isinstance(value, dict):
            return {self(key): self(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self(item) for item in value]
        return value


def unescaped(text: str) -> str:
    return text.replace(ESCAPE, "")


def _with_content_parts(message: Json) -> Json:
    text = message["content"]
    if type(text) is not str:
        return message
    return {**message, "content": [{"type": "text", "text": text}]}


def _with_image_parts(message: Json) -> Json:
    """Split a user message into parts, with an image part before each image's marker.

    Other roles are left as text, because templates drop their image parts.
    """
    text = message["content"]
    if message["role"] != "user" or type(text) is not str or _MARKER_PREFIX not in text:
        return message
    parts: list[Json] = []
    # The split repeats three items: text, a marker, and that marker's number.
    items = _IMAGE_MARKER.split(text)
    for before, marker in itertools.zip_longest(items[0::3], items[1::3]):
        if before:
            parts.append({"type": "text", "text": before})
        if marker:
            parts += [{"type": "image"}, {"type": "text", "text": marker}]
    return {**message, "content": parts}


def _with_images(rendered: str, chat: TemplateInput) -> str:
    """Replace each marker, and the template's placeholder before it, with the image's text."""
    written = rf"(?:{re.escape(chat.image_placeholder)}(\s*))?{_MARKER_PREFIX}(\d+)x"
    return re.sub(written, lambda found: chat.images[int(found[2])] + (found[1] or ""), rendered)


def _any_of(texts: Iterable[str]) -> re.Pattern[str]:
    longest_first = sorted((text for text in texts if len(text) > 1), key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")


def _with_inserts(rendered: str, inserts: Sequence[TextInsertion]) -> str:
    """Put each insertion's text before its tool calls, and remove the INSERT references."""
    segments = rendered.split(INSERT)
    done = set()
    for index in range(1, len(segments), 2):
        number = int(segments[index])
        segments[index] = ""
        if number not in done:  # a template may name a call again beside its result
            done.add(number)
            earlier, insert = segments[index - 1], inserts[number]
            at = earlier.rindex(insert.before)
            segments[index - 1] = earlier[:at] + insert.text + earlier[at:]
    return "".join(segments)
