"""The scheduler: continuous batching with chunked prefill, prefix caching and preemption.

A row is a sequence's slot in the batch. A sequence holds a row and KV memory from the start of its
prefill until it ends or is preempted. Each priority has rows of its own, and a step has the work of
one priority. The other's rows are paused, and keep their KV cache where it is.
"""

import itertools
import math
import time
from collections.abc import Callable
from dataclasses import replace

from servicer.engine.scheduler.capabilities import GROWTH_TOKENS, ModelCapabilities
from servicer.engine.scheduler.draft_steps import max_drafts, with_drafts
from servicer.engine.scheduler.kv_manager import (
    WORTH_SHARING_TOKENS,
    KVCacheManager,
    SchedulerLimits,
)
from servicer.engine.scheduler.output import (
    DraftVerification,
    JoinBatch,
    KeepSnapshot,
    ModelRunnerOutput,
    PrefixSource,
    RestoreKVChunk,
    SampledToken,
    SchedulerOutput,
)
from servicer.engine.scheduler.prefill import (
    SHARED_CHUNK_SIZE,
    ChunkTime,
    PrefillPlanner,
    scheduled_prefill,
)
from servicer.engine.scheduler.queues import SequenceQueues, with_priority
from servicer.engine.scheduler.sequence import PendingKVLoad, Sequence, client_error
from servicer.engine.scheduler.speculation import MAX_DRAFT_TOKENS, Speculator
from servicer.engine.scheduler.speed import DecodeSpeed, PrefillPace
from servicer.protocol.backend import (
    PRIORITIES,
    EngineOutput,
    FinishReason,
    LogprobEntry,
    Priority,
    SequenceStart,
)
from servicer.protocol.errors import ContextLengthError, MigrationError
from servicer.protocol.fairness import SHORT_STEP_SHARE, FairShare, PriorityTurns
from servicer.protocol.prefix_keys import Tokens
from servicer.protocol.status import EngineLoad

# A prefill that gives a token saves a pass, but runs the last layer's MLP for the whole chunk.
MAX_SAMPLING_CHUNK_TOKENS = 256
# The tokens that clear a sequence after a failure: enough to repeat the failed step and the one
# that was in flight behind it.
PROBATION_TOKENS = 3
# A smaller KV budget takes effect only when every sequence can still grow by this many tokens, or
# reach its end, within it.
RESIZE_MARGIN_TOKENS = 4096
NO_DRAFT = DraftVerification()


