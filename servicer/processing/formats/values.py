"""Reads a value in JSON's, Python's or Gemma's spelling, and hands it on as JSON, piece by piece.

What has been handed on is always the beginning of valid JSON. A number keeps its digits.
"""

import json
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
_WORDS = {"true": "true", "false": "false", "null": "null", "none": "null"}
_PYTHON_WORDS = ("True", "False", "None")
_ESCAPES = {**dict(zip("bfnrt", "\b\f\n\r\t", strict=True)), **{c: c for c in "\"'\\/"}}
_HEX_ESCAPES = {"x": 2, "u": 4, "U": 8}
_CLOSERS = {"{": "}", "[": "]", "(": ")"}
# Python turns no longer text into an integer, and a client may be written in Python.
_NUMBER_CHARACTERS = 4000


class ValueReader:
    def __init__(self, cursor: Cursor, emit: Sink, *, raw_quote: str = "") -> None:
        self._cursor = cursor
        self._emit = emit
        self._raw_quote = raw_quote
        self._quotes = tuple(filter(None, (raw_quote, '"', "'", '"""', "'''")))

    def value(self, types: Types = ANY_TYPE, depth: int = 1) -> Reading[None]:
        """A scalar of a type that is not among `types` gets one that is, if its text allows."""
        cursor = self._cursor
        yield from cursor.space()
        if opener := (yield from cursor.take(*_CLOSERS)):
            if depth >= limits.JSON_DEPTH:
                raise MalformedError
            yield from self._container(opener, depth + 1)
        elif not (yield from cursor.peek(*self._quotes)):
            yield from self._word(types)
        elif "string" in types:
            yield from self._passed_string()
        else:
            pieces: list[str] = []
            try:
                yield from self.string(pieces.append)
            except MalformedError:
                self._emit(open_string("".join(pieces)))
                raise
            self._emit(typed("".join(pieces), types))

    def members(
        self,
        closer: str,
        types_of: Callable[[str], Types] = lambda key: ANY_TYPE,
        keys: Iterable[str] = (),
        depth: int = 1,
    ) -> Reading[None]:
        """What stands between an object's brackets. `keys` are those that the schema names."""
        first = True
        while (yield from self.more(closer, first=first)):
            self._emit("" if first else ", ")
            if (yield from self._cursor.peek(*self._quotes)):
                key = yield from self._passed_string()
            elif key := (yield from read_name(self._cursor, _BARE_KEY, keys)):
                self._emit(as_json(key))
            else:
                raise MalformedError
            yield from self._cursor.expect(":", "=")
            self._emit(": ")
            yield from self.value(types_of(key), depth)
            first = False

    def more(self, closer: str, *, first: bool) -> Reading[bool]:
        """Go to a container's next entry, or past its end."""
        if not first and (yield from self._cursor.expect(",", closer)) == closer:
            return False
        yield from self._cursor.space()
        return not (yield from self._cursor.take(closer))

    def string(self, sink: Sink) -> Reading[None]:
        cursor = self._cursor
        quote = yield from cursor.expect(*self._quotes)
        markers = (quote,) if quote == self._raw_quote else (quote, "\\")
        while marker := (yield from cursor.until(markers, sink)):
            yield from cursor.take(marker)
            if marker == "\\":
                sink((yield from self._escape()))
            # The templates that use other quotes do not escape them.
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
            while (yield from self.more(_CLOSERS[opener], first=first)):
                self._emit("" if first else ", ")
                yield from self.value(depth=depth)
                first = False
        self._emit("}" if opener == "{" else "]")

    def _passed_string(self) -> Reading[str]:
        pieces: list[str] = []

        def pass_on(text: str) -> None:
            pieces.append(text)
            self._emit(as_json(text)[1:-1])

        self._emit('"')
        yield from self.string(pass_on)
        self._emit('"')
        return "".join(pieces)

    def _word(self, types: Types) -> Reading[None]:
        word = yield from self._cursor.run(_WORD)
        if (spelt := _scalar(word)) is None:
            if word and self._cursor.cut_off:
                self._emit(open_string(word))
            raise MalformedError
        wrong = spelt != "null" and _type(spelt) not in types and "string" in types
        self._emit(as_json(word) if wrong else spelt)

    def _value_may_end(self) -> Reading[bool]:
        cursor, mark = self._cursor, self._cursor.mark()
        yield from cursor.space()
        ends = (yield from cursor.at_end()) or (yield from cursor.peek(*",:=)]}"))
        cursor.rewind(mark)
        return bool(ends)

    def _escape(self) -> Reading[str]:
        """What follows a backslash. An escape that means nothing stays as written."""
        cursor, mark = self._cursor, self._cursor.mark()
        letter = yield from cursor.take(*_ESCAPES, *_HEX_ESCAPES)
        if letter in _ESCAPES:
            return _ESCAPES[letter]
        point = (yield from self._hex(_HEX_ESCAPES[letter])) if letter else None
        if point is None or point > 0x10FFFF:
            cursor.rewind(mark)
            return "\\"
        if 0xD800 <= point < 0xDC00:
            mark = cursor.mark()
            low = (yield from self._hex(4)) if (yield from cursor.take("\\u")) else None
            if low is not None and 0xDC00 <= low < 0xE000:
                return chr(0x10000 + ((point - 0xD800) << 10) + low - 0xDC00)
            cursor.rewind(mark)
        return well_formed(chr(point))

    def _hex(self, count: int) -> Reading[int | None]:
        digits = ""
        while len(digits) < count and (digit := (yield from self._cursor.take(*_HEX_DIGITS))):
            digits += digit
        return int(digits, 16) if len(digits) == count else None


def read_name(cursor: Cursor, characters: re.Pattern[str], known: Iterable[str]) -> Reading[str]:
    """A run of `characters`, or one of the known names, which may hold any character."""
    unusual = [name for name in known if not characters.fullmatch(name)]
    return (yield from cursor.take(*unusual)) or (yield from cursor.run(characters))


def typed(text: str, types: Types, *, python_words: bool = False) -> str:
    """The JSON for text without quotes. It is a string unless it spells a value that may stand."""
    pieces: list[str] = []
    try:
        read_whole(text, lambda cursor: ValueReader(cursor, pieces.append).value())
    except MalformedError:
        return as_json(text)
    spelt = "".join(pieces)
    if "string" not in types:
        return spelt
    # A string may stand too, so only an exact spelling of another type counts.
    if _type(spelt) in ("array", "object"):
        exact = _is_json(text)
    else:
        exact = text == spelt or (python_words and text in _PYTHON_WORDS)
    return spelt if exact and _type(spelt) in types - {"string"} else as_json(text)


def as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def open_string(text: str) -> str:
    return as_json(text)[:-1]


def _scalar(word: str) -> str | None:
    if len(word) <= _NUMBER_CHARACTERS and _NUMBER.fullmatch(word):
        # What overflows would be infinity to a client, and JSON has no word for that.
        return word if word.lstrip("-").isdecimal() or abs(float(word)) < float("inf") else None
    return _WORDS.get(word.lower())


def _type(spelt: str) -> str:
    types = {'"': "string", "[": "array", "{": "object", "t": "boolean", "f": "boolean"}
    if spelt[0] in types:
        return types[spelt[0]]
    if spelt == "null":
        return "null"
    return "integer" if spelt.lstrip("-").isdecimal() or float(spelt).is_integer() else "number"


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except ValueError:
        return False
    return True
