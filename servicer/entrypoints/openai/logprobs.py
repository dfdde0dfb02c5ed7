"""Selects the logprobs that a client sees, and formats them for OpenAI's two completion APIs."""

import codecs
from collections import deque
from collections.abc import Iterable, Sequence

from servicer.models.tokenizer import Tokenizer
from servicer.processing.fields import Json
from servicer.protocol.backend import LogprobEntry
from servicer.serving.choice import Delta

# OpenAI's stand-in for minus infinity, which JSON lacks.
MIN_LOGPROB = -9999.0


class VisibleLogprobs:
    """Filters a choice's logprobs to match its text.

    The stop token and the tokens of a stop string are left out. To allow that, the latest entries
    are held back until they cannot be part of a stop string.
    """

    def __init__(self, tokenizer: Tokenizer, stop: str | Sequence[str] | None) -> None:
        self._tokenizer = tokenizer
        strings = [stop] if isinstance(stop, str) else stop or ()
        self._longest_stop_bytes = max((len(string.encode()) for string in strings), default=0)
        self._held: deque[LogprobEntry] = deque()
        self._held_bytes = 0

    def read(self, delta: Delta) -> list[LogprobEntry]:
        """Add a delta's entries, and return those that need no longer be held back."""
        finish = delta.finish
        ended_by_token = finish is not None and finish.stop_token is not None
        for entry in delta.logprobs[:-1] if ended_by_token else delta.logprobs:
            self._held.append(entry)
            self._held_bytes += self._size(entry)
        keep = 0 if finish else self._longest_stop_bytes
        if finish and finish.stop_string:
            raw = b"".join(self._tokenizer.token_bytes(entry.token) for entry in self._held)
            if (start := raw.rfind(finish.stop_string.encode())) >= 0:
                while self._held and self._held_bytes - self._size(self._held[-1]) >= start:
                    self._held_bytes -= self._size(self._held.pop())
        released = []
        while self._held and self._held_bytes - self._size(self._held[0]) >= keep:
            self._held_bytes -= self._size(self._held[0])
            released.append(self._held.popleft())
        return released

    def _size(self, entry: LogprobEntry) -> int:
        return len(self._tokenizer.token_bytes(entry.token))


def chat_logprobs(tokenizer: Tokenizer, entries: Iterable[LogprobEntry]) -> list[Json]:
    """Format entries for /v1/chat/completions."""

    def describe(token: int, logprob: float) -> Json:
        raw = tokenizer.token_bytes(token)
        return {"token": _token_text(raw), "logprob": _finite(logprob), "bytes": list(raw)}

    return [
        {
            **describe(entry.token, entry.logprob),
            "top_logprobs": [describe(token, logprob) for token, logprob in entry.top],
        }
        for entry in entries
    ]


class CompletionLogprobs:
    """Formats one choice's logprobs for /v1/completions.

    The format is a table of four parallel arrays, one of which has each token's offset in the text.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._offset = 0

    def of_prompt(self, first: int, rest: Sequence[LogprobEntry], text: str) -> Json:
        """The table for an echoed prompt, whose first token has no logprob."""
        table = self._table([LogprobEntry(first, 0.0), *rest], show_special=True)
        table["token_logprobs"][0] = table["top_logprobs"][0] = None
        # The tokenizer may have put BOS or a space before the text.
        added = max(0, self._offset - len(text))
        table["text_offset"] = [max(0, offset - added) for offset in table["text_offset"]]
        self._decoder.reset()
        self._offset = len(text)
        return table

    def of_output(self, entries: Sequence[LogprobEntry]) -> Json:
        return self._table(entries, show_special=False)

    def _table(self, entries: Sequence[LogprobEntry], *, show_special: bool) -> Json:
        token_bytes = self._tokenizer.token_bytes
        offsets, top_logprobs = [], []
        for entry in entries:
            offsets.append(self._offset)
            if show_special or entry.token not in self._tokenizer.special_tokens:
                self._offset += len(self._decoder.decode(token_bytes(entry.token)))
            top: dict[str, float] = {}
            for token, logprob in (*entry.top, (entry.token, entry.logprob)):
                top.setdefault(_token_text(token_bytes(token)), _finite(logprob))
            top_logprobs.append(top)
        return {
            "tokens": [_token_text(token_bytes(entry.token)) for entry in entries],
            "token_logprobs": [_finite(entry.logprob) for entry in entries],
            "top_logprobs": top_logprobs,
            "text_offset": offsets,
        }


def _token_text(raw: bytes) -> str:
    """A token's text, or its escaped bytes if they are not valid UTF-8."""
    try:
        return raw.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in raw)


def _finite(logprob: float) -> float:
    return logprob if logprob > MIN_LOGPROB else MIN_LOGPROB
