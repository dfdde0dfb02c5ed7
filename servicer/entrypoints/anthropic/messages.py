"""The requests of Anthropic's /v1/messages, in the terms of a chat."""

import asyncio
from collections.abc import Mapping
from typing import Any, ClassVar, Literal, get_args

from pydantic import Field

from servicer.entrypoints.anthropic.reply import MessagesReply, hidden_thought
from servicer.entrypoints.http.handler import IncomingRequest, PreparedRequest
from servicer.entrypoints.http.parameters import (
    Effort,
    Fields,
    Integer,
    Parameters,
    ThinkingSetting,
    format_schema,
)
from servicer.processing.chat.chat_format import Thinking
from servicer.processing.chat.content import Content, read_content, read_part, tool_record
from servicer.processing.chat.messages import keep_latest_reasoning, summary_message
from servicer.processing.chat.tools import described, is_hosted
from servicer.processing.fields import Json, objects, optional, required, unsupported
from servicer.processing.ignored import Ignored
from servicer.processing.prompts import chat_prompt, count_chat_tokens
from servicer.protocol import limits
from servicer.protocol.errors import InvalidRequestError
from servicer.serving.call import Call
from servicer.serving.service import Service

# How the blocks end that record what one of Anthropic's own tools did.
_HOSTED_BLOCKS = ("_tool_use", "_tool_result")
_UNREAD_BLOCKS = ("redacted_thinking", "mcp_tool_listing", "fallback")
_SHORTEN = "Shorten the conversation in the client."


class ToolChoice(Fields):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class OutputConfig(Fields):
    effort: Effort | None = None
    format: Json = Field(default_factory=dict)


class ContextManagement(Fields):
    edits: Any = None


class Resumption(Fields):
    token: None = None


class MessagesParameters(Parameters):
    REFUSED: ClassVar[Mapping[str, str]] = {
        "container": "The server runs no code.",
        "thread": "Send the whole conversation in messages.",
        "compaction": _SHORTEN,
    }

    messages: Any
    system: Any = None
    max_tokens: Integer | None = None
    stop_sequences: Any = None
    tools: Any = None
    tool_choice: ToolChoice = ToolChoice()
    thinking: ThinkingSetting = ThinkingSetting()
    output_config: OutputConfig = OutputConfig()
    context_management: ContextManagement = ContextManagement()
    resumption: Resumption = Resumption()
    # The beta API's name for output_config.format.
    output_format: Json = Field(default_factory=dict)
    chat_template_kwargs: Json = Field(default_factory=dict)


async def prepare(service: Service, arrival: IncomingRequest) -> PreparedRequest:
    asked, ignored = MessagesParameters.read(arrival.body)
    model = await service.model(asked.model)
    output_format = asked.output_config.format or asked.output_format
    prompt = await chat_prompt(
        model,
        **await asyncio.to_thread(_as_chat, asked),
        stop=asked.stop_sequences,
        constraint=asked.constraint(
            format_schema(output_format, "output_config.format", ignored, nested=False)
        ),
        parallel_tool_calls=not asked.tool_choice.disable_parallel_tool_use,
        stream_calls=asked.stream,
        cache_salt=arrival.caller.cache_salt(asked.cache_salt),
    )
    reply = MessagesReply(
        arrival.request_id,
        model.name,
        show_thinking=asked.thinking.display != "omitted",
        output_limits=(asked.max_tokens, model.config.max_output_tokens),
    )
    return PreparedRequest(
        Call(model, [prompt], asked.options(asked.max_tokens)), reply, asked.stream, ignored
    )


async def count_tokens(service: Service, arrival: IncomingRequest) -> tuple[int, list[Ignored]]:
    asked, unknown = MessagesParameters.read(arrival.body)
    model = await service.model(asked.model)
    count, ignored = await count_chat_tokens(
        model,
        **await asyncio.to_thread(_as_chat, asked),
        cache_salt=arrival.caller.cache_salt(asked.cache_salt),
    )
    return count, ignored + unknown


class _Tools:
    """A deferred tool is shown only once the conversation has named it."""

    def __init__(self, offered: object) -> None:
        self.is_shown: dict[str, bool] = {}
        self._offered = list(objects(offered, "tools"))

    def change(self, block: Json, place: str) -> None:
        """Apply a `tool_addition` or a `tool_removal`."""
        tool, place = required(block, "tool", dict, place), f"{place}.tool"
        if definition := optional(tool, "definition", dict, place):
            tool, place = definition, f"{place}.definition"
            others = (pair for pair in self._offered if pair[0].get("name") != tool.get("name"))
            self._offered = [*others, (tool, place)]
            limits.require_at_most(len(self._offered), limits.TOOLS, "tools", "tools")
        self.is_shown[optional(tool, "name", str, place)] = block.get("type") == "tool_addition"

    def shown(self) -> list[Json]:
        # Anthropic's own search is not here to find them.
        defers = not any(str(t.get("type")).startswith("tool_search") for t, _ in self._offered)
        return [
            _chat_tool(tool, place)
            for tool, place in self._offered
            if self.is_shown.get(
                optional(tool, "name", str, place), not (defers and tool.get("defer_loading"))
            )
        ]