class Scheduler:
    """Plans each step with `schedule`, and takes its result with `update`."""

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
        queues = self._queues = SequenceQueues()
        self.waiting, self.prefilling = queues.waiting, queues.prefilling
        self.running = queues.running
        self._kv = KVCacheManager(capabilities, limits, queues, namespace, clock)
        self.prefix_cache = self._kv.prefix_cache
        self.pace = pace
        self.speed = DecodeSpeed()
        self.turns = PriorityTurns(clock)
        self._share = FairShare(clock)
        self._planners = {
            priority: PrefillPlanner(priority, capabilities, queues, self._kv, pace, self._start)
            for priority in PRIORITIES
        }
        self._capabilities = capabilities
        self._node = node
        self._clock = clock
        self._max_length = capabilities.cost.longest_sequence(
            limits.budget_bytes, limits.context_length
        )
        self._next_limits = limits
        # While the budget changes: the length limit of each sequence that arrived before the
        # change.
        self._earlier_limits: dict[Sequence, int] = {}
        self._speculator = speculator
        self._step = SchedulerOutput()
        # Whether the current step has another priority than the one before it.
        self._has_switched = False
        # The loads of which the last step has used a KV chunk. That step holds it until it ends.
        self._used_loads: list[PendingKVLoad] = []

    @property
    def sequences(self) -> list[Sequence]:
        return self._queues.sequences

    @property
    def has_work(self) -> bool:
        return bool(self.sequences or self._kv.cache_ops)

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
        return self._kv.limits is not self._next_limits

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
        self._retire_ended()
        if self.is_resizing:
            self._try_resize()
        self._kv.grow(MAX_DRAFT_TOKENS if self._speculator else 0, self._length_limit)
        admissible = [s for priority in PRIORITIES for s in self._admissible(priority)]
        self._kv.preempt_background(admissible)
        step = self._plan_step(self._plan_prefill(admissible))
        self._has_switched = step.priority != self._step.priority
        if self._speculator:
            running = with_priority(step.priority, self.running)
            limits = {sequence: self._length_limit(sequence) for sequence in running}
            drafts = self._speculator.plan(
                max_drafts(step, limits, self._capabilities), self.running
            )
            needs_plain_pass = self._has_switched or self._speculator.needs_plain_pass
            step = with_drafts(step, drafts, running, needs_plain_pass=needs_plain_pass)
        self._step = step
        return step

    def update(self, result: ModelRunnerOutput) -> None:
        """Apply a step's result: advance the sequences, send their tokens, and handle failures."""
        step, by_id = self._step, {sequence.id: sequence for sequence in self._queues.started}
        self._note_speeds(result)
        if result.is_image_encoded and (encoder_input := step.encoder_input):
            by_id[encoder_input.sequence].encoded_image = encoder_input.image
            by_id[encoder_input.sequence].encoder_work = 0
        for sequence in with_priority(step.priority, self.prefilling):
            if sequence.id not in result.failed:
                self._advance_prefill(sequence, result)
        for restore in step.restores:
            if kv_load := by_id[restore.sequence].kv_load:
                self._used_loads.append(kv_load)
            if restore.commits and restore.sequence not in result.failed:
                by_id[restore.sequence].computed = restore.kv_chunk.end
        if not step.collect_only:
            for sequence in with_priority(step.priority, self.running):
                sequence.computed += 1 + result.verifications.get(sequence.id, NO_DRAFT).accepted
        for id, sampled in itertools.groupby(result.tokens, lambda token: token.sequence):
            if not by_id[id].is_finished:
                self._deliver(by_id[id], list(sampled), result.verifications.get(id, NO_DRAFT))
        for failed, error in result.failed.items():
            self._recover(by_id[failed], error)
        self._step = replace(step, restores=()) if step.restores else step
        if result.drop_cache:
            self._kv.drop_stored_states()

    def find(self, tokens: Tokens, cache_salt: str) -> PrefixSource:
        """Return the longest computed prefix of `tokens`, for export to disk or a KV peer."""
        return self._kv.find(tokens, cache_salt)

    def flush_cache(self) -> int:
        """Empty the prefix cache, and return the bytes freed."""
        for sequence in [sequence for sequence in self._queues.started if sequence.is_finished]:
            self._kv.retire(sequence)
        freed = self.prefix_cache.nbytes
        self.prefix_cache.clear()
        return freed

    def load(self) -> EngineLoad:
        limits, pace, speed = self._kv.limits, self.pace, self.speed
        running = len([sequence for sequence in self.running if not sequence.is_finished])
        unready = [
            sequence for sequence in self.prefilling + self.waiting if not sequence.is_finished
        ]
        # The choices of one prompt are computed once.
        pending = list({s.request.prompt_id or s.id: s for s in reversed(unready)}.values())
        per_token = max(1, self._capabilities.cost.bytes_per_token)
        # An idle engine reports its best speeds. One that looked slow would get no request, and so
        # never be measured again.
        return EngineLoad(
            running=running,
            waiting=len(unready),
            pending_prefill_tokens=sum(s.remaining for s in pending),
            background_prefill_tokens=sum(
                s.remaining for s in with_priority("background", pending)
            ),
            prefill_tokens_per_s=pace.tokens_per_s if unready else pace.best_tokens_per_s,
            decode_tokens_per_s=speed.tokens_per_s if running else speed.best_tokens_per_s,
            kv_bytes=self._kv.used_bytes,
            kv_budget_bytes=limits.budget_bytes,
            prefix_cache_bytes=self.prefix_cache.nbytes,
            max_sequence_tokens=self._max_length,
            prefix_capacity_tokens=min(limits.prefix_cache_bytes, limits.budget_bytes) // per_token,
            kv_capacity_tokens=limits.budget_bytes // per_token,
            preemptions=self._kv.preemptions,
        )

    def _length_limit(self, sequence: Sequence) -> int:
        """Return the length at which the sequence ends at the latest."""
        limit = self._earlier_limits.get(sequence, self._max_length)
        return min(len(sequence.prompt) + sequence.request.max_tokens, limit)

    def _try_resize(self) -> None:
        wanted = (
            min(self._length_limit(s), s.length + RESIZE_MARGIN_TOKENS) for s in self.sequences
        )
        if max(wanted, default=0) <= self._max_length:
            self._kv.limits, self._earlier_limits = self._next_limits, {}

    def _retire_ended(self) -> None:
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
                self._kv.retire(sequence)

    # The plan of a step.

    def _admissible(self, priority: Priority) -> list[Sequence]:
        """Return the waiting sequences that may take the priority's free rows, in fair order."""
        if not (self.waiting and (waiting := with_priority(priority, self.waiting))):
            return []
        started = with_priority(priority, self._queues.started)
        if not (free := self._kv.limits.max_rows - len(started)):
            return []
        if suspect := next((s for s in started + waiting if s.probation), None):
            # After a failure sequences restart one at a time, so that a second failure shows which
            # of them is the cause.
            return [suspect] if suspect in waiting else []
        return list(itertools.islice(self._share.order(priority, waiting, started), free))

    def _plan_prefill(self, admissible: list[Sequence]) -> SchedulerOutput:
        """Give the step to the first priority that can use it, and plan that one's chunk."""
        for priority in self.turns.next({s.request.priority for s in self.sequences}):
            restores = self._plan_restores(priority)
            encoder_input = self._planners[priority].plan(
                with_priority(priority, admissible),
                self._chunk_time(priority),
                is_decoding=bool(with_priority(priority, self.running)),
            )
            if with_priority(priority, self._queues.started):
                return SchedulerOutput(
                    restores=restores, encoder_input=encoder_input, priority=priority
                )
        self._planners["interactive"].chunk = {}
        return SchedulerOutput()

    def _chunk_time(self, priority: Priority) -> ChunkTime:
        usual_s = self._kv.limits.chunk_s
        if not self.turns.must_be_short(priority):
            return ChunkTime(usual_s, SHARED_CHUNK_SIZE, self.speed.best_tokens_per_s)
        # A chunk that is shorter than a decode pass would shorten no wait.
        pass_s = 1 / (self.speed.tokens_per_s or math.inf)
        return ChunkTime(min(usual_s, max(usual_s * SHORT_STEP_SHARE, pass_s)), 1, 0)

    def _plan_step(self, begun: SchedulerOutput) -> SchedulerOutput:
        """Add the prefills, the snapshots, the joins and the buckets to a step."""
        priority, planner = begun.priority, self._planners[begun.priority]
        chunk, prefilling = planner.chunk, planner.prefilling
        running = with_priority(priority, self.running)
        snapshots = self._plan_snapshots(begun.restores, chunk)
        joining = [
            s
            for s in prefilling
            if s.remaining == chunk.get(s, 0) and len(s.output) < s.request.max_tokens
        ]
        samples = not (snapshots or running) and self._may_sample_in_prefill(joining, chunk)
        prefills = tuple(
            scheduled_prefill(s, count, with_last_token=samples and s in joining)
            for s, count in chunk.items()
        )
        joins = tuple(
            JoinBatch(s.id, s.length if samples else s.length - 1, s.request, tuple(s.output))
            for s in joining
        )
        buckets = self._kv.plan_buckets(self.running)
        joined_buckets = self._kv.plan_buckets(self.running + joining) if joining else ()
        cache_ops = tuple(self._kv.cache_ops)
        self._kv.cache_ops.clear()
        # The step is eager if a token in flight would wait behind the next prefill chunk, would be
        # a sequence's last on this worker, or might hold up an interactive request.
        ending = any(s.must_migrate or s.computed + 2 >= self._length_limit(s) for s in running)
        is_short = self.turns.must_be_short(priority)
        return SchedulerOutput(
            cache_ops,
            buckets,
            begun.restores,
            prefills,
            snapshots,
            joins,
            joined_buckets,
            eager=bool(prefilling) or ending or is_short,
            # A short step prefills or decodes.
            collect_only=is_short and bool(prefills or begun.encoder_input) and not samples,
            samples_in_prefill=samples,
            encoder_input=begun.encoder_input,
            priority=priority,
        )

    def _start(self, sequence: Sequence) -> bool:
        """Start the sequence, and a KV load that is worth it. Return whether memory allowed."""
        if not self._kv.start(sequence):
            return False
        cached = sequence.computed
        if sequence.kv_load and sequence.loadable_tokens >= cached + WORTH_SHARING_TOKENS:
            sequence.kv_load.position = cached
            sequence.kv_load.start(cached)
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

    def _plan_snapshots(
        self, restores: tuple[RestoreKVChunk, ...], chunk: dict[Sequence, int]
    ) -> tuple[KeepSnapshot, ...]:
        """Return the state snapshots that fall due in this step and fit in the KV budget."""
        ends = {r.sequence: r.kv_chunk.end for r in restores if r.kv_chunk.has_snapshot}
        positions = {s: ends[s.id] for s in self.prefilling if s.id in ends}
        positions |= {
            s: s.computed + n for s, n in chunk.items() if s.computed + n in s.snapshot_positions
        }
        return self._kv.plan_snapshots(positions)

    def _may_sample_in_prefill(self, joining: list[Sequence], chunk: dict[Sequence, int]) -> bool:
        """Return whether this step's prefill is to give the joining sequences their next token.

        Beside running sequences they get it from a pass that runs in any case.
        """
        return (
            self._capabilities.samples_in_prefill
            and 0 < sum(chunk.values()) <= MAX_SAMPLING_CHUNK_TOKENS
            and bool(joining)
            and all(s in chunk for s in joining)
            and not any(s.needs_prompt_logprobs or s.request.images for s in chunk)
        )

    def _plan_restores(self, priority: Priority) -> tuple[RestoreKVChunk, ...]:
        """Schedule one received KV chunk for each sequence that is loading its prefix.

        When a load ends early, the sequence prefills the rest from its last committed position.
        """
        planned = []
        for sequence in with_priority(priority, self.prefilling):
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

    # The result of a step.

    def _note_speeds(self, result: ModelRunnerOutput) -> None:
        step = self._step
        if self._speculator:
            self._speculator.record(step, result, has_switched=self._has_switched)
        if result.failed:
            return
        self._planners[step.priority].record(
            prefill_s=result.prefill_s,
            decode_s=result.decode_s if result.tokens else 0,
            has_encoded=step.encoder_input is not None,
        )
        is_plain = not (step.drafts or step.collect_only or step.samples_in_prefill)
        if result.tokens and is_plain and not self._has_switched:
            self.speed.record(result.decode_s)

    def _advance_prefill(self, sequence: Sequence, result: ModelRunnerOutput) -> None:
        count = self._planners[sequence.request.priority].chunk.get(sequence, 0)
        sequence.computed += count
        self._share.charge(sequence.request, prompt_tokens=count)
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
            sequence.displaced_at = None
            self._share.charge(sequence.request, output_tokens=len(tokens))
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
        self._kv.forget(sequence)
        if sequence.probation:
            sequence.send(client_error(error, self._node))
        elif not sequence.is_finished:
            # A KV chunk that cannot be restored is not the request's fault.
            sequence.probation = 0 if sequence.is_restoring else PROBATION_TOKENS
            sequence.reset()
            self.waiting.append(sequence)
