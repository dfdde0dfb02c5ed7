"""Parses tool calls in a family's syntaxes incrementally, while the model generates them."""

import functools
import json
import re
from collections.abc import Mapping, Sequence
from typing import Protocol

from servicer.processing.fields import Json
from servicer.processing.formats.cursor import (
    Cursor,
    MalformedError,
    Reading,
    ignore,
    read_whole,
)
from servicer.processing.formats.format import (
    JSON,
    BracketedArguments,
    ElementArguments,
    TaggedArguments,
    ToolCallSyntax,
    object_variables,
    split_pattern,
)
from servicer.processing.formats.tagged_values import KEY_CHARACTERS, ElementReader, TaggedValue
from servicer.processing.formats.values import (
    ValueReader,
    as_json,
    read_name,
)
from servicer.processing.structured_output.schema_reading import Types, properties, types_of

# How far the parser looks for the end of a channel header.
HEADER_CHARACTERS = 256

NAME_CHARACTERS = re.compile(r"[\w./-]*")

# The text that matched each `$variable` of a call's patterns, by the variable's name.
Captures = dict[str, str]


class CallSink(Protocol):
    """Receives the events of each tool call that a CallReader parses."""

    def begin(self, captures: Captures) -> None:
        """Start a call. Its name is known, and its arguments have opened."""

    def write(self, arguments: str) -> None:
        """Append to the JSON between the braces of the arguments."""

    def end(self, captures: Captures) -> None:
        """Finish the call."""

    def abandon(self, text: str) -> None:
        """Drop the open call, which is malformed or cut off. `text` is its raw text."""


