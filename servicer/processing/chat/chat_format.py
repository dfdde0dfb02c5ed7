"""Finds a model's format from its template and tokenizer, and confirms it by a round trip."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from servicer.models.tokenizer import Tokenizer
from servicer.processing.chat import probes
from servicer.processing.chat.renderer import ChatRenderer, TemplateBehaviour
from servicer.processing.chat.template import Chat, Template, unshielded
from servicer.processing.chat.tools import Toolset
from servicer.processing.fields import Json
from servicer.processing.formats.call_writer import write_calls
from servicer.processing.formats.families import FALLBACK, FAMILIES
from servicer.processing.formats.format import JSON, THINK, Format, Syntax, in_markers, pieces_of
from servicer.processing.output_parsers.markup import Markup, Place, Spacing
from servicer.processing.output_parsers.parser import ReplyReader
from servicer.processing.output_parsers.parts import ParsedToolCall, Part, Reasoning, joined
from servicer.protocol.errors import InvalidRequestError

# A prompt that opens a thought does so within this many characters of its end.
_TAIL = 64
_QUESTION = {"role": "user", "content": "probequestion"}
_TEXT = "probetext"
_ARGUMENTS = {"count": 7, "sure": True, "text": "  probevalue\n"}
_TYPES = {"count": "integer", "sure": "boolean", "text": "string"}
_TOOL = probes.tool({key: {"type": kind, "description": "a"} for key, kind in _TYPES.items()})
_TOOLS = Toolset((_TOOL,), frozenset([probes.TOOL_NAME]))


@dataclass(frozen=True, slots=True)
class Thinking:
    """What a request says about thinking, apart from the template's own variables."""

    on: bool | None = None
    effort: str | None = None
    # What its API does when neither the request nor the model's configuration says.
    by_default: bool | None = None
    # The thought is closed when it has this many tokens.
    budget: int | None = None


@dataclass(frozen=True)
class ChatFormat:
    renderer: ChatRenderer
    spacing: Spacing
    # Why the model has the fallback, if it has.
    warning: str = ""

    @property
    def format(self) -> Format:
        return self.renderer.habits.format

    @property
    def syntaxes(self) -> tuple[Syntax, ...]:
        own = self.renderer.habits.syntax
        needs_json = own.arguments != JSON and not self.format.channels
        return self.format.syntaxes + (in_markers(own),) * needs_json

    def closers(self, *, may_call: bool) -> tuple[str, ...]:
        """What ends a thought that is over its budget: the first time, and from then on."""
        format = self.format
        if format.thought is None:
            return ()
        if not format.channels:
            gap = self.spacing.after_thought
            return (("\n" if gap is None else gap) + format.thought[1],)
        # The next header could open another thought.
        to_answer = format.thought[1] + format.channels.next + format.channels.answer
        return (format.thought[1], to_answer) if may_call else (to_answer,)

    def variables(self, configured: Mapping[str, Any], thinking: Thinking, given: Json) -> Json:
        """The request's own variables win, then its switch, then the model's configuration."""
        format = self.format
        asked: Json = {} if thinking.on is None else {"enable_thinking": thinking.on}
        if effort := thinking.effort or (thinking.on is False and format.efforts.get("none")):
            asked["reasoning_effort"] = format.efforts.get(effort, effort)
        default = {} if thinking.by_default is None else {"enable_thinking": thinking.by_default}
        variables: Json = {}
        for layer in (default, configured, asked, given):
            if isinstance(on := layer.get("enable_thinking"), bool):
                for name in format.switch.get(not on, ()):
                    variables.pop(name, None)
                variables.update(format.switch.get(on, {}))
            elif format.switch and isinstance(layer.get("thinking"), bool):
                variables["enable_thinking"] = layer["thinking"]
            variables.update(layer)
        return variables


