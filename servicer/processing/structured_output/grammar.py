"""Writes the llguidance grammar of a reply: a thought if it may have one, then the rest."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from servicer.processing.chat.tools import Toolset
from servicer.processing.fields import Json
from servicer.processing.formats.call_grammar import UnsayableError, call_rule
from servicer.processing.formats.format import Channels, Format, Syntax, in_markers
from servicer.processing.ignored import Ignored
from servicer.processing.served_model import ServedModel
from servicer.processing.structured_output.constraints import Constraint, Schema
from servicer.processing.structured_output.lark import ANY_TEXT, SOME_TEXT, Lark, escaped
from servicer.processing.structured_output.schema_reading import properties, types_of
from servicer.protocol.errors import InvalidRequestError, PreconditionError


@dataclass(frozen=True, slots=True)
class ReplyRules:
    """What a reply may be."""

    format: Format
    # The syntax that the model's template writes.
    syntax: Syntax
    tools: Toolset
    thought: Literal["open", "allowed", "no"]
    # The prompt ends within the answer.
    has_begun: bool = False
    # The schema of each tool that may be called, and the answer's form, both fitted to llguidance.
    arguments: Mapping[str, Json] = field(default_factory=dict)
    constraint: Constraint | None = None

    @property
    def syntaxes(self) -> list[Syntax]:
        natural = [syntax for syntax in self.format.syntaxes if syntax.natural]
        return list(dict.fromkeys([self.syntax, *natural]))


def text_grammar(model: ServedModel, constraint: Constraint) -> str:
    """This blocks the first time, while the vocabulary is read."""
    lark = Lark(model.tokenizer, grammar_vocabulary(model))
    return lark.grammar(_constrained(lark, constraint))


def reply_grammar(model: ServedModel, reply: ReplyRules, ignored: list[Ignored]) -> str:
    lark = Lark(model.tokenizer, grammar_vocabulary(model))
    format = reply.format
    syntaxes = reply.syntaxes if reply.tools.allowed else []
    calls = {syntax: _calls(lark, reply, syntax, ignored) for syntax in syntaxes}
    if format.channels:
        answer, after_thought = _messages(lark, reply, calls, format.channels), format.channels.next
    else:
        answer, after_thought = _answer(lark, reply, calls), ""
    if reply.thought == "no" or format.thought is None:
        return lark.grammar(answer)
    opener, closer = format.thought
    space = "" if format.channels else "SPACE?"
    thought = f"{lark.text_then(ANY_TEXT, closer)} {lark.literal(after_thought)} {space}"
    if reply.thought == "open":
        return lark.grammar(f"{thought} {answer}")
    return lark.grammar(f"({space} {lark.literal(opener)} {thought})? {answer}")


def grammar_vocabulary(model: ServedModel) -> Any:
    try:
        return model.tokenizer.grammar_tokenizer(model.facts.vocab_size, model.facts.eos_token_ids)
    except ValueError as error:
        raise PreconditionError(
            f"The tokenizer of {model.name} cannot enforce a schema or a tool call: {error}"
        ) from None


def _constrained(lark: Lark, constraint: Constraint) -> str:
    if isinstance(constraint, Schema):
        return lark.json(constraint.schema)
    return lark.regex(constraint.pattern)


def _answer(lark: Lark, reply: ReplyRules, syntaxes: Mapping[Syntax, str]) -> str:
    tools, choices = reply.tools, []
    if reply.constraint and not tools.required:
        choices.append(_constrained(lark, reply.constraint))
    is_free = reply.constraint is None and not tools.required
    text = SOME_TEXT
    if is_free and any(not syntax.start for syntax in syntaxes):
        # Such a call has no marker, so text must not look like one.
        names = "|".join(map(escaped, sorted(tools.allowed)))
        text += rf' & ~/\s*\{{[^{{}}]*"name"\s*:\s*"(?:{names})"(?s:.*)/'
    for syntax, calls in syntaxes.items():
        if is_free and syntax.start:
            choices.append(f"{lark.text_then(f'({text})?', syntax.start)} {calls}")
        else:
            choices.append(f"SPACE? {lark.literal(syntax.start)} {calls}")
    if is_free:
        markers = [syntax.start for syntax in syntaxes if syntax.start]
        choices.append(f"{lark.text_without(*markers, text=text)}?")
    return lark.either(*choices)


def _messages(
    lark: Lark, reply: ReplyRules, syntaxes: Mapping[Syntax, str], channels: Channels
) -> str:
    tools, choices = reply.tools, []
    header = "" if reply.has_begun else lark.literal(channels.answer)
    if not tools.required:
        text = f"{lark.text_without(*channels.ends, channels.next)}?"
        answer = _constrained(lark, reply.constraint) if reply.constraint else text
        choices.append(f"{header} {answer}")
    if tools.allowed:
        after_text = lark.literal(channels.next)
        preamble = f"({lark.literal(channels.preamble)} "
        preamble += f"{lark.text_then(ANY_TEXT, channels.ends[0])} {after_text})?"
        if reply.has_begun:
            preamble = f"{lark.literal(channels.ends[0])} {after_text}"
        elif tools.required or reply.constraint:
            preamble = ""
        for syntax, calls in syntaxes.items():
            choices.append(f"{preamble} {lark.literal(syntax.start)} {calls}")
    return lark.either(*choices)


def _calls(lark: Lark, reply: ReplyRules, syntax: Syntax, ignored: list[Ignored]) -> str:
    """What follows the first marker of the calls."""
    tools, as_json = reply.tools, in_markers(syntax)
    # A message holds one call, and its end is the end of the turn.
    several = tools.parallel and not reply.format.channels
    rules: dict[Syntax, list[str]] = {}
    for name, parameters in reply.arguments.items():
        used, strict = syntax, name in tools.strict
        try:
            rule, left_out = call_rule(lark, used, name, parameters, strict=strict)
        except UnsayableError:
            if not reply.format.channels:
                used = as_json
            elif strict:
                raise InvalidRequestError(
                    f"The strict tool {name!r:.80} cannot be enforced in this model's syntax. "
                    "List its parameters as plain properties, or set strict to false.",
                    "tools",
                ) from None
            else:
                parameters = _names_and_types(parameters)
                ignored.append(Ignored("all but names and types", f"tool {name}"))
            rule, left_out = call_rule(lark, used, name, parameters, strict=strict)
        ignored += (Ignored(keyword, f"tool {name}") for keyword in sorted(left_out))
        rules.setdefault(used, []).append(rule)
    sections = []
    for used, choices in rules.items():
        call = lark.either(*choices)
        more = f"({lark.markup(used.between)} {call})*" if several and used.shared else ""
        sections.append(f"{lark.markup(used.opening)} {call} {more} {lark.markup(used.end)}")
    section = lark.either(*sections)
    if not several:
        return section
    if syntax.shared and as_json not in rules:
        return f"{section} SPACE?"
    return f"{section} (SPACE? {lark.literal(syntax.start)} {section})* SPACE?"


def _names_and_types(parameters: Json) -> Json:
    needed = parameters.get("required", [])
    listed = {**dict.fromkeys(needed, True), **properties(parameters)}
    typed = {key: {"type": sorted(types_of(value, parameters))} for key, value in listed.items()}
    return {"properties": typed, "required": needed, "additionalProperties": False}
