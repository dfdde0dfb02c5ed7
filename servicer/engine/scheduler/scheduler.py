"""The scheduler: continuous batching with chunked prefill, prefix caching and preemption.

A row is a sequence's slot in the batch. A sequence holds a row and KV memory from the start of its
prefill until it ends or is preempted.
"""

import itertools
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, replace

from servicer.engine.scheduler.buckets import BucketPlanner
from servicer.engine.scheduler.capabilities import GROWTH_TOKENS, ModelCapabilities
from servicer.engine.scheduler.output import (
    Bucket,
    CacheOp,
    DraftVerification,
    DropState,
    JoinBatch,
    KeepSnapshot,
    ModelRunnerOutput,
    PrefixSource,
    ReleaseSequence,
    RestoreKVChunk,
    SampledToken,
    ScheduledEncoderInput,
    ScheduledPrefill,
    SchedulerOutput,
    StartSequence,
)
from servicer.engine.scheduler.radix_cache import RadixCache
from servicer.engine.scheduler.sequence import PendingKVLoad, Sequence, client_error
from servicer.engine.scheduler.speculation import MAX_DRAFT_TOKENS, Speculator
from servicer.engine.scheduler.speed import MIN_CHUNK_TOKENS, ChunkSizer, DecodeSpeed, PrefillPace
from servicer.protocol.backend import EngineOutput, FinishReason, LogprobEntry, SequenceStart
from servicer.protocol.errors import ContextLengthError, MigrationError
from servicer.protocol.fairness import fair_order
from servicer.protocol.prefix_keys import Tokens
from servicer.protocol.status import EngineLoad

# The oldest prompt gets at least one turn in this many, so that short ones cannot starve it.
OLDEST_TURN = 4
# Between the chunks of a long prompt, running sequences decode for this share of a chunk's time.
DECODE_SHARE = 0.2
# Short prompts that share a chunk save a pass each, so their chunk may be this many times larger.
SHARED_CHUNK_SIZE = 3
# Filling the buffers of this many tokens takes no longer than computing one.
COPIES_PER_TOKEN = 64
# Prompt logprobs need a row of logits for every token of the chunk.
MAX_LOGPROB_CHUNK_TOKENS = 128
# A prefill that gives a token saves a pass, but runs the last layer's MLP for the whole chunk.
MAX_SAMPLING_CHUNK_TOKENS = 256
# A shorter shared prefix is cheaper to compute again than to wait for or to end a chunk at.
WORTH_SHARING_TOKENS = 16
# KV memory is reserved for a row's length plus a margin. The reservation grows by this much at a
# time.
RESERVE_STEP_TOKENS = 64
# The tokens that clear a sequence after a failure: enough to repeat the failed step and the one
# that was in flight behind it.
PROBATION_TOKENS = 3
# Latent attention expands its whole KV cache for a pass of several tokens, so a longer row of a
# model that decodes bucket by bucket does not draft.
BUCKETED_DRAFT_TOKENS = 4096
# How many images may be partly encoded at once. Each holds its pixels and the vision tower's state.
MAX_IMAGES_ENCODING = 2
# A smaller KV budget takes effect only when every sequence can still grow by this many tokens, or
# reach its end, within it.
RESIZE_MARGIN_TOKENS = 4096
NO_DRAFT = DraftVerification()


@dataclass(frozen=True, slots=True)
class SchedulerLimits:
    """The KV memory, batch size, context length and prefill chunk time that a scheduler may use."""

    budget_bytes: int
    prefix_cache_bytes: int
    max_rows: int
    context_length: int
    chunk_s: float


