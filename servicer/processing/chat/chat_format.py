"""Detects a model's output format from its chat template and tokenizer.

A round trip confirms the format: the template renders a turn with reasoning and a tool call, and
the output parser must read the same turn back.
"""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from servicer.models.tokenizer import Tokenizer
from servicer.processing.chat import probes
from servicer.processing.chat.renderer import ChatRenderer, TemplateBehaviour
from servicer.processing.chat.template import ChatTemplate, TemplateInput, unescaped
from servicer.processing.chat.tools import Toolset
from servicer.processing.fields import Json
from servicer.processing.formats.call_writer import write_calls
from servicer.processing.formats.families import FALLBACK, FAMILIES
from servicer.processing.formats.format import (
    JSON,
    THINK,
    OutputFormat,
    ToolCallSyntax,
    json_fallback_syntax,
    split_pattern,
)
from servicer.processing.output_parsers.markup import OutputSection, ParserConfig, TemplateSpacing
from servicer.processing.output_parsers.parser import ReplyParser
from servicer.processing.output_parsers.parts import ParsedToolCall, Part, Reasoning, joined
from servicer.protocol.errors import InvalidRequestError

# A prompt that opens a reasoning block does so within this many characters of its end.
_TAIL_CHARACTERS = 64
_QUESTION = {"role": "user", "content": "probequestion"}
_TEXT = "probetext"
_ARGUMENTS = {"count": 7, "sure": True, "text": "  probevalue\n"}
_TYPES = {"count": "integer", "sure": "boolean", "text": "string"}
_TOOL = probes.tool({key: {"type": kind, "description": "a"} for key, kind in _TYPES.items()})
_TOOLS = Toolset((_TOOL,), frozenset([probes.TOOL_NAME]))


@dataclass(frozen=True, slots=True)
class ThinkingOptions:
    """A request's reasoning options, apart from its `chat_template_kwargs`."""

    on: bool | None = None
    effort: str | None = None
    # The API's default, for when neither the request nor the model's config sets `on`.
    by_default: bool | None = None
    # The reasoning block is closed by force once it has this many tokens.
    budget: int | None = None


@dataclass(frozen=True)
class ChatFormat:
    """How one model's chat prompts are rendered and its replies are parsed."""

    renderer: ChatRenderer
    spacing: TemplateSpacing
    # Why the model has the fallback format. Empty if it has another.
    warning: str = ""

    @property
    def format(self) -> OutputFormat:
        return self.renderer.behaviour.format

    @property
    def syntaxes(self) -> tuple[ToolCallSyntax, ...]:
        """The tool call syntaxes to parse, including the JSON fallback that a grammar may force."""
        native = self.renderer.behaviour.syntax
        if native.arguments != JSON and not self.format.channels:
            return (*self.format.syntaxes, json_fallback_syntax(native))
        return self.format.syntaxes

    def closers(self, *, may_call: bool) -> tuple[str, ...]:
        """Return the texts that close reasoning at its budget.

        The first text closes the first reasoning block, and the last text closes any later one.
        """
        format = self.format
        if format.reasoning_markers is None:
            return ()
        if not format.channels:
            gap = self.spacing.after_reasoning
            return (("\n" if gap is None else gap) + format.reasoning_markers[1],)
        # Also write the answer's header, or the model could open another reasoning block.
        to_answer = format.reasoning_markers[1] + format.channels.next + format.channels.answer
        return (format.reasoning_markers[1], to_answer) if may_call else (to_answer,)

    def variables(
        self, configured: Mapping[str, Any], thinking: ThinkingOptions, given: Json
    ) -> Json:
        """Merge the template's variables.

        From highest priority to lowest: the request's `chat_template_kwargs` (`given`), its
        thinking options, the model's config, and the API's default.
        """
        format = self.format
        requested: Json = {} if thinking.on is None else {"enable_thinking": thinking.on}
        effort = thinking.effort
        if not effort and thinking.on is False:
            effort = format.effort_names.get("none")
        if effort:
            requested["reasoning_effort"] = format.effort_names.get(effort, effort)
        default = {} if thinking.by_default is None else {"enable_thinking": thinking.by_default}
        variables: Json = {}
        for layer in (default, configured, requested, given):
            if isinstance(on := layer.get("enable_thinking"), bool):
                for name in format.thinking_switch.get(not on, ()):
                    variables.pop(name, None)
                variables.update(format.thinking_switch.get(on, {}))
            elif format.thinking_switch and isinstance(layer.get("thinking"), bool):
                variables["enable_thinking"] = layer["thinking"]
            variables.update(layer)
        return variables


