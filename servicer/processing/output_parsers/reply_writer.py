"""Turns what a reply's readers find into the parts that a client gets."""

import uuid
from collections.abc import Sequence

from servicer.processing.formats.call_reader import Found
from servicer.processing.formats.cursor import Cursor
from servicer.processing.formats.format import fill
from servicer.processing.output_parsers.markup import Markup
from servicer.processing.output_parsers.parts import (
    Arguments,
    CallStart,
    ParsedToolCall,
    Part,
    Reasoning,
    Text,
    joined,
)
from servicer.processing.output_parsers.scanner import Scanner


class EnoughError(Exception):
    """A stop string has matched, or a second call begins where one was asked for."""


class ReplyWriter:
    """Stop strings apply to text only: a newline would otherwise end every thought and call."""

    def __init__(self, cursor: Cursor, markup: Markup, stop: Sequence[str]) -> None:
        self.stop_string: str | None = None
        self.may_stop = True
        self.in_call = False
        self._cursor = cursor
        self._markup = markup
        self._stops = Scanner(stop)
        self._parts: list[Part] = []
        # White space that is held until it is known whether a marker follows.
        self._space: list[str] = []
        self._has_words = False  # since the last marker
        self._ids: set[str] = set()
        self._id = ""
        self._arguments: list[str] = []

    def take(self) -> list[Part]:
        parts, self._parts = self._parts, []
        return joined(parts)

    def thought(self, text: str) -> None:
        if visible := self._hold_space(text):
            self._parts.append(Reasoning(visible))

    def end_thought(self, gap: str | None) -> None:
        if space := self._space_beyond(gap):
            self._parts.append(Reasoning(space))

    def text(self, text: str) -> None:
        self._through_stops(self._hold_space(text) if self._markup.syntaxes else text)

    def end_text(self) -> None:
        space, self._space = "".join(self._space), []
        self._through_stops(space)
        self._flush()

    def markup_as_text(self, text: str) -> None:
        """What was meant as a call, and cannot be read as one."""
        self.end_text()
        self._parts.append(Text(text))

    def begin(self, found: Found) -> None:
        if self._ids and not self._markup.tools.parallel:
            self._flush()
            raise EnoughError
        self.in_call, self._arguments = True, []
        if self._markup.stream_calls:
            self._start(found)
        self.write("{")

    def write(self, arguments: str) -> None:
        self._arguments.append(arguments)
        if arguments and self._markup.stream_calls:
            self._parts.append(Arguments(arguments))

    def end(self, found: Found) -> None:
        # The last brace comes only now, so the arguments of an unfinished call are never JSON.
        self.write("}")
        arguments = "".join(self._arguments)
        if not self._markup.stream_calls:
            self._start(found)
            self._parts.append(Arguments(arguments))
        elif (written := self._written_id(found)) and written != self._id:
            self._markup.on_late_id(self._id, written)
        self._parts.append(ParsedToolCall(self._id, found["name"], arguments))
        self.in_call = False

    def abandon(self, text: str) -> None:
        self.in_call = False
        # A stream has already carried all the arguments of a call that is cut off.
        if not (self._markup.stream_calls and self._cursor.cut_off):
            self.markup_as_text(text)

    def _start(self, found: Found) -> None:
        self._through_stops(self._space_beyond(self._markup.spacing.before_calls))
        self._flush()
        # A model that names its own calls expects to see the same ids in the next prompt.
        self._id = self._written_id(found)
        if not self._id or self._id in self._ids or self._id in self._markup.used_ids:
            self._id = f"call_{uuid.uuid4().hex[:24]}"
        self._ids.add(self._id)
        self._parts.append(CallStart(self._id, found["name"]))

    def _written_id(self, found: Found) -> str:
        ids = self._markup.format.ids if self._markup.format else None
        if ids is None:
            return ""
        written = found.get("id") or fill(ids.made, **found)
        return written if ids.fits(written) else ""

    def _hold_space(self, text: str) -> str:
        visible = text.rstrip()
        if not visible:
            self._space.append(text)
            return ""
        released = "".join(self._space) + visible
        self._space, self._has_words = [text[len(visible) :]], True
        return released

    def _space_beyond(self, gap: str | None) -> str:
        space, has_words = "".join(self._space), self._has_words
        self._space, self._has_words = [], False
        keeps = has_words and gap is not None and space.endswith(gap)
        return space.removesuffix(gap or "") if keeps else ""

    def _through_stops(self, text: str) -> None:
        if text and not self.may_stop:
            self._parts.append(Text(text))
        elif text:
            clear, self.stop_string, _ = self._stops.feed(text)
            if clear:
                self._parts.append(Text(clear))
            if self.stop_string is not None:
                raise EnoughError

    def _flush(self) -> None:
        if held := self._stops.flush():
            self._parts.append(Text(held))
