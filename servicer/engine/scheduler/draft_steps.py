"""How drafts fit into a step: the most that each row may draft, and when a step can take them."""

import sys
from collections.abc import Iterable, Mapping
from dataclasses import replace

from servicer.engine.scheduler.capabilities import ModelCapabilities
from servicer.engine.scheduler.output import ScheduledDraft, SchedulerOutput
from servicer.engine.scheduler.sequence import Sequence

# Latent attention expands its whole KV cache for a pass of several tokens, so a longer row of a
# model that decodes bucket by bucket does not draft.
BUCKETED_DRAFT_TOKENS = 4096


def max_drafts(
    step: SchedulerOutput, length_limits: Mapping[Sequence, int], capabilities: ModelCapabilities
) -> dict[Sequence, int]:
    """Return the most tokens that each of the step's rows may draft, given where each must end."""
    is_latent = capabilities.decoding == "bucketed" and not capabilities.cost.growing_bytes
    max_length = BUCKETED_DRAFT_TOKENS if is_latent else sys.maxsize
    if capabilities.rollback == "rerun alone" and len(length_limits) != 1:
        max_length = 0
    native = {bucket.sequences[0] for bucket in step.buckets if bucket.is_native}
    longest = capabilities.max_draft_tokens
    return {
        s: 0 if s.id in native else min(min(limit, max_length) - s.length - 1, longest)
        for s, limit in length_limits.items()
    }


def with_drafts(
    step: SchedulerOutput,
    drafts: tuple[ScheduledDraft, ...],
    running: Iterable[Sequence],
    *,
    needs_plain_pass: bool,
) -> SchedulerOutput:
    """Add drafts to the step, or else make it eager so that a later step can have them."""
    if step.collect_only or not drafts:
        return step
    if step.joins or needs_plain_pass:
        return replace(step, eager=True)
    if any(sequence.computed == sequence.length for sequence in running):
        return replace(step, eager=True, collect_only=not (step.prefills or step.encoder_input))
    return replace(step, eager=True, drafts=drafts)
