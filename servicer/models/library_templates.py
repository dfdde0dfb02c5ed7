"""Chat prompts that mlx-vlm renders, for the checkpoints that come without a chat template.

Each function returns mlx-lm's TokenizerWrapper, which takes a Python function as a template.
"""

import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from servicer import extra
from servicer.protocol.errors import UnavailableError

_Json = dict[str, Any]

DEEPSEEK_TYPES = ("deepseek_v4", "deepseek_v41")
# Mistral 5's template knows only the efforts low, high and max, and cannot turn reasoning off.
_MISTRAL_EFFORTS = {"none": "low", "minimal": "low", "medium": "high", "xhigh": "max"}


def with_deepseek_template(wrapper: Any, model_type: str) -> Any:
    """Give a DeepSeek V4 or V4.1 tokenizer mlx-vlm's template, unless it has one of its own."""
    if not extra.has_extra():
        if wrapper.has_chat_template:
            return wrapper
        raise UnavailableError(
            f"This {model_type} checkpoint has no chat template, so its prompts need the extra. "
            f"On each Mac, {extra.ADVICE}."
        )
    from mlx_lm.tokenizer_utils import TokenizerWrapper
    from mlx_vlm.models.deepseek_v4 import processing_deepseek_v4 as v4

    tokenizer, eos = wrapper._tokenizer, wrapper.eos_token_ids
    # mlx-vlm's conversions are saved with its placeholder template, which stands for the encoder.
    is_placeholder = wrapper.chat_template == v4.DEFAULT_CHAT_TEMPLATE
    if wrapper.has_chat_template and not is_placeholder:
        return wrapper
    if model_type == "deepseek_v4":
        return TokenizerWrapper(tokenizer, eos_token_ids=eos, chat_template=_render_deepseek_v4)
    from mlx_vlm.models.deepseek_v41 import processing_deepseek_v41 as v41

    tokenizer.chat_template = v41.DEFAULT_CHAT_TEMPLATE
    return TokenizerWrapper(tokenizer, eos_token_ids=eos)


def _render_deepseek_v4(
    messages: list[_Json],
    *,
    tools: Sequence[_Json] | None = None,
    add_generation_prompt: bool = False,
    continue_final_message: bool = False,
    enable_thinking: bool = True,
    reasoning_effort: str | None = None,
    **unused: object,
) -> str:
    from mlx_vlm.models.deepseek_v4 import processing_deepseek_v4 as v4

    roles = [message["role"] for message in messages] + ["assistant"] * add_generation_prompt
    if ("system", "assistant") in itertools.pairwise(roles):
        # The encoder would write no header for that turn. The renderer repairs a refused order.
        raise ValueError("an assistant turn cannot directly follow a system message")
    if continue_final_message:
        messages = [*messages[:-1], {**messages[-1], "wo_eos": True}]
    prompt: str = v4.encode_deepseek_v4_prompt(
        messages, tools, enable_thinking, reasoning_effort, add_generation_prompt
    )
    if add_generation_prompt and messages[-1]["role"] == "assistant":
        # The encoder opens a reply only after a user message or a tool result.
        thinking_header, plain_header = v4.GENERATION_PROMPTS
        prompt += thinking_header if enable_thinking else plain_header
    return prompt


def load_tekken(folder: Path, config: _Json) -> Any:
    """Load a native Mistral folder's tekken.json, with mlx-vlm's template for Mistral 5."""
    from mlx_lm.tokenizer_utils import TokenizerWrapper
    from mlx_vlm.models.mistral5.processing_mistral5 import load_processor

    tokenizer = load_processor(folder, config).tokenizer
    tokenizer.add_bos_token = True  # for plain prompts, since the template writes its own
    # The template escapes markers with a character that the normalizer removes. Prefix boundaries
    # need a prompt's text to equal its tokens' bytes, and the renderer escapes markers itself, so
    # that character is removed right after rendering instead.
    backend = tokenizer.backend_tokenizer
    unescape = backend.normalizer.normalize_str
    backend.normalizer = None

    def render(messages: list[_Json], *, reasoning_effort: str = "", **options: Any) -> str:
        if not reasoning_effort and options.get("enable_thinking") is False:
            reasoning_effort = "none"
        effort = _MISTRAL_EFFORTS.get(reasoning_effort, reasoning_effort)
        rendered = tokenizer.apply_chat_template(
            messages, tokenize=False, reasoning_effort=effort, **options
        )
        return str(unescape(rendered))

    return TokenizerWrapper(tokenizer, chat_template=render)