class Scheduler:
    """Plans each step with `schedule`, and takes its result with `update`.

    A sequence is waiting, then prefilling, then running. In the last two stages it is "started",
    and holds a row and KV memory.
    """

    def __init__(
        self,
        capabilities: ModelCapabilities,
        limits: SchedulerLimits,
        pace: PrefillPace,
        *,
        node: str,
        namespace: str,
        speculator: Speculator | None = None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.waiting: list[Sequence] = []
        self.prefilling: list[Sequence] = []
        self.running: list[Sequence] = []
        self._cache_ops: list[CacheOp] = []
        self.prefix_cache = RadixCache(capabilities, namespace, self._cache_ops.append)
        self.pace = pace
        self.speed = DecodeSpeed()
        self._capabilities = capabilities
        self._limits = limits
        self._node = node
        self._clock = clock
        self._max_length = capabilities.cost.longest_sequence(
            limits.budget_bytes, limits.context_length
        )
        self._next_limits = limits
        # While the budget changes: the length limit of each sequence that arrived before the
        # change.
        self._earlier_limits: dict[Sequence, int] = {}
        # The number of tokens that each sequence prefills in the current step.
        self._chunk: dict[Sequence, int] = {}
        self._sizer = ChunkSizer(pace)
        self._buckets = BucketPlanner(capabilities)
        self._preemptions = 0
        self._speculator = speculator
        self._step = SchedulerOutput()
        # The loads of which the last step has used a KV chunk. That step holds it until it ends.
        self._used_loads: list[PendingKVLoad] = []
        # How long running sequences are still to decode before the next prefill chunk.
        self._decode_owed_s = 0.0
        self._turns_without_oldest = 0
        # The sequence that waits for memory, and those that have started ahead of it.
        self._blocked: Sequence | None = None
        self._overtakers: set[Sequence] = set()

    @property
    def started(self) -> list[Sequence]:
        return self.running + self.prefilling

    @property
    def sequences(self) -> list[Sequence]:
        return self.started + self.waiting

    @property
    def has_work(self) -> bool:
        return bool(self.sequences or self._cache_ops)

    def add(self, sequence: Sequence) -> None:
        """Queue a sequence, or send it an error if its prompt can never fit in the KV budget."""
        needed = self._capabilities.cost.row_bytes(sequence.length + 1 + GROWTH_TOKENS)
        if needed <= (budget := self._next_limits.budget_bytes):
            self.waiting.append(sequence)
            return
        sequence.send(
            ContextLengthError(
                f"The prompt is too long for the memory of {self._node}: its {sequence.length} "
                f"tokens need {needed:,} bytes of KV cache, and the budget is {budget:,} bytes "
                f"(a prompt of {self._max_length - 1})."
            )
        )

    @property
    def is_resizing(self) -> bool:
        return self._limits is not self._next_limits

    def resize(self, limits: SchedulerLimits) -> None:
        """Change the limits, as soon as the current sequences allow it.

        New sequences get the new limits at once, so that they cannot postpone the change.
        """
        self._earlier_limits = {
            s: self._earlier_limits.get(s, self._max_length) for s in self.sequences
        }
        self._next_limits = limits
        cost = self._capabilities.cost
        self._max_length = cost.longest_sequence(limits.budget_bytes, limits.context_length)

    def schedule(self) -> SchedulerOutput:
        """Retire ended sequences, reserve memory, and plan the next step."""
        while self._used_loads:
            self._used_loads.pop().release(1)
        for sequence in self.sequences:
            # A sequence migrates only once every computed token is sent, so that the next worker
            # can use its KV cache.
            if (
                sequence.must_migrate
                and not sequence.is_finished
                and sequence.computed < sequence.length
            ):
                sequence.is_finished = True
                sequence.send(MigrationError("The worker has let go of the stream."))
            if sequence.is_finished:
                self._retire(sequence)
        if self.is_resizing:
            self._try_resize()
        self._grow_reservations()
        restores = self._plan_restores()
        may_prefill = self._decode_owed_s <= 0 or not self.running
        self._chunk = self._plan_chunk() if may_prefill else {}
        encoder_input = self._plan_encoder_input()
        snapshots = self._plan_snapshots(restores)
        joining = [
            s
            for s in self.prefilling
            if s.remaining == self._chunk.get(s, 0) and len(s.output) < s.request.max_tokens
        ]
        samples = not snapshots and self._may_sample_in_prefill(joining)
        prefills = tuple(
            self._prefill(s, count, with_last_token=samples and s in joining)
            for s, count in self._chunk.items()
        )
        joins = tuple(
            JoinBatch(s.id, s.length if samples else s.length - 1, s.request, tuple(s.output))
            for s in joining
        )
        buckets = self._plan_buckets(self.running)
        joined_buckets = self._plan_buckets(self.running + joining) if joining else ()
        cache_ops = tuple(self._cache_ops)
        self._cache_ops.clear()
        # The step is eager if a token in flight would wait behind the next prefill chunk, or would
        # be a sequence's last on this worker.
        ending = any(
            s.must_migrate or s.computed + 2 >= self._length_limit(s) for s in self.running
        )
        step = SchedulerOutput(
            cache_ops,
            buckets,
            restores,
            prefills,
            snapshots,
            joins,
            joined_buckets,
            eager=bool(self.prefilling) or ending,
            samples_in_prefill=samples,
            encoder_input=encoder_input,
        )
        self._step = self._with_drafts(step, self._speculator) if self._speculator else step
        return self._step

    def update(self, result: ModelRunnerOutput) -> None:
        """Apply a step's result: advance the sequences, send their tokens, and handle failures."""
        by_id = {sequence.id: sequence for sequence in self.started}
        self._note_speeds(result)
        if result.is_image_encoded and (encoder_input := self._step.encoder_input):
            by_id[encoder_input.sequence].encoded_image = encoder_input.image
            by_id[encoder_input.sequence].encoder_work = 0
        for sequence in list(self.prefilling):
            if sequence.id not in result.failed:
                self._advance_prefill(sequence, result)
        for restore in self._step.restores:
            if kv_load := by_id[restore.sequence].kv_load:
                self._used_loads.append(kv_load)
            if restore.commits and restore.sequence not in result.failed:
                by_id[restore.sequence].computed = restore.kv_chunk.end
        if not self._step.collect_only:
            for sequence in self.running:
                sequence.computed += 1 + result.verifications.get(sequence.id, NO_DRAFT).accepted
        for id, sampled in itertools.groupby(result.tokens, lambda token: token.sequence):
            if not by_id[id].is_finished:
                self._deliver(by_id[id], list(sampled), result.verifications.get(id, NO_DRAFT))
        for failed, error in result.failed.items():
            self._recover(by_id[failed], error)
        self._step = replace(self._step, restores=()) if self._step.restores else self._step
        if result.drop_cache:
            self.prefix_cache.clear()
            self._drop_snapshots(self.started)

    def find(self, tokens: Tokens, cache_salt: str) -> PrefixSource:
        """Return the longest computed prefix of `tokens`, for export to disk or a KV peer."""
        return self._find(
            tokens, cache_salt, lambda other: other.reusable_length(tokens, cache_salt)
        )

    def flush_cache(self) -> int:
        """Empty the prefix cache, and return the bytes freed."""
        for sequence in [sequence for sequence in self.started if sequence.is_finished]:
            self._retire(sequence)
        freed = self.prefix_cache.nbytes
        self.prefix_cache.clear()
        return freed

    def load(self) -> EngineLoad:
        limits, pace, speed = self._limits, self.pace, self.speed
        running = len([sequence for sequence in self.running if not sequence.is_finished])
        unready = [
            sequence for sequence in self.prefilling + self.waiting if not sequence.is_finished
        ]
        # The choices of one prompt are computed once.
        pending = {s.request.prompt_id or s.id: s.remaining for s in reversed(unready)}
        held = limits.budget_bytes - self._free_bytes() + self._buckets.padding_bytes
        per_token = max(1, self._capabilities.cost.bytes_per_token)
        # An idle engine reports its best speeds. One that looked slow would get no request, and so
        # never be measured again.
        return EngineLoad(
            running=running,
            waiting=len(unready),
            pending_prefill_tokens=sum(pending.values()),
            prefill_tokens_per_s=pace.tokens_per_s if unready else pace.best_tokens_per_s,
            decode_tokens_per_s=speed.tokens_per_s if running else speed.best_tokens_per_s,
            kv_bytes=held + self.prefix_cache.nbytes,
            kv_budget_bytes=limits.budget_bytes,
            prefix_cache_bytes=self.prefix_cache.nbytes,
            max_sequence_tokens=self._max_length,
            prefix_capacity_tokens=min(limits.prefix_cache_bytes, limits.budget_bytes) // per_token,
            kv_capacity_tokens=limits.budget_bytes // per_token,
            preemptions=self._preemptions,
        )

    # KV memory. The prefix cache gets what the started sequences leave.

    def _free_bytes(self) -> int:
        """Return the KV budget minus the started sequences' rows and state snapshots."""
        size, started = self._capabilities.cost.snapshot_bytes, self.started
        snapshots = sum([size(position) for s in started for position in s.snapshots])
        return self._free_bytes_beside(started) - snapshots

    def _free_bytes_beside(self, rows: list[Sequence]) -> int:
        """Return the KV budget minus the memory that is reserved for `rows`."""
        row_bytes = self._capabilities.cost.row_bytes
        return self._limits.budget_bytes - sum([row_bytes(row.capacity) for row in rows])

    def _plan_buckets(self, rows: list[Sequence]) -> tuple[Bucket, ...]:
        """Return the buckets of these rows. The prefix cache gets what their padding leaves."""
        free = self._free_bytes()
        buckets = self._buckets.plan(rows, free, self._limits.budget_bytes)
        left = free - self._buckets.padding_bytes
        self.prefix_cache.shrink(min(self._limits.prefix_cache_bytes, left))
        return buckets

    def _length_limit(self, sequence: Sequence) -> int:
        """Return the length at which the sequence ends at the latest."""
        limit = self._earlier_limits.get(sequence, self._max_length)
        return min(len(sequence.prompt) + sequence.request.max_tokens, limit)

    def _try_resize(self) -> None:
        wanted = (
            min(self._length_limit(s), s.length + RESIZE_MARGIN_TOKENS) for s in self.sequences
        )
        if max(wanted, default=0) <= self._max_length:
            self._limits, self._earlier_limits = self._next_limits, {}

    def _grow_reservations(self) -> None:
        """Reserve KV memory for each running sequence's next tokens.

        If the budget is exceeded, the newest sequences are preempted, to be prefilled again later.
        """
        for sequence in self.running:
            needed = sequence.computed + (MAX_DRAFT_TOKENS if self._speculator else 0)
            if needed + GROWTH_TOKENS > sequence.capacity:
                ahead = min(needed + RESERVE_STEP_TOKENS, self._length_limit(sequence))
                sequence.capacity = ahead + GROWTH_TOKENS
        while self._free_bytes_beside(self.started) < 0:
            newest = max(self.started, key=lambda sequence: sequence.arrived)
            self._retire(newest)
            newest.reset()
            self._preemptions += 1
            self.waiting.append(newest)
        self._fit_snapshots()

    def _fit_snapshots(self) -> None:
        """Drop the state snapshots of started sequences until the KV budget holds."""
        holders = [sequence for sequence in self.started if sequence.snapshots]
        while holders and self._free_bytes() < 0:
            self._drop_snapshots([holders.pop()])

    def _drop_snapshots(self, sequences: list[Sequence]) -> None:
        for sequence in sequences:
            self._cache_ops += map(DropState, sequence.snapshots.values())
            sequence.snapshots.clear()

    def _retire(self, sequence: Sequence) -> None:
        """Free a sequence's row, and put its KV cache into the prefix cache for a later request."""
        if not self._remove(sequence):
            return
        length = min(sequence.computed, sequence.length)
        if length and self._limits.prefix_cache_bytes:
            if not self._capabilities.rewindable:
                if length == sequence.computed and length not in sequence.snapshots:
                    sequence.snapshots[length] = state = self.prefix_cache.new_state()
                    self._cache_ops.append(KeepSnapshot(state, sequence.id))
                length = max(sequence.snapshots, default=0)
            self.prefix_cache.insert(sequence, length)
        self._drop_snapshots([sequence])
        self._cache_ops.append(ReleaseSequence(sequence.id))

    def _remove(self, sequence: Sequence) -> bool:
        """Remove a sequence from its stage, and return whether it had started."""
        stage = next(s for s in (self.running, self.prefilling, self.waiting) if sequence in s)
        stage.remove(sequence)
        self._overtakers.discard(sequence)
        return stage is not self.waiting

    # Chunked prefill.

    def _plan_chunk(self) -> dict[Sequence, int]:
        """Choose the sequences of the next prefill chunk, and how many tokens each computes.

        The sequence that is blocked on memory goes first, then the oldest if its turn is due, then
        the one with the least work left. A waiting sequence gives its turn to a prefill that is
        computing its prefix.
        """
        admissible = self._admissible()
        if self._blocked not in admissible:
            self._blocked = None
        computing = [sequence for sequence in self.prefilling if not sequence.is_restoring]
        candidates = computing + admissible
        if not candidates:
            return {}
        work = {s: s.remaining + s.encoder_work for s in computing}
        work |= {
            s: s.remaining - max(self._best_source(s).length, s.loadable_tokens) for s in admissible
        }
        oldest = min(candidates, key=lambda sequence: sequence.arrived)
        first = oldest if self._turns_without_oldest >= OLDEST_TURN - 1 else None
        order = sorted(work, key=lambda s: (s is not self._blocked, s is not first, work[s]))
        members: list[Sequence] = []
        served: set[Sequence] = set()
        spent = dependents = 0
        for sequence in order:
            served.add(sequence)
            if sequence in admissible and (awaited := self._prefill_to_wait_for(sequence)):
                sequence = awaited
                work[awaited] = awaited.remaining
                dependents += 1
            if sequence in members or sequence.is_restoring:
                continue
            starts = sequence not in self.prefilling
            copying = sequence.length // COPIES_PER_TOKEN if starts else 0
            if not (members or spent):
                self._size_chunk(sequence, max(0, sequence.length - 1 - work[sequence]))
            elif not self._may_share(members, sequence, work[sequence], spent + copying):
                served.discard(sequence)
                continue
            if starts and not self._start(sequence):
                continue
            to_compute = 0 if sequence.is_restoring else sequence.remaining
            spent += copying + to_compute
            if to_compute:
                members.append(sequence)
                if len(members) == 1 and spent > SHARED_CHUNK_SIZE * self._sizer.tokens:
                    self._sizer.tokens = max(MIN_CHUNK_TOKENS, self._sizer.tokens - copying)
        self._turns_without_oldest = 0 if oldest in served else self._turns_without_oldest + 1
        is_lone = len(members) == 1 and len(self.sequences) == 1 + dependents
        # A prompt's first chunk is never lengthened, since requests tend to arrive together.
        if is_lone and members[0] in self._chunk and not members[0].needs_prompt_logprobs:
            passes_per_s = self.speed.best_tokens_per_s
            self._sizer.lengthen(self._limits.chunk_s, members[0].computed, passes_per_s)
        # Computed last, because sequences that wait for a shared prefix have added snapshot
        # positions.
        chunk = {s: s.chunk_limit - s.computed for s in members}
        if len(members) > 1:
            return chunk
        return {s: s.fitted_to_images(min(chunk[s], self._sizer.tokens)) for s in chunk}

    def _plan_encoder_input(self) -> ScheduledEncoderInput | None:
        """Give the step to the vision tower, if the chunk's sequence must wait for an image."""
        sequence = next((s for s, count in self._chunk.items() if not count), None)
        if sequence is None:
            return None
        encoding = [other for other in self.prefilling if other.encoder_work]
        if sequence not in encoding and len(encoding) >= MAX_IMAGES_ENCODING:
            sequence = encoding[0]
        self._chunk = {}
        sequence.encoder_work += self._sizer.tokens
        assert sequence.next_image
        return ScheduledEncoderInput(sequence.id, sequence.next_image, self._limits.chunk_s)

    def _admissible(self) -> list[Sequence]:
        """Return the waiting sequences that may take the free rows, in fair order."""
        free = self._limits.max_rows - len(self.started)
        if not (free and self.waiting):
            return []
        if suspect := next((s for s in self.sequences if s.probation), None):
            # After a failure sequences restart one at a time, so that a second failure shows which
            # of them is the cause.
            return [suspect] if suspect in self.waiting else []
        return list(itertools.islice(fair_order(self.waiting, self.started), free))

    def _size_chunk(self, sequence: Sequence, context: int) -> None:
        self._sizer.size(self._limits.chunk_s, context)
        if sequence.needs_prompt_logprobs:
            self._sizer.tokens = min(self._sizer.tokens, MAX_LOGPROB_CHUNK_TOKENS)

    def _may_share(
        self, members: list[Sequence], sequence: Sequence, work: int, spent: int
    ) -> bool:
        """Return whether a sequence may join the chunk.

        Only whole prompts share a chunk, so that none waits for a part of a long one.
        """
        alone = any(
            s.needs_prompt_logprobs or s.probation or s.request.images
            for s in (*members[:1], sequence)
        )
        fits = spent + work <= SHARED_CHUNK_SIZE * self._sizer.tokens
        return fits and not alone and (not members or members[0].remaining <= self._sizer.tokens)

    def _best_source(self, sequence: Sequence) -> PrefixSource:
        """Return the sequence's longest prefix in the prefix cache or in a started sequence."""
        if sequence.needs_prompt_logprobs:
            return PrefixSource()
        return self._find(
            sequence.to_prefill, sequence.request.cache_salt, sequence.shared_prefix_with
        )

    def _find(
        self, tokens: Tokens, cache_salt: str, shared_prefix_with: Callable[[Sequence], int]
    ) -> PrefixSource:
        best = self.prefix_cache.find(tokens, cache_salt)
        for other in self.started:
            length = min(shared_prefix_with(other), other.computed)
            if not self._capabilities.rewindable:
                length = max(
                    (position for position in other.snapshots if position <= length), default=0
                )
            if length > best.length:
                best = PrefixSource(length, parent=other.id, snapshot=other.snapshots.get(length))
        return best

    def _prefill_to_wait_for(self, sequence: Sequence) -> Sequence | None:
        """Return a prefilling sequence that is about to compute more of this sequence's prefix."""
        if sequence.needs_prompt_logprobs or sequence.probation or not self.prefilling:
            return None
        known = self._best_source(sequence).length
        for other in self.prefilling:
            shared = min(sequence.shared_prefix_with(other), len(other.to_prefill))
            if (
                other.is_restoring
                and shared < other.loadable_tokens
                and not self._capabilities.rewindable
            ):
                continue  # the load brings no state snapshot at that position
            available = known if other.is_restoring else max(known, sequence.loadable_tokens)
            gain = shared - available
            worthwhile = gain >= WORTH_SHARING_TOKENS or 0 < gain == sequence.remaining - known
            if worthwhile and other.computed < shared:
                if not self._capabilities.rewindable:
                    other.snapshot_positions.add(shared)
                return other
        return None

    def _start(self, sequence: Sequence) -> bool:
        """Give the sequence a row and its cached prefix, and return whether memory allowed it."""
        if not self._reserve(sequence):
            return False
        source = self._best_source(sequence)
        in_cache = self.prefix_cache.touch(sequence.to_prefill, sequence.request.cache_salt)
        branch = max([in_cache, *map(sequence.shared_prefix_with, self.started)])
        self._cache_ops.append(StartSequence(sequence.id, source, sequence.buffer_tokens))
        self.waiting.remove(sequence)
        self.prefilling.append(sequence)
        self._fit_snapshots()
        sequence.computed = source.length
        if not self._capabilities.rewindable:
            self._plan_snapshot_positions(sequence, branch)
        if sequence.kv_load and sequence.loadable_tokens >= source.length + WORTH_SHARING_TOKENS:
            sequence.kv_load.position = source.length
            sequence.kv_load.start(source.length)
        else:
            self._admit(sequence)
        return True

    def _admit(self, sequence: Sequence) -> None:
        """End the sequence's KV load, and report its start to the reader unless that was done."""
        sequence.kv_load = None
        if not sequence.admitted:
            sequence.admitted = True
            cached = min(sequence.computed, len(sequence.prompt))
            admission = SequenceStart(self._node, cached, self._clock() - sequence.arrived)
            sequence.send(EngineOutput(admission=admission))

    def _reserve(self, sequence: Sequence) -> bool:
        """Reserve KV memory for a sequence, and return whether it fits.

        A sequence may overtake a blocked one only if the blocked one still fits once the earlier
        sequences finish.
        """
        sequence.capacity = sequence.length + GROWTH_TOKENS
        blocked = self._blocked
        passing = [blocked, *self._overtakers] if blocked and blocked is not sequence else []
        if min(self._free_bytes_beside([*rows, sequence]) for rows in (self.started, passing)) >= 0:
            if passing:
                self._overtakers.add(sequence)
            else:
                self._blocked = None
            return True
        if blocked is None or sequence.arrived < blocked.arrived:
            self._blocked = sequence
            self._overtakers = set()
        return False

    def _plan_snapshot_positions(self, sequence: Sequence, branch: int) -> None:
        """Ask for a state snapshot wherever a later prompt may branch off this one.

        Only a model that is not rewindable needs them. `branch` is where the prompt leaves the
        tokens that are already known.
        """
        end = len(sequence.to_prefill)
        if sequence.request.prompt_id:
            sequence.snapshot_positions.add(end)
        if self._limits.prefix_cache_bytes:
            boundaries = sorted(p for p in sequence.request.boundaries if p < end)
            sequence.snapshot_positions.update(boundaries[:1], boundaries[-2:], [end])
            if branch >= sequence.computed + WORTH_SHARING_TOKENS:
                sequence.snapshot_positions.add(branch)

    def _plan_snapshots(self, restores: tuple[RestoreKVChunk, ...]) -> tuple[KeepSnapshot, ...]:
        """Return the state snapshots that fall due in this step and fit in the KV budget."""
        ends = {r.sequence: r.kv_chunk.end for r in restores if r.kv_chunk.has_snapshot}
        positions = {s: ends[s.id] for s in self.prefilling if s.id in ends}
        positions |= {
            s: s.computed + n
            for s, n in self._chunk.items()
            if s.computed + n in s.snapshot_positions
        }
        planned = []
        for sequence, position in positions.items():
            if self._capabilities.cost.snapshot_bytes(position) <= self._free_bytes():
                sequence.snapshots[position] = state = self.prefix_cache.new_state()
                planned.append(KeepSnapshot(state, sequence.id))
        return tuple(planned)

    def _may_sample_in_prefill(self, joining: list[Sequence]) -> bool:
        """Return whether this step's prefill is to give the joining sequences their next token.

        Beside running sequences they get it from a pass that runs in any case.
        """
        return (
            self._capabilities.samples_in_prefill
            and not self.running
            and 0 < sum(self._chunk.values()) <= MAX_SAMPLING_CHUNK_TOKENS
            and bool(joining)
            and all(s in self._chunk for s in joining)
            and not any(s.needs_prompt_logprobs or s.request.images for s in self._chunk)
        )

    def _prefill(
        self, sequence: Sequence, count: int, *, with_last_token: bool
    ) -> ScheduledPrefill:
        start = sequence.computed
        request = sequence.request
        tokens = tuple(sequence.to_prefill[start : start + count].tolist())
        if with_last_token:
            tokens += ((sequence.output or request.prompt)[-1],)
        logprob_targets: tuple[int, ...] = ()
        if sequence.needs_prompt_logprobs:
            logprob_targets = request.prompt[start + 1 : start + 1 + count]
        return ScheduledPrefill(
            sequence.id,
            tokens,
            logprob_targets,
            request.prompt_logprobs or 0,
            start,
            request.images,
        )

    # KV loads and speculative decoding.

    def _plan_restores(self) -> tuple[RestoreKVChunk, ...]:
        """Schedule one received KV chunk for each sequence that is loading its prefix.

        When a load ends early, the sequence prefills the rest from its last committed position.
        """
        planned = []
        for sequence in self.prefilling:
            if (kv_load := sequence.kv_load) is None or kv_load.position is None:
                continue
            if kv_load.received:
                kv_chunk = kv_load.received.pop(0)
                commits = self._capabilities.rewindable or kv_chunk.has_snapshot
                planned.append(RestoreKVChunk(sequence.id, kv_chunk, kv_load.position, commits))
                kv_load.position = kv_chunk.end
            elif kv_load.has_ended or kv_load.position == kv_load.length:
                self._admit(sequence)
        return tuple(planned)

    def _with_drafts(self, step: SchedulerOutput, speculator: Speculator) -> SchedulerOutput:
        """Add drafts to the step, or else make it eager so that a later step can have them."""
        capabilities = self._capabilities
        is_latent = capabilities.decoding == "bucketed" and not capabilities.cost.growing_bytes
        max_length = BUCKETED_DRAFT_TOKENS if is_latent else sys.maxsize
        is_alone = len(self.running) == 1
        if capabilities.rollback == "rerun alone" and not is_alone:
            max_length = 0
        most = {s: min(self._length_limit(s), max_length) - s.length - 1 for s in self.running}
        native = {bucket.sequences[0] for bucket in step.buckets if bucket.is_native}
        longest = capabilities.max_draft_tokens
        most = {s: 0 if s.id in native else min(n, longest) for s, n in most.items()}
        drafts = speculator.plan(most)
        if not drafts:
            return step
        if step.joins or speculator.needs_plain_pass:
            return replace(step, eager=True)
        if any(sequence.computed == sequence.length for sequence in self.running):
            return replace(step, eager=True, collect_only=not (step.prefills or step.encoder_input))
        return replace(step, eager=True, drafts=drafts)

    # The result of a step.

    def _note_speeds(self, result: ModelRunnerOutput) -> None:
        if self._speculator:
            self._speculator.record(self._step, result)
        if result.failed:
            return
        if self._chunk:
            tokens = sum(self._chunk.values())
            context = max(s.computed for s in self._chunk)
            self._sizer.record(tokens, context, result.prefill_s)
            unfinished = any(s.remaining > count for s, count in self._chunk.items())
            self._decode_owed_s = DECODE_SHARE * result.prefill_s if unfinished else 0.0
        if self._step.encoder_input:
            self._decode_owed_s = DECODE_SHARE * result.prefill_s
        if result.tokens:
            self._decode_owed_s -= result.decode_s
            step = self._step
            if not (step.drafts or step.collect_only or step.samples_in_prefill):
                self.speed.record(result.decode_s)

    def _advance_prefill(self, sequence: Sequence, result: ModelRunnerOutput) -> None:
        sequence.computed += self._chunk.get(sequence, 0)
        sequence.prompt_logprobs += result.prompt_logprobs.get(sequence.id, ())
        if sequence.remaining:
            return
        if sequence.needs_prompt_logprobs:
            sequence.send(EngineOutput(prompt_logprobs=tuple(sequence.prompt_logprobs)))
            sequence.needs_prompt_logprobs = False
            sequence.prompt_logprobs = []
        if len(sequence.output) >= sequence.request.max_tokens:
            sequence.is_finished = True
            sequence.send(EngineOutput(finish="length"))
        else:
            self.prefilling.remove(sequence)
            self.running.append(sequence)

    def _deliver(
        self, sequence: Sequence, sampled: list[SampledToken], verification: DraftVerification
    ) -> None:
        """Send a sequence's tokens of one step, up to the one that ends it."""
        before, limit = len(sequence.output), self._length_limit(sequence)
        finish: FinishReason | None = None
        logprobs, error = list[LogprobEntry](), None
        for decoded in sampled:
            if error := decoded.error:
                break
            sequence.output.append(decoded.token)
            logprobs += decoded.logprobs
            if decoded.token in sequence.request.stop_token_ids:
                finish = "stop"
            elif sequence.length >= limit:
                finish = "length"
            if finish:
                break
        tokens = tuple(sequence.output[before:])
        sequence.probation = max(0, sequence.probation - len(tokens))
        if finish or error:
            sequence.is_finished = True
        if tokens:
            drafted, accepted = verification.drafted, verification.accepted
            sequence.send(
                EngineOutput(
                    tokens, tuple(logprobs), finish=finish, drafted=drafted, accepted=accepted
                )
            )
        if error:
            sequence.send(client_error(error, self._node))

    def _recover(self, sequence: Sequence, error: Exception) -> None:
        """Handle a sequence of a failed pass: end it if it was on probation, or else retry it."""
        self._remove(sequence)
        self._drop_snapshots([sequence])
        if sequence.probation:
            sequence.send(client_error(error, self._node))
        elif not sequence.is_finished:
            # A KV chunk that cannot be restored is not the request's fault.
            sequence.probation = 0 if sequence.is_restoring else PROBATION_TOKENS
            sequence.reset()
            self.waiting.append(sequence)
