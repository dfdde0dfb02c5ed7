"""Fill-in-the-middle (FIM) prompts: a code model writes the text between a prefix and a suffix."""

from dataclasses import dataclass

from servicer.models.tokenizer import Tokenizer
from servicer.processing.served_model import ServedModel
from servicer.protocol.errors import InvalidRequestError

PREFIX, SUFFIX = "$prefix", "$suffix"


@dataclass(frozen=True, slots=True)
class InfillFormat:
    """The FIM prompt layout of one model family."""

    # Marker tokens in prompt order, with PREFIX and SUFFIX where the two texts go.
    order: tuple[str, ...]
    # Tokens that may end the completion, in addition to the model's EOS tokens.
    stop_tokens: tuple[str, ...] = ()


_FORMATS = (
    # Qwen and CodeGemma.
    InfillFormat(
        ("<|fim_prefix|>", PREFIX, "<|fim_suffix|>", SUFFIX, "<|fim_middle|>"),
        ("<|fim_pad|>", "<|file_sep|>", "<|repo_name|>", "<|file_separator|>"),
    ),
    # StarCoder and Granite.
    InfillFormat(
        ("<fim_prefix>", PREFIX, "<fim_suffix>", SUFFIX, "<fim_middle>"),
        ("<fim_pad>", "<file_sep>", "<repo_name>"),
    ),
    # DeepSeek.
    InfillFormat(
        ("<｜fim▁begin｜>", PREFIX, "<｜fim▁hole｜>", SUFFIX, "<｜fim▁end｜>"),
        ("<｜end▁of▁sentence｜>", "<|EOT|>"),
    ),
    # Codestral.
    InfillFormat(("[SUFFIX]", SUFFIX, "[PREFIX]", PREFIX), ("[MIDDLE]",)),
    # Code Llama.
    InfillFormat(("▁<PRE>", PREFIX, "▁<SUF>", SUFFIX, "▁<MID>"), ("▁<EOT>",)),
    # GLM.
    InfillFormat(("<|code_prefix|>", PREFIX, "<|code_suffix|>", SUFFIX, "<|code_middle|>")),
    # Seed-Coder.
    InfillFormat(("<[fim-suffix]>", SUFFIX, "<[fim-prefix]>", PREFIX, "<[fim-middle]>")),
)


def infill_tokens(model: ServedModel, prefix: str, suffix: str) -> tuple[list[int], frozenset[int]]:
    """Return the FIM prompt and its stop token ids. A marker in either text is encoded as text."""
    tokenizer = model.tokenizer
    if (format := find_infill_format(tokenizer)) is None:
        raise InvalidRequestError(
            f"suffix needs a model that can fill in the middle, and the tokenizer of {model.name} "
            "has no markers for that. Choose a code model, such as Qwen2.5-Coder.",
            "suffix",
        )
    tokens = _leading_tokens(tokenizer)
    for item in format.order:
        if (marker := tokenizer.token_id(item)) is not None:
            tokens.append(marker)
        else:
            text = prefix if item == PREFIX else suffix
            tokens += tokenizer.encode_literally(text, continued=item == SUFFIX)
    stop_tokens = map(tokenizer.token_id, (*format.order, *format.stop_tokens, "<|endoftext|>"))
    return tokens, frozenset(token for token in stop_tokens if token is not None)


def find_infill_format(tokenizer: Tokenizer) -> InfillFormat | None:
    """The first format whose markers the tokenizer has."""
    for format in _FORMATS:
        markers = set(format.order) - {PREFIX, SUFFIX}
        if None not in map(tokenizer.token_id, markers):
            return format
    return None


def _leading_tokens(tokenizer: Tokenizer) -> list[int]:
    """Return the tokens that the tokenizer puts before any text, such as BOS."""
    whole, bare = tokenizer.encode("a"), tokenizer.encode("a", add_special_tokens=False)
    return whole[: whole.index(bare[0])]
