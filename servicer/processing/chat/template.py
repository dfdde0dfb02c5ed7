"""Runs a model's chat template, and keeps the client's text from passing for markup."""

import inspect
import re
import secrets
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from servicer.models.tokenizer import Tokenizer, well_formed
from servicer.processing.fields import Json
from servicer.protocol.errors import InvalidRequestError

# Unicode keeps these three for a program's own use.
# Stands inside a marker that a client has spelt, so that it is not taken for one.
SHIELD = "\ufdd0"
# Stands on both sides of an insert's number, before the name of the call that it precedes.
INSERT = "\ufdd1"
# The content of a message that only a template's rules ask for.
FILLER = "\ufdd2"
_OWN_CHARACTERS = re.compile(f"[{SHIELD}{INSERT}{FILLER}]")
# No client can spell an image's mark, and no template changes it.
_MARK = f"image{secrets.token_hex(12)}n"
_IMAGE_MARK = re.compile(rf"({_MARK}(\d+)x)")


def image_mark(number: int) -> str:
    return f"{_MARK}{number}x"


def with_notes(text: str, notes: Mapping[int, str]) -> str:
    """The text with a note in place of the mark of each image that has one."""
    return _IMAGE_MARK.sub(lambda mark: notes.get(int(mark[2]), mark[0]), text)


@dataclass(frozen=True, slots=True)
class Insert:
    """Text that goes before a turn's calls, where the template would drop or move it."""

    text: str
    # What the markup of the calls begins with.
    before: str


@dataclass(frozen=True, slots=True)
class Chat:
    """All that a template is given."""

    messages: list[Json]
    tools: Sequence[Json] = ()
    variables: Mapping[str, Any] = field(default_factory=dict)
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    inserts: Sequence[Insert] = ()
    # What each image's mark becomes, and what the template itself writes for an image.
    images: Sequence[str] = ()
    image_placeholder: str = ""