class CallReader:
    """Parses tool calls from a cursor, and reports them to a sink."""

    def __init__(
        self,
        cursor: Cursor,
        syntaxes: Sequence[ToolCallSyntax],
        tools: Mapping[str, Json],
        sink: CallSink,
    ) -> None:
        """`tools` maps the name of each offered tool to its parameter schema."""
        self._cursor = cursor
        self._syntaxes = syntaxes
        self._tools = tools
        self._sink = sink
        self._in_call = False
        self._call_mark = 0
        self._parameters: Json = {}
        self._properties: Json = {}

    def read(self, *, unmarked: bool) -> Reading[bool]:
        """Parse the calls that begin at the cursor. If none does, consume nothing and return False.

        With `unmarked`, syntaxes that have no start marker are tried too.
        """
        cursor = self._cursor
        start = cursor.mark()
        self._call_mark = start
        for syntax in self._syntaxes:
            if not (syntax.start or unmarked):
                continue
            try:
                yield from self._section(syntax)
            except MalformedError:
                if self._in_call:
                    if cursor.cut_off:
                        yield from cursor.until((), ignore)
                    self._in_call = False
                    self._sink.abandon(cursor.since(self._call_mark))
                    return True
                cursor.rewind(self._call_mark)
            if self._call_mark != start:
                return True
        return False

    def _section(self, syntax: ToolCallSyntax) -> Reading[None]:
        """Parse one start marker, and the call or calls that it introduces."""
        if not (yield from self._match(syntax.start + " " + syntax.opening, {})):
            raise MalformedError
        yield from self._any_call(syntax)
        while syntax.shared and not (syntax.end and (yield from self._closes(syntax.end))):
            yield from self._cursor.space()
            yield from self._cursor.take(*",;")
            yield from self._any_call(syntax)

    def _any_call(self, syntax: ToolCallSyntax) -> Reading[None]:
        """Parse one call. In a shared section it may use any syntax with the same markers."""
        mark = self._cursor.mark()
        markers = (syntax.start, syntax.opening, syntax.end)
        candidates = self._syntaxes if syntax.shared else [syntax]
        for other in candidates:
            if (other.start, other.opening, other.end) == markers:
                try:
                    return (yield from self._call(other))
                except MalformedError:
                    if self._in_call:
                        raise
                    self._cursor.rewind(mark)
        raise MalformedError

    def _call(self, syntax: ToolCallSyntax) -> Reading[None]:
        captures: Captures = {}
        head, _, tail = syntax.call.partition("$arguments")
        if syntax.is_object:
            tail = ""
        if not syntax.shared:
            tail += syntax.end
        if syntax.is_object:
            yield from self._object(syntax, captures)
            # A model may write several calls between one pair of markers.
            while syntax.start and not syntax.shared and (yield from self._another_object()):
                self._end(captures)
                captures = {}
                yield from self._object(syntax, captures)
        elif not (yield from self._match(head, captures)):
            raise MalformedError
        elif isinstance(syntax.arguments, TaggedArguments):
            yield from self._tagged(syntax, syntax.arguments, tail, captures)
        elif isinstance(syntax.arguments, ElementArguments):
            self._begin(syntax, captures)
            elements = ElementReader(
                self._cursor, syntax.arguments, self._parameters, self._sink.write
            )
            yield from elements.members(self._parameters)
        else:
            yield from self._bracketed(self._cursor, syntax, syntax.arguments, captures)
        # A model may stop, or go on to its next call, without closing this one.
        if not (yield from self._closes(tail, or_before=syntax.start)):
            raise MalformedError
        self._end(captures)

    def _another_object(self) -> Reading[bool]:
        cursor = self._cursor
        mark = cursor.mark()
        yield from cursor.space()
        yield from cursor.take(",")
        yield from cursor.space()
        if (yield from cursor.peek("{")):
            return True
        cursor.rewind(mark)
        return False

    def _end(self, captures: Captures) -> None:
        self._in_call = False
        self._call_mark = self._cursor.mark()
        self._sink.end(captures)

    def _begin(self, syntax: ToolCallSyntax, captures: Captures) -> None:
        # Without an unambiguous marker, only a known tool name distinguishes a call from an answer.
        is_unambiguous = syntax.start.endswith((">", "]")) or "<|" in syntax.opening + syntax.call
        if (
            self._in_call
            or not captures.get("name")
            or not (is_unambiguous or captures["name"] in self._tools)
        ):
            raise MalformedError
        self._parameters = self._tools.get(captures["name"], {})
        self._properties = properties(self._parameters)
        self._in_call = True
        self._sink.begin(captures)

    def _types(self, key: str) -> Types:
        schema = self._properties.get(key, self._parameters.get("additionalProperties"))
        return types_of(schema, self._parameters)

    def _bracketed(
        self,
        cursor: Cursor,
        syntax: ToolCallSyntax,
        notation: BracketedArguments,
        captures: Captures,
    ) -> Reading[None]:
        opener, closer = tuple(notation.brackets)
        yield from cursor.expect(opener)
        self._begin(syntax, captures)
        reader = ValueReader(cursor, self._sink.write, raw_quote=notation.raw_quote)
        yield from reader.members(closer, self._types, self._properties)

    def _object(self, syntax: ToolCallSyntax, captures: Captures) -> Reading[None]:
        """Parse a call that is one JSON object, with its keys in any order."""
        cursor = self._cursor
        chunks: list[str] = []
        reader = ValueReader(cursor, chunks.append)

        def value() -> Reading[object]:
            chunks.clear()
            yield from reader.value()
            return json.loads("".join(chunks))

        # Arguments that cannot be streamed are buffered: those that come before the name, or that
        # are encoded as a string.
        buffered = "{}" if syntax.start else None
        yield from cursor.expect("{")
        first = True
        while (yield from reader.next_entry("}", first=first)):
            variable = object_variables(syntax.call).get(str((yield from value())))
            first = False
            yield from cursor.expect(":")
            yield from cursor.space()
            if variable and variable != "arguments":
                text = yield from value()
                captures[variable] = text if isinstance(text, str) else ""
            elif not variable or self._in_call:
                raise MalformedError
            elif "name" in captures and (yield from cursor.peek("{")):
                yield from self._bracketed(cursor, syntax, JSON, captures)
            else:
                given = (yield from value()) or "{}"
                buffered = given if isinstance(given, str) else "".join(chunks)
        if not self._in_call:
            read_whole(buffered or "", lambda whole: self._bracketed(whole, syntax, JSON, captures))

    def _tagged(
        self, syntax: ToolCallSyntax, tags: TaggedArguments, tail: str, captures: Captures
    ) -> Reading[None]:
        cursor, write = self._cursor, self._sink.write
        yield from cursor.space()
        has_tag = yield from cursor.peek(split_pattern(tags.opening)[0], split_pattern(tail)[0])
        # Without a tag, it is a call only if the model stops right after a known tool's name.
        if not has_tag and (
            cursor.cut_off
            or captures["name"] not in self._tools
            or not (yield from cursor.at_end())
        ):
            raise MalformedError
        self._begin(syntax, captures)
        keys: set[str] = set()
        while True:
            mark = cursor.mark()
            tag: Captures = {}
            opened = yield from self._match(tags.opening, tag)
            if "key" in tag and (opened or cursor.cut_off):
                write((", " if keys else "") + as_json(tag["key"]) + ": ")
            if not opened:
                cursor.rewind(mark)
                return
            keys.add(tag["key"])
            types = self._types(tag["key"])
            if "type" in tag:
                named = {kind for kind, word in tags.types.items() if word == tag["type"]}
                types = frozenset(named) or types
            ends = functools.partial(self._value_ends, syntax, tags, tail, keys)
            yield from TaggedValue(cursor, tags, types, write).read(ends)

    def _value_ends(
        self,
        syntax: ToolCallSyntax,
        tags: TaggedArguments,
        tail: str,
        keys: set[str],
        quotes_a_call: bool,
    ) -> Reading[bool]:
        """Whether the closing tag that was just consumed ends the value, or is part of it.

        Tagged values have no escapes, so only the text after the tag can tell.
        """
        cursor = self._cursor
        mark = cursor.mark()

        def what_follows() -> Reading[str]:
            """Return what validly comes next: "argument", "end", or "" for neither."""
            start = cursor.mark()
            tag: Captures = {}
            if (yield from self._match(tags.opening, tag)):
                is_unknown_key = quotes_a_call and tag["key"] not in self._properties
                return "" if is_unknown_key or tag["key"] in keys else "argument"
            cursor.rewind(start)
            return "end" if (yield from self._closes(tail, or_before=syntax.start)) else ""

        following = yield from what_follows()
        ends = bool(following) or cursor.cut_off
        if following == "end":
            # If the call is closed once more before another begins, this end was only quoted.
            markers = (tags.closing, split_pattern(syntax.start)[0], split_pattern(syntax.call)[0])
            while ends and (yield from cursor.until(markers, ignore)) == tags.closing:
                yield from cursor.take(tags.closing)
                ends = not (yield from what_follows())
        cursor.rewind(mark)
        return ends

    def _match(self, pattern: str, captures: Captures) -> Reading[bool]:
        """Consume text that matches a pattern, and record its variables in `captures`."""
        cursor = self._cursor
        elements = split_pattern(pattern)
        for index, element in enumerate(elements):
            yield from cursor.space()
            if element == "$rest":
                yield from cursor.until((elements[index + 1],), ignore, limit=HEADER_CHARACTERS)
            elif element[0] == "$":
                known = {"$name": self._tools, "$key": self._properties}.get(element, {})
                characters = KEY_CHARACTERS if element == "$key" else NAME_CHARACTERS
                word = yield from read_name(cursor, characters, known)
                if not word:
                    return False
                captures[element[1:]] = word
            elif not (yield from cursor.take(element)):
                return False
        return True

    def _closes(self, pattern: str, *, or_before: str = "") -> Reading[bool]:
        """Consume closing markup, and return whether it was there.

        The rest of the markup may be missing if the model stops, or if `or_before` comes next.
        """
        cursor = self._cursor
        mark = cursor.mark()
        for element in split_pattern(pattern):
            yield from cursor.space()
            if (yield from cursor.take(element)):
                continue
            if (yield from cursor.at_end()) and not cursor.cut_off:
                return True
            if (yield from cursor.peek(or_before)):
                return True
            cursor.rewind(mark)
            return False
        return True
