"""Turns a client's text or chat messages into a tokenized Prompt, off the event loop."""

import asyncio
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from servicer.models.tokenizer import SLICE_CHARACTERS
from servicer.processing.chat.boundaries import find_boundaries
from servicer.processing.chat.chat_format import ThinkingOptions, section_after
from servicer.processing.chat.content import ImagePart
from servicer.processing.chat.digest import ChatDigest, digest_chat
from servicer.processing.chat.messages import read_messages
from servicer.processing.chat.template import TemplateInput, replace_image_markers
from servicer.processing.chat.tools import Toolset, read_tools
from servicer.processing.fields import Json, expect
from servicer.processing.ignored import Ignored
from servicer.processing.infill import infill_tokens
from servicer.processing.multimodal.images import ProcessedImage, expand_image_tokens, read_images
from servicer.processing.output_parsers.markup import OutputSection, ParserConfig, TemplateSpacing
from servicer.processing.output_parsers.parser import MarkupOutputParser
from servicer.processing.output_parsers.parts import OutputParser
from servicer.processing.served_model import ServedModel
from servicer.processing.structured_output.compile_check import check_grammar
from servicer.processing.structured_output.constraints import Constraint, Regex
from servicer.processing.structured_output.enforcing import (
    enforceable_answer,
    enforceable_arguments,
)
from servicer.processing.structured_output.grammar import (
    ReasoningRule,
    ReplyRules,
    reply_grammar,
    text_grammar,
)
from servicer.protocol import limits
from servicer.protocol.backend import PoolingInputs
from servicer.protocol.errors import ContextLengthError, InvalidRequestError
from servicer.protocol.images import ImageInput

# If a text has more characters than this per token of context, its token count is estimated before
# it is encoded.
LIKELY_CHARACTERS_PER_TOKEN = 4
# An estimate of at least this many times the context length proves that a text is too long.
ESTIMATE_MARGIN = 1.1
DEFAULT_THINKING = ThinkingOptions()

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Prompt:
    """A tokenized prompt, with what is needed to constrain and to parse its output."""

    tokens: Sequence[int]
    # See GenerateRequest for these two.
    boundaries: Sequence[int] = ()
    grammar: str | None = None
    # Creates the output parser of one choice, given min_tokens. With None, the output is token ids
    # only.
    output_parser: Callable[[int], OutputParser] | None = None
    # Tokens that end the output, in addition to the model's EOS tokens.
    stop_token_ids: frozenset[int] = frozenset()
    ignored: Sequence[Ignored] = ()
    images: Sequence[ImageInput] = ()
    # Set for an embedding or rerank batch, whose tokens are several inputs end to end.
    inputs: PoolingInputs | None = None
    digest: ChatDigest | None = None


async def text_prompt(
    model: ServedModel,
    prompt: str | Sequence[int],
    *,
    suffix: str = "",
    stop: Sequence[str] = (),
    constraint: Constraint | None = None,
    cache_salt: str = "",
) -> Prompt:
    """Build a completion prompt. Its output is plain text: no reasoning or tool call is parsed."""
    stops = _read_stop(stop)
    ignored: list[Ignored] = []
    enforced = await enforceable_answer(constraint, ignored, cache_salt)

    def prepare() -> Prompt:
        stop_token_ids = frozenset[int]()
        if suffix:
            _refuse_if_far_too_long(model, expect(prompt, str, "prompt") + suffix)
            tokens, stop_token_ids = infill_tokens(model, str(prompt), suffix)
        elif isinstance(prompt, str):
            tokens = _encode(model, prompt)
        else:
            tokens = _read_token_ids(prompt)
        grammar = text_grammar(model, enforced) if enforced else None
        if model.optional_tokenizer is None and not stops:
            return Prompt(tokens)
        output_parser = functools.partial(
            MarkupOutputParser, model.tokenizer, ParserConfig(), stops
        )
        return Prompt(tokens, (), grammar, output_parser, stop_token_ids, ignored)

    prepared = await asyncio.to_thread(prepare)
    if enforced and prepared.grammar:
        await check_grammar(model, prepared.grammar, enforced.param, cache_salt)
    return prepared


