"""Parses a message's content, in any vendor's form, into text, images and other media."""

import base64
import email.message
import itertools
import json
import mimetypes
import re
from collections.abc import Iterator
from dataclasses import dataclass

from servicer.processing.chat.template import image_marker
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
# `tool_record` leaves out these fields.
_METADATA_FIELDS = ("id", "call_id", "tool_use_id", "caller", "agent", "cache_control")
_BASE64_BLOB = re.compile(r"[A-Za-z0-9+/=]{2048,}")


class MediaPart(Ignored):
    """An image, audio, video or file. A model that cannot read it is shown `note` instead."""

    @property
    def note(self) -> str:
        return f"[{self.what.capitalize()} left out: this model reads only text.]"


@dataclass(frozen=True, slots=True)
class ImagePart(MediaPart):
    """An image in a message, not yet fetched or decoded."""

    # A URL, a data URL, base64 or bytes. It is read only if the model takes images.
    source: str | bytes = ""
    detail: str = "auto"
    # Whether an oversized image is refused instead of being scaled down.
    refuse_if_oversized: bool = False
    # Whether the request fails if the image is unusable. This holds for the images of the last user
    # message in a request without tools.
    is_essential: bool = False


@dataclass(frozen=True, slots=True)
class ReasoningPart(Ignored):
    """Earlier reasoning, sent as a content part. It is ignored outside an assistant message."""

    text: str = ""


class Content(tuple[str | Ignored, ...]):
    """A message's parsed content: a sequence of non-empty texts and of other parts."""

    def text(self) -> str:
        """Return the content as text, with a note in place of each media part."""
        shown = (item.note if isinstance(item, MediaPart) else item for item in self)
        return "\n".join(item for item in shown if isinstance(item, str))

    def text_with_image_markers(self, images: list[ImagePart]) -> str:
        """Return the text with a marker for each image, and append those images to `images`."""
        texts = []
        for is_image, group in itertools.groupby(self, lambda item: isinstance(item, ImagePart)):
            if not is_image:
                texts.append(Content(group).text())
                continue
            for image in group:
                assert isinstance(image, ImagePart)
                texts.append(image_marker(len(images)))
                images.append(image)
        return "".join(texts)


def read_content(content: object, location: str) -> Content:
    """Parse content that is a string, null, or a list of parts."""
    if isinstance(content, Content):
        return content
    if content is None or isinstance(content, str):
        return Content([content] if content else [])
    if not isinstance(content, list):
        raise InvalidRequestError(f"{location} must be a string or an array of parts.", location)
    parts = [{"text": part} if isinstance(part, str) else part for part in content]
    return Content(
        item
        for part, part_location in objects(parts, location)
        for item in read_part(part, part_location)
    )


def read_part(part: Json, location: str) -> Content:
    """Parse one content part, which may give several texts and media."""
    return Content(filter(None, _part_items(part, location)))


def tool_record(item: Json, location: str) -> Content:
    """Render a call or a result of a vendor's built-in tool as text that any model can read."""
    media: list[MediaPart] = []

    def readable(value: object) -> object:
        if isinstance(value, dict):
            return {k: readable(v) for k, v in value.items() if not k.startswith("encrypted_")}
        if isinstance(value, list):
            return list(map(readable, value))
        if isinstance(value, str) and value.startswith("data:image/"):
            media.append(ImagePart("image", location, value))
        elif isinstance(value, str) and _BASE64_BLOB.fullmatch(value):
            media.append(MediaPart("file", location))
        else:
            return value
        return "(attached)"

    fields = readable({name: value for name, value in item.items() if name not in _METADATA_FIELDS})
    text = json.dumps(fields, ensure_ascii=False, default=str)
    return Content([f"[Record of a tool: {text}]", *media])