def find_chat_format(tokenizer: Tokenizer) -> ChatFormat:
    template = Template(tokenizer)
    reason = "its template shows no calls in a known format"
    for habits in _candidates(template):
        renderer = _with_reasoning(template, habits)
        if _survives_a_round_trip(renderer):
            return ChatFormat(renderer, _spacing(renderer))
        reason = f"a turn in the {habits.format.name} format does not read back"
    habits = TemplateBehaviour(
        _with_thought(FALLBACK, template), FALLBACK.syntaxes[0], writes_calls=False
    )
    renderer = _with_reasoning(template, habits)
    warning = f"The model has the fallback format, because {reason}. It may call tools badly."
    return ChatFormat(renderer, _spacing(renderer), warning)


def place_after(format: Format, rendered: str) -> Place:
    """Whether a prompt leaves a thought open."""
    tail = rendered[-_TAIL:]
    opener, closer = format.thought or ("", "")
    return "thought" if tail.rfind(opener) > tail.rfind(closer) else "reply"


def _candidates(template: Template) -> Iterator[TemplateBehaviour]:
    """The families that read the template's calls, or if it writes none, those that it names."""
    writes_calls = False
    for as_text in (False, True):
        for family in FAMILIES:
            habits = TemplateBehaviour(family, family.syntaxes[0], arguments_as_text=as_text)
            renderer = ChatRenderer(template, habits)
            rendered = renderer.probe(_exchange())
            writes_calls = writes_calls or "probevalue" in rendered
            written = [s for s in family.syntaxes if _reads_call(renderer, s, rendered)]
            if written:
                exact = [s for s in written if _head(s) in rendered] or written
                # One template opens only the first calls of a conversation.
                start, second = exact[0].start, renderer.probe(_exchange() + _exchange()[1:])
                again = not start or second.count(start) > rendered.count(start)
                yield TemplateBehaviour(_with_thought(family, template), exact[0], again, as_text)
    for family in () if writes_calls else FAMILIES:
        if any(sign in template.source for sign in family.signs) or any(
            template.tokenizer.token_id(sign) is not None for sign in family.token_signs
        ):
            yield TemplateBehaviour(
                _with_thought(family, template), _named_syntax(family, template), False
            )


def _exchange(**turn: Any) -> list[Json]:
    calls = [probes.call("probeid00", _ARGUMENTS)]
    result = {"role": "tool", "content": "a", "tool_call_id": "probeid00", "name": probes.TOOL_NAME}
    return [_QUESTION, {"role": "assistant", "content": "", "tool_calls": calls, **turn}, result]


def _head(syntax: Syntax) -> str:
    """How a call begins in this syntax, to the letter."""
    return write_calls(syntax, [probes.call("probeid00", _ARGUMENTS)]).partition("count")[0]


def _reads_call(renderer: ChatRenderer, syntax: Syntax, rendered: str) -> bool:
    if syntax.only_read or "probevalue" not in rendered:
        return False
    if syntax.start:
        turn = rendered.partition(_QUESTION["content"])[2]
        if (start := turn.rfind(syntax.start, 0, turn.find("probevalue"))) < 0:
            return False
        reply = turn[start:]
    else:
        reply = rendered.removeprefix(renderer.probe([_QUESTION]))
    markup = Markup(renderer.habits.format, tools=_TOOLS, syntaxes=(syntax,))
    return _has_the_call(_read(markup, reply))


def _named_syntax(family: Format, template: Template) -> Syntax:
    def pieces_in_template(syntax: Syntax) -> int:
        pieces = [piece for piece in pieces_of(syntax.call) if piece[0] != "$"]
        return len(pieces) if all(piece in template.source for piece in pieces) else 0

    written = [syntax for syntax in family.syntaxes if not syntax.only_read]
    # A JSON object's keys are in any template.
    return max(written, key=lambda syntax: 0 if syntax.is_object else pieces_in_template(syntax))