async def chat_prompt(
    model: ServedModel,
    messages: list[Json],
    *,
    stop: Sequence[str] = (),
    constraint: Constraint | None = None,
    tools: list[Json] | None = None,
    tool_choice: str | Json | None = None,
    parallel_tool_calls: bool = True,
    thinking: ThinkingOptions = DEFAULT_THINKING,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    add_generation_prompt: bool = True,
    continue_final_message: bool = False,
    stream_calls: bool = False,
    cache_salt: str = "",
) -> Prompt:
    """Build the prompt for a reply to `messages`. Messages and tools are in OpenAI's chat form."""
    stops = _read_stop(stop)
    ignored: list[Ignored] = []

    def prepare(
        given: TemplateInput, images: Mapping[int, ProcessedImage]
    ) -> tuple[Prompt, ParserConfig, ReplyRules]:
        toolset = read_tools(tools, tool_choice, ignored, parallel=parallel_tool_calls)
        renderer = model.chat.renderer
        requested = replace(
            given,
            tools=toolset.definitions,
            variables=_variables(model, thinking, chat_template_kwargs),
            add_generation_prompt=add_generation_prompt and not continue_final_message,
            continue_final_message=continue_final_message,
        )
        chat, rendered = renderer.prompt(requested)
        _refuse_if_far_too_long(model, rendered, chat_cache_salt=cache_salt)
        tokens = renderer.template.encode(rendered, cache_salt)
        parser_config = replace(
            _parser_config(model, requested, toolset, rendered), stream_calls=stream_calls
        )
        if thinking.budget is not None:
            parser_config = _with_reasoning_budget(model, parser_config, thinking.budget)
        thinks_anyway = parser_config.begins_in == "reasoning" or model.chat.format.channels
        if thinking.on is False and thinks_anyway:
            ignored.append(Ignored("thinking off", "this model always thinks"))
        boundaries = find_boundaries(renderer.template, chat, rendered, tokens)
        image_inputs: list[ImageInput] = []
        if images:
            shown = [images[number] for number in renderer.template.order_of_images(chat)]
            tokens, boundaries, image_inputs = expand_image_tokens(model, tokens, boundaries, shown)
        digest = digest_chat(requested, {n: image.digest for n, image in images.items()})
        return (
            Prompt(tokens, boundaries, images=image_inputs, digest=digest),
            parser_config,
            _reply_rules(model, chat, parser_config, rendered),
        )

    prompt, parser_config, reply = await _with_chat(
        model, messages, prepare, ignored, cache_salt, has_tools=bool(tools)
    )
    grammar = None
    if constraint or reply.tools.required or reply.tools.strict or reply.tools.restricted:
        grammar = await _grammar(model, replace(reply, constraint=constraint), ignored, cache_salt)
        starts = {syntax.start for syntax in reply.syntaxes}
        parser_config = replace(
            parser_config,
            syntaxes=tuple(s for s in parser_config.syntaxes if s.start in starts),
            constrained=True,
            structured_answer=constraint is not None,
        )
    output_parser = functools.partial(MarkupOutputParser, model.tokenizer, parser_config, stops)
    return replace(prompt, grammar=grammar, output_parser=output_parser, ignored=ignored)


