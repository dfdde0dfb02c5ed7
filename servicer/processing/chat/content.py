"""Reads a message's content, in any vendor's form, into text, images and other media."""

import base64
import email.message
import itertools
import json
import mimetypes
import re
from collections.abc import Iterator
from dataclasses import dataclass

from servicer.processing.chat.template import image_mark
from servicer.processing.fields import Json, objects, optional, required, unsupported
from servicer.processing.ignored import Ignored
from servicer.protocol.errors import InvalidRequestError

_TEXT_KINDS = ("text", "input_text", "output_text", "reasoning_text", "summary_text")
_IMAGE_KINDS = ("image", "image_url", "input_image")
_MEDIA_KINDS = {
    **dict.fromkeys(("audio", "audio_url", "input_audio"), "audio"),
    **dict.fromkeys(("video", "video_url", "input_video", "input_video_reference"), "video"),
    "container_upload": "file",
}
_DATA_URL = re.compile(r"data:([^,]{0,300});base64,", re.IGNORECASE)
# A record of a tool's work leaves out these fields of its item.
_BOOKKEEPING = ("id", "call_id", "tool_use_id", "caller", "agent", "cache_control")
_BINARY = re.compile(r"[A-Za-z0-9+/=]{2048,}")


class Media(Ignored):
    """An image, audio, video or file."""

    @property
    def note(self) -> str:
        return f"[{self.what.capitalize()} left out: this model reads only text.]"


@dataclass(frozen=True, slots=True)
class ImagePart(Media):
    # An address, a data URL, base64 or bytes. Only a model that takes images looks at it.
    source: str | bytes = ""
    detail: str = "auto"
    # Whether it is to be refused rather than scaled down.
    must_fit: bool = False
    # Whether the request makes no sense without it: it is part of a plain question.
    is_essential: bool = False


@dataclass(frozen=True, slots=True)
class Thought(Ignored):
    """Earlier reasoning that came as a part. It is ignored anywhere but in an assistant's turn."""

    text: str = ""


class Content(tuple[str | Ignored, ...]):
    """Content that has been read. None of its texts is empty."""

    def text(self) -> str:
        """With a note in the place of each medium."""
        shown = (piece.note if isinstance(piece, Media) else piece for piece in self)
        return "\n".join(piece for piece in shown if isinstance(piece, str))

    def marked(self, pictures: list[ImagePart]) -> str:
        """Each image is added to those, and its mark stands in its place."""
        texts = []
        for is_picture, pieces in itertools.groupby(
            self, lambda piece: isinstance(piece, ImagePart)
        ):
            texts.append("" if is_picture else Content(pieces).text())
            for picture in (piece for piece in pieces if isinstance(piece, ImagePart)):
                texts.append(image_mark(len(pictures)))
                pictures.append(picture)
        return "".join(texts)


def read_content(content: object, place: str) -> Content:
    """From a string, null, or a list of parts."""
    if isinstance(content, Content):
        return content
    if content is None or isinstance(content, str):
        return Content([content] if content else [])
    if not isinstance(content, list):
        raise InvalidRequestError(f"{place} must be a string or an array of parts.", place)
    parts = [{"text": part} if isinstance(part, str) else part for part in content]
    return Content(piece for part, at in objects(parts, place) for piece in read_part(part, at))


def read_part(part: Json, place: str) -> Content:
    return Content(filter(None, _pieces(part, place)))


def tool_record(item: Json, place: str) -> Content:
    """A call or a result of a vendor's built-in tool, as text that any model can read."""
    media: list[Media] = []

    def readable(value: object) -> object:
        if isinstance(value, dict):
            return {k: readable(v) for k, v in value.items() if not k.startswith("encrypted_")}
        if isinstance(value, list):
            return list(map(readable, value))
        if isinstance(value, str) and value.startswith("data:image/"):
            media.append(ImagePart("image", place, value))
        elif isinstance(value, str) and _BINARY.fullmatch(value):
            media.append(Media("file", place))
        else:
            return value
        return "(attached)"

    fields = readable({name: value for name, value in item.items() if name not in _BOOKKEEPING})
    text = json.dumps(fields, ensure_ascii=False, default=str)
    return Content([f"[Record of a tool: {text}]", *media])


