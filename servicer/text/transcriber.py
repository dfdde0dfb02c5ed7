"""Reads one sequence's tokens into answer text, reasoning and tool calls."""

import codecs
import dataclasses
from collections.abc import Sequence

from servicer.text.markup import ANSWER, BEFORE_ANSWER, OPENING, REASONING, TOOL, Markup
from servicer.text.parts import Part, Reasoning, Text, ToolCall
from servicer.text.scanner import Scanner
from servicer.text.tokenizer import Tokenizer
from servicer.text.tool_format import ends_inside_string, new_call_id


class MarkupTranscriber:
    """The result depends on the text alone, not on how tokens divide it.

    White space beside a marker is the markup's own and is dropped. Stop strings apply to the
    answer only: one such as a newline would otherwise end every thought and every call.
    """

    def __init__(self, tokenizer: Tokenizer, markup: Markup, stop: Sequence[str] = ()) -> None:
        self.stop_string: str | None = None
        self.reasoning_tokens = 0
        self._tokenizer = tokenizer
        self._markup = markup
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._stops = Scanner(stop)
        self._scanners = {section: Scanner(exits) for section, exits in markup.exits.items()}
        self._sought = "\0".join([*stop, *(m for exits in markup.exits.values() for m in exits)])
        self._drop_space = markup.drop_first_space
        self._section = markup.first_section
        self._after_marker = False
        self._thinking = False  # this section of reasoning has some text
        self._space: list[str] = []
        self._undecided = ""  # what may be the marker that opens a section
        self._call: list[str] = []
        self._call_ids: set[str] = set()
        self._parts: list[Part] = []

    def feed(self, token: int) -> list[Part]:
        was_reasoning = self._section == REASONING
        special = self._tokenizer.special_tokens.get(token)
        if special is None or self._section == TOOL or special in self._sought:
            self._read(self._decoder.decode(self._tokenizer.token_bytes(token)))
        self.reasoning_tokens += was_reasoning or self._section == REASONING
        return self._take()

    def finish(self, *, cut_off: bool) -> list[Part]:
        self._read(self._decoder.decode(b"", final=True))
        if self._section in (OPENING, BEFORE_ANSWER) and (
            self._undecided or not self._after_marker
        ):
            self._read(self._begin_answer())
        if scanner := self._scanners.get(self._section):
            self._write(scanner.flush())
        # Half a call is of no use to a client, and the finish reason tells it what happened.
        if self._section == TOOL and not cut_off:
            self._end_call("")
        elif self._section == ANSWER:
            self._answer("".join(self._space))
        self._flush_answer()
        return self._take()

    def _take(self) -> list[Part]:
        parts, self._parts = self._parts, []
        return parts

    def _read(self, text: str) -> None:
        if text and self._drop_space:
            text, self._drop_space = text.removeprefix(" "), False
        while text and self.stop_string is None:
            if self._section in (OPENING, BEFORE_ANSWER):
                text = self._read_opening(text)
            elif scanner := self._scanners.get(self._section):
                clear, marker, text = scanner.feed(text)
                self._write(clear)
                if marker and self.stop_string is None:
                    self._cross(marker)
            else:
                self._write(text)
                return

    def _read_opening(self, text: str) -> str:
        if not self._undecided:
            visible = text.lstrip()
            self._space.append(text[: len(text) - len(visible)])
            text = visible
        text = self._undecided = self._undecided + text
        markers = self._markup.exits[self._section]
        for marker in markers:
            if text.startswith(marker):
                self._undecided = ""
                self._cross(marker)
                return text[len(marker) :]
        return "" if not text or any(m.startswith(text) for m in markers) else self._begin_answer()

    def _begin_answer(self) -> str:
        """Return what was held back, to be read again as the answer."""
        space = "".join(self._space)
        if self._after_marker:
            # The indentation of the first line stays.
            space = space.rpartition("\n")[2]
        text = space + self._undecided
        self._section, self._space, self._undecided = ANSWER, [], ""
        return text

    def _cross(self, marker: str) -> None:
        following = self._markup.exits[self._section][marker]
        if self._section == TOOL:
            if ends_inside_string("".join(self._call)):
                self._call.append(marker)
                return
            self._end_call("" if following == TOOL else marker)
        elif following == self._section == ANSWER:
            return
        self._flush_answer()
        self._section, self._space = following, []
        self._after_marker, self._thinking = True, False

    def _write(self, text: str) -> None:
        if not text:
            return
        if self._section == TOOL:
            self._call.append(text)
        elif self._section == ANSWER:
            self._answer(self._hold_space(text) if self._markup.tools.allowed else text)
        elif self._section == REASONING and (
            thought := self._hold_space(text if self._thinking else text.lstrip())
        ):
            self._thinking = True
            self._parts.append(Reasoning(thought))

    def _hold_space(self, text: str) -> str:
        """Keep back white space at the end until it is known that no marker follows."""
        visible = text.rstrip()
        if not visible:
            self._space.append(text)
            return ""
        released = "".join(self._space) + visible
        self._space = [text[len(visible) :]]
        return released

    def _answer(self, text: str) -> None:
        if text and self.stop_string is None:
            clear, self.stop_string, _ = self._stops.feed(text)
            if clear:
                self._parts.append(Text(clear))

    def _flush_answer(self) -> None:
        if held := self._stops.flush():
            self._parts.append(Text(held))

    def _end_call(self, closing: str) -> None:
        tools, tool_format = self._markup.tools, self._markup.tool_format
        body, self._call = "".join(self._call), []
        calls = tool_format.parse(body, tools.definitions)
        if not calls:
            self._answer(tool_format.start + body + closing)
        for call in calls:
            if tools.parallel or not self._call_ids:
                self._parts.append(self._with_own_id(call))

    def _with_own_id(self, call: ToolCall) -> ToolCall:
        if call.id in self._call_ids:
            call = dataclasses.replace(call, id=new_call_id())
        self._call_ids.add(call.id)
        return call
