"""Asks a prompt's grammar what it allows."""

import functools
import re

from servicer.processing.prompts import chat_prompt
from servicer.processing.structured_output.grammar import grammar_vocabulary
from servicer.processing.structured_output.matcher import new_matcher
from tests.support.tiny_models import EOS

HELLO = [{"role": "user", "content": "hello"}]


@functools.lru_cache(maxsize=1)
def _compiled(vocabulary, grammar):
    return new_matcher(vocabulary, grammar)


def accepts(model, grammar, output):
    matcher = _compiled(grammar_vocabulary(model), grammar).deep_copy()
    tokens = model.tokenizer.encode(output) if isinstance(output, str) else output
    return matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()


async def allows(model, **options):
    prompt = await chat_prompt(model, HELLO, **options)
    return lambda output: accepts(model, prompt.grammar, output)


def walk(model, grammar, pick, *, prefer="", limit=None):
    """Any output that the grammar allows, or None if it is longer than `limit`.

    A thought is not begun, as it would seldom end.
    """
    start, tokens = _compiled(grammar_vocabulary(model), grammar), []
    liked = {EOS, *(model.tokenizer.encode(character)[0] for character in prefer)}
    matcher = start.deep_copy()
    while tokens[-1:] != [EOS]:
        if len(tokens) == limit:
            return None
        allowed = [token for token, bias in enumerate(matcher.compute_logit_bias()) if bias]
        assert not matcher.is_error(), (model.tokenizer.decode(tokens), matcher.get_error())
        tokens.append(pick.choice([t for t in allowed if t in liked and prefer] or allowed))
        assert matcher.consume_token(tokens[-1]), matcher.get_error()
        if re.search("think|thought|analysis|=self", model.tokenizer.decode(tokens[:24]).lower()):
            matcher, tokens = start.deep_copy(), []
    return tokens[:-1]
