"""Reads calls in a family's syntaxes while they are being written."""

import functools
import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

from servicer.processing.fields import Json
from servicer.processing.formats.cursor import (
    Cursor,
    MalformedError,
    Reading,
    Sink,
    ignore,
    read_whole,
)
from servicer.processing.formats.format import JSON, Bracketed, Syntax, Tagged, pieces_of
from servicer.processing.formats.values import ValueReader, as_json, open_string, read_name, typed
from servicer.processing.structured_output.schema_reading import Types, properties, types_of

HEADER_CHARACTERS = 256

_NAME = re.compile(r"[\w./-]*")
_KEY = re.compile(r'[^\n<>"]*')
_SCALAR_CHARACTERS = re.compile(r"[\w.+-]*")

# What stood for each `$` in a call's patterns.
Found = dict[str, str]


class CallSink(Protocol):
    def begin(self, found: Found) -> None:
        """A call has a name, and its arguments have opened."""

    def write(self, arguments: str) -> None:
        """More of the JSON between the braces of the arguments."""

    def end(self, found: Found) -> None: ...

    def abandon(self, text: str) -> None:
        """The call that has begun is malformed or cut off. `text` is all of it, as written."""


class CallReader:
    def __init__(
        self, cursor: Cursor, syntaxes: Sequence[Syntax], tools: Mapping[str, Json], sink: CallSink
    ) -> None:
        """`tools` has the parameters of each tool that is offered."""
        self._cursor = cursor
        self._syntaxes = syntaxes
        self._tools = tools
        self._sink = sink
        self._open = False
        self._call_from = 0
        self._parameters: Json = {}
        self._properties: Json = {}

    def read(self, *, unmarked: bool) -> Reading[bool]:
        """Read the calls that begin here. If none does, nothing is taken.

        `unmarked` says that a syntax without a marker may begin here too.
        """
        cursor = self._cursor
        start = self._call_from = cursor.mark()
        for syntax in self._syntaxes:
            if not (syntax.start or unmarked):
                continue
            try:
                yield from self._section(syntax)
            except MalformedError:
                if self._open:
                    if cursor.cut_off:
                        yield from cursor.until((), ignore)
                    self._open = False
                    self._sink.abandon(cursor.since(self._call_from))
                    return True
                cursor.rewind(self._call_from)
            if self._call_from != start:
                return True
        return False

    def _section(self, syntax: Syntax) -> Reading[None]:
        if not (yield from self._match(syntax.start + " " + syntax.opening, {})):
            raise MalformedError
        yield from self._any_call(syntax)
        while syntax.shared and not (syntax.end and (yield from self._closes(syntax.end))):
            yield from self._cursor.space()
            yield from self._cursor.take(*",;")
            yield from self._any_call(syntax)

    def _any_call(self, syntax: Syntax) -> Reading[None]:
        """Within one section, each call may be in any syntax that has such sections."""
        mark = self._cursor.mark()
        for other in self._syntaxes if syntax.shared else [syntax]:
            if (other.start, other.opening, other.end) == (
                syntax.start,
                syntax.opening,
                syntax.end,
            ):
                try:
                    return (yield from self._call(other))
                except MalformedError:
                    if self._open:
                        raise
                    self._cursor.rewind(mark)
        raise MalformedError

    def _call(self, syntax: Syntax) -> Reading[None]:
        found: Found = {}
        head, _, tail = syntax.call.partition("$arguments")
        tail = ("" if syntax.is_object else tail) + ("" if syntax.shared else syntax.end)
        if syntax.is_object:
            yield from self._object(syntax, found)
            # A model may write several calls between one pair of markers.
            while syntax.start and not syntax.shared and (yield from self._another_object()):
                self._end(found)
                yield from self._object(syntax, found := {})
        elif not (yield from self._match(head, found)):
            raise MalformedError
        elif isinstance(syntax.arguments, Tagged):
            yield from self._tagged(syntax, syntax.arguments, tail, found)
        else:
            yield from self._bracketed(self._cursor, syntax, syntax.arguments, found)
        # A model may stop, or go on to its next call, without closing this one.
        if not (yield from self._closes(tail, or_before=syntax.start)):
            raise MalformedError
        self._end(found)

    def _another_object(self) -> Reading[bool]:
        cursor, mark = self._cursor, self._cursor.mark()
        yield from cursor.space()
        yield from cursor.take(",")
        yield from cursor.space()
        if (yield from cursor.peek("{")):
            return True
        cursor.rewind(mark)
        return False

    def _end(self, found: Found) -> None:
        self._open = False
        self._call_from = self._cursor.mark()
        self._sink.end(found)

    def _begin(self, syntax: Syntax, found: Found) -> None:
        # Without a sure marker, only the name of a tool tells a call from an answer.
        is_sure = syntax.start.endswith((">", "]")) or "<|message|>" in syntax.opening + syntax.call
        if self._open or not found.get("name") or not (is_sure or found["name"] in self._tools):
            raise MalformedError
        self._parameters = self._tools.get(found["name"], {})
        self._properties = properties(self._parameters)
        self._open = True
        self._sink.begin(found)

    def _types(self, key: str) -> Types:
        schema = self._properties.get(key, self._parameters.get("additionalProperties"))
        return types_of(schema, self._parameters)

    def _bracketed(
        self, cursor: Cursor, syntax: Syntax, notation: Bracketed, found: Found
    ) -> Reading[None]:
        opener, closer = tuple(notation.brackets)
        yield from cursor.expect(opener)
        self._begin(syntax, found)
        reader = ValueReader(cursor, self._sink.write, raw_quote=notation.raw_quote)
        yield from reader.members(closer, self._types, self._properties)

    def _object(self, syntax: Syntax, found: Found) -> Reading[None]:
        cursor, pieces = self._cursor, list[str]()
        reader = ValueReader(cursor, pieces.append)

        def value() -> Reading[object]:
            pieces.clear()
            yield from reader.value()
            return json.loads("".join(pieces))

        # Arguments that cannot be handed on as they come: those before the name, or in a string.
        held = "{}" if syntax.start else None
        yield from cursor.expect("{")
        first = True
        while (yield from reader.more("}", first=first)):
            key, first = (yield from value()), False
            yield from cursor.expect(":")
            yield from cursor.space()
            if key in ("name", "id", "type"):
                found[str(key)] = text if isinstance(text := (yield from value()), str) else ""
            elif key not in ("arguments", "parameters") or self._open:
                raise MalformedError
            elif "name" in found and (yield from cursor.peek("{")):
                yield from self._bracketed(cursor, syntax, JSON, found)
            else:
                given = (yield from value()) or "{}"
                held = given if isinstance(given, str) else "".join(pieces)
        if not self._open:
            read_whole(held or "", lambda whole: self._bracketed(whole, syntax, JSON, found))

    def _tagged(self, syntax: Syntax, tags: Tagged, tail: str, found: Found) -> Reading[None]:
        cursor, write = self._cursor, self._sink.write
        yield from cursor.space()
        if not (yield from cursor.peek(pieces_of(tags.opening)[0], pieces_of(tail)[0])) and (
            cursor.cut_off or found["name"] not in self._tools or not (yield from cursor.at_end())
        ):
            raise MalformedError
        self._begin(syntax, found)
        keys: set[str] = set()
        while True:
            mark, tag = cursor.mark(), Found()
            opened = yield from self._match(tags.opening, tag)
            if "key" in tag and (opened or cursor.cut_off):
                write((", " if keys else "") + as_json(tag["key"]) + ": ")
            if not opened:
                return cursor.rewind(mark)
            keys.add(tag["key"])
            types = self._types(tag["key"])
            if "type" in tag:
                named = {kind for kind, word in tags.types.items() if word == tag["type"]}
                types = frozenset(named) or types
            ends = functools.partial(self._value_ends, syntax, tags, tail, keys)
            yield from _TaggedValue(cursor, tags, types, write).read(ends)

    def _value_ends(
        self, syntax: Syntax, tags: Tagged, tail: str, keys: set[str], quotes_a_call: bool
    ) -> Reading[bool]:
        """Nothing is escaped in a value, so what follows a closing tag shows whether it is one."""
        cursor, mark = self._cursor, self._cursor.mark()

        def goes_on() -> Reading[str]:
            start, tag = cursor.mark(), Found()
            if (yield from self._match(tags.opening, tag)):
                foreign = quotes_a_call and tag["key"] not in self._properties
                return "" if foreign or tag["key"] in keys else "argument"
            cursor.rewind(start)
            return "end" if (yield from self._closes(tail, or_before=syntax.start)) else ""

        following = yield from goes_on()
        ends = bool(following) or cursor.cut_off
        if following == "end":
            # If the call is closed once more before another begins, this end was only quoted.
            markers = (tags.closing, pieces_of(syntax.start)[0], pieces_of(syntax.call)[0])
            while ends and (yield from cursor.until(markers, ignore)) == tags.closing:
                yield from cursor.take(tags.closing)
                ends = not (yield from goes_on())
        cursor.rewind(mark)
        return ends

    def _match(self, pattern: str, found: Found) -> Reading[bool]:
        cursor, pieces = self._cursor, pieces_of(pattern)
        for place, piece in enumerate(pieces):
            yield from cursor.space()
            if piece == "$rest":
                yield from cursor.until((pieces[place + 1],), ignore, limit=HEADER_CHARACTERS)
            elif piece[0] == "$":
                known = {"$name": self._tools, "$key": self._properties}.get(piece, {})
                word = yield from read_name(cursor, _KEY if piece == "$key" else _NAME, known)
                if not word:
                    return False
                found[piece[1:]] = word
            elif not (yield from cursor.take(piece)):
                return False
        return True

    def _closes(self, pattern: str, *, or_before: str = "") -> Reading[bool]:
        """Take closing markup. The model's own stop does for the rest of it."""
        cursor, mark = self._cursor, self._cursor.mark()
        for piece in pieces_of(pattern):
            yield from cursor.space()
            if (yield from cursor.take(piece)):
                continue
            if (yield from cursor.at_end()) and not cursor.cut_off:
                return True
            if (yield from cursor.peek(or_before)):
                return True
            cursor.rewind(mark)
            return False
        return True


