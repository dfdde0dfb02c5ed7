"""Translates requests to Anthropic's /v1/messages into chat prompts."""

import asyncio
from collections.abc import Mapping
from typing import Any, ClassVar, Literal, get_args

from pydantic import Field

from servicer.entrypoints.anthropic.diagnostics import DiagnosticsSetting, diagnose
from servicer.entrypoints.anthropic.reply import MessagesReply, reasoning_in_signature
from servicer.entrypoints.http.handler import IncomingRequest, PreparedRequest
from servicer.entrypoints.http.parameters import (
    Effort,
    Fields,
    Integer,
    Parameters,
    ThinkingSetting,
    format_schema,
)
from servicer.processing.chat.chat_format import ThinkingOptions
from servicer.processing.chat.content import Content, read_content, read_part, tool_record
from servicer.processing.chat.digest import SOURCE_INDEX
from servicer.processing.chat.messages import keep_latest_reasoning, summary_message
from servicer.processing.chat.tools import described, is_hosted
from servicer.processing.fields import Json, objects, optional, required, unsupported
from servicer.processing.ignored import Ignored
from servicer.processing.prompts import chat_prompt, count_chat_tokens
from servicer.protocol import limits
from servicer.protocol.errors import InvalidRequestError
from servicer.serving.call import Call
from servicer.serving.service import Service

# The type suffixes of the blocks that record a call to one of Anthropic's hosted tools.
_HOSTED_BLOCK_SUFFIXES = ("_tool_use", "_tool_result")
_IGNORED_BLOCKS = ("redacted_thinking", "mcp_tool_listing", "fallback")
_SHORTEN_ADVICE = "Shorten the conversation in the client."


class ToolChoice(Fields):
    """The `tool_choice` field."""

    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class OutputConfig(Fields):
    """The `output_config` field: the reasoning effort and the output format."""

    effort: Effort | None = None
    format: Json = Field(default_factory=dict)


class ContextManagement(Fields):
    """The `context_management` field. Only the edit that clears thinking is supported."""

    edits: Any = None


class Resumption(Fields):
    """The `resumption` field. Resuming is not supported, so any token fails validation."""

    token: None = None