async def count_chat_tokens(
    model: ServedModel,
    messages: list[Json],
    *,
    tools: list[Json] | None = None,
    tool_choice: str | Json | None = None,
    thinking: ThinkingOptions = DEFAULT_THINKING,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    continue_final_message: bool = False,
    cache_salt: str = "",
) -> tuple[int, list[Ignored]]:
    """Count the tokens of the prompt that `chat_prompt` builds, even if it exceeds the context.

    The count of a prompt that is far too long is an estimate.
    """
    ignored: list[Ignored] = []

    def count(given: TemplateInput, images: Mapping[int, ProcessedImage]) -> int:
        renderer = model.chat.renderer
        requested = replace(
            given,
            tools=read_tools(tools, tool_choice, ignored).definitions,
            variables=_variables(model, thinking, chat_template_kwargs),
            add_generation_prompt=not continue_final_message,
            continue_final_message=continue_final_message,
        )
        _, rendered = renderer.prompt(requested)
        image_tokens = sum(
            length - 1 for image in images.values() for length in image.placeholder.runs
        )
        if _is_long(model, rendered):
            estimate = renderer.template.token_cache.estimate_length(rendered, cache_salt)
            if estimate >= ESTIMATE_MARGIN * model.facts.context_length:
                return estimate + image_tokens
        return len(renderer.template.encode(rendered, cache_salt)) + image_tokens

    total = await _with_chat(model, messages, count, ignored, cache_salt, has_tools=bool(tools))
    return total, ignored


async def _with_chat(
    model: ServedModel,
    given: list[Json],
    use: Callable[[TemplateInput, Mapping[int, ProcessedImage]], T],
    ignored: list[Ignored],
    cache_salt: str,
    *,
    has_tools: bool,
) -> T:
    """Validate the messages and call `use` on them, in a thread.

    Without images this takes one trip to the thread. With images, it returns to the event loop in
    between to load them.
    """

    def read() -> tuple[TemplateInput, list[ImagePart], T | None]:
        messages, positions, image_parts = read_messages(given, ignored, model, has_tools=has_tools)
        chat = TemplateInput(messages, positions=positions)
        return chat, image_parts, None if image_parts else use(chat, {})

    chat, image_parts, result = await asyncio.to_thread(read)
    if result is not None:
        return result
    loaded = await read_images(model, image_parts, ignored, cache_salt)

    def use_with_images() -> T:
        assert model.vision_processor
        notes = {number: note for number, note in loaded.items() if isinstance(note, str)}
        images = {n: image for n, image in loaded.items() if isinstance(image, ProcessedImage)}
        texts = [images[n].placeholder.text if n in images else "" for n in range(len(loaded))]
        with_image_notes = [
            {**message, "content": replace_image_markers(message["content"], notes)}
            for message in chat.messages
        ]
        return use(
            replace(
                chat,
                messages=with_image_notes,
                images=texts,
                image_placeholder=model.vision_processor.family.placeholder,
            ),
            images,
        )

    return await asyncio.to_thread(use_with_images)


async def _grammar(
    model: ServedModel, reply: ReplyRules, ignored: list[Ignored], cache_salt: str
) -> str:
    """Build the grammar of a reply, and check that it compiles."""
    regex = reply.constraint
    if isinstance(regex, Regex):
        # Check the regex by itself. After the reasoning, a regex that matches nothing would fail
        # only in the middle of the reply.
        regex_grammar = await asyncio.to_thread(text_grammar, model, regex)
        await check_grammar(model, regex_grammar, regex.param, cache_salt)
    reply = replace(
        reply,
        arguments=await enforceable_arguments(reply.tools, ignored, cache_salt),
        constraint=await enforceable_answer(reply.constraint, ignored, cache_salt),
    )
    grammar = await asyncio.to_thread(reply_grammar, model, reply, ignored)
    param = reply.constraint.param if reply.constraint else "tools"
    await check_grammar(model, grammar, param, cache_salt)
    return grammar


def _with_reasoning_budget(
    model: ServedModel, parser_config: ParserConfig, budget: int
) -> ParserConfig:
    closers = tuple(
        tuple(model.tokenizer.encode(closer, add_special_tokens=False))
        for closer in model.chat.closers(may_call=bool(parser_config.tools.allowed))
    )
    return replace(parser_config, reasoning_budget=budget, closers=closers)


def _variables(
    model: ServedModel, thinking: ThinkingOptions, given: Mapping[str, Any] | None
) -> Json:
    variables = {} if given is None else expect(given, dict, "chat_template_kwargs")
    return model.chat.variables(model.config.chat_template_kwargs, thinking, variables)


