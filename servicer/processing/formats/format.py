"""The terms in which a family's markup is described. One description is read, written and enforced.

A pattern is markup as the family's template writes it, with `$name`, `$arguments`, `$key`, `$id`,
`$number` and `$type` for what varies. Its white space is written as it stands, and read loosely.
"""

import functools
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, slots=True)
class Bracketed:
    """Arguments as one literal. The default is JSON."""

    brackets: str = "{}"
    comma: str = ", "
    assign: str = ": "
    bare_keys: bool = False
    # Stands on both sides of a string, which then has no escapes.
    raw_quote: str = ""
    python_words: bool = False
    sorted_keys: bool = False


@dataclass(frozen=True, slots=True)
class Tagged:
    """Each argument between tags of its own. A string has no quotes, so the schema tells types."""

    opening: str
    closing: str
    # Stands on both sides of a value, and is no part of it.
    padding: str = ""
    after: str = ""
    python_words: bool = False
    # What `$type` is for each JSON type.
    types: Mapping[str, str] = field(default_factory=dict, hash=False)
    # What may stand round a string that holds markup.
    wrapper: tuple[str, str] = ("", "")


JSON = Bracketed()


@dataclass(frozen=True, slots=True)
class Syntax:
    """One way to write calls: `start`, `opening`, a call or several, and `end`."""

    # The marker that is looked for in text. Without one, a call can only begin the answer.
    start: str
    # A pattern that begins with a brace is a JSON object, whose keys may come in any order.
    call: str
    end: str = ""
    arguments: Bracketed | Tagged = JSON
    opening: str = ""
    between: str = ""
    # Whether calls share one `start` and `end`, or each has its own.
    shared: bool = False
    # Models write this although their templates do not, so a grammar allows it too.
    natural: bool = False
    # A slip or a rare variant. Its patterns may have `$rest`, which skips to the next marker.
    only_read: bool = False

    @property
    def is_object(self) -> bool:
        return self.call.lstrip().startswith("{")


@dataclass(frozen=True, slots=True)
class Channels:
    """A reply is a row of messages, each under a header that says what it is."""

    # What a header begins and ends with.
    starts: tuple[str, ...]
    body: str
    # The headers of the answer, and of text before a call.
    answer: str
    preamble: str
    # What ends a message. A grammar asks for the first.
    ends: tuple[str, ...]
    next: str = "<|start|>assistant"


@dataclass(frozen=True, slots=True)
class Ids:
    """The call ids that a template needs. Any other is replaced in the prompt."""

    fitting: str
    # May have `$digest`, nine hex digits that come from the client's id.
    made: str

    def fits(self, call_id: str) -> bool:
        return re.fullmatch(self.fitting, call_id) is not None


THINK = ("<think>", "</think>")


@dataclass(frozen=True, slots=True, eq=False)
class Format:
    name: str
    syntaxes: tuple[Syntax, ...]
    # Tell the family where its template writes no calls: text in the template, or a token.
    signs: tuple[str, ...] = ()
    token_signs: tuple[str, ...] = ()
    # The markers round a thought. A model that has neither these nor THINK does not think.
    thought: tuple[str, str] | None = THINK
    # Markers round the answer that follows a thought, and markers that mean nothing to a client.
    frame: tuple[str, str] = ("", "")
    noise: tuple[str, ...] = ()
    channels: Channels | None = None
    # How text stands before calls.
    before_calls: str = "$text"
    ids: Ids | None = None
    # Tokens that end a turn, which some checkpoints leave out of their EOS list.
    stop_tokens: tuple[str, ...] = ()
    # The template's variables for thinking on and off, beside `enable_thinking`.
    switch: Mapping[bool, Mapping[str, Any]] = field(default_factory=dict)
    # The template's words for those of the APIs' levels of effort that it does not know.
    efforts: Mapping[str, str] = field(default_factory=dict)


@functools.cache
def pieces_of(pattern: str) -> tuple[str, ...]:
    """Its tags, words and variables. White space may stand before each."""
    return tuple(re.findall(r"\$[a-z]+|<[^\s<>$]*>|<[^\s<$]*|[^\s<$]+", pattern))


def fill(pattern: str, **values: object) -> str:
    return re.sub(r"\$([a-z]+)", lambda match: str(values.get(match[1], match[0])), pattern)


def in_markers(syntax: Syntax) -> Syntax:
    """A JSON object between a syntax's markers, for a schema that no grammar can say in it."""
    call = '\n{"name": "$name", "arguments": $arguments}\n'
    return Syntax(syntax.start, call, syntax.end.removeprefix("]"), between="\n")
