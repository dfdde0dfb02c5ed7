"""Prompt lookup: drafts the tokens that followed an earlier occurrence of the last tokens."""

import itertools

from servicer.protocol.prefix_keys import Tokens

# A longer match is no better evidence.
LONGEST_MATCH = 24


class NgramProposer:
    """Proposes draft tokens for one sequence from its own history.

    Each token is stored as one character of a string, which Python searches quickly.
    """

    def __init__(self, tokens: Tokens) -> None:
        # An image's tokens are negative.
        self._text = tokens.clip(0).astype("<u4").tobytes().decode("utf-32-le", "surrogatepass")
        # The length of the suffix that occurred before, and the position after that occurrence.
        self.matched = 0
        self._position = 0
        self._search()

    def propose(self, count: int) -> list[int]:
        """Return up to `count` draft tokens, or none if the last token has not occurred before.

        A match that runs into the end of the history is a repetition, and is continued as one.
        """
        following = self._text[self._position : self._position + count] if self.matched else ""
        return list(map(ord, itertools.islice(itertools.cycle(following), count)))

    def advance(self, token: int) -> bool:
        """Append an output token, and return whether the lookup predicted it."""
        is_right = bool(self.matched) and ord(self._text[self._position]) == token
        self._text += chr(token)
        if is_right:
            self._position += 1
            self.matched = min(self.matched + 1, LONGEST_MATCH)
        else:
            self._search()
        return is_right

    def _search(self) -> None:
        """Find the latest of the longest matches, in one sweep backward."""
        text = self._text
        self.matched = 0
        self._position = len(text) - 1
        while self.matched < LONGEST_MATCH:
            suffix = text[-self.matched - 1 :]
            if (start := text.rfind(suffix, 0, self._position)) < 0:
                return
            self.matched = len(suffix)
            self._position = start + len(suffix)
