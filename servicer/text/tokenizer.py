"""A model's tokenizer."""

from pathlib import Path
from typing import Any

TOKENIZER_FILES = ("tokenizer.json", "vocab.json", "*.model", "*.tiktoken")


class Tokenizer:
    def __init__(self, wrapper: Any) -> None:
        # mlx-lm's TokenizerWrapper, which knows the model's tool and thinking markers.
        self.wrapper = wrapper
        self.eos_token_ids = frozenset[int](i for i in wrapper.eos_token_ids if i is not None)

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        return list(self.wrapper.encode(text, add_special_tokens=add_special_tokens))

    def grammar_tokenizer(self, vocab_size: int, eos_token_ids: frozenset[int]) -> Any:
        """The vocabulary in the form that llguidance needs. This takes a second or so."""
        import llguidance.hf

        return llguidance.hf.from_tokenizer(
            self.wrapper._tokenizer, n_vocab=vocab_size, eos_token=sorted(eos_token_ids)
        )


def load_tokenizer(folder: Path, *, trust_remote_code: bool) -> Tokenizer | None:
    if not any(any(folder.glob(pattern)) for pattern in TOKENIZER_FILES):
        return None
    from mlx_lm.utils import load_tokenizer as load_wrapper

    return Tokenizer(load_wrapper(folder, {"trust_remote_code": trust_remote_code}))