def _pieces(part: Json, place: str) -> Iterator[str | Ignored]:
    kind = "text" if part.get("type") is None else required(part, "type", str, place)
    if kind in _TEXT_KINDS:
        yield optional(part, "text", str, place)
    elif kind == "refusal":
        yield optional(part, "refusal", str, place)
    elif kind in ("reasoning", "thinking"):
        # Mistral nests text parts in it.
        thought = read_content(part.get(kind) or part.get("text"), f"{place}.{kind}")
        yield Thought(kind, place, thought.text())
    elif kind == "encrypted_content":
        yield Media("encrypted content", place)
    elif kind == "browser_state":
        yield from tool_record(part, place)
    elif kind in _IMAGE_KINDS:
        yield _picture(part, place)
    elif kind in _MEDIA_KINDS:
        yield Media(_MEDIA_KINDS[kind], place)
    elif kind == "file":
        yield from _file(optional(part, "file", dict, place), place)
    elif kind == "input_file":
        yield from _file(part, place)
    elif kind in ("document", "search_result"):
        yield optional(part, "title", str, place)
        yield optional(part, "context", str, place)
        if kind == "document":
            yield from _document(required(part, "source", dict, place), place)
        else:
            yield optional(part, "source", str, place)
            yield from read_content(part.get("content"), f"{place}.content")
        if optional(part, "citations", dict, place).get("enabled"):
            yield Ignored("citations", place)
    else:
        raise unsupported(kind, f"{place}.type", "No kind of content has that name.")


def _picture(part: Json, place: str) -> ImagePart:
    inner = part.get("image_url") or part.get("source") or part.get("image")
    fields = {**part, **inner} if isinstance(inner, dict) else {**part, "data": inner}
    source = fields.get("url") or fields.get("data")
    return ImagePart(
        "image",
        place,
        source if isinstance(source, str | bytes) else "",
        detail if (detail := fields.get("detail")) in ("low", "original") else "auto",
        optional(part, "transformations", dict, place).get("oversized_image") == "error",
    )


def _document(source: Json, place: str) -> Iterator[str | Ignored]:
    kind, at = source.get("type"), f"{place}.source"
    if kind == "text":
        yield required(source, "data", str, at)
    elif kind == "content":
        yield from read_content(source.get("content"), f"{at}.content")
    elif kind == "base64":
        media_type = optional(source, "media_type", str, at)
        yield from _file_content(optional(source, "data", str, at), media_type, place)
    else:
        yield Media("file", place)


def _file(file: Json, place: str) -> Iterator[str | Ignored]:
    yield (name := optional(file, "filename", str, place))
    data = optional(file, "file_data", str, place)
    if head := _DATA_URL.match(data):
        yield from _file_content(data[head.end() :], head[1], place)
    elif data:
        yield from _file_content(data, mimetypes.guess_type(name)[0] or "", place)
    else:
        yield Media("file", place)


def _file_content(encoded: str, media_type: str, place: str) -> list[str | Ignored]:
    """An image, the text of a file that is text in the charset of its type, or else a note."""
    header = email.message.Message()
    header["content-type"] = media_type or "application/octet-stream"
    kind, charset = header.get_content_type(), header.get_content_charset("utf-8")
    if kind.startswith("image/") and kind != "image/svg+xml":
        return [ImagePart("image", place, encoded)]
    errors = "replace" if kind.startswith("text/") else "strict"
    try:
        text = base64.b64decode(encoded).decode(charset, errors).removeprefix("\ufeff")
    except (ValueError, LookupError):
        return [Media("file", place)]
    if kind == "application/pdf" or "\0" in text:
        return [Media("file", place)]
    return [text, Ignored(f"bytes that are not {charset}", place)] if "\ufffd" in text else [text]
