"""Parses a value in JSON, Python or Gemma notation, and emits it incrementally as JSON.

The text emitted so far is always a prefix of valid JSON. A number keeps its digits as written.
"""

import json
import math
import re
from collections.abc import Callable, Iterable

from servicer.models.tokenizer import well_formed
from servicer.processing.formats.cursor import Cursor, MalformedError, Reading, Sink, read_whole
from servicer.processing.structured_output.schema_reading import ANY_TYPE, Types
from servicer.protocol import limits

_WORD = re.compile(r"[\w.+-]*")
_BARE_KEY = re.compile(r"[^\s:=,'\"{}()\[\]<>]*")
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?")
_HEX_DIGITS = tuple("0123456789abcdefABCDEF")
_JSON_LITERALS = {"true": "true", "false": "false", "null": "null", "none": "null"}
_PYTHON_LITERALS = ("True", "False", "None")
_ESCAPES = {**dict(zip("bfnrt", "\b\f\n\r\t", strict=True)), **{c: c for c in "\"'\\/"}}
_HEX_ESCAPES = {"x": 2, "u": 4, "U": 8}
_CLOSERS = {"{": "}", "[": "]", "(": ")"}
# Python refuses to parse a much longer integer, and a client may be written in Python.
_MAX_NUMBER_CHARACTERS = 4000


class ValueReader:
    """Parses values from a cursor, and passes their JSON to `emit` as the text arrives."""

    def __init__(self, cursor: Cursor, emit: Sink, *, raw_quote: str = "") -> None:
        self._cursor = cursor
        self._emit = emit
        self._raw_quote = raw_quote
        self._quotes = tuple(filter(None, (raw_quote, '"', "'", '"""', "'''")))

    def value(self, types: Types = ANY_TYPE, depth: int = 1) -> Reading[None]:
        """Parse one value. A scalar is converted to one of `types` if it must be and can be."""
        cursor = self._cursor
        yield from cursor.space()
        if opener := (yield from cursor.take(*_CLOSERS)):
            if depth >= limits.JSON_DEPTH:
                raise MalformedError
            yield from self._container(opener, depth + 1)
        elif not (yield from cursor.peek(*self._quotes)):
            yield from self._word(types)
        elif "string" in types:
            yield from self._streamed_string()
        else:
            chunks: list[str] = []
            try:
                yield from self.string(chunks.append)
            except MalformedError:
                self._emit(open_string("".join(chunks)))
                raise
            self._emit(typed_json("".join(chunks), types))

    def members(
        self,
        closer: str,
        types_of: Callable[[str], Types] = lambda key: ANY_TYPE,
        keys: Iterable[str] = (),
        depth: int = 1,
    ) -> Reading[None]:
        """Parse an object's members and its closing bracket. `keys` are those in the schema."""
        first = True
        while (yield from self.next_entry(closer, first=first)):
            self._emit("" if first else ", ")
            if (yield from self._cursor.peek(*self._quotes)):
                key = yield from self._streamed_string()
            elif key := (yield from read_name(self._cursor, _BARE_KEY, keys)):
                self._emit(as_json(key))
            else:
                raise MalformedError
            yield from self._cursor.expect(":", "=")
            self._emit(": ")
            yield from self.value(types_of(key), depth)
            first = False

    def next_entry(self, closer: str, *, first: bool) -> Reading[bool]:
        """Advance to a container's next entry and return True, or past its end and return False."""
        if not first and (yield from self._cursor.expect(",", closer)) == closer:
            return False
        yield from self._cursor.space()
        return not (yield from self._cursor.take(closer))

    def string(self, sink: Sink) -> Reading[None]:
        """Parse a quoted string, and pass its unescaped text to `sink`."""
        cursor = self._cursor
        quote = yield from cursor.expect(*self._quotes)
        markers = (quote,) if quote == self._raw_quote else (quote, "\\")
        while marker := (yield from cursor.until(markers, sink)):
            yield from cursor.take(marker)
            if marker == "\\":
                sink((yield from self._escape()))
            # Templates that use other quotes do not escape them, so such a quote ends the string
            # only if a delimiter follows.
            elif quote == '"' or (yield from self._value_may_end()):
                return
            else:
                sink(quote)
        raise MalformedError

    def _container(self, opener: str, depth: int) -> Reading[None]:
        self._emit("{" if opener == "{" else "[")
        if opener == "{":
            yield from self.members("}", depth=depth)
        else:
            first = True
            while (yield from self.next_entry(_CLOSERS[opener], first=first)):
                self._emit("" if first else ", ")
                yield from self.value(depth=depth)
                first = False
        self._emit("}" if opener == "{" else "]")

    def _streamed_string(self) -> Reading[str]:
        """Parse a quoted string, emit it as JSON while it arrives, and return its text."""
        chunks: list[str] = []

        def pass_on(text: str) -> None:
            chunks.append(text)
            self._emit(as_json(text)[1:-1])

        self._emit('"')
        yield from self.string(pass_on)
        self._emit('"')
        return "".join(chunks)

    def _word(self, types: Types) -> Reading[None]:
        word = yield from self._cursor.run(_WORD)
        if (json_text := _scalar(word)) is None:
            if word and self._cursor.cut_off:
                self._emit(open_string(word))
            raise MalformedError
        needs_quotes = (
            json_text != "null" and _json_type(json_text) not in types and "string" in types
        )
        self._emit(as_json(word) if needs_quotes else json_text)

    def _value_may_end(self) -> Reading[bool]:
        cursor = self._cursor
        mark = cursor.mark()
        yield from cursor.space()
        ends = (yield from cursor.at_end()) or (yield from cursor.peek(*",:=)]}"))
        cursor.rewind(mark)
        return bool(ends)

    def _escape(self) -> Reading[str]:
        """Parse the escape sequence after a backslash. An invalid one stays as it was written."""
        cursor = self._cursor
        mark = cursor.mark()
        letter = yield from cursor.take(*_ESCAPES, *_HEX_ESCAPES)
        if letter in _ESCAPES:
            return _ESCAPES[letter]
        code_point = (yield from self._hex(_HEX_ESCAPES[letter])) if letter else None
        if code_point is None or code_point > 0x10FFFF:
            cursor.rewind(mark)
            return "\\"
        if 0xD800 <= code_point < 0xDC00:
            mark = cursor.mark()
            low = (yield from self._hex(4)) if (yield from cursor.take("\\u")) else None
            if low is not None and 0xDC00 <= low < 0xE000:
                return chr(0x10000 + ((code_point - 0xD800) << 10) + low - 0xDC00)
            cursor.rewind(mark)
        return well_formed(chr(code_point))

    def _hex(self, count: int) -> Reading[int | None]:
        digits = ""
        while len(digits) < count and (digit := (yield from self._cursor.take(*_HEX_DIGITS))):
            digits += digit
        return int(digits, 16) if len(digits) == count else None