class MessagesParameters(Parameters):
    """The body of a request to /v1/messages."""

    REFUSED: ClassVar[Mapping[str, str]] = {
        "container": "The server runs no code.",
        "thread": "Send the whole conversation in messages.",
        "compaction": _SHORTEN_ADVICE,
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
    diagnostics: DiagnosticsSetting = DiagnosticsSetting()
    # The beta API's name for output_config.format.
    output_format: Json = Field(default_factory=dict)
    chat_template_kwargs: Json = Field(default_factory=dict)


async def prepare(service: Service, incoming: IncomingRequest) -> PreparedRequest:
    params, ignored = MessagesParameters.read(incoming.body)
    model = await service.model(params.model, incoming.caller)
    output_format = params.output_config.format or params.output_format
    prompt = await chat_prompt(
        model,
        **await asyncio.to_thread(_as_chat, params),
        stop=params.stop_sequences,
        constraint=params.constraint(
            format_schema(output_format, "output_config.format", ignored, nested=False)
        ),
        parallel_tool_calls=not params.tool_choice.disable_parallel_tool_use,
        stream_calls=params.stream,
        cache_salt=incoming.caller.cache_salt(params.cache_salt),
    )
    call = Call(model, [prompt], params.options(params.max_tokens))
    reply = MessagesReply(
        incoming.request_id,
        model.name,
        show_thinking=params.thinking.display != "omitted",
        output_limits=(params.max_tokens, model.config.max_output_tokens),
        diagnostics=await diagnose(service, incoming, call, params.diagnostics),
    )
    return PreparedRequest(call, reply, params.stream, ignored)


async def count_tokens(service: Service, incoming: IncomingRequest) -> tuple[int, list[Ignored]]:
    """The prompt's length in tokens, and what the request had that was ignored."""
    params, unknown = MessagesParameters.read(incoming.body)
    model = await service.model(params.model, incoming.caller)
    count, ignored = await count_chat_tokens(
        model,
        **await asyncio.to_thread(_as_chat, params),
        cache_salt=incoming.caller.cache_salt(params.cache_salt),
    )
    return count, ignored + unknown


class _DeferredToolset:
    """A request's tools, and which of them the model sees.

    A tool with `defer_loading` is shown only once the conversation has named it.
    """

    def __init__(self, offered: object) -> None:
        # By tool name. An entry overrides the tool's `defer_loading`.
        self.is_shown: dict[str, bool] = {}
        self._offered = list(objects(offered, "tools"))

    def change(self, block: Json, path: str) -> None:
        """Apply a `tool_addition` or a `tool_removal` block."""
        tool = required(block, "tool", dict, path)
        path = f"{path}.tool"
        if definition := optional(tool, "definition", dict, path):
            tool, path = definition, f"{path}.definition"
            others = (pair for pair in self._offered if pair[0].get("name") != tool.get("name"))
            self._offered = [*others, (tool, path)]
            limits.require_at_most(len(self._offered), limits.TOOLS, "tools", "tools")
        self.is_shown[optional(tool, "name", str, path)] = block.get("type") == "tool_addition"

    def shown(self) -> list[Json]:
        """The tools that the model sees, in the chat format."""
        # Anthropic's hosted tool search does not run here, so the tools it would find are shown.
        has_search = any(str(t.get("type")).startswith("tool_search") for t, _ in self._offered)
        shown = []
        for tool, path in self._offered:
            is_deferred = tool.get("defer_loading") and not has_search
            if self.is_shown.get(optional(tool, "name", str, path), not is_deferred):
                shown.append(_chat_tool(tool, path))
        return shown


def _as_chat(params: MessagesParameters) -> Json:
    """The request as keyword arguments for `chat_prompt` and `count_chat_tokens`."""
    if not params.messages:
        raise InvalidRequestError("messages must hold at least one message.", "messages")
    if isinstance(params.messages, list):
        limits.require_at_most(len(params.messages), limits.MESSAGES, "messages", "messages")
    system = read_content(params.system, "system")
    messages: list[Json] = [{"role": "system", "content": system}] if system else []
    tools = _DeferredToolset(params.tools)
    entries = list(objects(params.messages, "messages"))
    user_indices = (
        index for index, (message, _) in enumerate(entries) if message.get("role") == "user"
    )
    last_user = max(user_indices, default=0)
    effort = params.output_config.effort
    turns: list[Json] = []
    for index, (message, path) in enumerate(entries):
        translated = _chat_messages(message, path, tools)
        if any(turn.get("is_summary") for turn in translated):
            turns = []
        if message.get("clear_at") != "next_user_message" or index > last_user:
            turns += ({**turn, SOURCE_INDEX: index} for turn in translated)
        if level := optional(message, "output_config", dict, path).get("effort"):
            if level not in get_args(Effort):
                raise unsupported(level, f"{path}.output_config.effort", "Use a level such as low.")
            effort = level
    messages += turns
    _clear_thinking(turns, params.context_management)
    # A final assistant message is a prefill: the model continues its text.
    last = messages[-1] if messages else {}
    prefilled = last.get("role") == "assistant" and not last.get("tool_calls")
    if prefilled and not last["content"]:
        messages.pop()
        prefilled = False

    choice, thinking = params.tool_choice, params.thinking
    if choice.type == "tool":
        tools.is_shown.setdefault(choice.name, True)
    named = {"type": "function", "function": {"name": choice.name}}
    return {
        "messages": messages,
        "tools": tools.shown(),
        "tool_choice": {"any": "required", "tool": named}.get(choice.type, choice.type),
        "thinking": ThinkingOptions(
            thinking.on, effort, by_default=False, budget=thinking.budget_tokens
        ),
        "chat_template_kwargs": params.chat_template_kwargs,
        "continue_final_message": prefilled,
    }


def _clear_thinking(messages: list[Json], management: ContextManagement) -> None:
    """Apply the only supported context edit, which removes the reasoning of older turns."""
    for edit, path in objects(management.edits, "context_management.edits"):
        if not (kind := required(edit, "type", str, path)).startswith("clear_thinking"):
            raise unsupported(kind, f"{path}.type", _SHORTEN_ADVICE)
        match edit.get("keep") or {"value": 1}:
            case "all" | {"type": "all"}:
                pass
            case {"value": int(turns)} if turns > 0:
                keep_latest_reasoning(messages, turns + 1)  # and the turn in progress
            case other:
                raise unsupported(other, f"{path}.keep", "Use all, or a number of thinking_turns.")


def _chat_messages(message: Json, path: str, tools: _DeferredToolset) -> list[Json]:
    """Translate one Anthropic message into chat messages.

    Each tool result becomes a message of its own, before the rest of the turn.
    """
    role, content = message.get("role"), message.get("content")
    if role not in ("user", "assistant", "system"):
        raise unsupported(role, f"{path}.role", "The roles are user, assistant and system.")
    if role == "system" and not content:
        return []
    if not isinstance(content, list):
        return [{"role": role, "content": read_content(content, f"{path}.content")}]
    parts: list[str | Ignored] = []
    reasonings, calls, results = [], [], []
    for block, block_path in objects(content, f"{path}.content"):
        kind = block.get("type")
        if kind == "tool_result":
            results.append(_tool_result(block, block_path, tools))
        elif kind == "tool_use" and role == "assistant":
            function = {
                "name": required(block, "name", str, block_path),
                "arguments": block.get("input"),
            }
            calls.append({"id": optional(block, "id", str, block_path), "function": function})
        elif kind == "thinking":
            reasoning = optional(block, "thinking", str, block_path)
            reasonings.append(
                reasoning or reasoning_in_signature(optional(block, "signature", str, block_path))
            )
        elif kind in ("tool_addition", "tool_removal"):
            tools.change(block, block_path)
        elif kind == "compaction":
            for change, change_path in objects(
                block.get("tool_changes"), f"{block_path}.tool_changes"
            ):
                tools.change(change, change_path)
            if summary := optional(block, "content", str, block_path):
                # A summary replaces everything before it.
                parts, reasonings, calls = [], [], []
                results = [{**summary_message(summary), "is_summary": True}]
        elif kind in _IGNORED_BLOCKS:
            parts.append(Ignored(kind, block_path))
        elif isinstance(kind, str) and kind.endswith(_HOSTED_BLOCK_SUFFIXES):
            parts += tool_record(block, block_path)
        else:
            parts += read_part(block, block_path)
    turn = {
        "role": role,
        "content": Content(parts),
        "reasoning_content": "\n".join(filter(None, reasonings)),
        "tool_calls": calls,
    }
    is_empty = not (turn["content"] or calls)
    if is_empty and (results or role == "system"):
        return results
    return [*results, turn]


def _tool_result(block: Json, path: str, tools: _DeferredToolset) -> Json:
    def expand_reference(part: object) -> object:
        if not isinstance(part, dict) or part.get("type") != "tool_reference":
            return part
        name = required(part, "tool_name", str, f"{path}.content")
        tools.is_shown[name] = True
        return f"The tool {name} can now be called."

    parts = block.get("content")
    if isinstance(parts, list):
        parts = [expand_reference(part) for part in parts]
    content = read_content(parts, f"{path}.content")
    status = "failed" if block.get("is_error") else optional(block, "status", str, path)
    if label := {"failed": "Error", "running": "Still running"}.get(status):
        if content and isinstance(content[0], str):
            content = Content([f"{label}: {content[0]}", *content[1:]])
        else:
            content = Content([f"{label}: ", *content])
    return {
        "role": "tool",
        "tool_call_id": optional(block, "tool_use_id", str, path),
        "content": content,
    }


def _chat_tool(tool: Json, path: str) -> Json:
    if is_hosted(kind := tool.get("type") or "custom"):
        return tool
    if kind != "custom":
        raise unsupported(kind, f"{path}.type", "Only tools with an input_schema are supported.")
    return {
        "function": {
            "name": required(tool, "name", str, path),
            "description": described(tool, "input_examples", "Examples of input", path),
            "parameters": optional(tool, "input_schema", dict, path),
            "strict": optional(tool, "strict", bool, path),
        }
    }
