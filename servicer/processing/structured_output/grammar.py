"""Builds the llguidance grammar of a reply: optional reasoning, then an answer or tool calls."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from servicer.processing.chat.tools import Toolset
from servicer.processing.fields import Json
from servicer.processing.formats.call_grammar import InexpressibleSchemaError, call_rule
from servicer.processing.formats.format import (
    Channels,
    OutputFormat,
    ToolCallSyntax,
    json_fallback_syntax,
)
from servicer.processing.ignored import Ignored
from servicer.processing.served_model import ServedModel
from servicer.processing.structured_output.constraints import Constraint, Schema
from servicer.processing.structured_output.lark import ANY_TEXT, SOME_TEXT, LarkBuilder, escaped
from servicer.processing.structured_output.schema_reading import properties, types_of
from servicer.protocol.errors import InvalidRequestError, PreconditionError

# Whether the prompt has opened a reasoning block, or the reply may open one, or neither.
ReasoningRule = Literal["open", "allowed", "no"]


@dataclass(frozen=True, slots=True)
class ReplyRules:
    """Everything that decides which replies a chat request's grammar allows."""

    format: OutputFormat
    # The tool call syntax that the model's template writes.
    syntax: ToolCallSyntax
    tools: Toolset
    reasoning: ReasoningRule
    # Whether the prompt ends inside the answer, as with `continue_final_message`.
    continues_answer: bool = False
    # The schema of each tool that may be called, and the answer's constraint. Both are fitted to
    # llguidance.
    arguments: Mapping[str, Json] = field(default_factory=dict)
    constraint: Constraint | None = None

    @property
    def syntaxes(self) -> list[ToolCallSyntax]:
        """The tool call syntaxes that the grammar allows."""
        variants = [syntax for syntax in self.format.syntaxes if syntax.is_trained_variant]
        return list(dict.fromkeys([self.syntax, *variants]))


def text_grammar(model: ServedModel, constraint: Constraint) -> str:
    """Return a plain completion's grammar. A model's first call blocks to read the vocabulary."""
    lark = LarkBuilder(model.tokenizer, grammar_vocabulary(model))
    return lark.grammar(_constrained(lark, constraint))


def reply_grammar(model: ServedModel, reply: ReplyRules, ignored: list[Ignored]) -> str:
    """Return the grammar of a chat reply. Keywords that it cannot enforce go to `ignored`."""
    lark = LarkBuilder(model.tokenizer, grammar_vocabulary(model))
    format = reply.format
    syntaxes = reply.syntaxes if reply.tools.allowed else []
    calls = {syntax: _calls(lark, reply, syntax, ignored) for syntax in syntaxes}
    start = ""
    if format.channels:
        if format.channels.self_delimited and not reply.continues_answer:
            start = f"({lark.literal(format.channels.next)})?"
        answer = _messages(lark, reply, calls, format.channels)
        after_reasoning = format.channels.next
    else:
        answer = _answer(lark, reply, calls)
        after_reasoning = ""
    if reply.reasoning == "no" or format.reasoning_markers is None:
        return lark.grammar(f"{start} {answer}")
    opener, closer = format.reasoning_markers
    space = "" if format.channels else "SPACE?"
    reasoning = f"{lark.text_then(ANY_TEXT, closer)} {lark.literal(after_reasoning)} {space}"
    if reply.reasoning == "open":
        return lark.grammar(f"{reasoning} {answer}")
    return lark.grammar(f"{start} ({space} {lark.literal(opener)} {reasoning})? {answer}")


def grammar_vocabulary(model: ServedModel) -> Any:
    """Return the model's vocabulary as an llguidance tokenizer."""
    try:
        return model.tokenizer.grammar_tokenizer(model.facts.vocab_size, model.facts.eos_token_ids)
    except ValueError as error:
        raise PreconditionError(
            f"The tokenizer of {model.name} cannot enforce a schema or a tool call: {error}"
        ) from None


def _constrained(lark: LarkBuilder, constraint: Constraint) -> str:
    if isinstance(constraint, Schema):
        return lark.json(constraint.schema)
    return lark.regex(constraint.pattern)


