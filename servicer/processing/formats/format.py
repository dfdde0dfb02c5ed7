"""The types that describe a model family's output format.

One description drives three things: parsing output (`call_reader`), writing earlier tool calls into
a prompt (`call_writer`), and the grammar that enforces a call (`call_grammar`).

A pattern is markup as the family's template writes it, with the variables `$name`, `$arguments`,
`$key`, `$id`, `$number` and `$type`. Its white space is written exactly, and parsed leniently.
"""

import functools
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, slots=True)
class BracketedArguments:
    """Tool call arguments that are written as one bracketed literal. The defaults give JSON."""

    brackets: str = "{}"
    comma: str = ", "
    assign: str = ": "
    bare_keys: bool = False
    # The delimiter of a raw string, which has no escape sequences.
    raw_quote: str = ""
    # Whether True, False and None are written as in Python.
    python_literals: bool = False
    sorted_keys: bool = False


@dataclass(frozen=True, slots=True)
class TaggedArguments:
    """Tool call arguments that are each written between a pair of tags.

    Strings have no quotes, so the tool's schema decides the type of a value.
    """

    opening: str
    closing: str
    # Written on both sides of a value, and not part of the value.
    padding: str = ""
    # Written after each closing tag.
    after: str = ""
    python_literals: bool = False
    # What `$type` is for each JSON type.
    types: Mapping[str, str] = field(default_factory=dict, hash=False)
    # Optional delimiters around a string that contains markup, as with CDATA.
    wrapper: tuple[str, str] = ("", "")


@dataclass(frozen=True, slots=True)
class ElementArguments:
    """Tool call arguments that are XML elements, each named after its key.

    An object's members are nested elements, and so are an array's items. Scalars are bare text.
    """

    # Written before every opening and closing tag.
    prefix: str
    item: str = "item"

    def tags(self, key: str) -> tuple[str, str]:
        """Return an element's opening tag and closing tag."""
        return f"{self.prefix}<{key}>", f"{self.prefix}</{key}>"


Notation = BracketedArguments | TaggedArguments | ElementArguments
JSON = BracketedArguments()


@dataclass(frozen=True, slots=True)
class ToolCallSyntax:
    """One way to write tool calls: `start`, `opening`, one or more calls, and `end`."""

    # The marker that the parser searches the text for. If it is empty, a call is recognised only at
    # the start of the answer.
    start: str
    # The pattern of one call. If it begins with a brace it is a JSON object, whose keys may come in
    # any order.
    call: str
    end: str = ""
    arguments: Notation = JSON
    opening: str = ""
    # The separator between calls.
    between: str = ""
    # Whether calls share one `start` and `end`, or each has its own.
    shared: bool = False
    # Whether models write this syntax although their templates do not. A grammar then allows it
    # too.
    is_trained_variant: bool = False
    # Whether this is a common mistake or a rare variant, which is parsed but never written or
    # enforced. Its patterns may use `$rest`, which skips to the next marker.
    parse_only: bool = False

    @property
    def is_object(self) -> bool:
        return self.call.lstrip().startswith("{")


@dataclass(frozen=True, slots=True)
class Channels:
    """The markers of a format whose reply is a series of messages, as in gpt-oss's Harmony.

    Each message has a header that says whether it is reasoning, a tool call or the answer.
    """

    # The markers that can begin a header, and the marker that ends it and begins the body.
    starts: tuple[str, ...]
    body: str
    # The headers of the answer, and of text before a call.
    answer: str
    preamble: str
    # The markers that can end a message. A grammar requires the first.
    ends: tuple[str, ...]
    # The marker that begins each further message.
    next: str = "<|start|>assistant"
    # A regular expression that finds the header of a tool call.
    call_header: str = r"\bto="
    # Whether a call's header has the tool's bare name before one of `starts`.
    bare_recipient: bool = False
    # Whether the model may itself write `next` before its first message, and the first of `ends`
    # after its answer. Otherwise the prompt has the one, and an EOS token replaces the other.
    self_delimited: bool = False


@dataclass(frozen=True, slots=True)
class CallIdFormat:
    """The form of tool call id that a template requires. Other ids are replaced in the prompt."""

    # A regular expression that an id must match.
    pattern: str
    # The pattern of a replacement id. It may use `$digest`: nine hex digits of the hash of the
    # client's id.
    replacement: str

    def accepts(self, call_id: str) -> bool:
        return re.fullmatch(self.pattern, call_id) is not None


THINK = ("<think>", "</think>")


@dataclass(frozen=True, slots=True, eq=False)
class OutputFormat:
    """The output format of one model family."""

    name: str
    syntaxes: tuple[ToolCallSyntax, ...]
    # Texts in the template, and tokens in the vocabulary, that identify the family if its template
    # renders no tool calls.
    template_hints: tuple[str, ...] = ()
    token_hints: tuple[str, ...] = ()
    # The markers around reasoning. A model that knows neither these nor THINK does not reason.
    reasoning_markers: tuple[str, str] | None = THINK
    # The markers around the answer that follows reasoning, and markers to drop from the output
    # because they mean nothing to a client.
    answer_markers: tuple[str, str] = ("", "")
    ignored_markers: tuple[str, ...] = ()
    channels: Channels | None = None
    # The pattern of text that comes before tool calls.
    before_calls: str = "$text"
    ids: CallIdFormat | None = None
    # Tokens that end a turn, which some checkpoints leave out of their EOS list.
    stop_tokens: tuple[str, ...] = ()
    # The template variables that turn thinking on and off, in addition to `enable_thinking`.
    thinking_switch: Mapping[bool, Mapping[str, Any]] = field(default_factory=dict)
    # The template's name for each of the APIs' reasoning effort levels that it does not know.
    effort_names: Mapping[str, str] = field(default_factory=dict)


@functools.cache
def split_pattern(pattern: str) -> tuple[str, ...]:
    """Split a pattern into tags, words and variables. The parser allows white space before each."""
    return tuple(re.findall(r"\$[a-z]+|<[^\s<>$]*>|<[^\s<$]*|[^\s<$]+", pattern))


@functools.cache
def object_variables(pattern: str) -> Mapping[str, str]:
    """Return the variable that each key of a call's JSON object holds.

    The usual keys are included, because a model may write them in place of its family's own.
    """
    usual = {"name": "name", "id": "id", "type": "type"}
    usual |= {"arguments": "arguments", "parameters": "arguments"}
    return usual | dict(re.findall(r'"(\w+)": ?"?\$([a-z]+)', pattern))


def fill(pattern: str, **values: object) -> str:
    """Substitute values for a pattern's variables. A variable without a value is left as it is."""
    return re.sub(r"\$([a-z]+)", lambda match: str(values.get(match[1], match[0])), pattern)


def json_fallback_syntax(syntax: ToolCallSyntax) -> ToolCallSyntax:
    """Return a syntax that has a JSON object between the markers of `syntax`.

    It is enforced for a schema that no grammar can express in `syntax` itself.
    """
    call = '\n{"name": "$name", "arguments": $arguments}\n'
    end = syntax.end.removeprefix("]") if syntax.opening == "[" else syntax.end
    return ToolCallSyntax(syntax.start, call, end, between="\n")
