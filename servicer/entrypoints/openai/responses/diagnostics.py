"""OpenAI's `prompt_cache_diagnostics`: how much of an earlier response's prompt was reused."""

from collections.abc import Callable

from servicer.auth import Identity
from servicer.metrics.trace import CacheMissType, TokenUsage
from servicer.processing.fields import Json
from servicer.protocol.prefix_keys import BLOCK_TOKENS
from servicer.serving.call import Call
from servicer.serving.service import Service

# From a response's usage to the fields that it gains.
Diagnose = Callable[[TokenUsage], Json]

# For any other change, OpenAI's reason is "input_changed".
_REASONS: dict[CacheMissType, str] = {
    "model_changed": "model_changed",
    "cache_salt_changed": "prompt_cache_key_changed",
    "tools_changed": "tools_changed",
    "settings_changed": "reasoning_effort_changed",
}


async def diagnoser(
    service: Service, caller: Identity, call: Call, response_id: str, *, has_summary: bool
) -> Diagnose:
    """Compare the call with the earlier response. What was cached is known only later."""
    pair = await service.cache_misses.pair(caller, call, response_id.removeprefix("resp_"))

    def outcome(usage: TokenUsage) -> Json:
        if pair is None:
            return {"type": "comparison_response_not_found"}
        earlier, prompt = pair
        if change := prompt.change_since(earlier):
            is_compacted = has_summary and change.type == "messages_changed"
            other = "context_compacted" if is_compacted else "input_changed"
            return {
                "type": "cache_miss",
                "reason": _REASONS.get(change.type, other),
                "cache_missed_tokens": change.missed_tokens,
                "comparison_reusable_tokens": earlier.reusable_tokens,
            }
        # OpenAI has no reason for a prefix that is the same but was evicted or lost.
        is_hit = usage.cached_tokens + BLOCK_TOKENS > prompt.shared_tokens(earlier)
        return {"type": "cache_hit" if is_hit else "unavailable"}

    return lambda usage: {"prompt_cache_diagnostics": outcome(usage)}
