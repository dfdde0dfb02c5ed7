"""Turns what a client wrote into a Prompt, without blocking the event loop."""

import asyncio
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from servicer.models.tokenizer import SLICE_CHARACTERS
from servicer.processing.chat.boundaries import find_boundaries
from servicer.processing.chat.chat_format import Thinking, place_after
from servicer.processing.chat.content import ImagePart
from servicer.processing.chat.messages import read_messages
from servicer.processing.chat.template import Chat, with_notes
from servicer.processing.chat.tools import Toolset, read_tools
from servicer.processing.fields import Json, expect
from servicer.processing.ignored import Ignored
from servicer.processing.infill import infill_tokens
from servicer.processing.multimodal.images import ReadImage, read_images, spread_out
from servicer.processing.output_parsers.markup import Markup, Place, Spacing
from servicer.processing.output_parsers.parser import MarkupOutputParser
from servicer.processing.output_parsers.parts import OutputParser
from servicer.processing.served_model import ServedModel
from servicer.processing.structured_output.compile_check import check_grammar
from servicer.processing.structured_output.constraints import Constraint, Regex
from servicer.processing.structured_output.enforcing import (
    enforceable_answer,
    enforceable_arguments,
)
from servicer.processing.structured_output.grammar import ReplyRules, reply_grammar, text_grammar
from servicer.protocol import limits
from servicer.protocol.backend import PoolingInputs
from servicer.protocol.errors import ContextLengthError, InvalidRequestError
from servicer.protocol.images import ImageInput

# A text of more characters than this for each token of context is counted before it is encoded.
LIKELY_CHARACTERS_PER_TOKEN = 4
# Such a count settles the matter when it is this many times the context.
ESTIMATE_MARGIN = 1.1
UNSAID = Thinking()

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Prompt:
    tokens: Sequence[int]
    # See TokenRequest for these two.
    boundaries: Sequence[int] = ()
    grammar: str | None = None
    # Makes a reader for each choice, given min_tokens. Without one, the choices are bare tokens.
    output_parser: Callable[[int], OutputParser] | None = None
    # These end the output, beside the model's own.
    stop_token_ids: frozenset[int] = frozenset()
    ignored: Sequence[Ignored] = ()
    images: Sequence[ImageInput] = ()
    inputs: PoolingInputs | None = None