def _as_chat(asked: MessagesParameters) -> Json:
    if not asked.messages:
        raise InvalidRequestError("messages must hold at least one message.", "messages")
    if isinstance(asked.messages, list):
        limits.require_at_most(len(asked.messages), limits.MESSAGES, "messages", "messages")
    system = read_content(asked.system, "system")
    messages: list[Json] = [{"role": "system", "content": system}] if system else []
    tools = _Tools(asked.tools)
    given = list(objects(asked.messages, "messages"))
    users = (number for number, (message, _) in enumerate(given) if message.get("role") == "user")
    last_user, effort = max(users, default=0), asked.output_config.effort
    turns: list[Json] = []
    for number, (message, place) in enumerate(given):
        own = _chat_messages(message, place, tools)
        if any(turn.get("is_summary") for turn in own):
            turns = []
        if message.get("clear_at") != "next_user_message" or number > last_user:
            turns += own
        if level := optional(message, "output_config", dict, place).get("effort"):
            if level not in get_args(Effort):
                raise unsupported(
                    level, f"{place}.output_config.effort", "Use a level such as low."
                )
            effort = level
    messages += turns
    _clear_thinking(turns, asked.context_management)
    # An assistant's text at the end is the beginning of the reply.
    last = messages[-1] if messages else {}
    prefilled = last.get("role") == "assistant" and not last.get("tool_calls")
    if prefilled and not last["content"]:
        messages, prefilled = messages[:-1], False

    choice, thinking = asked.tool_choice, asked.thinking
    if choice.type == "tool":
        tools.is_shown.setdefault(choice.name, True)
    named = {"type": "function", "function": {"name": choice.name}}
    return {
        "messages": messages,
        "tools": tools.shown(),
        "tool_choice": {"any": "required", "tool": named}.get(choice.type, choice.type),
        "thinking": Thinking(thinking.on, effort, by_default=False, budget=thinking.budget_tokens),
        "chat_template_kwargs": asked.chat_template_kwargs,
        "continue_final_message": prefilled,
    }


def _clear_thinking(messages: list[Json], management: ContextManagement) -> None:
    """Apply the one context edit that is supported, which removes the thoughts of older turns."""
    for edit, place in objects(management.edits, "context_management.edits"):
        if not (kind := required(edit, "type", str, place)).startswith("clear_thinking"):
            raise unsupported(kind, f"{place}.type", _SHORTEN)
        match edit.get("keep") or {"value": 1}:
            case "all" | {"type": "all"}:
                pass
            case {"value": int(turns)} if turns > 0:
                keep_latest_reasoning(messages, turns + 1)  # and the turn in progress
            case other:
                raise unsupported(other, f"{place}.keep", "Use all, or a number of thinking_turns.")


def _chat_messages(message: Json, place: str, tools: _Tools) -> list[Json]:
    """Each tool result is a message of its own, before the rest of its turn."""
    role, content = message.get("role"), message.get("content")
    if role not in ("user", "assistant", "system"):
        raise unsupported(role, f"{place}.role", "The roles are user, assistant and system.")
    if role == "system" and not content:
        return []
    if not isinstance(content, list):
        return [{"role": role, "content": read_content(content, f"{place}.content")}]
    pieces: list[str | Ignored] = []
    thoughts, calls, results = [], [], []
    for block, at in objects(content, f"{place}.content"):
        kind = block.get("type")
        if kind == "tool_result":
            results.append(_tool_result(block, at, tools))
        elif kind == "tool_use" and role == "assistant":
            function = {"name": required(block, "name", str, at), "arguments": block.get("input")}
            calls.append({"id": optional(block, "id", str, at), "function": function})
        elif kind == "thinking":
            thought = optional(block, "thinking", str, at)
            thoughts.append(thought or hidden_thought(optional(block, "signature", str, at)))
        elif kind in ("tool_addition", "tool_removal"):
            tools.change(block, at)
        elif kind == "compaction":
            for change, change_at in objects(block.get("tool_changes"), f"{at}.tool_changes"):
                tools.change(change, change_at)
            if summary := optional(block, "content", str, at):
                # It stands for all that came before it.
                pieces, thoughts, calls = [], [], []
                results = [{**summary_message(summary), "is_summary": True}]
        elif kind in _UNREAD_BLOCKS:
            pieces.append(Ignored(kind, at))
        elif isinstance(kind, str) and kind.endswith(_HOSTED_BLOCKS):
            pieces += tool_record(block, at)
        else:
            pieces += read_part(block, at)
    turn = {
        "role": role,
        "content": Content(pieces),
        "reasoning_content": "\n".join(filter(None, thoughts)),
        "tool_calls": calls,
    }
    is_spent = (results or role == "system") and not (turn["content"] or calls)
    return results if is_spent else [*results, turn]


def _tool_result(block: Json, place: str, tools: _Tools) -> Json:
    def spelt_out(part: object) -> object:
        if not isinstance(part, dict) or part.get("type") != "tool_reference":
            return part
        tools.is_shown[name := required(part, "tool_name", str, f"{place}.content")] = True
        return f"The tool {name} can now be called."

    parts = block.get("content")
    if isinstance(parts, list):
        parts = [spelt_out(part) for part in parts]
    content = read_content(parts, f"{place}.content")
    status = "failed" if block.get("is_error") else optional(block, "status", str, place)
    if label := {"failed": "Error", "running": "Still running"}.get(status):
        first, *rest = content if content and isinstance(content[0], str) else ("", *content)
        content = Content([f"{label}: {first}", *rest])
    return {
        "role": "tool",
        "tool_call_id": optional(block, "tool_use_id", str, place),
        "content": content,
    }


def _chat_tool(tool: Json, place: str) -> Json:
    if is_hosted(kind := tool.get("type") or "custom"):
        return tool
    if kind != "custom":
        raise unsupported(kind, f"{place}.type", "Only tools with an input_schema are supported.")
    return {
        "function": {
            "name": required(tool, "name", str, place),
            "description": described(tool, "input_examples", "Examples of input", place),
            "parameters": optional(tool, "input_schema", dict, place),
            "strict": optional(tool, "strict", bool, place),
        }
    }
