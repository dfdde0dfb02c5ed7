"""Anthropic's `diagnostics`: how a prompt differs from that of an earlier message."""

from servicer.entrypoints.http.handler import IncomingRequest
from servicer.entrypoints.http.parameters import Fields
from servicer.processing.fields import Json
from servicer.serving.call import Call
from servicer.serving.service import Service

# For any other change, Anthropic's type is "unavailable".
_SHARED_TYPES = ("model_changed", "system_changed", "tools_changed", "messages_changed")


class DiagnosticsSetting(Fields):
    """The `diagnostics` field."""

    previous_message_id: str = ""


async def diagnose(
    service: Service, incoming: IncomingRequest, call: Call, setting: DiagnosticsSetting
) -> Json | None:
    """The reply's `diagnostics`. It is None if the prompt only continues the earlier one."""
    if not setting.previous_message_id:
        return None
    request_id = setting.previous_message_id.removeprefix("msg_")
    if (pair := await service.cache_misses.pair(incoming.caller, call, request_id)) is None:
        return {"cache_miss_reason": {"type": "previous_message_not_found"}}
    earlier, prompt = pair
    if (change := prompt.change_since(earlier)) is None:
        return None
    if change.type not in _SHARED_TYPES:
        return {"cache_miss_reason": {"type": "unavailable"}}
    reason = {"type": change.type, "cache_missed_input_tokens": change.missed_tokens}
    return {"cache_miss_reason": reason}
