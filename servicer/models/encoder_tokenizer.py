"""Turns texts and pairs of them into an encoder's inputs."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from servicer.models.tasks import EncoderFacts
from servicer.models.tokenizer import well_formed

# Encoding takes a hundred times a text's size in memory, so it goes by groups of about this size.
GROUP_CHARACTERS = 1 << 18


@dataclass(frozen=True, slots=True)
class Encoded:
    tokens: list[int]
    # How many of them have the type of a pair's first text.
    first: int
    # Before any cut. Of a text far beyond the limit only the beginning is counted.
    length: int
    is_counted: bool = True


class EncoderTokenizer:
    """Any thread may use it."""

    def __init__(self, folder: Path, facts: EncoderFacts, *, trust_remote_code: bool) -> None:
        from tokenizers import normalizers
        from transformers import AutoTokenizer

        loaded: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
        self._facts, self._tokenizer = facts, loaded.backend_tokenizer
        # A tokenizer.json may come with both switched on.
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        if facts.lower_case:
            # Not str.lower, which would also change a special token that the text spells.
            steps = [normalizers.Lowercase(), self._tokenizer.normalizer]
            self._tokenizer.normalizer = normalizers.Sequence([s for s in steps if s is not None])
        sample = self._tokenizer.encode("a", "b" if facts.task == "rerank" else None)
        # The special tokens before the first text, after it, and after the second.
        self._marks: list[list[int]] = [[], [], []]
        texts_begun = itertools.accumulate(
            (0 if s is None else s + 1 for s in sample.sequence_ids), max
        )
        for token, text, begun in zip(sample.ids, sample.sequence_ids, texts_begun, strict=True):
            self._marks[begun] += [token] * (text is None)
        self._has_types = any(sample.type_ids)

    def texts(self, texts: Sequence[str], most: int) -> Iterator[Encoded]:
        """Each is cut to `most` tokens, and keeps its special ones."""
        before, after, _ = self._marks
        marks = len(before + after)
        for own, is_whole in self._bare([self._facts.prefix + text for text in texts]):
            tokens = before + own[: max(1, most - marks)] + after
            yield Encoded(tokens, len(tokens), len(own) + marks, is_whole)

    def are_own_ids(self, tokens: Sequence[int]) -> bool:
        """Whether they have this tokenizer's special tokens around them. Another's ids do not."""
        before, after, _ = self._marks
        ends = [*tokens[: len(before)], *tokens[max(len(before), len(tokens) - len(after)) :]]
        return bool(ends) and ends == before + after

    def cut(self, tokens: Sequence[int], most: int) -> Encoded:
        """A client's own ids. The closing ones stay, as the pooling may read just those."""
        kept, after = list(tokens[:most]), self._marks[1]
        if after and len(tokens) > most > len(after) and list(tokens[-len(after) :]) == after:
            kept[-len(after) :] = after
        return Encoded(kept, most, len(tokens))

    def pairs(self, query: str, documents: Sequence[str], each: int | None) -> Iterator[Encoded]:
        """Documents are cut to `each`. Where a pair is too long, the longer text gives way."""
        before, between, after = self._marks
        room = self._facts.max_tokens - (marks := len(before + between + after))
        ((asked, is_all_asked),) = self._bare([self._facts.prefix + query])
        for whole, is_whole in self._bare(documents):
            own = (wanted := whole[:each])[: max(room - len(asked), room // 2)]
            first = before + asked[: room - len(own)] + between
            tokens, length = first + own + after, len(asked) + len(wanted) + marks
            typed = len(first if self._has_types else tokens)
            yield Encoded(tokens, typed, length, is_whole and is_all_asked)

    def _bare(self, texts: Sequence[str]) -> Iterator[tuple[list[int], bool]]:
        """Each text's tokens, and whether those are of all of it."""
        group, size = list[str](), 0
        for number, text in enumerate(texts, 1):
            group.append(well_formed(text))
            size += len(text)
            if size >= GROUP_CHARACTERS or number == len(texts):
                starts = [whole[:GROUP_CHARACTERS] for whole in group]
                encodings = self._tokenizer.encode_batch_fast(starts, add_special_tokens=False)
                for whole, own in zip(group, encodings, strict=True):
                    is_cut = len(whole) > GROUP_CHARACTERS
                    if is_cut and len(own) <= self._facts.max_tokens:  # it is mostly white space
                        own, is_cut = self._tokenizer.encode(whole, add_special_tokens=False), False
                    yield own.ids, not is_cut
                group, size = [], 0