class Template:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        wrapper = self._wrapper = tokenizer.wrapper
        sources = wrapper.chat_template or ""
        # Some models have one template for chat and another for tools.
        self.source = "\n".join(sources.values()) if isinstance(sources, dict) else str(sources)
        own_arguments = inspect.signature(wrapper._tokenizer.apply_chat_template).parameters
        self._reserved = {*own_arguments, "self", "messages", "conversations"} - {"thinking"}
        special = tokenizer.special_tokens.values()
        self._shielded_token = _any_of(token[0] + SHIELD + token[1:] for token in special)
        self._filler = re.compile(FILLER)
        hello = [{"role": "user", "content": "probehello"}]
        # The template of a vision model may show only content that is a list of parts.
        self._wants_parts = False
        self._wants_parts = "probehello" not in self.try_render(Chat(hello)) and (
            "probehello" in self.try_render(Chat(list(map(_in_parts, hello))))
        )
        if self.try_render(Chat(hello)) == self.try_render(Chat(hello, (), {}, False)):
            # A turn has no header here, so an empty one can go altogether.
            self._filler = re.compile(f"{FILLER}({re.escape(wrapper.eos_token or '')})?")

    def check_variables(self, variables: Iterable[str]) -> None:
        for name in self._reserved.intersection(variables):
            raise InvalidRequestError(
                f"chat_template_kwargs cannot set {name}.", "chat_template_kwargs"
            )

    def render(self, chat: Chat) -> str:
        """The prompt, with its shields still in it."""
        options = {"continue_final_message": True} if chat.continue_final_message else {}
        messages = chat.messages
        if chat.images and self._writes_images(chat.image_placeholder):
            messages = list(map(_with_image_parts, messages))
        try:
            rendered = self._wrapper.apply_chat_template(
                list(map(_in_parts, messages)) if self._wants_parts else messages,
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

    def try_render(self, chat: Chat) -> str:
        try:
            return self.render(chat)
        except InvalidRequestError:
            return ""

    def order_of_images(self, chat: Chat) -> list[int]:
        """A template may move a message, or show it twice."""
        marks = [image_mark(number) for number in range(len(chat.images))]
        return [int(n) for _, n in _IMAGE_MARK.findall(self.render(replace(chat, images=marks)))]

    def _writes_images(self, placeholder: str) -> bool:
        parts = [{"type": "image"}, {"type": "text", "text": "probehello"}]
        rendered = self.try_render(Chat([{"role": "user", "content": parts}]))
        return rendered.count(placeholder) == 1 and "probehello" in rendered

    def encode(self, rendered: str) -> list[int]:
        """A special token that the client has spelt is encoded as plain text."""
        from transformers.utils.chat_template_utils import encode_marked_chat, mark_control_tokens

        whole = re.compile(".+", re.DOTALL)
        marked, count = self._shielded_token.subn(
            lambda token: mark_control_tokens(unshielded(token[0]), whole), rendered
        )
        if count:
            try:
                return list(encode_marked_chat(self._wrapper._tokenizer, unshielded(marked)))
            except (NotImplementedError, TypeError, ValueError):
                # This tokenizer has no other spelling for the token, so the text is broken up.
                rendered = self._shielded_token.sub(
                    lambda token: token[0].replace(SHIELD, "\N{ZERO WIDTH SPACE}"), rendered
                )
        # The template writes BOS itself if the model wants one.
        return self.tokenizer.encode(unshielded(rendered), add_special_tokens=False)


class Shield:
    """Templates cut a message at a marker that it only mentions, or refuse it."""

    def __init__(self, markers: Iterable[str]) -> None:
        self._marker = _any_of(markers)

    def __call__(self, value: Any) -> Any:
        if isinstance(value, str):
            text = value if value.isascii() else _OWN_CHARACTERS.sub("\ufffd", value)
            while self._marker.search(text):  # again only where two markers overlap
                text = self._marker.sub(lambda found: found[0][0] + SHIELD + found[0][1:], text)
            return text
        if isinstance(value, dict):
            return {self(key): self(item) for key, item in value.items()}
        return [self(item) for item in value] if isinstance(value, list | tuple) else value


def unshielded(text: str) -> str:
    return text.replace(SHIELD, "")


def _in_parts(message: Json) -> Json:
    text = message["content"]
    return (
        {**message, "content": [{"type": "text", "text": text}]} if type(text) is str else message
    )


def _with_image_parts(message: Json) -> Json:
    """Each mark follows its image as a part of its own. In other roles, templates drop images."""
    text = message["content"]
    if message["role"] != "user" or type(text) is not str or _MARK not in text:
        return message
    parts: list[Json] = []
    for number, piece in enumerate(_IMAGE_MARK.split(text)):
        parts += [{"type": "image"}] * (number % 3 == 1)
        parts += [{"type": "text", "text": piece}] * (number % 3 < 2 and piece != "")
    return {**message, "content": parts}


def _with_images(rendered: str, chat: Chat) -> str:
    written = rf"(?:{re.escape(chat.image_placeholder)}(\s*))?{_MARK}(\d+)x"
    return re.sub(written, lambda found: chat.images[int(found[2])] + (found[1] or ""), rendered)


def _any_of(texts: Iterable[str]) -> re.Pattern[str]:
    longest_first = sorted((text for text in texts if len(text) > 1), key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")


def _with_inserts(rendered: str, inserts: Sequence[Insert]) -> str:
    pieces, done = rendered.split(INSERT), set()
    for place in range(1, len(pieces), 2):
        number, pieces[place] = int(pieces[place]), ""
        if number not in done:  # a template may name a call again beside its result
            done.add(number)
            earlier, insert = pieces[place - 1], inserts[number]
            at = earlier.rindex(insert.before)
            pieces[place - 1] = earlier[:at] + insert.text + earlier[at:]
    return "".join(pieces)
