"""The token cache: the same tokens as without it, for less work, in each cache scope."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import tokenizers
from mlx_lm.tokenizer_utils import TokenizerWrapper
from tokenizers import AddedToken, models, normalizers, pre_tokenizers, trainers
from transformers import ByT5Tokenizer, PreTrainedTokenizerFast
from transformers.utils.chat_template_utils import encode_marked_chat, mark_control_tokens

from servicer.models.tokenizer import Tokenizer
from servicer.processing.chat import token_cache
from servicer.processing.chat.token_cache import SEGMENT_CHARACTERS, TokenCache
from servicer.processing.prompts import chat_prompt, count_chat_tokens
from tests.support.text_models import text_model
from tests.support.tiny_models import CORPUS

PIPELINES = {
    "byte-level": (None, pre_tokenizers.ByteLevel(add_prefix_space=False)),
    "byte-level with a prefix space": (normalizers.NFC(), pre_tokenizers.ByteLevel()),
    "metaspace first": (None, pre_tokenizers.Metaspace(prepend_scheme="first", split=False)),
    "metaspace always": (normalizers.NFKC(), pre_tokenizers.Metaspace(prepend_scheme="always")),
    "prepending normaliser": (
        normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]),
        None,
    ),
    "stripping normaliser": (
        normalizers.Sequence([normalizers.Strip(), normalizers.Lowercase()]),
        pre_tokenizers.Metaspace(prepend_scheme="first"),
    ),
}
# Each special token's options. The first four are safe to cut at.
SPECIAL = {
    "</s>": {},
    "<left>": {"lstrip": True},
    "<right>": {"rstrip": True},
    "<both>": {"lstrip": True, "rstrip": True},
    "<word>": {"single_word": True},
    "<normalised>": {"normalized": True},
    "<inner>": {},
    "[overlapped]": {},
    "%%": {},
    " <spaced>": {},
}
ADDED = ["a<inner>b", "a[over", "\n\n"]
FRAGMENTS = [
    *SPECIAL,
    *ADDED,
    *CORPUS.split()[:8],
    *["a", "b", "%", "<", "lapped]", " ", " ", "  ", "\n", "\u0301", "é", "ﬁ", "語", "\ud800"],
]


class RewritingTokenizer(PreTrainedTokenizerFast):
    def encode(self, text, **options):
        return super().encode(text.replace("</s> ", " "), **options)


def fast_tokenizer(pipeline, kind=PreTrainedTokenizerFast, **options):
    backend = tokenizers.Tokenizer(models.BPE(unk_token="<unk>"))
    backend.normalizer, backend.pre_tokenizer = PIPELINES[pipeline]
    trainer = trainers.BpeTrainer(vocab_size=300, special_tokens=["<unk>"], show_progress=False)
    backend.train_from_iterator([CORPUS, "<>/[]%"], trainer)
    backend.add_special_tokens(
        [AddedToken(text, **{"normalized": False, **flags}) for text, flags in SPECIAL.items()]
    )
    backend.add_tokens([AddedToken(text, normalized=False) for text in ADDED])
    return kind(tokenizer_object=backend, eos_token="</s>", **options)


def wrapped(tokenizer):
    return Tokenizer(TokenizerWrapper(tokenizer))


def record_encoded(monkeypatch):
    """Return a list that receives each text that a fast tokenizer encodes from now on."""
    texts = []
    encode = PreTrainedTokenizerFast._encode_plus

    def recording(self, text, **options):
        texts.append(text)
        return encode(self, text, **options)

    monkeypatch.setattr(PreTrainedTokenizerFast, "_encode_plus", recording)
    return texts


def check_random_texts(tokenizer, monkeypatch):
    cache, generator = TokenCache(tokenizer), random.Random(0)
    for _ in range(150):
        monkeypatch.setattr(token_cache, "SEGMENT_CHARACTERS", generator.randint(1, 30))
        text = ""
        for _ in range(3):
            text += "".join(generator.choices(FRAGMENTS, k=generator.randrange(25)))
            whole = tokenizer.encode(text, add_special_tokens=False)
            assert cache.encode(text, "") == whole, ascii(text)
            assert cache.estimate_length(text, "") == len(whole)


@pytest.mark.parametrize("pipeline", PIPELINES)
def test_segments_give_the_tokens_of_the_whole_text(pipeline, monkeypatch):
    tokenizer = fast_tokenizer(pipeline)
    assert set(token_cache._separators(tokenizer)) == {"<unk>", *list(SPECIAL)[:4]}
    check_random_texts(wrapped(tokenizer), monkeypatch)


@pytest.mark.parametrize(
    "make",
    [
        ByT5Tokenizer,
        lambda: fast_tokenizer("byte-level", RewritingTokenizer),
        lambda: fast_tokenizer("byte-level", split_special_tokens=True),
    ],
    ids=["written in Python", "with its own encode", "splitting special tokens"],
)
def test_an_unusual_tokenizer_is_given_the_whole_text(make, monkeypatch):
    tokenizer = make()
    assert token_cache._separators(tokenizer) == []
    check_random_texts(wrapped(tokenizer), monkeypatch)


@pytest.mark.parametrize("pipeline", PIPELINES)
def test_quoted_special_tokens_are_encoded_as_without_the_cache(pipeline, monkeypatch):
    monkeypatch.setattr(token_cache, "SEGMENT_CHARACTERS", 5)
    tokenizer, generator = fast_tokenizer(pipeline), random.Random(0)
    cache = TokenCache(wrapped(tokenizer))
    caching = token_cache.CachingTokenizer(cache, "")
    quoted = mark_control_tokens("</s>", cache._separator)
    for _ in range(100):
        text = "".join(generator.choices([*FRAGMENTS[:-1], quoted, quoted], k=40))
        assert encode_marked_chat(caching, text) == encode_marked_chat(tokenizer, text)


def conversation(count, characters, ending=""):
    text = (CORPUS * (characters // len(CORPUS) + 1))[:characters]
    roles = ("user", "assistant")
    return [{"role": roles[i % 2], "content": f"{i} {text}{ending}"} for i in range(count)]


@pytest.mark.parametrize(
    "messages",
    [conversation(1, 100_000), conversation(201, 500), conversation(21, 5000, "<|im_end|>")],
    ids=["one message", "many messages", "quoted special tokens"],
)
@pytest.mark.parametrize("is_estimated_first", [False, True])
async def test_a_further_turn_encodes_little_but_its_new_text(
    messages, is_estimated_first, monkeypatch, request
):
    model, salt = text_model(context=200_000), request.node.name
    monkeypatch.setattr("servicer.processing.prompts._is_long", lambda *_: is_estimated_first)
    further = [
        *messages,
        {"role": "assistant", "content": "Yes."},
        {"role": "user", "content": "Why?"},
    ]
    expected = await chat_prompt(model, further, cache_salt=f"not {salt}")
    await chat_prompt(model, messages, cache_salt=salt)
    encoded = record_encoded(monkeypatch)
    prompt = await chat_prompt(model, further, cache_salt=salt)
    assert (prompt.tokens, prompt.boundaries) == (expected.tokens, expected.boundaries)
    assert 0 < sum(map(len, encoded)) < SEGMENT_CHARACTERS + 200


@pytest.mark.parametrize("prepare", [chat_prompt, count_chat_tokens])
@pytest.mark.parametrize("ending", ["", "<|im_end|>"])
async def test_tokens_are_reused_only_in_their_cache_scope(prepare, ending, monkeypatch):
    model, messages = text_model(context=200_000), conversation(21, 500, ending)
    encoded = record_encoded(monkeypatch)

    async def characters_encoded(caller):
        encoded.clear()
        await prepare(model, messages, cache_salt=f"{caller} {prepare.__name__} {ending}")
        return sum(map(len, encoded))

    first = await characters_encoded("ann")
    assert first > 10_000
    assert await characters_encoded("bob") == first
    assert await characters_encoded("ann") == 0


def test_the_cache_stays_within_its_bytes_under_several_threads(monkeypatch):
    monkeypatch.setattr(token_cache, "CACHE_BYTES", 8000)
    tokenizer = wrapped(fast_tokenizer("byte-level"))
    cache = TokenCache(tokenizer)
    # The last text alone is larger than the cache.
    texts = [*(f"{number % 20} {CORPUS}" for number in range(200)), CORPUS * 50]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda text: cache.encode(text, ""), texts))
    assert results == [tokenizer.encode(text, add_special_tokens=False) for text in texts]
    assert 0 < sum(4 * len(tokens) for tokens in cache._tokens.values()) <= 8000