async def text_prompt(
    model: ServedModel,
    prompt: str | Sequence[int],
    *,
    suffix: str = "",
    stop: Sequence[str] = (),
    constraint: Constraint | None = None,
    cache_salt: str = "",
) -> Prompt:
    """A prompt to continue as it stands. Its output is text with no markup read from it."""
    stops = _read_stop(stop)
    ignored: list[Ignored] = []
    enforced = await enforceable_answer(constraint, ignored, cache_salt)

    def prepare() -> Prompt:
        ends = frozenset[int]()
        if suffix:
            _refuse_if_far_too_long(model, expect(prompt, str, "prompt") + suffix)
            tokens, ends = infill_tokens(model, str(prompt), suffix)
        else:
            tokens = _encode(model, prompt) if isinstance(prompt, str) else _read_token_ids(prompt)
        grammar = text_grammar(model, enforced) if enforced else None
        if model.optional_tokenizer is None and not stops:
            return Prompt(tokens)
        output_parser = functools.partial(MarkupOutputParser, model.tokenizer, Markup(), stops)
        return Prompt(tokens, (), grammar, output_parser, ends, ignored)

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
    thinking: Thinking = UNSAID,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    add_generation_prompt: bool = True,
    continue_final_message: bool = False,
    stream_calls: bool = False,
    cache_salt: str = "",
) -> Prompt:
    """The prompt for a reply to `messages`. Messages and tools have OpenAI's chat form."""
    stops = _read_stop(stop)
    ignored: list[Ignored] = []

    def prepare(given: Chat, images: Mapping[int, ReadImage]) -> tuple[Prompt, Markup, ReplyRules]:
        toolset = read_tools(tools, tool_choice, ignored, parallel=parallel_tool_calls)
        renderer = model.chat.renderer
        asked = replace(
            given,
            tools=toolset.definitions,
            variables=_variables(model, thinking, chat_template_kwargs),
            add_generation_prompt=add_generation_prompt and not continue_final_message,
            continue_final_message=continue_final_message,
        )
        chat, rendered = renderer.prompt(asked)
        _refuse_if_far_too_long(model, rendered)
        tokens = renderer.template.encode(rendered)
        markup = replace(_markup(model, asked, toolset, rendered), stream_calls=stream_calls)
        if thinking.budget is not None:
            markup = _with_budget(model, markup, thinking.budget)
        thinks_anyway = markup.begins_in == "thought" or model.chat.format.channels
        if thinking.on is False and thinks_anyway:
            ignored.append(Ignored("thinking off", "this model always thinks"))
        boundaries = find_boundaries(renderer.template, chat, rendered, tokens)
        placed: list[ImageInput] = []
        if images:
            shown = [images[number] for number in renderer.template.order_of_images(chat)]
            tokens, boundaries, placed = spread_out(model, tokens, boundaries, shown)
        return (
            Prompt(tokens, boundaries, images=placed),
            markup,
            _reply_rules(model, chat, markup, rendered),
        )

    prompt, markup, reply = await _with_chat(
        model, messages, prepare, ignored, cache_salt, has_tools=bool(tools)
    )
    grammar = None
    if constraint or reply.tools.required or reply.tools.strict or reply.tools.restricted:
        grammar = await _grammar(model, replace(reply, constraint=constraint), ignored, cache_salt)
        starts = {syntax.start for syntax in reply.syntaxes}
        markup = replace(
            markup,
            syntaxes=tuple(s for s in markup.syntaxes if s.start in starts),
            constrained=True,
            formal_answer=constraint is not None,
        )
    output_parser = functools.partial(MarkupOutputParser, model.tokenizer, markup, stops)
    return replace(prompt, grammar=grammar, output_parser=output_parser, ignored=ignored)


async def count_chat_tokens(
    model: ServedModel,
    messages: list[Json],
    *,
    tools: list[Json] | None = None,
    tool_choice: str | Json | None = None,
    thinking: Thinking = UNSAID,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    continue_final_message: bool = False,
    cache_salt: str = "",
) -> tuple[int, list[Ignored]]:
    """The length of the prompt that `chat_prompt` makes, even if the model cannot hold it."""
    ignored: list[Ignored] = []

    def count(given: Chat, images: Mapping[int, ReadImage]) -> int:
        renderer = model.chat.renderer
        asked = replace(
            given,
            tools=read_tools(tools, tool_choice, ignored).definitions,
            variables=_variables(model, thinking, chat_template_kwargs),
            add_generation_prompt=not continue_final_message,
            continue_final_message=continue_final_message,
        )
        _, rendered = renderer.prompt(asked)
        of_images = sum(length - 1 for image in images.values() for length in image.spelling.runs)
        if _is_long(model, rendered):
            estimate = model.tokenizer.estimate_length(rendered)
            if estimate >= ESTIMATE_MARGIN * model.facts.context_length:
                return estimate + of_images
        return len(renderer.template.encode(rendered)) + of_images

    return await _with_chat(
        model, messages, count, ignored, cache_salt, has_tools=bool(tools)
    ), ignored


