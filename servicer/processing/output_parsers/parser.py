"""Reads one sequence's tokens into text, reasoning and tool calls."""

import codecs
import functools
import re
from collections.abc import Sequence

from servicer.models.tokenizer import Tokenizer
from servicer.processing.formats.call_reader import HEADER_CHARACTERS, CallReader, Found
from servicer.processing.formats.cursor import Cursor, Reading, Sink, ignore
from servicer.processing.formats.format import Channels, Format
from servicer.processing.output_parsers.markup import Markup
from servicer.processing.output_parsers.parts import Part
from servicer.processing.output_parsers.reply_writer import EnoughError, ReplyWriter


class MarkupOutputParser:
    """Special tokens that are neither markup nor part of a call are not shown."""

    def __init__(
        self, tokenizer: Tokenizer, markup: Markup, stop: Sequence[str] = (), min_tokens: int = 0
    ) -> None:
        self.reasoning_tokens = 0
        self._markup = markup
        self._owed_tokens = min_tokens
        self._closings = 0
        self._tokenizer = tokenizer
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._sought = "\0".join([*stop, _all_markup(markup.format)])
        self._drop_space = markup.drop_first_space
        self._reader = ReplyReader(markup, stop)

    @property
    def stopped(self) -> bool:
        return self._reader.stopped

    @property
    def stop_string(self) -> str | None:
        return self._reader.writer.stop_string

    def feed(self, token: int) -> list[Part]:
        reader, parts = self._reader, []
        was_thinking = reader.thinking
        reader.writer.may_stop, self._owed_tokens = self._owed_tokens <= 0, self._owed_tokens - 1
        special = self._tokenizer.special_tokens.get(token)
        if special is None or reader.writer.in_call or special in self._sought:
            text = self._decoder.decode(self._tokenizer.token_bytes(token))
            if text and self._drop_space:
                text, self._drop_space = text.removeprefix(" "), False
            parts = reader.feed(text)
        self.reasoning_tokens += was_thinking or reader.thinking
        return parts

    def interruption(self) -> tuple[int, ...]:
        budget, closers, reader = self._markup.thought_budget, self._markup.closers, self._reader
        if budget is None or not reader.thinking or self.reasoning_tokens < budget:
            return ()
        is_in_character = bool(self._decoder.getstate()[0])
        if is_in_character or reader.in_header:
            return ()
        self._closings += 1
        return closers[min(self._closings, len(closers)) - 1]

    def finish(self, *, cut_off: bool) -> list[Part]:
        rest = self._reader.feed(self._decoder.decode(b"", final=True))
        return rest + self._reader.finish(cut_off=cut_off)


