"""Gives any of mlx-vlm's autoregressive language models the interface of mlx-lm's."""

from importlib.metadata import version
from typing import Any

import mlx.core as mx
from mlx.nn.layers.base import Module
from mlx_lm.models import cache as lm_caches
from mlx_vlm.models import cache as vlm_caches
from mlx_vlm.models.qwen3_5.language import LanguageModel as Qwen3_5Model
from mlx_vlm.models.qwen3_vl.language import LanguageModel as Qwen3VlModel

from servicer.engine.model_runner.caches import Cache
from servicer.engine.model_runner.forward_context import FINAL_HIDDEN, ContextSlot
from servicer.engine.model_runner.vlm.repairs import CACHE_FORMAT, repair


def for_engine(cache: Cache, *, converts_leaves: bool = True) -> Cache:
    """Return an empty cache of mlx-vlm's in mlx-lm's classes, where it has the same ones."""

    def converted(entry: Any) -> Any:
        if type(entry) is vlm_caches.CacheList:
            return lm_caches.CacheList(*map(converted, entry.caches))
        if converts_leaves and type(entry) is vlm_caches.KVCache:
            return lm_caches.KVCache()
        if converts_leaves and type(entry) is vlm_caches.RotatingKVCache:
            return lm_caches.RotatingKVCache(entry.max_size, entry.keep)
        return entry

    return list(map(converted, cache))


def for_model(cache: Cache) -> Cache:
    """Return the same leaves in mlx-vlm's CacheLists, which its models recognise by their class."""
    return [
        vlm_caches.CacheList(*for_model(entry.caches))
        if isinstance(entry, lm_caches.CacheList)
        else entry
        for entry in cache
    ]


class VlmAdapter(Module):
    """The language model of an mlx-vlm checkpoint. The checkpoint's other weights stay unread.

    With `converts_leaves`, plain and sliding-window attention get mlx-lm's caches, which the engine
    can slice and keep in slots. The self-test sets it if that gives the same logits.
    """

    def __init__(self, whole: Any) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.language_model = whole.language_model
        self.slot = ContextSlot()
        self.converts_leaves = False
        # A name with an underscore is no parameter, but a module's hooks would still reach it.
        object.__setattr__(self, "_whole", whole)
        self._repair = repair(self.language_model)

    @property
    def layers(self) -> list[Any]:
        return list(self.language_model.layers)

    @property
    def cast_predicate(self) -> Any:
        return getattr(self.language_model, "cast_predicate", None)

    @property
    def cache_format(self) -> str:
        return f" mlx-vlm {version('mlx-vlm')} {CACHE_FORMAT} {self.converts_leaves}"

    def make_cache(self) -> Cache:
        cache = self._repair.for_storage(vlm_caches.make_prompt_cache(self.language_model))
        return for_engine(cache, converts_leaves=self.converts_leaves)

    def __call__(
        self, inputs: mx.array, cache: Cache, input_embeddings: mx.array | None = None
    ) -> mx.array:
        context, options = self.slot.context, dict(self._repair.options)
        if input_embeddings is not None:
            options["inputs_embeds"] = input_embeddings
        if context and context.mrope_positions is not None:
            options["position_ids"] = context.mrope_positions[:, None]
        wants_hidden = context and context.hidden is not None
        if wants_hidden:
            options["return_hidden"] = True
        given = self._repair.for_pass(for_model(cache))
        entries = list(given)
        self._reset_positions(inputs, context.batch_shifts if context else None)
        output = self.language_model(inputs, cache=given, **options)
        if any(old is not new for old, new in zip(entries, given, strict=True)):
            raise TypeError("the model has replaced an entry of its cache")
        if context and context.hidden is not None and output.hidden_states:
            for_drafter = getattr(self.language_model, "speculative_draft_hidden", lambda own: own)
            context.hidden[FINAL_HIDDEN] = for_drafter(output.hidden_states[-1])
        logits: mx.array = output.logits
        return logits

    def full_pass(self, tokens: mx.array) -> mx.array:
        """Return the logits that mlx-vlm's own generator computes for a prompt in one pass."""
        self._reset_positions(tokens, None)
        options = self._whole.get_input_embeddings(tokens, None).to_dict()
        options = {name: value for name, value in options.items() if value is not None}
        cache = vlm_caches.make_prompt_cache(self.language_model)
        logits: mx.array = self.language_model(tokens, cache=cache, **options).logits
        return logits

    def _reset_positions(self, tokens: mx.array, shifts: mx.array | None) -> None:
        """Have a model with M-RoPE count from its cache, and not from the last prompt it saw."""
        model = self.language_model
        if hasattr(model, "_position_ids"):
            model._position_ids = None
        if hasattr(model, "_rope_deltas"):
            zeros = mx.zeros((len(tokens),), mx.int32)
            model._rope_deltas = (zeros if shifts is None else shifts)[:, None]
        if isinstance(model, Qwen3VlModel | Qwen3_5Model):
            # For an empty cache they would ask the vision config, which not every user of them has.
            model._position_ids = mx.broadcast_to(mx.arange(tokens.shape[1]), (3, *tokens.shape))