def _with_thought(family: Format, template: Template) -> Format:
    def is_known(markers: tuple[str, str]) -> bool:
        closer = pieces_of(markers[1])[0]
        return markers[1] in template.source or template.tokenizer.token_id(closer) is not None

    # A model of another family's making may still think in markers that no other uses.
    others = [f.thought for f in FAMILIES if not f.channels and family.name == FALLBACK.name]
    known = [m for m in (family.thought, THINK, *others) if m and is_known(m)]
    # The template tells more than a vocabulary, which a model may only have inherited.
    known.sort(key=lambda markers: markers[1] not in template.source)
    return family if family.channels else replace(family, thought=next(iter(known), None))


def _with_reasoning(template: Template, habits: TemplateBehaviour) -> ChatRenderer:
    """Find where the template reads an earlier thought."""
    if thought := habits.format.thought:
        for place in ("field", "block", "text"):
            renderer = ChatRenderer(template, replace(habits, reasoning=place))
            question, rendered = _turns(renderer, reasoning_content=probes.THOUGHT)
            is_shown = re.search(re.escape(thought[0]) + r"\s*" + probes.THOUGHT, rendered)
            # Markup in the text helps only if the turn is then what the model wrote.
            fits = place != "text" or (
                thought[0] in template.source
                and rendered.startswith(question)
                and not any(marker in question[-_TAIL:] for marker in thought)
            )
            if is_shown and fits:
                return renderer
    return ChatRenderer(template, habits)


def _turns(renderer: ChatRenderer, **turn: Any) -> tuple[str, str]:
    """The prompts before and after a turn that calls the tool."""
    variables = {"enable_thinking": True, **renderer.habits.format.switch.get(True, {})}
    try:
        question, rendered = (
            unshielded(renderer.prompt(Chat(messages, [_TOOL], variables))[1])
            for messages in ([_QUESTION], _exchange(**turn))
        )
    except InvalidRequestError:
        return "", ""
    return question, rendered


def _survives_a_round_trip(renderer: ChatRenderer) -> bool:
    format, syntax = renderer.habits.format, renderer.habits.syntax
    question, rendered = _turns(renderer, reasoning_content=probes.THOUGHT)
    if rendered.startswith(question):
        reply, begins_in = rendered.removeprefix(question), place_after(format, question)
    else:
        turn = rendered.partition(_QUESTION["content"])[2]
        opener = format.thought[0] if format.thought and probes.THOUGHT in turn else syntax.start
        reply, begins_in = turn[turn.find(opener) :], "reply"
    parts = _read(Markup(format, begins_in, tools=_TOOLS, syntaxes=format.syntaxes), reply)
    return _has_the_call(parts) and (
        probes.THOUGHT not in reply or Reasoning(probes.THOUGHT) in parts
    )


def _read(markup: Markup, reply: str) -> list[Part]:
    reader = ReplyReader(markup)
    return joined(reader.feed(reply) + reader.finish(cut_off=False))


def _has_the_call(parts: list[Part]) -> bool:
    calls = [(p.name, json.loads(p.arguments)) for p in parts if isinstance(p, ParsedToolCall)]
    return calls[:1] == [(probes.TOOL_NAME, _ARGUMENTS)]


def _spacing(renderer: ChatRenderer) -> Spacing:
    format = renderer.habits.format
    plain, padded = (
        _turns(renderer, reasoning_content=pad + probes.THOUGHT + pad, content=pad + _TEXT + pad)[1]
        for pad in ("", "\n")
    )

    def gap(pattern: str) -> str | None:
        own, with_more = (re.search(pattern, rendered) for rendered in (plain, padded))
        return own[1] if own and with_more and len(with_more[1]) > len(own[1]) else None

    shows_thought = probes.THOUGHT in plain
    before_calls = gap(_TEXT + r"(\s*)")
    if before_calls == "" and format.before_calls.endswith("\n"):
        before_calls = format.before_calls.removeprefix("$text")
    return Spacing(
        before_thought=gap(r"(\s*)" + probes.THOUGHT),
        after_thought=gap(probes.THOUGHT + r"(\s*)"),
        before_text=gap(r"(\s*)" + _TEXT) if shows_thought else None,
        before_calls=before_calls,
    )
