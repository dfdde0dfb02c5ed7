"""Fill in the middle: the prompt from which a code model writes what stands between two texts."""

from dataclasses import dataclass

from servicer.models.tokenizer import Tokenizer
from servicer.processing.served_model import ServedModel
from servicer.protocol.errors import InvalidRequestError

PREFIX, SUFFIX = "$prefix", "$suffix"


@dataclass(frozen=True, slots=True)
class Infill:
    # Tokens, and the places of the two texts.
    order: tuple[str, ...]
    # Tokens with which the model may end the middle, beside those that end a turn of chat.
    ends: tuple[str, ...] = ()


_FORMS = (
    # Qwen and CodeGemma.
    Infill(
        ("<|fim_prefix|>", PREFIX, "<|fim_suffix|>", SUFFIX, "<|fim_middle|>"),
        ("<|fim_pad|>", "<|file_sep|>", "<|repo_name|>", "<|file_separator|>"),
    ),
    # StarCoder and Granite.
    Infill(
        ("<fim_prefix>", PREFIX, "<fim_suffix>", SUFFIX, "<fim_middle>"),
        ("<fim_pad>", "<file_sep>", "<repo_name>"),
    ),
    # DeepSeek.
    Infill(
        ("<｜fim▁begin｜>", PREFIX, "<｜fim▁hole｜>", SUFFIX, "<｜fim▁end｜>"),
        ("<｜end▁of▁sentence｜>", "<|EOT|>"),
    ),
    # Codestral.
    Infill(("[SUFFIX]", SUFFIX, "[PREFIX]", PREFIX), ("[MIDDLE]",)),
    # Code Llama.
    Infill(("▁<PRE>", PREFIX, "▁<SUF>", SUFFIX, "▁<MID>"), ("▁<EOT>",)),
    # GLM.
    Infill(("<|code_prefix|>", PREFIX, "<|code_suffix|>", SUFFIX, "<|code_middle|>")),
    # Seed-Coder.
    Infill(("<[fim-suffix]>", SUFFIX, "<[fim-prefix]>", PREFIX, "<[fim-middle]>")),
)


def infill_tokens(model: ServedModel, prefix: str, suffix: str) -> tuple[list[int], frozenset[int]]:
    """The prompt, and the tokens that end its answer. A marker in either text stays text."""
    tokenizer = model.tokenizer
    form = _form_of(model)
    tokens = _opening(tokenizer)
    for piece in form.order:
        if (marker := tokenizer.token_id(piece)) is not None:
            tokens.append(marker)
        else:
            text = prefix if piece == PREFIX else suffix
            tokens += tokenizer.encode_literally(text, continued=piece == SUFFIX)
    ends = map(tokenizer.token_id, (*form.order, *form.ends, "<|endoftext|>"))
    return tokens, frozenset(token for token in ends if token is not None)


def _form_of(model: ServedModel) -> Infill:
    for form in _FORMS:
        markers = set(form.order) - {PREFIX, SUFFIX}
        if None not in map(model.tokenizer.token_id, markers):
            return form
    raise InvalidRequestError(
        f"suffix needs a model that can fill in the middle, and the tokenizer of {model.name} has "
        "no markers for that. Choose a code model, such as Qwen2.5-Coder.",
        "suffix",
    )


def _opening(tokenizer: Tokenizer) -> list[int]:
    """What the tokenizer puts before any text, such as BOS."""
    whole, bare = tokenizer.encode("a"), tokenizer.encode("a", add_special_tokens=False)
    return whole[: whole.index(bare[0])]
