"""Renders a conversation with a model's chat template, so that the template drops none of it."""

import contextlib
import functools
import hashlib
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from servicer.models.tokenizer import well_formed
from servicer.processing.chat import probes, repairs
from servicer.processing.chat.template import (
    INSERT,
    ChatTemplate,
    MarkerEscaper,
    TemplateInput,
    TextInsertion,
)
from servicer.processing.fields import Json
from servicer.processing.formats.families import FALLBACK
from servicer.processing.formats.format import OutputFormat, ToolCallSyntax, fill, split_pattern
from servicer.processing.formats.values import as_json
from servicer.processing.structured_output.schema_reading import properties, types_of
from servicer.protocol.errors import InvalidRequestError

MAX_LATE_IDS = 16_384
# Some templates mistake a tool parameter with one of these names for a schema keyword, and omit it.
_SCHEMA_KEYWORDS = (
    "description",
    "type",
    "properties",
    "required",
    "nullable",
    "name",
    "items",
    "enum",
)


@dataclass(frozen=True, slots=True)
class TemplateBehaviour:
    """How a chat template expects an earlier assistant turn, as found by probing it."""

    format: OutputFormat
    # The tool call syntax that the template renders or, if it renders none, hints at.
    syntax: ToolCallSyntax
    # Whether the template renders tool calls itself. If not, we write them into the text.
    writes_calls: bool = True
    # Whether the template expects a call's arguments as a JSON string instead of an object.
    arguments_as_text: bool = False
    # Where the template reads earlier reasoning: in `reasoning_content`, in a content block, or
    # between reasoning markers at the start of the text.
    reasoning: Literal["field", "block", "text"] = "field"