class _TaggedValue:
    """Hands a string on as it comes, and holds back what may turn out to be of another type."""

    def __init__(self, cursor: Cursor, tags: Tagged, types: Types, emit: Sink) -> None:
        self._cursor = cursor
        self._tags = tags
        self._types = types
        self._emit = emit
        self._held: list[str] | None = []

    def read(self, ends: Callable[[bool], Reading[bool]]) -> Reading[None]:
        cursor, tags = self._cursor, self._tags
        yield from cursor.take(tags.padding)
        wrapped = tags.wrapper[1] if (yield from cursor.take(tags.wrapper[0])) else ""
        if wrapped or (yield from self._is_string()):
            self._held = None
            self._emit('"')
        closers = (wrapped + tags.padding + tags.closing, wrapped + tags.closing)
        opener, quotes_a_call = pieces_of(tags.opening)[0], False
        while marker := (yield from cursor.until((*closers, opener), self._add)):
            yield from cursor.take(marker)
            quotes_a_call = quotes_a_call or marker == opener
            if marker != opener and (yield from ends(quotes_a_call)):
                if self._held is None:
                    self._emit('"')
                else:
                    text = "".join(self._held)
                    self._emit(typed(text, self._types, python_words=tags.python_words))
                return
            self._add(marker)
        if self._held is not None:
            self._emit(open_string("".join(self._held)))
        raise MalformedError

    def _is_string(self) -> Reading[bool]:
        if "string" not in self._types or len(self._types) == 1:
            return "string" in self._types
        cursor, mark = self._cursor, self._cursor.mark()
        if (yield from cursor.run(_SCALAR_CHARACTERS)):
            may_be_other = yield from cursor.peek("<", self._tags.padding + self._tags.closing)
        else:
            yield from cursor.space()
            containers = not self._types.isdisjoint(("array", "object"))
            may_be_other = (yield from cursor.peek("[", "{")) if containers else ""
        cursor.rewind(mark)
        return not may_be_other

    def _add(self, text: str) -> None:
        if self._held is None:
            self._emit(as_json(text)[1:-1])
        else:
            self._held.append(text)
