"""Checks a conversation in OpenAI's chat form and brings it to the form that templates expect."""

import json
import re
from dataclasses import replace

from servicer.processing.chat.content import Content, ImagePart, Media, Thought, read_content
from servicer.processing.fields import Json, objects, optional, required, unsupported
from servicer.processing.ignored import Ignored
from servicer.processing.served_model import ServedModel
from servicer.protocol import limits
from servicer.protocol.errors import InvalidRequestError

ROLES = ("system", "developer", "user", "assistant", "tool")

# Claude Code changes this line on every request, which would defeat the prefix cache.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:[^\n]*\n*")


def read_messages(
    messages: object, ignored: list[Ignored], model: ServedModel, *, has_tools: bool
) -> tuple[list[Json], list[ImagePart]]:
    """Messages whose content is a string and whose tool calls have objects as arguments.

    Media that the model cannot read become a note to it. An agent sends them again in every later
    turn, so a refusal would end its session. Only a plain question that would go unread is refused.
    """
    if not messages:
        raise InvalidRequestError("messages must hold at least one message.", "messages")
    if isinstance(messages, list):
        limits.require_at_most(len(messages), limits.MESSAGES, "messages", "messages")
    result, pictures, question, question_images = [], list[ImagePart](), list[Ignored](), range(0)
    for message, place in objects(messages, "messages"):
        content, first_image = _content(message, place), len(pictures)
        if message.get("role") == "assistant":
            message, content = _with_thought_parts(message, content)
        result.append(
            _message(
                message,
                content.marked(pictures) if model.vision_processor else content.text(),
                place,
            )
        )
        unread = [
            p
            for p in content
            if isinstance(p, Ignored) and not (model.vision_processor and isinstance(p, ImagePart))
        ]
        ignored += unread
        if message["role"] == "user":
            question, question_images = unread, range(first_image, len(pictures))
        elif message["role"] == "tool":
            question, question_images = [], range(0)
    for number in () if has_tools else question_images:
        pictures[number] = replace(pictures[number], is_essential=True)
    for piece in () if has_tools else question:
        if isinstance(piece, Media):
            cause = "This model reads only text: no images, audio, video or files."
            if model.vision_processor:
                cause = "This model reads only text and images."
            elif model.vision_unsupported_reason and isinstance(piece, ImagePart):
                cause = f"This model takes no images here: {model.vision_unsupported_reason}."
            raise InvalidRequestError(
                f"The {piece.what} at {piece.place} is refused. {cause}", piece.place
            )
    return result, pictures


def summary_message(summary: str) -> Json:
    """The message that stands for the compacted part of a conversation."""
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


def _content(message: Json, place: str) -> Content:
    """Ollama's clients put images beside the content."""
    given = message.get("images") or ()
    images = (
        ImagePart("image", f"{place}.images", source if isinstance(source, str | bytes) else "")
        for source in (given if isinstance(given, list | tuple) else [given])
    )
    audio = [Media("audio", f"{place}.audio")] if message.get("audio") else []
    content = read_content(message.get("content"), f"{place}.content")
    refusal = read_content(message.get("refusal"), f"{place}.refusal")
    return Content((*content, *refusal, *images, *audio))


def _with_thought_parts(message: Json, content: Content) -> tuple[Json, Content]:
    """Move an assistant's reasoning parts to its `reasoning_content`, unless that is given too."""
    thoughts = [piece.text for piece in content if isinstance(piece, Thought)]
    if thoughts and not (message.get("reasoning_content") or message.get("reasoning")):
        message = {**message, "reasoning_content": "\n".join(thoughts)}
    return message, Content(piece for piece in content if not isinstance(piece, Thought))


def _message(message: Json, content: str, place: str) -> Json:
    role = message.get("role")
    if role not in ROLES:
        raise unsupported(role, f"{place}.role", f"The roles are {', '.join(ROLES)}.")
    if message.get("function_call"):
        raise InvalidRequestError(f"{place}.function_call is refused. Use tool_calls.", place)
    result: Json = {"role": role, "content": content}
    if name := optional(message, "name", str, place):
        result["name"] = name
    if role in ("system", "developer"):
        result.update(role="system", content=_BILLING_LINE.sub("", content))
    elif role == "tool":
        result["tool_call_id"] = optional(message, "tool_call_id", str, place)
    elif role == "assistant":
        key = "reasoning_content" if message.get("reasoning_content") else "reasoning"
        if reasoning := optional(message, key, str, place):
            result["reasoning_content"] = reasoning
        calls = objects(message.get("tool_calls"), f"{place}.tool_calls")
        if tool_calls := [_tool_call(call, at) for call, at in calls]:
            result["tool_calls"] = tool_calls
    return result


def _tool_call(call: Json, place: str) -> Json:
    if call.get("type") == "custom":
        custom = required(call, "custom", dict, place)
        call = {**call, "function": {**custom, "arguments": {"input": custom.get("input")}}}
    function = required(call, "function", dict, place)
    return {
        "id": optional(call, "id", str, place),
        "type": "function",
        "function": {
            "name": required(function, "name", str, f"{place}.function"),
            "arguments": _arguments(function.get("arguments")),
        },
    }


def _arguments(arguments: object) -> Json:
    """Templates want an object. What a model once wrote wrongly is kept, under one key."""
    parsed = arguments
    if isinstance(arguments, str):
        try:
            parsed = json.loads(arguments.strip() or "{}")
        except (ValueError, RecursionError):
            parsed = arguments
    if parsed is None:
        return {}
    return parsed if isinstance(parsed, dict) else {"arguments": arguments}
