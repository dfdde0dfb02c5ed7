"""Turns what a client wrote into a Prompt, without blocking the event loop."""

import asyncio
import functools
from collections.abc import Mapping, Sequence
from typing import Any

from servicer import limits
from servicer.errors import ContextLengthError, InvalidRequestError
from servicer.models.catalog import ServedModel
from servicer.requests.call import Prompt
from servicer.text.boundaries import find_boundaries
from servicer.text.fields import Json, expect
from servicer.text.grammar import Thinking, write_grammar
from servicer.text.grammar_check import check_grammar
from servicer.text.markup import ANSWER, OPENING, REASONING, Markup, chat_exits
from servicer.text.messages import read_messages
from servicer.text.template import Chat, template_of
from servicer.text.tokenizer import SLICE_CHARACTERS
from servicer.text.tools import Toolset, read_tools
from servicer.text.transcriber import MarkupTranscriber

# A text of more characters than this for each token of context is counted before it is encoded.
LIKELY_CHARACTERS_PER_TOKEN = 4
# Such a count settles the matter when it is this many times the context.
ESTIMATE_MARGIN = 1.1


async def text_prompt(
    model: ServedModel,
    prompt: str | Sequence[int],
    *,
    stop: Sequence[str] = (),
    json_schema: Json | None = None,
) -> Prompt:
    """A prompt to continue as it stands. Its output is text with no markup read from it."""
    stops = _read_stop(stop)
    if json_schema is not None:
        expect(json_schema, dict, "json_schema")

    def prepare() -> Prompt:
        tokens = _encode(model, prompt) if isinstance(prompt, str) else _read_token_ids(prompt)
        grammar = None
        if json_schema is not None:
            grammar = write_grammar(model, schema=json_schema, tools=Toolset())
        if model.optional_tokenizer is None and not stops:
            return Prompt(tokens)
        transcriber = functools.partial(MarkupTranscriber, model.tokenizer, Markup(), stops)
        return Prompt(tokens, grammar=grammar, transcriber=transcriber)

    prepared = await asyncio.to_thread(prepare)
    if prepared.grammar:
        await check_grammar(model, prepared.grammar, "json_schema")
    return prepared


async def chat_prompt(
    model: ServedModel,
    messages: list[Json],
    *,
    stop: Sequence[str] = (),
    json_schema: Json | None = None,
    tools: list[Json] | None = None,
    tool_choice: str | Json | None = None,
    parallel_tool_calls: bool = True,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    add_generation_prompt: bool = True,
    continue_final_message: bool = False,
) -> Prompt:
    """The prompt for a reply to `messages`. Messages and tools have OpenAI's chat form."""
    stops = _read_stop(stop)
    if json_schema is not None:
        expect(json_schema, dict, "json_schema")

    def prepare() -> Prompt:
        toolset = read_tools(tools, tool_choice, parallel=parallel_tool_calls)
        template = template_of(model.tokenizer)
        chat = Chat(
            *template.adapt(read_messages(messages), toolset.definitions),
            _read_variables(chat_template_kwargs),
            add_generation_prompt and not continue_final_message,
            continue_final_message,
        )
        rendered = template.render(chat)
        _refuse_if_far_too_long(model, rendered)
        tokens = template.encode(chat, rendered)
        thinking = _thinking(model.tokenizer.wrapper, chat, rendered)
        grammar = None
        if json_schema is not None or toolset.required or toolset.strict:
            grammar = write_grammar(
                model,
                schema=json_schema,
                tools=toolset,
                tool_format=template.tool_format,
                thinking=thinking,
            )
        markup = _markup(
            model, chat, toolset, thinking, json=json_schema is not None, constrained=bool(grammar)
        )
        return Prompt(
            tokens,
            find_boundaries(model.tokenizer, template, chat, rendered, tokens),
            grammar,
            functools.partial(MarkupTranscriber, model.tokenizer, markup, stops),
        )

    prepared = await asyncio.to_thread(prepare)
    if prepared.grammar:
        param = "tools" if json_schema is None else "json_schema"
        await check_grammar(model, prepared.grammar, param)
    return prepared