class ReplyReader:
    """The result depends on the text alone, not on how it is divided."""

    def __init__(self, markup: Markup, stop: Sequence[str] = ()) -> None:
        self.stopped = False
        self.thinking = markup.begins_in == "thought"
        # With channels, a thought is known to be over only when the next header is whole.
        self.in_header = False
        self._markup = markup
        self._cursor = Cursor()
        self.writer = ReplyWriter(self._cursor, markup, stop)
        self._tools = markup.tools.parameters
        self._calls = CallReader(self._cursor, markup.syntaxes, self._tools, self.writer)
        self._call_markers = tuple({s.start: None for s in markup.syntaxes if s.start})
        self._reading = self._reply()

    def feed(self, text: str) -> list[Part]:
        self._cursor.feed(text)
        return self._go_on()

    def finish(self, *, cut_off: bool) -> list[Part]:
        self._cursor.close(cut_off=cut_off)
        return self._go_on()

    def _go_on(self) -> list[Part]:
        try:
            next(self._reading, None)
        except EnoughError:
            self.stopped = True
        return self.writer.take()

    def _reply(self) -> Reading[None]:
        cursor, begins_in, format = self._cursor, self._markup.begins_in, self._markup.format
        if format is None:
            yield from cursor.until((), self.writer.text)
        elif format.channels:
            yield from self._messages(format, format.channels)
        elif format.thought and begins_in != "text":
            mark = cursor.mark()
            if begins_in == "reply":
                yield from cursor.space()
                self.thinking = bool((yield from cursor.take(format.thought[0])))
            if thought := self.thinking:
                yield from self._thought(format.thought[1])
            else:
                cursor.rewind(mark)
            yield from self._answer(format, after_marker=thought)
        else:
            yield from self._answer(format, after_marker=False)
        self.writer.end_text()

    def _thought(self, closer: str) -> Reading[None]:
        cursor, writer, spacing = self._cursor, self.writer, self._markup.spacing
        writer.thought(_beyond((yield from cursor.space()), spacing.before_thought) or "")
        markers = (closer, *(() if self._markup.constrained else self._call_markers))
        while (marker := (yield from cursor.until(markers, writer.thought))) not in ("", closer):
            # Some models begin a call without ending their thought. If it does end, the call
            # was only mentioned.
            mark = cursor.mark()
            if (yield from self._call_begins()):
                if not ((yield from cursor.until((closer,), ignore)) or cursor.cut_off):
                    cursor.rewind(mark)
                    break
                writer.thought(cursor.since(mark))
            else:
                writer.thought((yield from cursor.take(marker)))
        writer.end_thought(spacing.after_thought if (yield from cursor.take(closer)) else None)
        self.thinking = False

    def _call_begins(self) -> Reading[bool]:
        mark = self._cursor.mark()
        try:
            probe = CallReader(self._cursor, self._markup.syntaxes, self._tools, _FirstSign())
            return (yield from probe.read(unmarked=False))
        except EnoughError:
            return True
        finally:
            self._cursor.rewind(mark)

    def _answer(self, format: Format, *, after_marker: bool) -> Reading[None]:
        cursor, writer, markup = self._cursor, self.writer, self._markup
        gap, noise = markup.spacing.before_text, format.noise
        has_begun = markup.begins_in == "text"
        while True:
            while not has_begun:
                space = yield from cursor.space()
                if opener := (yield from cursor.take(format.frame[0], *format.noise)):
                    noise += (format.frame[1],) * (opener == format.frame[0])
                    after_marker = True
                elif (yield from self._calls.read(unmarked=True)):
                    gap, after_marker = None, True
                elif after_marker and (yield from cursor.at_end()):
                    return
                else:
                    kept = _beyond(space, gap) if after_marker else space
                    # The indentation of the first line stays.
                    writer.text(space.rpartition("\n")[2] if kept is None else kept)
                    has_begun = True
            markers = noise + (() if markup.formal_answer else self._call_markers)
            if not (marker := (yield from cursor.until(markers, writer.text))):
                return
            if marker in noise:
                yield from cursor.take(marker)
            elif (yield from self._calls.read(unmarked=False)):
                gap, after_marker, has_begun = None, True, False
            elif cursor.cut_off:
                yield from cursor.until((), writer.markup_as_text)
            else:
                writer.text((yield from cursor.take(marker)))

    def _messages(self, format: Format, channels: Channels) -> Reading[None]:
        cursor, writer = self._cursor, self.writer
        sink: Sink = writer.thought if self.thinking else writer.text
        if self._markup.begins_in == "reply":
            sink = (yield from self._header(format, channels)) or sink
        while marker := (yield from cursor.until((*channels.ends, channels.next), sink)):
            mark = cursor.mark()
            self.in_header = True
            yield from cursor.take(*channels.ends)
            # A marker that no header follows is only mentioned.
            if following := (yield from self._header(format, channels)):
                sink = following
            else:
                cursor.rewind(mark)
                sink((yield from cursor.take(marker)))
            self.in_header = False
        if self.thinking:
            writer.end_thought(None)

    def _header(self, format: Format, channels: Channels) -> Reading[Sink | None]:
        """Read a header, and a call's body too. Return where the text after it belongs."""
        cursor, writer, spacing = self._cursor, self.writer, self._markup.spacing
        start = cursor.mark()
        yield from cursor.space()
        yield from cursor.take(channels.next)
        yield from cursor.space()
        mark = cursor.mark()
        if (yield from cursor.peek(*channels.starts)):
            yield from cursor.until((channels.body, "\n"), ignore, limit=HEADER_CHARACTERS)
            whole = bool((yield from cursor.take(channels.body)))
        else:
            whole = False
        header = cursor.since(mark)
        assert format.thought is not None
        known = [h.strip() for h in (format.thought[0], channels.answer, channels.preamble)]
        cut_short = (yield from cursor.at_end()) if not whole else False
        if not (whole or cut_short):
            cursor.rewind(start)
            return None
        if self.thinking:
            writer.end_thought(spacing.after_thought)
        self.thinking = header == known[0]
        if self.thinking:
            writer.thought(_beyond((yield from cursor.space()), spacing.before_thought) or "")
            return writer.thought
        is_known = any(other.startswith(header) for other in known)
        if not is_known and (cut_short or re.search(r"\bto=", header)):
            cursor.rewind(mark)
            if (yield from self._calls.read(unmarked=False)):
                yield from cursor.space()
            else:
                writer.markup_as_text((yield from cursor.take(header)))
        elif not is_known and not header.startswith(
            tuple(h.removesuffix(channels.body) for h in known)
        ):
            # What stands in the place of a channel's name may be the answer.
            writer.markup_as_text(header)
        return writer.text


class _FirstSign:
    """A sink that stops the reading as soon as a call begins."""

    def begin(self, found: Found) -> None:
        raise EnoughError

    end = begin
    write = abandon = staticmethod(ignore)


def _beyond(space: str, gap: str | None) -> str | None:
    return space.removeprefix(gap) if gap is not None and space.startswith(gap) else None


@functools.cache
def _all_markup(format: Format | None) -> str:
    """Text in which every marker of the format stands."""
    return repr(format) if format else ""
