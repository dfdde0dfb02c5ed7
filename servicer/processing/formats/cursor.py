"""Text that arrives in pieces, for readers that are written as if it were all there.

A reader is a generator that yields when it needs more text. Every step here waits until its
result is certain, so how the text is split changes nothing.
"""

import functools
import re
from collections.abc import Callable, Generator
from typing import TypeVar

T = TypeVar("T")
Reading = Generator[None, None, T]
Sink = Callable[[str], object]

_SPACE = re.compile(r"\s*")


class MalformedError(Exception):
    """The text does not go on as the reader needs, or it ends too soon."""


class Cursor:
    def __init__(self) -> None:
        self.closed = False
        # The model did not choose to stop.
        self.cut_off = False
        self._text = ""
        self._at = 0
        self._taken: list[str] = []

    def feed(self, piece: str) -> None:
        self._text, self._at = self._text[self._at :] + piece, 0

    def close(self, *, cut_off: bool) -> None:
        self.closed, self.cut_off = True, cut_off

    def mark(self) -> int:
        return len(self._taken)

    def since(self, mark: int) -> str:
        return "".join(self._taken[mark:])

    def rewind(self, mark: int) -> None:
        back = self.since(mark)
        del self._taken[mark:]
        if len(back) <= self._at:
            self._at -= len(back)
        else:
            self._text, self._at = back + self._text[self._at :], 0

    def at_end(self) -> Reading[bool]:
        while self._at == len(self._text) and not self.closed:
            yield
        return self._at == len(self._text)

    def peek(self, *literals: str) -> Reading[str]:
        """The longest of these that comes next, or nothing."""
        while not self.closed and any(map(self._may_become, literals)):
            yield
        present = (literal for literal in literals if self._text.startswith(literal, self._at))
        return max(present, key=len, default="")

    def take(self, *literals: str) -> Reading[str]:
        return self._advance(len((yield from self.peek(*literals))))

    def expect(self, *literals: str) -> Reading[str]:
        yield from self.space()
        if found := (yield from self.take(*literals)):
            return found
        raise MalformedError

    def run(self, characters: re.Pattern[str]) -> Reading[str]:
        """Take all that matches a pattern of the form `[...]*`."""
        mark = self.mark()
        while True:
            match = characters.match(self._text, self._at)
            assert match is not None
            self._advance(match.end() - self._at)
            if self.closed or self._at < len(self._text):
                return self.since(mark)
            yield

    def space(self) -> Reading[str]:
        return self.run(_SPACE)

    def until(self, markers: tuple[str, ...], sink: Sink, *, limit: float = 1e18) -> Reading[str]:
        """Hand on the text before the first marker, and name that marker without taking it."""
        initials = _initials(markers)
        while limit >= 0:
            found = initials.search(self._text, self._at)
            clear = (found.start() if found else len(self._text)) - self._at
            if found and not clear:
                if marker := (yield from self.peek(*markers)):
                    return marker
                clear = 1
            if clear:
                sink(self._advance(clear))
                limit -= clear
            elif self.closed:
                break
            else:
                yield
        return ""

    def _may_become(self, literal: str) -> bool:
        left = len(self._text) - self._at
        return left < len(literal) and literal.startswith(self._text[self._at :])

    def _advance(self, count: int) -> str:
        taken = self._text[self._at : self._at + count]
        if taken:
            self._at += count
            self._taken.append(taken)
        return taken


def ignore(text: str) -> None:
    """The sink for text that is only looked through."""


def read_whole(text: str, reader: Callable[[Cursor], Reading[object]]) -> None:
    """Run a reader that must use up the text."""
    cursor = Cursor()
    cursor.feed(text)
    cursor.close(cut_off=False)

    def to_the_end() -> Reading[None]:
        yield from reader(cursor)
        yield from cursor.space()
        if not (yield from cursor.at_end()):
            raise MalformedError

    next(to_the_end(), None)


@functools.cache
def _initials(markers: tuple[str, ...]) -> re.Pattern[str]:
    initials = "".join({re.escape(marker[0]) for marker in markers})
    return re.compile(f"[{initials}]" if initials else "(?!)")
