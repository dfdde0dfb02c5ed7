"""Validates messages in OpenAI's chat form, and normalises them for chat templates."""

import json
import re
from dataclasses import replace

from servicer.processing.chat.content import (
    Content,
    ImagePart,
    MediaPart,
    ReasoningPart,
    read_content,
)
from servicer.processing.chat.digest import SOURCE_INDEX
from servicer.processing.fields import Json, objects, optional, required, unsupported
from servicer.processing.ignored import Ignored
from servicer.processing.served_model import ServedModel
from servicer.protocol import limits
from servicer.protocol.errors import InvalidRequestError

ROLES = ("system", "developer", "user", "assistant", "tool")

# Claude Code changes these parts of a system prompt on every request, which would defeat the prefix
# cache.
_CHANGING_TEXT = re.compile(
    r"\Ax-anthropic-billing-header:[^\n]*\n*|\n{0,2}<total_tokens>[^<]{0,40}</total_tokens>"
)


def read_messages(
    messages: object, ignored: list[Ignored], model: ServedModel, *, has_tools: bool
) -> tuple[list[Json], list[int], list[ImagePart]]:
    """Return the normalised messages, the index of each in the request, and their images.

    Each message's content becomes a string, and each tool call's arguments become an object.

    Media that the model cannot read are replaced by a note. An agent sends its media again in every
    later turn, so a refusal would end its session. Such media are refused only in a request without
    tools, and only in the last user message, unless a tool result follows it.
    """
    if not messages:
        raise InvalidRequestError("messages must hold at least one message.", "messages")
    if isinstance(messages, list):
        limits.require_at_most(len(messages), limits.MESSAGES, "messages", "messages")
    result: list[Json] = []
    positions: list[int] = []
    images: list[ImagePart] = []
    # Of the last user message: the parts that the model cannot read, and its indexes in `images`.
    question_unread: list[Ignored] = []
    question_images = range(0)
    for position, (message, location) in enumerate(objects(messages, "messages")):
        content = _content(message, location)
        if message.get("role") == "assistant":
            message, content = _extract_reasoning(message, content)
        first_image = len(images)
        unread = [item for item in content if isinstance(item, Ignored)]
        if model.vision_processor:
            text = content.text_with_image_markers(images)
            unread = [item for item in unread if not isinstance(item, ImagePart)]
        else:
            text = content.text()
        normalised = _message(message, text, location)
        # A later system message may be nothing but a countdown.
        if normalised["content"] or not (result and text):
            result.append(normalised)
            source = message.get(SOURCE_INDEX)
            positions.append(
                source if type(source) is int and source in range(limits.MESSAGES) else position
            )
        ignored += unread
        if message["role"] == "user":
            question_unread = unread
            question_images = range(first_image, len(images))
        elif message["role"] == "tool":
            question_unread = []
            question_images = range(0)
    if not has_tools:
        for index in question_images:
            images[index] = replace(images[index], is_essential=True)
        for item in question_unread:
            if isinstance(item, MediaPart):
                raise _unreadable_media_error(model, item)
    return result, positions, images


def summary_message(summary: str) -> Json:
    """Return the message that replaces the compacted part of a conversation."""
    return {
        "role": "user",
        "content": f"Go on from these notes of the conversation so far:\n{summary}",
    }


def keep_latest_reasoning(messages: list[Json], turns: int) -> None:
    """Remove the reasoning of all but the latest turns. A turn begins with a user's message."""
    for message in reversed(messages):
        if turns <= 0:
            message.pop("reasoning_content", None)
        if message["role"] == "user":
            turns -= 1


def _unreadable_media_error(model: ServedModel, media: MediaPart) -> InvalidRequestError:
    if model.vision_processor:
        cause = "This model reads only text and images."
    elif model.vision_unsupported_reason and isinstance(media, ImagePart):
        cause = f"This model takes no images here: {model.vision_unsupported_reason}."
    else:
        cause = "This model reads only text: no images, audio, video or files."
    return InvalidRequestError(
        f"The {media.what} at {media.location} is refused. {cause}",
        media.location,
        f"Its {media.what} was refused. {cause}",
    )


def _content(message: Json, location: str) -> Content:
    """Parse a message's content and refusal, and the `images` (Ollama) and `audio` beside them."""
    given = message.get("images") or ()
    images = (
        ImagePart("image", f"{location}.images", source if isinstance(source, str | bytes) else "")
        for source in (given if isinstance(given, list | tuple) else [given])
    )
    audio = [MediaPart("audio", f"{location}.audio")] if message.get("audio") else []
    content = read_content(message.get("content"), f"{location}.content")
    refusal = read_content(message.get("refusal"), f"{location}.refusal")
    return Content((*content, *refusal, *images, *audio))


def _extract_reasoning(message: Json, content: Content) -> tuple[Json, Content]:
    """Move an assistant's reasoning parts to `reasoning_content`, unless that is already set."""
    reasoning_texts = [item.text for item in content if isinstance(item, ReasoningPart)]
    if reasoning_texts and not (message.get("reasoning_content") or message.get("reasoning")):
        message = {**message, "reasoning_content": "\n".join(reasoning_texts)}
    return message, Content(item for item in content if not isinstance(item, ReasoningPart))


def _message(message: Json, content: str, location: str) -> Json:
    role = message.get("role")
    if role not in ROLES:
        raise unsupported(role, f"{location}.role", f"The roles are {', '.join(ROLES)}.")
    if message.get("function_call"):
        raise InvalidRequestError(f"{location}.function_call is refused. Use tool_calls.", location)
    result: Json = {"role": role, "content": content}
    if name := optional(message, "name", str, location):
        result["name"] = name
    if role in ("system", "developer"):
        result.update(role="system", content=_CHANGING_TEXT.sub("", content))
    elif role == "tool":
        result["tool_call_id"] = optional(message, "tool_call_id", str, location)
    elif role == "assistant":
        key = "reasoning_content" if message.get("reasoning_content") else "reasoning"
        if reasoning := optional(message, key, str, location):
            result["reasoning_content"] = reasoning
        calls = objects(message.get("tool_calls"), f"{location}.tool_calls")
        if tool_calls := [_tool_call(call, call_location) for call, call_location in calls]:
            result["tool_calls"] = tool_calls
    return result


def _tool_call(call: Json, location: str) -> Json:
    if call.get("type") == "custom":
        custom = required(call, "custom", dict, location)
        call = {**call, "function": {**custom, "arguments": {"input": custom.get("input")}}}
    function = required(call, "function", dict, location)
    return {
        "id": optional(call, "id", str, location),
        "type": "function",
        "function": {
            "name": required(function, "name", str, f"{location}.function"),
            "arguments": _arguments(function.get("arguments")),
        },
    }


def _arguments(arguments: object) -> Json:
    """Return a tool call's arguments as an object, which templates expect.

    Malformed arguments that a model wrote in an earlier turn are kept under the key "arguments".
    """
    parsed = arguments
    if isinstance(arguments, str):
        try:
            parsed = json.loads(arguments.strip() or "{}")
        except (ValueError, RecursionError):
            parsed = arguments
    if parsed is None:
        return {}
    return parsed if isinstance(parsed, dict) else {"arguments": arguments}