def read_name(cursor: Cursor, characters: re.Pattern[str], known: Iterable[str]) -> Reading[str]:
    """Parse a run of `characters`, or one of the known names, which may hold any character."""
    unusual = [name for name in known if not characters.fullmatch(name)]
    return (yield from cursor.take(*unusual)) or (yield from cursor.run(characters))


def typed_json(text: str, types: Types, *, python_literals: bool = False) -> str:
    """Return the JSON for unquoted text: the value that it spells, or else a string."""
    chunks: list[str] = []
    try:
        read_whole(text, lambda cursor: ValueReader(cursor, chunks.append).value())
    except MalformedError:
        return as_json(text)
    json_text = "".join(chunks)
    if "string" not in types:
        return json_text
    # A string is allowed too, so the text gets another type only if it spells such a value exactly.
    if _json_type(json_text) in ("array", "object"):
        exact = _is_json(text)
    else:
        exact = text == json_text or (python_literals and text in _PYTHON_LITERALS)
    return json_text if exact and _json_type(json_text) in types - {"string"} else as_json(text)


def as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def open_string(text: str) -> str:
    """Return a JSON string without its closing quote."""
    return as_json(text)[:-1]


def _scalar(word: str) -> str | None:
    """Return the JSON for a number, boolean or null, or None if the word is none of these."""
    if len(word) <= _MAX_NUMBER_CHARACTERS and _NUMBER.fullmatch(word):
        # A client would read a float that overflows as infinity, which JSON cannot express.
        return word if word.lstrip("-").isdecimal() or math.isfinite(float(word)) else None
    return _JSON_LITERALS.get(word.lower())


def _json_type(json_text: str) -> str:
    types = {'"': "string", "[": "array", "{": "object", "t": "boolean", "f": "boolean"}
    if json_text[0] in types:
        return types[json_text[0]]
    if json_text == "null":
        return "null"
    return (
        "integer"
        if json_text.lstrip("-").isdecimal() or float(json_text).is_integer()
        else "number"
    )


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except ValueError:
        return False
    return True