def _parser_config(
    model: ServedModel, requested: TemplateInput, tools: Toolset, rendered: str
) -> ParserConfig:
    format = model.chat.format
    begins_in: OutputSection = section_after(format, rendered)
    if requested.continue_final_message:
        partial_reply = requested.messages[-1]["content"].lstrip()
        opener, closer = format.reasoning_markers or ("", "")
        is_open = partial_reply.startswith(opener) and closer not in partial_reply
        begins_in = "reasoning" if is_open else "text"
    calls = (call for message in requested.messages for call in message.get("tool_calls", ()))
    # Reasoning that we write into the text is rendered again only in a turn with tool calls.
    # Without tools, its white space cannot affect the prefix cache.
    ignores_spacing = model.chat.renderer.behaviour.reasoning == "text" and not tools.allowed
    return ParserConfig(
        format,
        begins_in,
        TemplateSpacing() if ignores_spacing else model.chat.spacing,
        tools,
        model.chat.syntaxes if tools.allowed else (),
        used_ids=frozenset(call["id"] for call in calls),
        on_late_id=model.chat.renderer.note_late_id,
        drop_first_space=model.tokenizer.is_sentencepiece and not requested.continue_final_message,
    )


def _reply_rules(
    model: ServedModel, chat: TemplateInput, parser_config: ParserConfig, rendered: str
) -> ReplyRules:
    format = model.chat.format
    continues_answer = parser_config.begins_in == "text"
    markers = format.reasoning_markers
    is_closed = markers is None or rendered.rstrip().endswith(markers[1])
    # A model with channels cannot turn reasoning off.
    is_off = chat.variables.get("enable_thinking") is False and not format.channels
    reasoning: ReasoningRule
    if parser_config.begins_in == "reasoning":
        reasoning = "open"
    elif continues_answer or is_closed or is_off:
        reasoning = "no"
    else:
        reasoning = "allowed"
    return ReplyRules(
        format,
        model.chat.renderer.behaviour.syntax,
        parser_config.tools,
        reasoning,
        continues_answer,
    )


def _encode(model: ServedModel, text: str) -> list[int]:
    if not text:
        raise InvalidRequestError("The prompt is empty.", "prompt")
    _refuse_if_far_too_long(model, text)
    bos = model.tokenizer.wrapper.bos_token
    return model.tokenizer.encode(text, add_special_tokens=not (bos and text.startswith(bos)))


def _is_long(model: ServedModel, text: str) -> bool:
    likely = LIKELY_CHARACTERS_PER_TOKEN * model.facts.context_length
    return len(text) > max(likely, SLICE_CHARACTERS)


def _refuse_if_far_too_long(
    model: ServedModel, text: str, *, chat_cache_salt: str | None = None
) -> None:
    """Refuse a text that clearly exceeds the context, without encoding all of it.

    Encoding takes a hundred times the text's size in memory. A chat prompt, which is given with its
    cache salt, is counted through the token cache.
    """
    if not _is_long(model, text):
        return
    context = model.facts.context_length
    too_many = ESTIMATE_MARGIN * context
    if chat_cache_salt is None:
        count = model.tokenizer.estimate_length(text, give_up_at=too_many)
    else:
        cache = model.chat.renderer.template.token_cache
        count = cache.estimate_length(text, chat_cache_salt, give_up_at=too_many)
    if count >= too_many:
        raise ContextLengthError(
            f"The prompt is too long: {count} tokens > {context - 1} maximum, and counting "
            f"stopped there. The model's maximum context length is {context} tokens.",
            "prompt",
        )


def _read_token_ids(prompt: object) -> list[int]:
    if isinstance(prompt, list | tuple | range) and all(type(token) is int for token in prompt):
        return list(prompt)
    raise InvalidRequestError("A prompt must be a string or an array of token ids.", "prompt")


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