class ChatRenderer:
    """Adapts conversations to one chat template, and renders them.

    A conversation is rendered unchanged if the template preserves all of it. Otherwise it is
    rewritten (see `repairs`), as a last resort into plain user and assistant messages.
    """

    def __init__(self, template: ChatTemplate, behaviour: TemplateBehaviour) -> None:
        self.template = template
        self.behaviour = behaviour
        format = behaviour.format
        self._format = format
        self._variables = {"enable_thinking": format.reasoning_markers is not None}
        elements = split_pattern(" ".join(format.reasoning_markers or ()))
        tags = [element for element in elements if element[0] in "<["]
        self._escape = MarkerEscaper([*template.tokenizer.special_tokens.values(), *tags])
        self._preserved_shapes: dict[tuple[str, bool], bool] = {}
        self._late_ids: dict[str, str] = {}

    def prompt(self, requested: TemplateInput) -> tuple[TemplateInput, str]:
        """Return the input that the template was finally given, and the rendered prompt."""
        self.template.check_variables(requested.variables)
        chat = replace(
            requested,
            messages=self._prepared(requested.messages),
            tools=[self._with_all_parameters(tool) for tool in self._escape(requested.tools)],
            variables={**self._variables, **requested.variables},
        )
        for attempt in self._attempts(chat):
            if self._preserves(attempt):
                with contextlib.suppress(InvalidRequestError):
                    return self._render(attempt)
        return self._render(self._repaired(chat, trust_probes=False))

    def note_late_id(self, given: str, written: str) -> None:
        """Record the id that the model wrote for a call that was streamed under a generated id.

        A streamed call needs an id at its start, but a model may write its own only at the end. The
        next prompt shows the model's id again.
        """
        self._late_ids[given] = written
        if len(self._late_ids) > MAX_LATE_IDS:
            del self._late_ids[next(iter(self._late_ids))]

    def probe(self, messages: list[Json]) -> str:
        """Render messages with the probe tool and without repairs. Return "" on a refusal."""
        chat = TemplateInput(self._with_ids(messages), [probes.tool()], self._variables)
        return self.template.try_render(self._adapted(chat))

    def _prepared(self, messages: list[Json]) -> list[Json]:
        messages = self._with_ids([self._escaped(message) for message in messages])
        if not self._shows_result_ids:
            messages = repairs.with_results_in_order(messages)
        if self.behaviour.reasoning == "text":
            # Like other templates, show only the reasoning since the last user message.
            users = [index for index, m in enumerate(messages) if m["role"] == "user"]
            for message in messages[: max(users, default=0)]:
                message.pop("reasoning_content", None)
        return messages

    def _escaped(self, message: Json) -> Json:
        escaped: Json = self._escape(message)
        opener, closer = self._format.reasoning_markers or ("", "")
        content = message["content"].lstrip()
        if opener and message["role"] == "assistant" and content.startswith(opener):
            # Reasoning markers at the start of the content stay unescaped, for the template to
            # parse.
            reasoning, closed, text = content.removeprefix(opener).partition(closer)
            escaped["content"] = opener + self._escape(reasoning) + closed + self._escape(text)
        return escaped

    def _attempts(self, chat: TemplateInput) -> Iterator[TemplateInput]:
        """Yield the versions of a conversation to try, least changed first."""
        has_tools = chat.tools or any(
            message["role"] == "tool" or "tool_calls" in message for message in chat.messages
        )
        if not (has_tools and self._format.name == FALLBACK.name):
            yield chat
        yield self._repaired(chat, trust_probes=True)

    def _repaired(self, chat: TemplateInput, *, trust_probes: bool) -> TemplateInput:
        """Rewrite the conversation into shapes that the template preserves.

        Without `trust_probes`, everything goes into the text of alternating user and assistant
        messages.
        """
        messages, tools, behaviour = chat.messages, chat.tools, self.behaviour
        native = trust_probes and self._format.name != FALLBACK.name
        if tools and not (native and self._preserves_shape("SU", True)):
            messages = repairs.with_tools_described(messages, tools, behaviour.syntax)
            tools = ()
        elif tools and messages[0]["role"] != "system" and not self._preserves_shape("U", True):
            messages = [{"role": "system", "content": ""}, *messages]

        def preserves(shape: str) -> bool:
            return trust_probes and self._preserves_shape(shape, bool(tools))

        if not (native and behaviour.writes_calls and preserves("UCT")):
            messages = repairs.with_calls_as_text(
                messages, self._format, behaviour.syntax, keep_results=native and preserves("UAT")
            )
        return replace(chat, messages=repairs.repaired(messages, preserves), tools=tools)

    def _preserves_shape(self, shape: str, with_tools: bool) -> bool:
        """Whether the template preserves `probes.conversation(shape)`. The result is cached."""
        if (shape, with_tools) not in self._preserved_shapes:
            messages = self._with_ids(probes.conversation(shape))
            chat = TemplateInput(messages, [probes.tool()] if with_tools else [], self._variables)
            self._preserved_shapes[shape, with_tools] = self._preserves(chat)
        return self._preserved_shapes[shape, with_tools]

    def _preserves(self, chat: TemplateInput) -> bool:
        """Whether the template renders every text of the conversation in order, and its tools."""
        numbered = probes.NumberedConversation(chat.messages)
        tools = [probes.tool(), probes.tool(name=probes.LISTED_NAME)] if chat.tools else []
        probe_input = self._adapted(replace(chat, messages=numbered.messages, tools=tools))
        rendered = self.template.try_render(probe_input)
        return numbered.is_preserved_in(rendered) and (not tools or probes.LISTED_NAME in rendered)

    def _render(self, chat: TemplateInput) -> tuple[TemplateInput, str]:
        chat = self._adapted(chat)
        if chat.tools:
            with contextlib.suppress(InvalidRequestError):
                return chat, self.template.render(chat)
            tools = [tool if self._render_tool(tool) else _simplified(tool) for tool in chat.tools]
            chat = replace(chat, tools=tools)
        return chat, self.template.render(chat)

    def _adapted(self, chat: TemplateInput) -> TemplateInput:
        """Put each turn's reasoning, text and arguments where this template reads them."""
        behaviour = self.behaviour
        messages = []
        inserts: list[TextInsertion] = []
        for original in chat.messages:
            message = dict(original)
            messages.append(message)
            functions = [dict(call["function"]) for call in message.get("tool_calls", ())]
            if text := message.pop(probes.TEXT_BEFORE_CALLS, ""):
                functions[0]["name"] = f"{INSERT}{len(inserts)}{INSERT}{functions[0]['name']}"
                before = behaviour.syntax.start or behaviour.syntax.call[0]
                inserts.append(TextInsertion(fill(self._format.before_calls, text=text), before))
            if behaviour.arguments_as_text:
                for function in functions:
                    function["arguments"] = as_json(function["arguments"])
            if functions:
                pairs = zip(message["tool_calls"], functions, strict=True)
                message["tool_calls"] = [{**call, "function": new} for call, new in pairs]
            if behaviour.reasoning != "field" and (
                reasoning := message.pop("reasoning_content", "")
            ):
                message["content"] = self._with_reasoning(reasoning, message["content"])
        return replace(chat, messages=messages, inserts=inserts)

    def _with_reasoning(self, reasoning: str, text: str) -> str | list[Json]:
        if self.behaviour.reasoning == "block":
            return [{"type": "thinking", "thinking": reasoning}, {"type": "text", "text": text}]
        assert self._format.reasoning_markers is not None
        gap = "" if self._format.answer_markers[0] else "\n"
        after = self._gap_after_reasoning or gap
        opener, closer = self._format.reasoning_markers
        return f"{opener}{gap}{reasoning}{gap}{closer}{after}{text}"

    def _with_ids(self, messages: list[Json]) -> list[Json]:
        """Replace the tool call ids that the template would not accept."""
        if (ids := self._format.ids) is None:
            return messages
        numbers = itertools.count()
        renamed: dict[str, str] = {}

        def accepted_id(call_id: str, name: str, number: int) -> str:
            call_id = self._late_ids.get(call_id, call_id)
            if ids.accepts(call_id):
                return call_id
            digest = hashlib.sha256(well_formed(call_id).encode()).hexdigest()[:9]
            return fill(ids.replacement, digest=digest, name=name, number=number)

        def call_with_id(call: Json) -> Json:
            renamed[call["id"]] = accepted_id(call["id"], call["function"]["name"], next(numbers))
            return {**call, "id": renamed[call["id"]]}

        def message_with_ids(message: Json) -> Json:
            if (answered := message.get("tool_call_id")) is not None:
                return {
                    **message,
                    "tool_call_id": renamed.get(answered) or accepted_id(answered, "tool", 0),
                }
            if calls := message.get("tool_calls"):
                return {**message, "tool_calls": [call_with_id(call) for call in calls]}
            return message

        return [message_with_ids(message) for message in messages]

    def _render_tool(self, tool: Json) -> str:
        """Render a probe conversation with this tool. Return "" if the template fails on it."""
        return self.template.try_render(
            TemplateInput(probes.conversation("SU"), [tool], self._variables)
        )

    def _with_all_parameters(self, tool: Json) -> Json:
        """Add the parameters that the template would omit to the tool's description."""
        function = tool["function"]
        listed = function["parameters"].get("properties")
        names = self._hidden_parameters.intersection(listed if isinstance(listed, dict) else ())
        if not names:
            return tool
        more = as_json({name: listed[name] for name in sorted(names)})
        description = f"{function['description']}\nIt also has these parameters: {more}"
        return {**tool, "function": {**function, "description": description.lstrip()}}

    @functools.cached_property
    def _hidden_parameters(self) -> frozenset[str]:
        def is_shown(name: str) -> bool:
            return "probeword" in self._render_tool(
                probes.tool({name: {"type": "string", "description": "probeword"}})
            )

        if self._format.name == FALLBACK.name or not is_shown("text"):
            return frozenset()
        return frozenset(itertools.filterfalse(is_shown, _SCHEMA_KEYWORDS))

    @functools.cached_property
    def _gap_after_reasoning(self) -> str:
        """The white space that the template writes after an empty reasoning block.

        A template that renders no earlier reasoning may still write such a block when thinking is
        off.
        """
        assert self._format.reasoning_markers is not None
        off = TemplateInput(probes.conversation("U"), (), {"enable_thinking": False})
        _, closed, gap = self.template.try_render(off).rpartition(self._format.reasoning_markers[1])
        return gap if closed and gap.isspace() else ""

    @functools.cached_property
    def _shows_result_ids(self) -> bool:
        messages = self._with_ids(probes.conversation("UCT"))
        return self.probe(messages).count(messages[-1]["tool_call_id"]) > 1


def _simplified(tool: Json) -> Json:
    """Reduce a tool's schema to names and types, for a template that fails on the full schema.

    The full schema moves into the description.
    """
    function = tool["function"]
    parameters = function["parameters"]

    def plain(schema: object) -> Json:
        types = types_of(schema, parameters)
        order: Sequence[str] = ("string", "number", "integer", "boolean", "array", "object")
        return {
            "type": next((kind for kind in order if kind in types), "string"),
            "description": "",
        }

    listed = {key: plain(schema) for key, schema in properties(parameters).items()}
    required = parameters.get("required")
    return {
        **tool,
        "function": {
            "name": function["name"],
            "description": f"{function['description']}\nIts schema: {as_json(parameters)}".lstrip(),
            "parameters": {
                "type": "object",
                "properties": listed,
                "required": [
                    key for key in listed if isinstance(required, list) and key in required
                ],
            },
        },
    }
