"""Helpers that test which outputs a prompt's grammar allows."""

import functools
import re

from servicer.processing.prompts import chat_prompt
from servicer.processing.structured_output.grammar import grammar_vocabulary
from servicer.processing.structured_output.matcher import new_matcher
from tests.support.bodies import HELLO
from tests.support.tiny_models import EOS


@functools.lru_cache(maxsize=1)
def _compiled(vocabulary, grammar):
    return new_matcher(vocabulary, grammar)


def accepts(model, grammar, output):
    """Whether the grammar accepts the output, a text or tokens, as complete."""
    matcher = _compiled(grammar_vocabulary(model), grammar).deep_copy()
    tokens = model.tokenizer.encode(output) if isinstance(output, str) else output
    return matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()


async def allows(model, **options):
    """Return a predicate that tests an output against the grammar of a chat with these options."""
    prompt = await chat_prompt(model, HELLO, **options)
    return lambda output: accepts(model, prompt.grammar, output)


def sample_output(model, grammar, rng, *, prefer="", limit=None):
    """Sample a random output that the grammar allows. Return None if it exceeds `limit` tokens.

    Characters in `prefer` are chosen where possible. An output that opens a reasoning block is
    started again, because random reasoning would seldom end.
    """
    start = _compiled(grammar_vocabulary(model), grammar)
    tokens = []
    preferred = {EOS, *(model.tokenizer.encode(character)[0] for character in prefer)}
    matcher = start.deep_copy()
    while tokens[-1:] != [EOS]:
        if len(tokens) == limit:
            return None
        allowed = [token for token, bias in enumerate(matcher.compute_logit_bias()) if bias]
        assert not matcher.is_error(), (model.tokenizer.decode(tokens), matcher.get_error())
        tokens.append(rng.choice([t for t in allowed if t in preferred and prefer] or allowed))
        assert matcher.consume_token(tokens[-1]), matcher.get_error()
        if re.search("think|thought|analysis|=self", model.tokenizer.decode(tokens[:24]).lower()):
            matcher = start.deep_copy()
            tokens = []
    return tokens[:-1]
