"""Guesses how a sequence goes on, from where its last tokens occurred before."""

import itertools

from servicer.protocol.prefix_keys import Tokens

# A longer match is no better evidence.
LONGEST_MATCH = 24


class NgramProposer:
    """Each token is one character of a string, which Python searches quickly."""

    def __init__(self, tokens: Tokens) -> None:
        # An image's tokens are negative.
        self._text = tokens.clip(0).astype("<u4").tobytes().decode("utf-32-le", "surrogatepass")
        # How many of the last tokens occurred before, and where the token after them is.
        self.matched = self._place = 0
        self._search()

    def guess(self, count: int) -> list[int]:
        """Nothing, if the last token is new. A match that reaches the end is a repetition."""
        following = self._text[self._place : self._place + count] if self.matched else ""
        return list(map(ord, itertools.islice(itertools.cycle(following), count)))

    def advance(self, token: int) -> bool:
        """Say whether the guess was right."""
        is_right = bool(self.matched) and ord(self._text[self._place]) == token
        self._text += chr(token)
        if is_right:
            self._place, self.matched = self._place + 1, min(self.matched + 1, LONGEST_MATCH)
        else:
            self._search()
        return is_right

    def _search(self) -> None:
        """Find the latest of the longest matches, in one sweep backward."""
        text, self.matched, self._place = self._text, 0, len(self._text) - 1
        while self.matched < LONGEST_MATCH:
            ending = text[-self.matched - 1 :]
            if (start := text.rfind(ending, 0, self._place)) < 0:
                return
            self.matched, self._place = len(ending), start + len(ending)