def find_chat_format(tokenizer: Tokenizer) -> ChatFormat:
    """Return the first candidate format that passes the round trip, or else the fallback format."""
    template = ChatTemplate(tokenizer)
    reason = "its template shows no calls in a known format"
    for behaviour in _candidates(template):
        renderer = _renderer_for(template, behaviour)
        if _passes_round_trip(renderer):
            return ChatFormat(renderer, _spacing(renderer))
        reason = f"a turn in the {behaviour.format.name} format does not read back"
    behaviour = TemplateBehaviour(
        _with_reasoning_markers(FALLBACK, template), FALLBACK.syntaxes[0], writes_calls=False
    )
    renderer = _renderer_for(template, behaviour)
    warning = f"The model has the fallback format, because {reason}. It may call tools badly."
    return ChatFormat(renderer, _spacing(renderer), warning)


def section_after(format: OutputFormat, rendered: str) -> OutputSection:
    """Return the section in which the output begins: "reasoning" if the prompt leaves that open."""
    tail = rendered[-_TAIL_CHARACTERS:]
    opener, closer = format.reasoning_markers or ("", "")
    return "reasoning" if tail.rfind(opener) > tail.rfind(closer) else "reply"


def _candidates(template: ChatTemplate) -> Iterator[TemplateBehaviour]:
    """Yield the families that can parse the tool calls that the template renders.

    If the template renders no tool calls, yield the families whose hints are in the template or the
    tokenizer.
    """
    writes_calls = False
    for as_text in (False, True):
        for family in FAMILIES:
            behaviour = TemplateBehaviour(family, family.syntaxes[0], arguments_as_text=as_text)
            renderer = ChatRenderer(template, behaviour)
            rendered = renderer.probe(_exchange())
            writes_calls = writes_calls or "probevalue" in rendered
            parsed_by = [s for s in family.syntaxes if _parses_call(renderer, s, rendered)]
            if parsed_by:
                exact = [s for s in parsed_by if _call_prefix(s) in rendered] or parsed_by
                syntax = exact[0]
                # One template writes the start marker only for a conversation's first calls.
                two_turns = renderer.probe(_exchange() + _exchange()[1:])
                start = syntax.start
                writes_every_turn = not start or two_turns.count(start) > rendered.count(start)
                yield TemplateBehaviour(
                    _with_reasoning_markers(family, template),
                    syntax,
                    writes_calls=writes_every_turn,
                    arguments_as_text=as_text,
                )
    if writes_calls:
        return
    for family in FAMILIES:
        if _has_hint(family, template):
            yield TemplateBehaviour(
                _with_reasoning_markers(family, template),
                _hinted_syntax(family, template),
                writes_calls=False,
            )


def _has_hint(family: OutputFormat, template: ChatTemplate) -> bool:
    if any(hint in template.source for hint in family.template_hints):
        return True
    return any(template.tokenizer.token_id(hint) is not None for hint in family.token_hints)


def _exchange(**turn: Any) -> list[Json]:
    """Return a probe conversation: a question, a turn with one tool call, and the call's result."""
    calls = [probes.call("probeid00", _ARGUMENTS)]
    result = {"role": "tool", "content": "a", "tool_call_id": "probeid00", "name": probes.TOOL_NAME}
    return [_QUESTION, {"role": "assistant", "content": "", "tool_calls": calls, **turn}, result]


def _call_prefix(syntax: ToolCallSyntax) -> str:
    """Return the exact text with which the probe's call begins in this syntax."""
    return write_calls(syntax, [probes.call("probeid00", _ARGUMENTS)]).partition("count")[0]


def _parses_call(renderer: ChatRenderer, syntax: ToolCallSyntax, rendered: str) -> bool:
    """Whether the probe's call can be parsed out of `rendered` in this syntax."""
    if syntax.parse_only or "probevalue" not in rendered:
        return False
    if syntax.start:
        turn = rendered.partition(_QUESTION["content"])[2]
        if (start := turn.rfind(syntax.start, 0, turn.find("probevalue"))) < 0:
            return False
        reply = turn[start:]
    else:
        reply = rendered.removeprefix(renderer.probe([_QUESTION]))
    config = ParserConfig(renderer.behaviour.format, tools=_TOOLS, syntaxes=(syntax,))
    return _has_probe_call(_parse(config, reply))


def _hinted_syntax(family: OutputFormat, template: ChatTemplate) -> ToolCallSyntax:
    """Return the family's syntax that has the most markers, all of which are in the template."""

    def markers_in_template(syntax: ToolCallSyntax) -> int:
        markers = [element for element in split_pattern(syntax.call) if element[0] != "$"]
        return len(markers) if all(element in template.source for element in markers) else 0

    writable = [syntax for syntax in family.syntaxes if not syntax.parse_only]
    # A JSON object's keys are no evidence, because they occur in any template.
    return max(writable, key=lambda syntax: 0 if syntax.is_object else markers_in_template(syntax))


