"""Parses one sequence's tokens into text, reasoning and tool calls."""

import codecs
import functools
import re
from collections.abc import Sequence

from servicer.models.tokenizer import Tokenizer
from servicer.processing.formats.call_reader import (
    HEADER_CHARACTERS,
    NAME_CHARACTERS,
    CallReader,
    Captures,
)
from servicer.processing.formats.cursor import Cursor, Reading, Sink, ignore
from servicer.processing.formats.format import Channels, OutputFormat
from servicer.processing.formats.values import read_name
from servicer.processing.output_parsers.markup import ParserConfig
from servicer.processing.output_parsers.parts import Part
from servicer.processing.output_parsers.reply_writer import ReplyWriter, StopParsingError


class MarkupOutputParser:
    """The OutputParser for every format: detokenizes incrementally, and feeds a ReplyParser.

    A special token is dropped, unless it is part of the format's markup, a stop string or a tool
    call.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        config: ParserConfig,
        stop: Sequence[str] = (),
        min_tokens: int = 0,
    ) -> None:
        self.reasoning_tokens = 0
        self._config = config
        self._min_tokens_left = min_tokens
        self._forced_closes = 0
        self._tokenizer = tokenizer
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._searched_text = "\0".join([*stop, _all_markup(config.format)])
        self._drop_space = config.drop_first_space
        self._parser = ReplyParser(config, stop)

    @property
    def stopped(self) -> bool:
        return self._parser.stopped

    @property
    def stop_string(self) -> str | None:
        return self._parser.writer.stop_string

    def feed(self, token: int) -> list[Part]:
        parser = self._parser
        parts = []
        was_reasoning = parser.in_reasoning
        parser.writer.may_stop = self._min_tokens_left <= 0
        self._min_tokens_left -= 1
        special = self._tokenizer.special_tokens.get(token)
        if special is None or parser.writer.in_call or special in self._searched_text:
            text = self._decoder.decode(self._tokenizer.token_bytes(token))
            if text and self._drop_space:
                text = text.removeprefix(" ")
                self._drop_space = False
            parts = parser.feed(text)
        if was_reasoning or parser.in_reasoning:
            self.reasoning_tokens += 1
        return parts

    def forced_tokens(self) -> tuple[int, ...]:
        parser = self._parser
        budget = self._config.reasoning_budget
        if budget is None or not parser.in_reasoning or self.reasoning_tokens < budget:
            return ()
        is_mid_character = bool(self._decoder.getstate()[0])
        if is_mid_character or parser.in_header:
            return ()
        closers = self._config.closers
        self._forced_closes += 1
        return closers[min(self._forced_closes, len(closers)) - 1]

    def finish(self, *, cut_off: bool) -> list[Part]:
        rest = self._parser.feed(self._decoder.decode(b"", final=True))
        return rest + self._parser.finish(cut_off=cut_off)


class ReplyParser:
    """Parses a reply's streamed text into parts.

    The result does not depend on how the text is split into chunks.
    """

    def __init__(self, config: ParserConfig, stop: Sequence[str] = ()) -> None:
        self.stopped = False
        self.in_reasoning = config.begins_in == "reasoning"
        # With channels, the reasoning is known to be over only once the next header is complete.
        self.in_header = False
        self._config = config
        self._cursor = Cursor()
        self.writer = ReplyWriter(self._cursor, config, stop)
        self._tools = config.tools.parameters
        self._calls = CallReader(self._cursor, config.syntaxes, self._tools, self.writer)
        self._call_markers = tuple(dict.fromkeys(s.start for s in config.syntaxes if s.start))
        self._reading = self._reply()

    def feed(self, text: str) -> list[Part]:
        self._cursor.feed(text)
        return self._resume()

    def finish(self, *, cut_off: bool) -> list[Part]:
        self._cursor.close(cut_off=cut_off)
        return self._resume()

    def _resume(self) -> list[Part]:
        try:
            next(self._reading, None)
        except StopParsingError:
            self.stopped = True
        return self.writer.take()

    def _reply(self) -> Reading[None]:
        cursor = self._cursor
        begins_in = self._config.begins_in
        format = self._config.format
        if format is None:
            yield from cursor.until((), self.writer.text)
        elif format.channels:
            yield from self._messages(format, format.channels)
        elif format.reasoning_markers and begins_in != "text":
            mark = cursor.mark()
            if begins_in == "reply":
                yield from cursor.space()
                self.in_reasoning = bool((yield from cursor.take(format.reasoning_markers[0])))
            has_reasoning = self.in_reasoning
            if has_reasoning:
                yield from self._reasoning(format.reasoning_markers[1])
            else:
                cursor.rewind(mark)
            yield from self._answer(format, after_marker=has_reasoning)
        else:
            yield from self._answer(format, after_marker=False)
        self.writer.end_text()

    def _reasoning(self, closer: str) -> Reading[None]:
        cursor, writer = self._cursor, self.writer
        spacing = self._config.spacing
        yield from self._start_reasoning()
        markers = (closer,) if self._config.constrained else (closer, *self._call_markers)
        while (marker := (yield from cursor.until(markers, writer.reasoning))) not in ("", closer):
            # Some models begin a tool call without closing their reasoning. If the reasoning is
            # closed later, the call was only mentioned.
            mark = cursor.mark()
            if (yield from self._call_begins()):
                if not ((yield from cursor.until((closer,), ignore)) or cursor.cut_off):
                    cursor.rewind(mark)
                    break
                writer.reasoning(cursor.since(mark))
            else:
                writer.reasoning((yield from cursor.take(marker)))
        is_closed = yield from cursor.take(closer)
        writer.end_reasoning(spacing.after_reasoning if is_closed else None)
        self.in_reasoning = False

    def _start_reasoning(self) -> Reading[None]:
        """Consume leading white space, and keep what the template would not write itself."""
        space = yield from self._cursor.space()
        self.writer.reasoning(_space_after_gap(space, self._config.spacing.before_reasoning) or "")

    def _call_begins(self) -> Reading[bool]:
        """Whether a tool call begins at the cursor. Consume nothing."""
        mark = self._cursor.mark()
        try:
            probe = CallReader(self._cursor, self._config.syntaxes, self._tools, _CallDetector())
            return (yield from probe.read(unmarked=False))
        except StopParsingError:
            return True
        finally:
            self._cursor.rewind(mark)

    def _answer(self, format: OutputFormat, *, after_marker: bool) -> Reading[None]:
        """Parse text and tool calls up to the end of the output.

        `after_marker` means that markup precedes the cursor, so leading white space may be the
        template's own.
        """
        cursor, writer, config = self._cursor, self.writer, self._config
        gap = config.spacing.before_text
        ignored_markers = format.ignored_markers
        in_text = config.begins_in == "text"
        while True:
            while not in_text:
                space = yield from cursor.space()
                opener = yield from cursor.take(format.answer_markers[0], *format.ignored_markers)
                if opener:
                    if opener == format.answer_markers[0]:
                        ignored_markers += (format.answer_markers[1],)
                    after_marker = True
                elif (yield from self._calls.read(unmarked=True)):
                    gap = None
                    after_marker = True
                elif after_marker and (yield from cursor.at_end()):
                    return
                else:
                    kept = _space_after_gap(space, gap) if after_marker else space
                    # The indentation of the first line stays.
                    writer.text(space.rpartition("\n")[2] if kept is None else kept)
                    in_text = True
            markers = ignored_markers + (() if config.structured_answer else self._call_markers)
            if not (marker := (yield from cursor.until(markers, writer.text))):
                return
            if marker in ignored_markers:
                yield from cursor.take(marker)
            elif (yield from self._calls.read(unmarked=False)):
                gap = None
                after_marker = True
                in_text = False
            elif cursor.cut_off:
                yield from cursor.until((), writer.markup_as_text)
            else:
                writer.text((yield from cursor.take(marker)))

    def _messages(self, format: OutputFormat, channels: Channels) -> Reading[None]:
        """Parse a reply that is a series of channel messages."""
        cursor, writer = self._cursor, self.writer
        sink: Sink = writer.reasoning if self.in_reasoning else writer.text
        if self._config.begins_in == "reply":
            sink = (yield from self._header(format, channels)) or sink
        while marker := (yield from cursor.until((*channels.ends, channels.next), sink)):
            mark = cursor.mark()
            self.in_header = True
            yield from cursor.take(*channels.ends)
            # If no header follows the marker, the model only mentioned it.
            if following := (yield from self._header(format, channels)):
                sink = following
            else:
                cursor.rewind(mark)
                sink((yield from cursor.take(marker)))
            self.in_header = False
        if self.in_reasoning:
            writer.end_reasoning(None)

    def _header(self, format: OutputFormat, channels: Channels) -> Reading[Sink | None]:
        """Parse a channel header, and the body too if it is a tool call.

        Return the sink for the text that follows, or None if no header is at the cursor.
        """
        cursor, writer = self._cursor, self.writer
        start = cursor.mark()
        yield from cursor.space()
        is_opened = yield from cursor.take(channels.next)
        yield from cursor.space()
        mark = cursor.mark()
        if channels.bare_recipient and (is_opened or not start):
            yield from read_name(cursor, NAME_CHARACTERS, self._tools)
        if (yield from cursor.peek(*channels.starts)):
            yield from cursor.until((channels.body, "\n"), ignore, limit=HEADER_CHARACTERS)
            is_complete = bool((yield from cursor.take(channels.body)))
        else:
            is_complete = False
        header = cursor.since(mark)
        assert format.reasoning_markers is not None
        known = [
            h.strip() for h in (format.reasoning_markers[0], channels.answer, channels.preamble)
        ]
        cut_short = not is_complete and (yield from cursor.at_end())
        if not (is_complete or cut_short):
            cursor.rewind(start)
            return None
        if self.in_reasoning:
            writer.end_reasoning(self._config.spacing.after_reasoning)
        self.in_reasoning = header == known[0]
        if self.in_reasoning:
            yield from self._start_reasoning()
            return writer.reasoning
        is_known = any(other.startswith(header) for other in known)
        if not is_known and (cut_short or re.search(channels.call_header, header)):
            cursor.rewind(mark)
            if (yield from self._calls.read(unmarked=channels.bare_recipient)):
                yield from cursor.space()
            else:
                writer.markup_as_text((yield from cursor.take(header)))
        elif not is_known and not header.startswith(
            tuple(h.removesuffix(channels.body) for h in known)
        ):
            # The text where a channel's name belongs may be the answer, so it is kept.
            writer.markup_as_text(header)
        return writer.text


class _CallDetector:
    """A CallSink that stops the parsing as soon as a call begins."""

    def begin(self, captures: Captures) -> None:
        raise StopParsingError

    def write(self, arguments: str) -> None:
        pass

    def end(self, captures: Captures) -> None:
        raise StopParsingError

    def abandon(self, text: str) -> None:
        pass


def _space_after_gap(space: str, gap: str | None) -> str | None:
    """Return the white space after the template's `gap`, or None if it does not start with it."""
    return space.removeprefix(gap) if gap is not None and space.startswith(gap) else None


@functools.cache
def _all_markup(format: OutputFormat | None) -> str:
    """Return a text that contains every marker of the format, for substring tests."""
    return repr(format) if format else ""
