"""Reads a message's content, in any vendor's form, into text, images and other media."""

import base64
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass

from servicer.protocol.errors import InvalidRequestError
from servicer.text.fields import Json, objects, optional, required, unsupported
from servicer.text.ignored import Ignored
from servicer.text.template import image_mark

_TEXT_KINDS = ("text", "input_text", "output_text", "reasoning_text", "summary_text")
_IMAGE_KINDS = ("image", "image_url", "input_image")
_MEDIA_KINDS = {
    **dict.fromkeys(("audio", "audio_url", "input_audio"), "audio"),
    **dict.fromkeys(("video", "video_url", "input_video"), "video"),
    "container_upload": "file",
}
_TEXT_FILE = re.compile(r"data:(?:text/[^;,]*|application/json)(?:;[^;,]*)*?;base64,")


class Media(Ignored):
    """An image, audio, video or file."""

    @property
    def note(self) -> str:
        return f"[{self.what.capitalize()} left out: this model reads only text.]"


@dataclass(frozen=True, slots=True)
class Picture(Media):
    # An address, a data URL, base64 or bytes. Only a model that takes images looks at it.
    source: str | bytes = ""
    is_small: bool = False


class Content(tuple[str | Ignored, ...]):
    """Content that has been read. None of its texts is empty."""

    def text(self) -> str:
        """With a note in the place of each medium."""
        shown = (piece.note if isinstance(piece, Media) else piece for piece in self)
        return "\n".join(piece for piece in shown if isinstance(piece, str))

    def marked(self, pictures: list[Picture]) -> str:
        """Each image is added to those, and its mark stands in its place."""
        texts = []
        for is_picture, pieces in itertools.groupby(self, lambda piece: isinstance(piece, Picture)):
            texts.append("" if is_picture else Content(pieces).text())
            for picture in (piece for piece in pieces if isinstance(piece, Picture)):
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


def _pieces(part: Json, place: str) -> Iterator[str | Ignored]:
    kind = optional(part, "type", str, place) or "text"
    if kind in _TEXT_KINDS:
        yield optional(part, "text", str, place)
    elif kind == "refusal":
        yield optional(part, "refusal", str, place)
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


def _picture(part: Json, place: str) -> Picture:
    inner = part.get("image_url") or part.get("source") or part.get("image")
    fields = {**part, **inner} if isinstance(inner, dict) else {**part, "data": inner}
    source = fields.get("url") or fields.get("data")
    return Picture(
        "image",
        place,
        source if isinstance(source, str | bytes) else "",
        fields.get("detail") == "low",
    )


def _document(source: Json, place: str) -> Iterator[str | Ignored]:
    kind, at = source.get("type"), f"{place}.source"
    if kind == "text":
        yield required(source, "data", str, at)
    elif kind == "content":
        yield from read_content(source.get("content"), f"{at}.content")
    elif kind == "base64" and optional(source, "media_type", str, at).startswith("text/"):
        yield _decoded(required(source, "data", str, at), f"{at}.data")
    else:
        yield Media("file", place)


def _file(file: Json, place: str) -> Iterator[str | Ignored]:
    yield optional(file, "filename", str, place)
    data = optional(file, "file_data", str, place)
    head = _TEXT_FILE.match(data, endpos=200)
    if data.startswith("data:image/"):
        yield Picture("image", place, data)
    else:
        yield _decoded(data[head.end() :], place) if head else Media("file", place)


def _decoded(data: str, place: str) -> str:
    try:
        return base64.b64decode(data).decode("utf-8-sig", "replace")
    except ValueError:
        raise InvalidRequestError(f"{place} is not valid base64.", place) from None
