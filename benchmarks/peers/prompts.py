"""Conversations of random words, cut to a length in tokens that includes the chat template."""

import bisect
import json
import random
from collections.abc import Callable
from pathlib import Path
from typing import Any

Messages = list[dict[str, str]]

# Random words share no prefix by accident. Where " a" is one token, it makes lengths exact.
VOCABULARY = """a about after air animal answer autumn bank bird black blue boat book bread bridge
child city cloud coast cold dark day door early earth east field fire fish floor forest friend
garden glass gold grass green ground hand hill horse house ice iron island king lake late leaf
letter light long market milk money moon morning mountain music night north number ocean old paper
people plant quiet rain red river road rock room salt sand school sea ship silver sky small snow
song south spring star stone storm story street summer sun table time town train tree valley
village voice wall warm water west wheel white wind window winter wood word world year young"""
WORDS = VOCABULARY.split()
# Python to rewrite. Each file is named after the name in it that is to change.
FILES = Path(__file__).parent / "files"
FUNCTION = """def moving_average(values, window):
    if window <= 0 or window > len(values):
        raise ValueError("the window must be between 1 and the number of values")
    averages = []
    for start in range(len(values) - window + 1):
        averages.append(sum(values[start : start + window]) / window)
    return averages
"""


def message(role: str, content: str) -> dict[str, str]:
    return {"role": role, "content": content}


def load_tokenizer(folder: Path) -> Any:
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(folder)


def end_tokens(folder: Path, tokenizer: Any) -> list[int]:
    """Every token at which one contender or another would end a reply."""
    found = [tokenizer.eos_token_id]
    for name in ("config.json", "generation_config.json"):
        if (folder / name).exists():
            settings = json.loads((folder / name).read_text())
            for section in (settings, settings.get("text_config") or {}):
                ids = section.get("eos_token_id")
                found += ids if isinstance(ids, list) else [ids]
    return sorted({token for token in found if token is not None})


class Prompts:
    """Writes the same conversations for the same seed."""

    def __init__(self, tokenizer: Any, seed: str) -> None:
        self._tokenizer = tokenizer
        self._random = random.Random(seed)

    def count(self, messages: Messages) -> int:
        text = self._tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, tokenize=False
        )
        return self._count_text(text)

    def words(self, count: int) -> str:
        return " ".join(self._random.choices(WORDS, k=count))

    def text(self, tokens: int) -> str:
        return self._fill(tokens, self._count_text)

    def conversation(self, tokens: int) -> Messages:
        # Without a system message of its own, a prompt may start with the template's default one,
        # which only the contenders with a prefix cache would get free.
        system = message("system", self.words(3))
        text = self._fill(tokens, lambda text: self.count([system, message("user", text)]))
        return [system, message("user", text)]

    def rewrite(self, number: int) -> Messages:
        path = sorted(FILES.glob("*.txt"))[number]
        change = f"Rewrite this file with `{path.stem}` renamed to `{self._random.choice(WORDS)}`."
        text = f"{change} Keep everything else.\n\n```python\n{path.read_text()}```"
        return [message("system", f"You edit code for {self.words(3)}."), message("user", text)]

    def function_to_copy(self) -> Messages:
        change = f"Copy this function under the name `{self._random.choice(WORDS)}_average`."
        return [message("user", f"{change} Change nothing else.\n\n```python\n{FUNCTION}```")]

    def story(self) -> Messages:
        about = " and ".join(self._random.sample(WORDS, 2))
        system = message("system", f"You write for {self.words(3)}.")
        return [system, message("user", f"Write a long story about {about}.")]

    def _count_text(self, text: str) -> int:
        return len(self._tokenizer.encode(text, add_special_tokens=False))

    def _fill(self, tokens: int, measure: Callable[[str], int]) -> str:
        """Text that measures `tokens`, or one word when the template alone is longer than that."""
        words = self._random.choices(WORDS, k=tokens)
        fitting = bisect.bisect_right(
            range(1, tokens + 1), tokens, key=lambda count: measure(" ".join(words[:count]))
        )
        text = " ".join(words[: max(fitting, 1)])
        while measure(f"{text} a") <= tokens:
            text += " a"
        return text