def _part_items(part: Json, location: str) -> Iterator[str | Ignored]:
    kind = "text" if part.get("type") is None else required(part, "type", str, location)
    if kind in _TEXT_KINDS:
        yield optional(part, "text", str, location)
    elif kind == "refusal":
        yield optional(part, "refusal", str, location)
    elif kind in ("reasoning", "thinking"):
        # Mistral nests text parts inside a reasoning part.
        reasoning = read_content(part.get(kind) or part.get("text"), f"{location}.{kind}")
        yield ReasoningPart(kind, location, reasoning.text())
    elif kind == "encrypted_content":
        yield MediaPart("encrypted content", location)
    elif kind == "browser_state":
        yield from tool_record(part, location)
    elif kind in _IMAGE_KINDS:
        yield _image_part(part, location)
    elif kind in _MEDIA_KINDS:
        yield MediaPart(_MEDIA_KINDS[kind], location)
    elif kind == "file":
        yield from _file(optional(part, "file", dict, location), location)
    elif kind == "input_file":
        yield from _file(part, location)
    elif kind in ("document", "search_result"):
        yield optional(part, "title", str, location)
        yield optional(part, "context", str, location)
        if kind == "document":
            yield from _document(required(part, "source", dict, location), location)
        else:
            yield optional(part, "source", str, location)
            yield from read_content(part.get("content"), f"{location}.content")
        if optional(part, "citations", dict, location).get("enabled"):
            yield Ignored("citations", location)
    else:
        raise unsupported(kind, f"{location}.type", "No kind of content has that name.")


def _image_part(part: Json, location: str) -> ImagePart:
    inner = part.get("image_url") or part.get("source") or part.get("image")
    fields = {**part, **inner} if isinstance(inner, dict) else {**part, "data": inner}
    source = fields.get("url") or fields.get("data")
    detail = fields.get("detail", "auto")
    transformations = optional(part, "transformations", dict, location)
    return ImagePart(
        "image",
        location,
        source=source if isinstance(source, str | bytes) else "",
        detail=detail if detail in ("low", "original") else "auto",
        refuse_if_oversized=transformations.get("oversized_image") == "error",
    )


def _document(source: Json, location: str) -> Iterator[str | Ignored]:
    kind = source.get("type")
    source_location = f"{location}.source"
    if kind == "text":
        yield required(source, "data", str, source_location)
    elif kind == "content":
        yield from read_content(source.get("content"), f"{source_location}.content")
    elif kind == "base64":
        media_type = optional(source, "media_type", str, source_location)
        yield from _file_content(
            optional(source, "data", str, source_location), media_type, location
        )
    else:
        yield MediaPart("file", location)


def _file(file: Json, location: str) -> Iterator[str | Ignored]:
    name = optional(file, "filename", str, location)
    yield name
    data = optional(file, "file_data", str, location)
    if head := _DATA_URL.match(data):
        yield from _file_content(data[head.end() :], head[1], location)
    elif data:
        yield from _file_content(data, mimetypes.guess_type(name)[0] or "", location)
    else:
        yield MediaPart("file", location)


def _file_content(encoded: str, media_type: str, location: str) -> list[str | Ignored]:
    """Decode a base64 file into an image part, or into text in its media type's charset.

    Any other file becomes a media part, which the model sees as a note.
    """
    header = email.message.Message()
    header["content-type"] = media_type or "application/octet-stream"
    kind, charset = header.get_content_type(), header.get_content_charset("utf-8")
    if kind.startswith("image/") and kind != "image/svg+xml":
        return [ImagePart("image", location, encoded)]
    errors = "replace" if kind.startswith("text/") else "strict"
    try:
        text = base64.b64decode(encoded).decode(charset, errors).removeprefix("\ufeff")
    except (ValueError, LookupError):
        return [MediaPart("file", location)]
    if kind == "application/pdf" or "\0" in text:
        return [MediaPart("file", location)]
    if "\ufffd" in text:
        return [text, Ignored(f"bytes that are not {charset}", location)]
    return [text]