def _answer(lark: LarkBuilder, reply: ReplyRules, syntaxes: Mapping[ToolCallSyntax, str]) -> str:
    """Return the rule for what follows the reasoning, in a format without channels."""
    tools = reply.tools
    choices = []
    if reply.constraint and not tools.required:
        choices.append(_constrained(lark, reply.constraint))
    allows_free_text = reply.constraint is None and not tools.required
    text = SOME_TEXT
    if allows_free_text and any(not syntax.start for syntax in syntaxes):
        # A call in such a syntax has no marker, so free text must not look like a call.
        names = "|".join(map(escaped, sorted(tools.allowed)))
        text += rf' & ~/\s*\{{[^{{}}]*"name"\s*:\s*"(?:{names})"(?s:.*)/'
    for syntax, calls in syntaxes.items():
        if allows_free_text and syntax.start:
            choices.append(f"{lark.text_then(f'({text})?', syntax.start)} {calls}")
        else:
            choices.append(f"SPACE? {lark.literal(syntax.start)} {calls}")
    if allows_free_text:
        markers = [syntax.start for syntax in syntaxes if syntax.start]
        choices.append(f"{lark.text_without(*markers, text=text)}?")
    return lark.either(*choices)


def _messages(
    lark: LarkBuilder, reply: ReplyRules, syntaxes: Mapping[ToolCallSyntax, str], channels: Channels
) -> str:
    """Return the rule for what follows the reasoning, in a format with channels."""
    tools = reply.tools
    choices = []
    header = "" if reply.continues_answer else lark.literal(channels.answer)
    if not tools.required:
        text = f"{lark.text_without(*channels.ends, channels.next)}?"
        answer = _constrained(lark, reply.constraint) if reply.constraint else text
        choices.append(f"{header} {answer}")
        if channels.self_delimited and reply.constraint:
            choices.append(f"{header} {answer} {lark.literal(channels.ends[0])}")
        elif channels.self_delimited:
            choices.append(f"{header} {lark.text_then(ANY_TEXT, channels.ends[0])}")
    if tools.allowed:
        after_text = lark.literal(channels.next)
        preamble = f"({lark.literal(channels.preamble)} "
        preamble += f"{lark.text_then(ANY_TEXT, channels.ends[0])} {after_text})?"
        if reply.continues_answer:
            preamble = f"{lark.literal(channels.ends[0])} {after_text}"
        elif tools.required or reply.constraint:
            preamble = ""
        for syntax, calls in syntaxes.items():
            choices.append(f"{preamble} {lark.literal(syntax.start)} {calls}")
    return lark.either(*choices)


def _calls(
    lark: LarkBuilder, reply: ReplyRules, syntax: ToolCallSyntax, ignored: list[Ignored]
) -> str:
    """Return the rule for the tool calls, from just after their first start marker."""
    tools = reply.tools
    json_syntax = json_fallback_syntax(syntax)
    # With channels, a message holds one call. It ends the turn, unless the syntax has a separator.
    allows_several = tools.parallel and bool(syntax.between or not reply.format.channels)
    rules: dict[ToolCallSyntax, list[str]] = {}
    for name, parameters in reply.arguments.items():
        used = syntax
        strict = name in tools.strict
        try:
            rule, unenforced = call_rule(lark, used, name, parameters, strict=strict)
        except InexpressibleSchemaError:
            if not reply.format.channels:
                used = json_syntax
            elif strict:
                raise InvalidRequestError(
                    f"The strict tool {name!r:.80} cannot be enforced in this model's syntax. "
                    "List its parameters as plain properties, or set strict to false.",
                    "tools",
                ) from None
            else:
                parameters = _names_and_types(parameters)
                ignored.append(Ignored("all but names and types", f"tool {name}"))
            rule, unenforced = call_rule(lark, used, name, parameters, strict=strict)
        ignored += (Ignored(keyword, f"tool {name}") for keyword in sorted(unenforced))
        rules.setdefault(used, []).append(rule)
    sections = []
    for used, choices in rules.items():
        call = lark.either(*choices)
        more = f"({lark.markup(used.between)} {call})*" if allows_several and used.shared else ""
        sections.append(f"{lark.markup(used.opening)} {call} {more} {lark.markup(used.end)}")
    section = lark.either(*sections)
    if not allows_several:
        return section
    if reply.format.channels:
        return f"{section} ({lark.literal(syntax.between + syntax.start)} {section})*"
    if syntax.shared and json_syntax not in rules:
        return f"{section} SPACE?"
    return f"{section} (SPACE? {lark.literal(syntax.start)} {section})* SPACE?"


def _names_and_types(parameters: Json) -> Json:
    """Reduce a parameter schema to the names and types of its parameters."""
    required = parameters.get("required", [])
    listed = {**dict.fromkeys(required, True), **properties(parameters)}
    typed = {key: {"type": sorted(types_of(value, parameters))} for key, value in listed.items()}
    return {"properties": typed, "required": required, "additionalProperties": False}