async def count_chat_tokens(
    model: ServedModel,
    messages: list[Json],
    *,
    tools: list[Json] | None = None,
    tool_choice: str | Json | None = None,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    continue_final_message: bool = False,
) -> int:
    """The length of the prompt that `chat_prompt` makes, even if the model cannot hold it."""

    def count() -> int:
        toolset = read_tools(tools, tool_choice, parallel=True)
        template = template_of(model.tokenizer)
        chat = Chat(
            *template.adapt(read_messages(messages), toolset.definitions),
            _read_variables(chat_template_kwargs),
            not continue_final_message,
            continue_final_message,
        )
        rendered = template.render(chat)
        if _is_long(model, rendered):
            estimate = model.tokenizer.estimate_length(rendered)
            if estimate >= ESTIMATE_MARGIN * model.facts.context_length:
                return estimate
        return len(template.encode(chat, rendered))

    return await asyncio.to_thread(count)


def _markup(
    model: ServedModel,
    chat: Chat,
    tools: Toolset,
    thinking: Thinking | None,
    *,
    json: bool,
    constrained: bool,
) -> Markup:
    tokenizer = model.tokenizer
    tool_format = template_of(tokenizer).tool_format
    if thinking and not thinking.start:
        first_section = REASONING
    elif chat.continue_final_message and not constrained:
        first_section = ANSWER
    else:
        first_section = (not constrained and tokenizer.wrapper.response_initial_state) or OPENING
    exits = chat_exits(
        tokenizer.wrapper,
        tool_format if tools.allowed else None,
        json_answer=json,
        constrained=constrained,
    )
    drop_first_space = tokenizer.is_sentencepiece and not chat.continue_final_message
    return Markup(first_section, exits, tools, tool_format, drop_first_space)


def _thinking(wrapper: Any, chat: Chat, rendered: str) -> Thinking | None:
    """The markers of the thought that the reply may still have."""
    if not wrapper.has_thinking:
        return None
    start, end = wrapper.think_start, wrapper.think_end
    if chat.continue_final_message:
        begun = chat.messages[-1]["content"]
        return Thinking("", end) if begun.rfind(start) > begun.rfind(end) else None
    tail = rendered[-256:].rstrip()
    if tail.endswith(start):
        return Thinking("", end)
    if tail.endswith(end) or chat.variables.get("enable_thinking") is False:
        return None
    return Thinking(start, end)


def _encode(model: ServedModel, text: str) -> list[int]:
    if not text:
        raise InvalidRequestError("The prompt is empty.", "prompt")
    _refuse_if_far_too_long(model, text)
    bos = model.tokenizer.wrapper.bos_token
    return model.tokenizer.encode(text, add_special_tokens=not (bos and text.startswith(bos)))


def _is_long(model: ServedModel, text: str) -> bool:
    likely = LIKELY_CHARACTERS_PER_TOKEN * model.facts.context_length
    return len(text) > max(likely, SLICE_CHARACTERS)


def _refuse_if_far_too_long(model: ServedModel, text: str) -> None:
    """Encoding takes a hundred times a text's size in memory, so a hopeless one is spared it."""
    if not _is_long(model, text):
        return
    context = model.facts.context_length
    count = model.tokenizer.estimate_length(text, give_up_at=ESTIMATE_MARGIN * context)
    if count >= ESTIMATE_MARGIN * context:
        raise ContextLengthError(
            f"The prompt is too long: {count} tokens > {context - 1} maximum, and counting "
            f"stopped there. The model's maximum context length is {context} tokens.",
            "prompt",
        )


def _read_token_ids(prompt: object) -> list[int]:
    if isinstance(prompt, list | tuple | range) and all(type(token) is int for token in prompt):
        return list(prompt)
    raise InvalidRequestError("A prompt must be a string or an array of token ids.", "prompt")


def _read_variables(variables: Mapping[str, Any] | None) -> Mapping[str, Any]:
    return {} if variables is None else expect(variables, dict, "chat_template_kwargs")


def _read_stop(stop: object) -> tuple[str, ...]:
    strings = [stop] if isinstance(stop, str) else stop or ()
    if not isinstance(strings, list | tuple):
        raise InvalidRequestError("stop must be a string or an array of strings.", "stop")
    limits.require_at_most(len(strings), limits.STOP_STRINGS, "stop strings", "stop")
    for index, string in enumerate(strings):
        length = len(expect(string, str, f"stop[{index}]"))
        limits.require_at_most(
            length, limits.STOP_STRING_CHARACTERS, "characters in a stop string", "stop"
        )
    return tuple(filter(None, strings))
