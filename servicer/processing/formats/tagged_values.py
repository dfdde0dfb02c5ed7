"""Parses values that stand unquoted between tags, and emits them incrementally as JSON."""

import re
from collections.abc import Callable

from servicer.processing.fields import Json
from servicer.processing.formats.cursor import Cursor, MalformedError, Reading, Sink
from servicer.processing.formats.format import ElementArguments, TaggedArguments, split_pattern
from servicer.processing.formats.values import as_json, open_string, read_name, typed_json
from servicer.processing.structured_output.schema_reading import (
    Types,
    alternatives,
    types_of,
)
from servicer.protocol import limits

KEY_CHARACTERS = re.compile(r'[^\n<>"]*')
_SCALAR_CHARACTERS = re.compile(r"[\w.+-]*")
# The JSON of an element without content: that of the first of these types that its schema allows.
_EMPTY_VALUES = {"string": '""', "array": "[]", "object": "{}", "null": "null"}


class TaggedValue:
    """Parses one tagged value. It streams a string, and buffers what may have another type."""

    def __init__(self, cursor: Cursor, tags: TaggedArguments, types: Types, emit: Sink) -> None:
        self._cursor = cursor
        self._tags = tags
        self._types = types
        self._emit = emit
        # None once the value is known to be a string.
        self._buffered: list[str] | None = []

    def read(self, ends: Callable[[bool], Reading[bool]] | None = None) -> Reading[None]:
        """Parse up to the first closing tag that `ends` accepts, or else up to the very first."""
        cursor, tags = self._cursor, self._tags
        yield from cursor.take(tags.padding)
        wrapped = tags.wrapper[1] if (yield from cursor.take(tags.wrapper[0])) else ""
        if wrapped or (yield from self._is_string()):
            self._buffered = None
            self._emit('"')
        closers = (wrapped + tags.padding + tags.closing, wrapped + tags.closing)
        opener = split_pattern(tags.opening)[0]
        quotes_a_call = False
        while marker := (yield from cursor.until((*closers, opener), self._add)):
            yield from cursor.take(marker)
            quotes_a_call = quotes_a_call or marker == opener
            if marker != opener and (ends is None or (yield from ends(quotes_a_call))):
                if self._buffered is None:
                    self._emit('"')
                else:
                    text = "".join(self._buffered)
                    self._emit(typed_json(text, self._types, python_literals=tags.python_literals))
                return
            self._add(marker)
        if self._buffered is not None:
            self._emit(open_string("".join(self._buffered)))
        raise MalformedError

    def _is_string(self) -> Reading[bool]:
        """Whether the schema and the first characters show that the value is a string."""
        if "string" not in self._types or len(self._types) == 1:
            return "string" in self._types
        cursor = self._cursor
        mark = cursor.mark()
        if (yield from cursor.run(_SCALAR_CHARACTERS)):
            may_be_other = yield from cursor.peek("<", self._tags.padding + self._tags.closing)
        else:
            yield from cursor.space()
            containers = not self._types.isdisjoint(("array", "object"))
            may_be_other = (yield from cursor.peek("[", "{")) if containers else ""
        cursor.rewind(mark)
        return not may_be_other

    def _add(self, text: str) -> None:
        if self._buffered is None:
            self._emit(as_json(text)[1:-1])
        else:
            self._buffered.append(text)


class ElementReader:
    """Parses arguments that are nested XML elements. The tool's schema gives each its type."""

    def __init__(self, cursor: Cursor, notation: ElementArguments, root: Json, emit: Sink) -> None:
        self._cursor = cursor
        self._notation = notation
        self._root = root
        self._emit = emit

    def members(self, schema: object, depth: int = 1) -> Reading[None]:
        """Parse the elements at the cursor as the members of an object, without its braces."""
        listed, other = self._properties(schema), self._keyword(schema, "additionalProperties")
        separator = ""
        while (key := (yield from self._opening_tag(listed))) is not None:
            self._emit(f"{separator}{as_json(key)}: ")
            yield from self._value(key, listed.get(key, other), depth)
            separator = ", "

    def _items(self, schema: object, depth: int) -> Reading[None]:
        item_schema = self._keyword(schema, "items")
        separator = ""
        while (key := (yield from self._opening_tag({}))) is not None:
            self._emit(separator)
            yield from self._value(key, item_schema, depth)
            separator = ", "

    def _value(self, key: str, schema: object, depth: int) -> Reading[None]:
        """Parse an element's content and its closing tag."""
        cursor = self._cursor
        closing = self._notation.tags(key)[1]
        types = types_of(schema, self._root)
        if (yield from cursor.take(closing)):
            self._emit(next((text for kind, text in _EMPTY_VALUES.items() if kind in types), '""'))
            return
        mark = cursor.mark()
        child = (
            None if types.isdisjoint(("array", "object")) else (yield from self._opening_tag({}))
        )
        cursor.rewind(mark)
        if child is None:
            tags = TaggedArguments("<$key>", closing)
            yield from TaggedValue(cursor, tags, types, self._emit).read()
            return
        if depth >= limits.JSON_DEPTH:
            raise MalformedError
        has_items = child == self._notation.item and child not in self._properties(schema)
        is_array = "array" in types and (has_items or "object" not in types)
        self._emit("[" if is_array else "{")
        yield from (self._items if is_array else self.members)(schema, depth + 1)
        yield from cursor.expect(closing)
        self._emit("]" if is_array else "}")

    def _opening_tag(self, known: Json) -> Reading[str | None]:
        """Consume an opening tag and return its key. Consume nothing if there is none."""
        cursor = self._cursor
        mark = cursor.mark()
        yield from cursor.space()
        opener = f"{self._notation.prefix}<"
        if (yield from cursor.take(opener, f"{opener}/")) == opener:
            key = yield from read_name(cursor, KEY_CHARACTERS, known)
            if key and (yield from cursor.take(">")):
                return key
        cursor.rewind(mark)
        return None

    def _properties(self, schema: object) -> Json:
        """Return each property's schema, from all the alternatives of an object's schema."""
        found: dict[str, list[object]] = {}
        for option in alternatives(schema, self._root):
            if isinstance(listed := option.get("properties"), dict):
                for key, value in listed.items():
                    found.setdefault(key, []).append(value)
        return {key: {"anyOf": schemas} for key, schemas in found.items()}

    def _keyword(self, schema: object, keyword: str) -> object:
        """Return a keyword's value in the first alternative of the schema that has it."""
        options = alternatives(schema, self._root)
        return next((option[keyword] for option in options if keyword in option), None)
