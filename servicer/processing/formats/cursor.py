"""A cursor over streamed text, so that a parser can be written as if it had the whole text.

A parser is a generator that yields when it needs more text. Each cursor operation waits until its
result is certain, so the result does not depend on how the text is split into chunks.
"""

import functools
import re
from collections.abc import Callable, Generator
from typing import TypeVar

T = TypeVar("T")
# A parsing step: a generator that yields to wait for more text, and returns a T.
Reading = Generator[None, None, T]
Sink = Callable[[str], object]

_SPACE = re.compile(r"\s*")


class MalformedError(Exception):
    """The text does not continue as the parser expects, or it ends too soon."""


class Cursor:
    """A position in streamed text. `mark` and `rewind` let a parser backtrack."""

    def __init__(self) -> None:
        self.closed = False
        # Whether the output ended without the model choosing to stop, as at max_tokens.
        self.cut_off = False
        self._text = ""
        self._position = 0
        self._taken: list[str] = []

    def feed(self, chunk: str) -> None:
        self._text = self._text[self._position :] + chunk
        self._position = 0

    def close(self, *, cut_off: bool) -> None:
        self.closed = True
        self.cut_off = cut_off

    def mark(self) -> int:
        """Return a handle to the current position, for `since` and `rewind`."""
        return len(self._taken)

    def since(self, mark: int) -> str:
        """Return the text that has been consumed since the mark."""
        return "".join(self._taken[mark:])

    def rewind(self, mark: int) -> None:
        back = self.since(mark)
        del self._taken[mark:]
        if len(back) <= self._position:
            self._position -= len(back)
        else:
            self._text = back + self._text[self._position :]
            self._position = 0

    def at_end(self) -> Reading[bool]:
        while self._position == len(self._text) and not self.closed:
            yield
        return self._position == len(self._text)

    def peek(self, *literals: str) -> Reading[str]:
        """Return the longest of the literals that comes next, or "". Consume nothing."""
        while not self.closed and any(map(self._may_become, literals)):
            yield
        present = (
            literal for literal in literals if self._text.startswith(literal, self._position)
        )
        return max(present, key=len, default="")

    def take(self, *literals: str) -> Reading[str]:
        """Consume and return the longest of the literals that comes next, or ""."""
        return self._advance(len((yield from self.peek(*literals))))

    def expect(self, *literals: str) -> Reading[str]:
        """Skip white space and consume one of the literals, or raise MalformedError."""
        yield from self.space()
        if found := (yield from self.take(*literals)):
            return found
        raise MalformedError

    def run(self, characters: re.Pattern[str]) -> Reading[str]:
        """Consume and return all the text that matches a pattern of the form `[...]*`."""
        mark = self.mark()
        while True:
            match = characters.match(self._text, self._position)
            assert match is not None
            self._advance(match.end() - self._position)
            if self.closed or self._position < len(self._text):
                return self.since(mark)
            yield

    def space(self) -> Reading[str]:
        """Consume and return any white space."""
        return self.run(_SPACE)

    def until(self, markers: tuple[str, ...], sink: Sink, *, limit: float = 1e18) -> Reading[str]:
        """Pass the text before the first marker to `sink`, and return that marker unconsumed.

        Return "" at the end of the text, or once more than `limit` characters have been passed.
        """
        first_characters = _first_characters(markers)
        while limit >= 0:
            found = first_characters.search(self._text, self._position)
            plain_length = (found.start() if found else len(self._text)) - self._position
            if found and not plain_length:
                if marker := (yield from self.peek(*markers)):
                    return marker
                plain_length = 1
            if plain_length:
                sink(self._advance(plain_length))
                limit -= plain_length
            elif self.closed:
                break
            else:
                yield
        return ""

    def _may_become(self, literal: str) -> bool:
        """Whether the unread text is a proper prefix of the literal."""
        left = len(self._text) - self._position
        return left < len(literal) and literal.startswith(self._text[self._position :])

    def _advance(self, count: int) -> str:
        taken = self._text[self._position : self._position + count]
        if taken:
            self._position += count
            self._taken.append(taken)
        return taken


def ignore(text: str) -> None:
    """A sink that discards its text, for looking ahead."""


def read_whole(text: str, reader: Callable[[Cursor], Reading[object]]) -> None:
    """Run a parser over a complete text. Raise MalformedError unless it consumes all of it."""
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
def _first_characters(markers: tuple[str, ...]) -> re.Pattern[str]:
    first_characters = "".join({re.escape(marker[0]) for marker in markers})
    return re.compile(f"[{first_characters}]" if first_characters else "(?!)")