def _with_reasoning_markers(family: OutputFormat, template: ChatTemplate) -> OutputFormat:
    """Return the family with the reasoning markers that this model knows, or with none."""

    def is_known(markers: tuple[str, str]) -> bool:
        closer = split_pattern(markers[1])[0]
        return markers[1] in template.source or template.tokenizer.token_id(closer) is not None

    if family.channels:
        return family
    candidates = [family.reasoning_markers, THINK]
    if family.name == FALLBACK.name:
        # A model whose tool calls match no family may still use one family's reasoning markers.
        candidates += [other.reasoning_markers for other in FAMILIES if not other.channels]
    known = [markers for markers in candidates if markers and is_known(markers)]
    # The template is better evidence than the vocabulary, which may be inherited from a base model.
    known.sort(key=lambda markers: markers[1] not in template.source)
    return replace(family, reasoning_markers=known[0] if known else None)


def _renderer_for(template: ChatTemplate, behaviour: TemplateBehaviour) -> ChatRenderer:
    """Return a renderer that passes earlier reasoning to the template in the way that it reads."""
    if markers := behaviour.format.reasoning_markers:
        for style in ("field", "block", "text"):
            renderer = ChatRenderer(template, replace(behaviour, reasoning=style))
            question, rendered = _render_turns(renderer, reasoning_content=probes.REASONING)
            is_shown = re.search(re.escape(markers[0]) + r"\s*" + probes.REASONING, rendered)
            # Writing the markers into the text helps only if the rendered turn then equals what the
            # model generated.
            is_usable = style != "text" or (
                markers[0] in template.source
                and rendered.startswith(question)
                and not any(marker in question[-_TAIL_CHARACTERS:] for marker in markers)
            )
            if is_shown and is_usable:
                return renderer
    return ChatRenderer(template, behaviour)


def _render_turns(renderer: ChatRenderer, **turn: Any) -> tuple[str, str]:
    """Return the prompts before and after a turn with a tool call, or "" twice on a refusal."""
    variables = {"enable_thinking": True, **renderer.behaviour.format.thinking_switch.get(True, {})}
    try:
        question, rendered = (
            unescaped(renderer.prompt(TemplateInput(messages, [_TOOL], variables))[1])
            for messages in ([_QUESTION], _exchange(**turn))
        )
    except InvalidRequestError:
        return "", ""
    return question, rendered


def _passes_round_trip(renderer: ChatRenderer) -> bool:
    format, syntax = renderer.behaviour.format, renderer.behaviour.syntax
    question, rendered = _render_turns(renderer, reasoning_content=probes.REASONING)
    if rendered.startswith(question):
        reply = rendered.removeprefix(question)
        begins_in = section_after(format, question)
    else:
        turn = rendered.partition(_QUESTION["content"])[2]
        opener = (
            format.reasoning_markers[0]
            if format.reasoning_markers and probes.REASONING in turn
            else syntax.start
        )
        reply = turn[turn.find(opener) :]
        begins_in = "reply"
    parts = _parse(ParserConfig(format, begins_in, tools=_TOOLS, syntaxes=format.syntaxes), reply)
    return _has_probe_call(parts) and (
        probes.REASONING not in reply or Reasoning(probes.REASONING) in parts
    )


def _parse(config: ParserConfig, reply: str) -> list[Part]:
    parser = ReplyParser(config)
    return joined(parser.feed(reply) + parser.finish(cut_off=False))


def _has_probe_call(parts: list[Part]) -> bool:
    calls = [(p.name, json.loads(p.arguments)) for p in parts if isinstance(p, ParsedToolCall)]
    return calls[:1] == [(probes.TOOL_NAME, _ARGUMENTS)]


def _spacing(renderer: ChatRenderer) -> TemplateSpacing:
    """Measure the white space that the template puts around reasoning and text.

    A gap counts only if the template keeps further white space there. If it trims, the gap is None.
    """
    format = renderer.behaviour.format
    plain, padded = (
        _render_turns(
            renderer, reasoning_content=pad + probes.REASONING + pad, content=pad + _TEXT + pad
        )[1]
        for pad in ("", "\n")
    )

    def gap(pattern: str) -> str | None:
        minimal, with_more = (re.search(pattern, rendered) for rendered in (plain, padded))
        return minimal[1] if minimal and with_more and len(with_more[1]) > len(minimal[1]) else None

    shows_reasoning = probes.REASONING in plain
    before_calls = gap(_TEXT + r"(\s*)")
    if before_calls == "" and format.before_calls.endswith("\n"):
        before_calls = format.before_calls.removeprefix("$text")
    return TemplateSpacing(
        before_reasoning=gap(r"(\s*)" + probes.REASONING),
        after_reasoning=gap(probes.REASONING + r"(\s*)"),
        before_text=gap(r"(\s*)" + _TEXT) if shows_reasoning else None,
        before_calls=before_calls,
    )