async def _with_chat(
    model: ServedModel,
    given: list[Json],
    use: Callable[[Chat, Mapping[int, ReadImage]], T],
    ignored: list[Ignored],
    cache_salt: str,
    *,
    has_tools: bool,
) -> T:
    """Read the messages and `use` them, in a thread. Only images take a return to the loop."""

    def read() -> tuple[list[Json], list[ImagePart], T | None]:
        messages, pictures = read_messages(given, ignored, model, has_tools=has_tools)
        return messages, pictures, None if pictures else use(Chat(messages), {})

    messages, pictures, result = await asyncio.to_thread(read)
    if result is not None:
        return result
    found = await read_images(model, pictures, ignored, cache_salt)

    def use_with_images() -> T:
        assert model.vision_processor
        notes = {number: note for number, note in found.items() if isinstance(note, str)}
        images = {n: image for n, image in found.items() if isinstance(image, ReadImage)}
        texts = [images[n].spelling.text if n in images else "" for n in range(len(found))]
        noted = [
            {**message, "content": with_notes(message["content"], notes)} for message in messages
        ]
        return use(
            Chat(noted, images=texts, image_placeholder=model.vision_processor.family.placeholder),
            images,
        )

    return await asyncio.to_thread(use_with_images)


async def _grammar(
    model: ServedModel, reply: ReplyRules, ignored: list[Ignored], cache_salt: str
) -> str:
    if isinstance(regex := reply.constraint, Regex):
        # Behind a thought, one that matches nothing would show only in the middle of the reply.
        alone = await asyncio.to_thread(text_grammar, model, regex)
        await check_grammar(model, alone, regex.param, cache_salt)
    reply = replace(
        reply,
        arguments=await enforceable_arguments(reply.tools, ignored, cache_salt),
        constraint=await enforceable_answer(reply.constraint, ignored, cache_salt),
    )
    grammar = await asyncio.to_thread(reply_grammar, model, reply, ignored)
    param = reply.constraint.param if reply.constraint else "tools"
    await check_grammar(model, grammar, param, cache_salt)
    return grammar


def _with_budget(model: ServedModel, markup: Markup, budget: int) -> Markup:
    closers = tuple(
        tuple(model.tokenizer.encode(closer, add_special_tokens=False))
        for closer in model.chat.closers(may_call=bool(markup.tools.allowed))
    )
    return replace(markup, thought_budget=budget, closers=closers)


def _variables(model: ServedModel, thinking: Thinking, given: Mapping[str, Any] | None) -> Json:
    variables = {} if given is None else expect(given, dict, "chat_template_kwargs")
    return model.chat.variables(model.config.chat_template_kwargs, thinking, variables)


def _markup(model: ServedModel, asked: Chat, tools: Toolset, rendered: str) -> Markup:
    format = model.chat.format
    begins_in: Place = place_after(format, rendered)
    if asked.continue_final_message:
        begun = asked.messages[-1]["content"].lstrip()
        opener, closer = format.thought or ("", "")
        begins_in = "thought" if begun.startswith(opener) and closer not in begun else "text"
    calls = (call for message in asked.messages for call in message.get("tool_calls", ()))
    # Such a thought is shown again only beside a call, so its white space matters only there.
    is_loose = model.chat.renderer.habits.reasoning == "text" and not tools.allowed
    return Markup(
        format,
        begins_in,
        Spacing() if is_loose else model.chat.spacing,
        tools,
        model.chat.syntaxes if tools.allowed else (),
        used_ids=frozenset(call["id"] for call in calls),
        on_late_id=model.chat.renderer.note_late_id,
        drop_first_space=model.tokenizer.is_sentencepiece and not asked.continue_final_message,
    )


def _reply_rules(model: ServedModel, chat: Chat, markup: Markup, rendered: str) -> ReplyRules:
    format, has_begun = model.chat.format, markup.begins_in == "text"
    is_closed = format.thought is None or rendered.rstrip().endswith(format.thought[1])
    # A model with channels has no way not to think.
    is_off = chat.variables.get("enable_thinking") is False and not format.channels
    return ReplyRules(
        format,
        model.chat.renderer.habits.syntax,
        markup.tools,
        "open"
        if markup.begins_in == "thought"
        else ("no" if has_begun or is_closed or is_off else "allowed"),
        has_begun,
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
