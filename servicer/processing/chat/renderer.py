"""Gives a template a conversation in the form that it wants, so that none of it is lost."""

import contextlib
import functools
import hashlib
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from servicer.models.tokenizer import well_formed
from servicer.processing.chat import probes, repairs
from servicer.processing.chat.template import INSERT, Chat, Insert, Shield, Template
from servicer.processing.fields import Json
from servicer.processing.formats.families import FALLBACK
from servicer.processing.formats.format import Format, Syntax, fill, pieces_of
from servicer.processing.formats.values import as_json
from servicer.processing.structured_output.schema_reading import properties, types_of
from servicer.protocol.errors import InvalidRequestError

REMEMBERED_IDS = 16_384
# Some templates take a parameter with one of these names for a keyword of the schema.
_KEYWORDS = ("description", "type", "properties", "required", "nullable", "name", "items", "enum")


@dataclass(frozen=True, slots=True)
class TemplateBehaviour:
    """How a template takes an earlier turn."""

    format: Format
    syntax: Syntax
    writes_calls: bool = True
    arguments_as_text: bool = False
    # In its own field, in a block of the content, or as markup before the text.
    reasoning: Literal["field", "block", "text"] = "field"


class ChatRenderer:
    def __init__(self, template: Template, habits: TemplateBehaviour) -> None:
        self.template = template
        self.habits = habits
        format = self._format = habits.format
        self._variables = {"enable_thinking": format.thought is not None}
        tags = [piece for piece in pieces_of(" ".join(format.thought or ())) if piece[0] in "<["]
        self._shield = Shield([*template.tokenizer.special_tokens.values(), *tags])
        self._kept_shapes: dict[tuple[str, bool], bool] = {}
        self._late_ids: dict[str, str] = {}

    def prompt(self, asked: Chat) -> tuple[Chat, str]:
        """What the template was given in the end, and what it wrote."""
        self.template.check_variables(asked.variables)
        chat = replace(
            asked,
            messages=self._prepared(asked.messages),
            tools=[self._with_all_parameters(tool) for tool in self._shield(asked.tools)],
            variables={**self._variables, **asked.variables},
        )
        for attempt in self._attempts(chat):
            if self._keeps(attempt):
                with contextlib.suppress(InvalidRequestError):
                    return self._render(attempt)
        return self._render(self._repaired(chat, trusting=False))

    def note_late_id(self, given: str, written: str) -> None:
        """A streamed call needs an id at its start, and a model may write one only at its end."""
        self._late_ids[given] = written
        if len(self._late_ids) > REMEMBERED_IDS:
            del self._late_ids[next(iter(self._late_ids))]

    def probe(self, messages: list[Json]) -> str:
        """The template's own text for messages beside the probes' tool, or nothing."""
        chat = Chat(self._with_ids(messages), [probes.tool()], self._variables)
        return self.template.try_render(self._dressed(chat))

    def _prepared(self, messages: list[Json]) -> list[Json]:
        messages = self._with_ids([self._shielded(message) for message in messages])
        if not self._shows_result_ids:
            messages = repairs.with_results_in_order(messages)
        if self.habits.reasoning == "text":
            # As other templates do, show the thoughts since the last question only.
            users = [place for place, m in enumerate(messages) if m["role"] == "user"]
            for message in messages[: max(users, default=0)]:
                message.pop("reasoning_content", None)
        return messages

    def _shielded(self, message: Json) -> Json:
        shielded: Json = self._shield(message)
        opener, closer = self._format.thought or ("", "")
        content = message["content"].lstrip()
        if opener and message["role"] == "assistant" and content.startswith(opener):
            # A thought that comes in the content is the template's to read.
            thought, closed, text = content.removeprefix(opener).partition(closer)
            shielded["content"] = opener + self._shield(thought) + closed + self._shield(text)
        return shielded

    def _attempts(self, chat: Chat) -> Iterator[Chat]:
        has_tools = chat.tools or any(
            message["role"] == "tool" or "tool_calls" in message for message in chat.messages
        )
        if not (has_tools and self._format.name == FALLBACK.name):
            yield chat
        yield self._repaired(chat, trusting=True)

    def _repaired(self, chat: Chat, *, trusting: bool) -> Chat:
        """Without trust, all goes into the text of users and assistants who take turns."""
        messages, tools, habits = chat.messages, chat.tools, self.habits
        native = trusting and self._format.name != FALLBACK.name
        if tools and not (native and self._keeps_shape("SU", True)):
            messages, tools = repairs.with_tools_described(messages, tools, habits.syntax), ()
        elif tools and messages[0]["role"] != "system" and not self._keeps_shape("U", True):
            messages = [{"role": "system", "content": ""}, *messages]

        def keeps(shape: str) -> bool:
            return trusting and self._keeps_shape(shape, bool(tools))

        if not (native and habits.writes_calls and keeps("UCT")):
            messages = repairs.with_calls_as_text(
                messages, self._format, habits.syntax, keep_results=native and keeps("UAT")
            )
        return replace(chat, messages=repairs.repaired(messages, keeps), tools=tools)

    def _keeps_shape(self, shape: str, with_tools: bool) -> bool:
        if (shape, with_tools) not in self._kept_shapes:
            messages = self._with_ids(probes.conversation(shape))
            chat = Chat(messages, [probes.tool()] * with_tools, self._variables)
            self._kept_shapes[shape, with_tools] = self._keeps(chat)
        return self._kept_shapes[shape, with_tools]

    def _keeps(self, chat: Chat) -> bool:
        skeleton = probes.Skeleton(chat.messages)
        tools = [probes.tool(), probes.tool(name=probes.LISTED_NAME)] if chat.tools else []
        bare = self._dressed(replace(chat, messages=skeleton.messages, tools=tools))
        rendered = self.template.try_render(bare)
        return skeleton.is_kept_in(rendered) and (not tools or probes.LISTED_NAME in rendered)

    def _render(self, chat: Chat) -> tuple[Chat, str]:
        chat = self._dressed(chat)
        if chat.tools:
            with contextlib.suppress(InvalidRequestError):
                return chat, self.template.render(chat)
            tools = [tool if self._shows(tool) else _simplified(tool) for tool in chat.tools]
            chat = replace(chat, tools=tools)
        return chat, self.template.render(chat)

    def _dressed(self, chat: Chat) -> Chat:
        """Put each turn's thought, text and arguments where this template reads them."""
        habits, messages, inserts = self.habits, [], list[Insert]()
        for original in chat.messages:
            messages.append(message := dict(original))
            functions = [dict(call["function"]) for call in message.get("tool_calls", ())]
            if text := message.pop(probes.TEXT_BEFORE_CALLS, ""):
                functions[0]["name"] = f"{INSERT}{len(inserts)}{INSERT}{functions[0]['name']}"
                before = habits.syntax.start or habits.syntax.call[0]
                inserts.append(Insert(fill(self._format.before_calls, text=text), before))
            for function in functions if habits.arguments_as_text else ():
                function["arguments"] = as_json(function["arguments"])
            if functions:
                pairs = zip(message["tool_calls"], functions, strict=True)
                message["tool_calls"] = [{**call, "function": new} for call, new in pairs]
            if habits.reasoning != "field" and (thought := message.pop("reasoning_content", "")):
                message["content"] = self._with_thought(thought, message["content"])
        return replace(chat, messages=messages, inserts=inserts)

    def _with_thought(self, thought: str, text: str) -> str | list[Json]:
        if self.habits.reasoning == "block":
            return [{"type": "thinking", "thinking": thought}, {"type": "text", "text": text}]
        assert self._format.thought is not None
        gap = "" if self._format.frame[0] else "\n"
        after = self._gap_after_thought or gap
        return f"{gap}{thought}{gap}".join(self._format.thought) + after + text

    def _with_ids(self, messages: list[Json]) -> list[Json]:
        if (ids := self._format.ids) is None:
            return messages
        numbers, renamed = itertools.count(), dict[str, str]()

        def fitting(call_id: str, name: str, number: int) -> str:
            if ids.fits(call_id := self._late_ids.get(call_id, call_id)):
                return call_id
            digest = hashlib.sha256(well_formed(call_id).encode()).hexdigest()[:9]
            return fill(ids.made, digest=digest, name=name, number=number)

        def call_with_id(call: Json) -> Json:
            renamed[call["id"]] = fitting(call["id"], call["function"]["name"], next(numbers))
            return {**call, "id": renamed[call["id"]]}

        def message_with_ids(message: Json) -> Json:
            if (answered := message.get("tool_call_id")) is not None:
                return {
                    **message,
                    "tool_call_id": renamed.get(answered) or fitting(answered, "tool", 0),
                }
            if calls := message.get("tool_calls"):
                return {**message, "tool_calls": [call_with_id(call) for call in calls]}
            return message

        return [message_with_ids(message) for message in messages]

    def _shows(self, tool: Json) -> str:
        return self.template.try_render(Chat(probes.conversation("SU"), [tool], self._variables))

    def _with_all_parameters(self, tool: Json) -> Json:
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
            return "probeword" in self._shows(
                probes.tool({name: {"type": "string", "description": "probeword"}})
            )

        if self._format.name == FALLBACK.name or not is_shown("text"):
            return frozenset()
        return frozenset(itertools.filterfalse(is_shown, _KEYWORDS))

    @functools.cached_property
    def _gap_after_thought(self) -> str:
        """A template that writes no earlier thoughts may still write an empty one."""
        assert self._format.thought is not None
        off = Chat(probes.conversation("U"), (), {"enable_thinking": False})
        _, closed, gap = self.template.try_render(off).rpartition(self._format.thought[1])
        return gap if closed and gap.isspace() else ""

    @functools.cached_property
    def _shows_result_ids(self) -> bool:
        messages = self._with_ids(probes.conversation("UCT"))
        return self.probe(messages).count(messages[-1]["tool_call_id"]) > 1


def _simplified(tool: Json) -> Json:
    """For a template that fails on a tool's schema. The description then has all of it."""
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
    needed = parameters.get("required")
    return {
        **tool,
        "function": {
            "name": function["name"],
            "description": f"{function['description']}\nIts schema: {as_json(parameters)}".lstrip(),
            "parameters": {
                "type": "object",
                "properties": listed,
                "required": [key for key in listed if isinstance(needed, list) and key in needed],
            },
        },
    }
